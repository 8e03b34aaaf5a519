"""`gradwire doctor` and `gradwire compare` as commands, and the verdict of `gradwire train`."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import pytest

import commands
import logs
from gradwire.cli import main
from gradwire.findings import Finding

FIXTURES = Path(__file__).parent / "fixtures"
HOSTILE = "RuntimeError: <script>document.title='ran'</script><img src=x> \x1b]0;title\x07 \x9b2J\n"


@pytest.fixture
def log(tmp_path):
    def write(text, name="run.log"):
        (tmp_path / name).write_text(text)
        return str(tmp_path / name)

    return write


def _json(capsys, *words):
    status = main([*map(str, words), "--json"])
    return status, json.loads(capsys.readouterr().out)


def test_exit_status_and_json(log, capsys):
    healthy, broken = log(logs.printed("keras"), "a"), log(logs.printed("keras", "nan"), "b")
    status, report = _json(capsys, "doctor", healthy, broken)
    first, second = report["runs"]
    assert (status, first["source"], first["format"]) == (1, healthy, "keras")
    assert second["facts"]["last_train_loss"] == "nan"
    assert list(second["findings"][0]) == ["code", "severity", "evidence", "advice"]
    assert main(["doctor", healthy]) == 0
    assert re.search(r"Healthy: .*\n  training loss +█.*▁ ", capsys.readouterr().out)
    assert main(["doctor", healthy, "missing.log"]) == 1
    assert "Not read: Cannot read missing.log" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "holds no loss"),
        (b"Dear all,\nit does not work.\n", "holds no loss"),
        (bytes(range(256)) * 9, "is not text"),
        (b"version https://git-lfs.github.com/spec/v1\nsize 9\n", "Git LFS pointer"),
        (b"<!doctype html><title>Sign in</title>", "is an HTML page"),
        (b"\x1f\x8b\x08" + bytes(range(99)), "damaged gzip"),
    ],
)
def test_nothing_to_read(tmp_path, capsys, content, message):
    (tmp_path / "log").write_bytes(content)
    assert main(["doctor", str(tmp_path / "log")]) == 2
    assert message in capsys.readouterr().err


def test_standard_input_on_an_ascii_terminal_without_torch():
    code = "import sys; from gradwire.cli import main; main(); assert 'torch' not in sys.modules"
    result = subprocess.run(
        [sys.executable, "-c", code, "doctor", "-"],
        input=logs.printed("nanogpt", "diverged"),
        env=os.environ | {"PYTHONIOENCODING": "ascii"},
        capture_output=True,
        text=True,
        timeout=60,
    )
    assert (result.returncode, result.stderr) == (0, "")
    assert "Not healthy: diverged" in result.stdout and "#" in result.stdout


@pytest.mark.parametrize("name", ["run-v1", "run-v2/finished"])
def test_stored_run_folders(name, capsys):
    (run,) = _json(capsys, "doctor", FIXTURES / name)[1]["runs"]
    last = json.loads((FIXTURES / name / "metrics.jsonl").read_text().splitlines()[-1])
    assert run["format"] == "gradwire"
    assert run["facts"]["last_val_accuracy"] == pytest.approx(last["val_accuracy"])


def test_log_text_stays_text(log, tmp_path, capsys):
    path = log(logs.printed("mxnet", "collapse") + HOSTILE, "<b>\x1b[2J.log")
    assert main(["doctor", path, "--html", str(tmp_path / "page.html")]) == 1
    shown, page = capsys.readouterr().out, (tmp_path / "page.html").read_text()
    assert "<script>" in shown and not re.search("[\x00-\x09\x0b-\x1f\x7f-\x9f]", shown + page)
    assert "&lt;script&gt;" in page and not re.search("<script|<img|<b>\\?|https?:", page)
    assert page.index("Not healthy") < page.index("<svg") < page.index('class="mark error"')
    if (browser := shutil.which("chromium")) is None:
        return
    quiet = "--disable-background-networking --disable-component-update --disable-sync"
    flags = f"--headless --disable-gpu --disable-quic --no-first-run {quiet} --dump-dom".split()
    flags += ["--no-sandbox"] * (os.geteuid() == 0) + [f"--user-data-dir={tmp_path}/profile"]
    words = [browser, *flags, (tmp_path / "page.html").as_uri()]
    document = subprocess.run(words, capture_output=True, text=True, timeout=90).stdout
    assert "<title>gradwire doctor</title>" in document and document.count("<svg") == 3


def test_a_page_never_replaces_a_log(log, capsys):
    first, second = log("step 1 loss 2", "a.log"), log("step 1 loss 2", "b.log")
    assert main(["doctor", "--html", first, second]) == 2
    assert (
        "would overwrite" in capsys.readouterr().err and Path(first).read_text() == "step 1 loss 2"
    )


def _speeds(workers, each, memory=1000):
    line = "[rank{}]: step {} loss {:.3f} {:.1f} samples/s memory: {} MB energy: {} J\n"
    return "".join(
        line.format(r, n, 9 / n + r / 99, each + n % 3 - 1, memory, n * 1000 // each)
        for n in range(1, 20)
        for r in range(workers)
    )


@pytest.mark.parametrize(("each", "codes"), [(95, []), (30, ["no_speedup"])])
def test_compare_gives_the_scaling_efficiency(log, tmp_path, capsys, each, codes):
    one, four = log(_speeds(1, 100), "a"), log(_speeds(4, each, 500), "b")
    status, compared = _json(capsys, "compare", one, four, "--html", tmp_path / "page.html")
    expected = {"speed": 4 * each / 100, "memory": 0.5, "energy": 400 / each}
    assert compared["ratios"] == pytest.approx(expected, rel=0.01)
    assert compared["scaling_efficiency"] == pytest.approx(each / 100)
    assert ([f["code"] for f in compared["findings"]], status) == (codes, len(codes))
    low, high = compared["measures"]["speed"]["interval"]
    assert low <= compared["ratios"]["speed"] <= high
    assert "times the speed of A" in (tmp_path / "page.html").read_text()
    assert [f["code"] for f in _json(capsys, "compare", four, one)[1]["findings"]] == codes


def test_compare_takes_quality_at_a_step_that_both_reach(log, capsys):
    text = logs.printed("nanogpt")
    both = log(text + text[: text.index("iter 3100")])
    compared = _json(capsys, "compare", both)[1]
    assert {(q["at"], q["a"] == q["b"]) for q in compared["quality"]} == {(3000, True)}
    assert main(["compare", both, "--workers", "1,8"]) == 0
    assert "keep its batch size" in capsys.readouterr().out
    assert main(["compare", log(text)]) == 2
    assert "holds one run" in capsys.readouterr().err


def _only_faults_of_the_model():
    """A busy machine really causes faults of speed, so these runs do not look for them."""
    from gradwire.doctor import diagnosis
    from gradwire.doctor.rules import job

    diagnosis._RULES = tuple(rule for rule in diagnosis._RULES if rule is not job.slowdown)
    _live_findings()


def _live_findings(*findings):
    import gradwire

    gradwire.DistributedOptimizer.findings = property(lambda _: list(findings))


def _network_bound():
    _live_findings(Finding("network_bound", "warning", "Every rank waits.", "Compress."))


def _verdicts(out, folder, capsys):
    """That of `gradwire train`, and that of the doctor for its folder."""
    main(["doctor", str(folder)])
    shown = capsys.readouterr().out.splitlines()[1]
    return out.splitlines()[-1].removeprefix("Verdict. "), shown


def test_train_ends_with_the_verdict_that_the_doctor_gives(tmp_path, capsys):
    out = commands.train("--model mlp --epochs 3 --out {}", tmp_path)
    said, found = _verdicts(out, tmp_path, capsys)
    assert said == found
    (tmp_path / "out.log").write_text(out)
    summary = commands.summary(tmp_path)
    for run in _json(capsys, "doctor", tmp_path, tmp_path / "out.log")[1]["runs"]:
        assert run["facts"]["workers"] == 2
        assert run["facts"]["last_val_accuracy"] == pytest.approx(summary["val_accuracy"])
    main(["doctor", str(tmp_path)])
    shown = re.search(r"learning rate .* -> (\S+)", capsys.readouterr().out)[1]
    assert float(shown) == pytest.approx(commands.records(tmp_path, "steps")[-1]["lr"], rel=0.01)


def test_live_findings_stay_with_the_run_until_it_is_replaced(tmp_path, capsys):
    flags = "--model mlp --data own_code:points --batch-size 16 --out {} --epochs "
    for more, prepare in (("2", _network_bound), ("3 --resume", _live_findings)):
        out = commands.train(flags + more, tmp_path, prepare=prepare, workers=1)
        assert _verdicts(out, tmp_path, capsys) == ("Not healthy: network bound.",) * 2
    out = commands.train(flags + "2 --overwrite", tmp_path, prepare=_live_findings, workers=1)
    said, found = _verdicts(out, tmp_path, capsys)
    assert said == found and said.startswith("Healthy")


def test_stored_findings_and_their_damage(tmp_path, capsys):
    shutil.copytree(FIXTURES / "run-v2/finished", tmp_path, dirs_exist_ok=True)
    stored = (FIXTURES / "findings-v1.json").read_text()
    (tmp_path / "findings.json").write_text(stored)
    status, report = _json(capsys, "doctor", tmp_path)
    entry = json.loads(stored)["findings"][0]
    assert status == 1 and entry in [{"step": 20, **f} for f in report["runs"][0]["findings"]]
    later = stored.replace('"version": 1', '"version": 2')
    for content, message in ((stored[:-9], "is damaged"), (later, "Upgrade gradwire")):
        (tmp_path / "findings.json").write_text(content)
        assert main(["doctor", str(tmp_path)]) == 2 and message in capsys.readouterr().err


def test_train_knows_the_most_frequent_class(tmp_path, capsys):
    flags = "--model mlp --data own_code:lopsided --batch-size 8 --lr 0.003 --epochs 4 --out {}"
    out = commands.train(flags, tmp_path, prepare=_only_faults_of_the_model, workers=1)
    assert out.endswith("Verdict. Not healthy: stuck at chance.\n")
    (tmp_path / "out.log").write_text(out)
    for run in _json(capsys, "doctor", tmp_path, tmp_path / "out.log")[1]["runs"]:
        assert "most frequent class scores 90%" in run["findings"][0]["evidence"]


@pytest.mark.parametrize("error", [MemoryError(), ZeroDivisionError("oh")])
def test_a_failure_of_the_doctor_has_its_own_status(log, capsys, monkeypatch, error):
    monkeypatch.setattr("gradwire.doctor.reading.assembly.read", Mock(side_effect=error))
    path = log("step 1 loss 2")
    assert main(["doctor", path]) == main(["compare", path, path]) == 4
    assert capsys.readouterr().err.startswith("gradwire: error: ")


def test_train_reports_a_run_that_is_stuck():
    out = commands.train("--model mlp --epochs 4 --lr 1e-9", prepare=_only_faults_of_the_model)
    assert out.count("error stuck_at_chance: ") == 1
    assert out.endswith("Verdict. Not healthy: stuck at chance.\n")


def test_train_names_the_source_of_nan():
    result = commands.run("--model mlp --epochs 2 --lr 1e9 --clip 0 --warmup 0")
    assert result.statuses[0] == 1
    assert "error nan: At step" in result.out and "Verdict. Not healthy: nan" in result.out

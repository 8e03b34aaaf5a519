"""`gradwire doctor` and `gradwire compare` as commands, and the verdict of `gradwire train`."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import commands
import logs
from gradwire.cli import main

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


#: Faults that a busy machine really causes.
BUSY = {"straggler", "input_bound", "slowdown", "network_bound"}


def _faults(out):
    """The other faults in the verdict."""
    verdict, faults = out.splitlines()[-1].rstrip(".").split(": ")
    assert verdict == "Verdict. Not healthy"
    return set(faults.split(", ")) - {code.replace("_", " ") for code in BUSY}


def test_train_ends_with_the_verdict_that_the_doctor_gives(tmp_path, capsys):
    out = commands.train("--model mlp --epochs 3 --out {}", tmp_path)
    healthy = "Verdict. Healthy: the validation accuracy goes from"
    assert out.splitlines()[-1].startswith(healthy) or not _faults(out)
    (tmp_path / "out.log").write_text(out)
    summary = commands.summary(tmp_path)
    for run in _json(capsys, "doctor", tmp_path, tmp_path / "out.log")[1]["runs"]:
        assert {found["code"] for found in run["findings"]} <= BUSY
        assert run["facts"]["workers"] == 2
        assert run["facts"]["last_val_accuracy"] == pytest.approx(summary["val_accuracy"])
    main(["doctor", str(tmp_path)])
    shown = re.search(r"learning rate .* -> (\S+)", capsys.readouterr().out)[1]
    assert float(shown) == pytest.approx(commands.records(tmp_path, "steps")[-1]["lr"], rel=0.01)


def test_train_reports_a_run_that_is_stuck():
    out = commands.train("--model mlp --epochs 4 --lr 1e-9")
    assert out.count("error stuck_at_chance: ") == 1
    assert _faults(out) == {"stuck at chance"}


def test_train_names_the_source_of_nan():
    result = commands.run("--model mlp --epochs 2 --lr 1e9 --clip 0 --warmup 0")
    assert result.statuses[0] == 1
    assert "error nan: At step" in result.out and "Verdict. Not healthy: nan" in result.out

"""`gradwire run`, on scripts that know nothing of gradwire."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import jobs
from gradwire.cli import main
from gradwire.doctor.page import milliseconds

RUN = [sys.executable, "-m", "gradwire", "run"]
SCRIPT = Path(__file__).parent / "fixtures" / "ddp_script.py"


def call(*words, **options):
    return subprocess.run([*map(str, words)], capture_output=True, text=True, **options)


def trained(folder, name, *before, env=None):
    """The script starts its own two workers."""
    out = folder / name
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"} | (env or {})
    done = call(*before, "--out", out, env=environment, timeout=100)
    assert done.returncode == 0, done.stderr
    return torch.load(out, weights_only=False), done.stderr


@pytest.mark.slow
def test_spawned_workers_get_ddps_weights_and_a_pickle_that_needs_no_gradwire(tmp_path):
    expected, _ = trained(tmp_path, "ddp", sys.executable, SCRIPT)
    stats = tmp_path / "new" / "stats.json"
    page = tmp_path / "page.html"
    found, said = trained(tmp_path, "ours", *RUN, "--stats", stats, "--report", page, SCRIPT)
    assert type(found) is dict and b"gradwire" not in found["pickle"]
    torch.testing.assert_close(found["state"], expected["state"])
    assert said.count("gradwire: The plan has settled") == 1, said
    numbers = json.loads(stats.read_text())
    assert numbers["steps"] == 20 and 0 < numbers["bytes_sent"] <= 20 * found["nbytes"]
    drawn = page.read_text()
    assert drawn.count('class="bar"') == 2 and "ddp_script.py, 20 steps" in drawn
    for own in numbers["breakdown"]["ranks"]:
        assert f"backward: {milliseconds(own['backward_seconds'])} ms" in drawn


@pytest.mark.slow
def test_an_unedited_script_is_sharded_and_rank_zero_saves_alone(tmp_path):
    options = ["--shard", "weights", "--per-tensor", "Signum", "--stats", tmp_path / "stats"]
    found, _ = trained(tmp_path, "ours", *RUN, *options, SCRIPT, "--wide")
    assert b"gradwire" not in found["pickle"]
    assert [type(value) for value in found["state"].values()] == [torch.Tensor] * 36
    assert all(value.isfinite().all() and value.any() for value in found["state"].values())
    assert "6 weights are released" in json.loads((tmp_path / "stats").read_text())["plan"]


def as_a_rank(rank, folder, switch):
    from gradwire.bench import network

    network.shape(rank, switch, 320e6)
    options = ["--per-tensor", "Signum", "--compression", "BF16", "--stats", folder / "stats"]
    words = [*RUN, *options, "-m", SCRIPT.stem, "--out", folder / "out", "--rank", rank, "--wide"]
    done = call(*words, cwd=SCRIPT.parent, timeout=90)
    assert done.returncode == 0, done.stderr


def test_a_module_with_a_declared_optimizer_overlaps_on_a_slow_link(tmp_path):
    with jobs.hosts(2) as net:
        endings = jobs.run(as_a_rank, 2, tmp_path, net.switch, net=net, seconds=100)
    assert [ending.status for ending in endings] == [0, 0], endings
    stats = json.loads((tmp_path / "stats").read_text())
    assert stats["deferred_parameters"] and "compressed to bf16" in stats["plan"], stats


def test_under_torchrun_a_script_without_ddp_is_told_so(tmp_path):
    (script := tmp_path / "plain.py").write_text("import torch")
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    launcher += ["--local-addr", "127.0.0.1", "-m", "gradwire", "run"]
    outputs = ["--stats", tmp_path / "stats", "--report", tmp_path / "page.html"]
    done = call(*launcher, *outputs, script, timeout=60)
    assert done.returncode == 0 and "made no DistributedDataParallel" in done.stderr
    assert json.loads((tmp_path / "stats").read_text())["steps"] == 0
    assert "made no DistributedDataParallel" in (tmp_path / "page.html").read_text()


SHOW = "import sys; print(repr((__name__, sys.argv[1:], sys.path[0], sys.flags.optimize)))\n"


def test_the_script_sees_what_python_would_show_it(tmp_path):
    (script := tmp_path / "show.py").write_text(f"{SHOW}assert 'torch' not in sys.modules; exit(7)")
    words = ["--stats", "x", "-m", "--", "-h", "--version", "a b", ""]
    ours = call(sys.executable, "-Om", "gradwire", "--local-rank=1", "run", script, *words)
    plain = call(sys.executable, "-O", script, "--local-rank=1", *words)
    assert (ours.returncode, ours.stdout, ours.stderr) == (7, plain.stdout, "")
    assert call(*RUN, script).returncode == 7


def test_signals_reach_the_scripts_own_handler(tmp_path):
    code = "import signal, time; signal.signal(signal.SIGUSR1, lambda *_: exit(9)); print()"
    (script := tmp_path / "wait.py").write_text(f"{code}; time.sleep(30)")
    for number, status in ((signal.SIGUSR1, 9), (signal.SIGTERM, -signal.SIGTERM)):
        command = [sys.executable, "-u", *RUN[1:], script]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
            process.stdout.readline()
            process.send_signal(number)
            assert process.wait(20) == status


def test_another_sitecustomize_still_runs_and_gradwire_may_be_imported_first(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("mark = 'theirs'")
    (script := tmp_path / "first.py").write_text(
        "import importlib.util, sitecustomize\n"
        "assert importlib.util.find_spec('torch') and sitecustomize.mark == 'theirs'\n"
        "from gradwire import DistributedDataParallel as ours\n"
        "from torch.nn.parallel import DistributedDataParallel\n"
        "assert DistributedDataParallel is ours"
    )
    paths = os.pathsep.join(filter(None, (str(tmp_path), os.environ.get("PYTHONPATH"))))
    done = call(*RUN, script, env=os.environ | {"PYTHONPATH": paths})
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "Name the script"),
        (["missing.py"], "There is no script 'missing.py'"),
        (["--per-tensor", "a b", __file__], "the name of a class"),
        (["--stats", ".", __file__], "names the folder"),
        (["--stats", f"{__file__}/stats", __file__], "cannot write into"),
        (["--report", ".", __file__], "--report names the folder"),
        (["--report", __file__, __file__], "--report would overwrite"),
        (["--report", "a.html", "--stats", "a.html", __file__], "name the same file"),
    ],
)
def test_bad_input_is_refused_before_the_script_starts(capsys, words, message):
    assert main(["run", *words]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.slow
def test_an_unedited_script_takes_local_steps(tmp_path):
    options = ["--local-steps", "5", "--stats", tmp_path / "stats"]
    found, _ = trained(tmp_path, "ours", *RUN, *options, SCRIPT)
    numbers = json.loads((tmp_path / "stats").read_text())
    assert numbers["steps"] == 20 and 0 < numbers["bytes_sent"] < 5 * found["nbytes"]

"""The real command, by itself and under each launcher."""

import os
import pty
import re
import shutil
import signal
import socket
import subprocess
import sys
import termios
import time
from contextlib import suppress
from pathlib import Path

import pytest
import torch

import jobs
import writers
from commands import TRAIN, records, summary, train, weights

TESTS = Path(__file__).parent
NOISY = "--model own_code:noisy --data own_code:Jittered --batch-size 34 --epochs 3 --device cpu"


def family(pid):
    found = [pid]
    for status in Path("/proc").glob("[0-9]*/status"):
        with suppress(OSError):
            if f"\nPPid:\t{pid}\n" in status.read_text():
                found.append(int(status.parent.name))
    return found


def listeners(pids):
    """The addresses at which `pids` accept TCP connections, in /proc's hexadecimal."""
    sockets = set()
    for pid in pids:
        with suppress(OSError):
            for descriptor in Path(f"/proc/{pid}/fd").iterdir():
                with suppress(OSError):
                    sockets.add(os.readlink(descriptor))
    tables = [table.read_text() for table in Path("/proc/net").glob("tcp*")]
    rows = [line.split() for table in tables for line in table.splitlines()[1:]]
    return {r[1].split(":")[0] for r in rows if r[3] == "0A" and f"socket:[{r[9]}]" in sockets}


@pytest.fixture(scope="module")
def bare_run(tmp_path_factory):
    folder, logs = tmp_path_factory.mktemp("cwd"), tmp_path_factory.mktemp("logs")
    addresses, deadline = set(), time.monotonic() + 280
    with (logs / "out").open("w") as out, (logs / "err").open("w") as err:
        process = subprocess.Popen([*TRAIN, "--epochs", "1"], cwd=folder, stdout=out, stderr=err)
    try:
        while process.poll() is None and time.monotonic() < deadline:
            addresses |= listeners(family(process.pid))
            time.sleep(0.25)
    finally:
        process.kill()
    assert (process.wait(), (logs / "err").read_text()) == (0, "")
    return (logs / "out").read_text(), addresses, folder


@pytest.mark.timeout(300)
def test_an_epoch_with_the_defaults_learns_and_writes_nothing(bare_run):
    out, _, folder = bare_run
    assert torch.cuda.is_available() or "with 2 workers" in out
    assert float(re.findall(r"Epoch\[\d\] Validation-accuracy=(\S+)", out)[-1]) > 0.65
    line = r"^Epoch\[0\] Batch \[20-40\]\tSpeed: \d+\.\d\d samples/sec\taccuracy=0\.\d{6}\t"
    assert len(re.findall(line, out, re.MULTILINE)) == 1
    assert list(folder.iterdir()) == []


@pytest.mark.timeout(300)
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_one_machine_listens_on_loopback_only(bare_run):
    assert bare_run[1] == {f"{int.from_bytes(socket.inet_aton('127.0.0.1'), sys.byteorder):08X}"}


def test_a_terminal_gets_a_bar_and_divergence_a_message(tmp_path):
    writers.npz(tmp_path, "train", *writers.noise(40))
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 80))
    command = [*TRAIN, "--data", tmp_path, "--workers", "1", "--lr", "1e30", "--batch-size", "8"]
    try:
        result = subprocess.run(command, stdout=theirs, stderr=subprocess.PIPE, timeout=100)
        os.write(theirs, b"<end>")
        screen = b""
        while b"<end>" not in screen:
            screen += os.read(ours, 4096)
    finally:
        os.close(ours)
        os.close(theirs)
    assert re.search(rb"Epoch 0: +0%\|.*\| 0/5 ", screen)
    assert b"36 training and 4 held-out images" in screen
    assert result.returncode == 1
    assert re.fullmatch(rb"gradwire: error: .*diverged\. Lower --lr\.\n", result.stderr)


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    train(f"{NOISY} --out {{}}", folder := tmp_path_factory.mktemp("expected"))
    return weights(folder)


def start(command, **env):
    env = {**os.environ, **env}
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.Popen(list(map(str, command)), cwd=TESTS, env=env, **options)


def finish(*processes, status=0):
    try:
        outputs = [process.communicate(timeout=110)[0] for process in processes]
    finally:
        for process in processes:
            process.terminate()
    assert [process.returncode for process in processes] == [status] * len(processes), outputs
    return outputs[0]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@pytest.mark.slow
def test_sigterm_to_the_command_saves(tmp_path):
    process = start([*TRAIN, "--epochs", 1000, "--model", "mlp", "--out", tmp_path])
    assert any("Speed" in line for line in process.stdout)
    process.send_signal(signal.SIGTERM)
    step = re.search(r"Saved step (\d+)\.", finish(process, status=143))[1]
    assert records(tmp_path, "steps")[-1]["step"] == int(step)


@pytest.mark.slow
def test_torchrun_restarts_from_the_last_checkpoint(tmp_path, expected):
    torchrun = (
        "-m torch.distributed.run --nproc-per-node 2 --max-restarts 1 --master-addr 127.0.0.1"
    )
    command = [sys.executable, *torchrun.split(), "--master-port", free_port(), *TRAIN[1:]]
    flags = [*NOISY.split(), "--checkpoint-steps", 4, "--out", tmp_path]
    assert "Resuming after step 8 of 18" in finish(start([*command, *flags], FAULT="1 11 9"))
    torch.testing.assert_close(weights(tmp_path), expected, rtol=0, atol=0)


@pytest.mark.skipif(not shutil.which("mpirun"), reason="needs Open MPI")
@pytest.mark.slow
def test_mpirun(tmp_path, expected):
    mpirun = "mpirun --allow-run-as-root --oversubscribe -np 2 --mca oob_tcp_if_include lo"
    finish(start([*mpirun.split(), *TRAIN, *NOISY.split(), "--out", tmp_path]))
    torch.testing.assert_close(weights(tmp_path), expected, rtol=0, atol=1e-6)
    assert summary(tmp_path)["workers"] == 2


@pytest.mark.slow
def test_slurms_variables(tmp_path, expected):
    job = {"JOB_ID": os.getpid(), "STEP_ID": 0, "NTASKS": 2, "NNODES": 2, "LOCALID": 0}
    env = {f"SLURM_{name}": str(value) for name, value in job.items()}
    env |= {"SLURM_STEP_NODELIST": "127.0.0.[1-2]", "MASTER_PORT": str(free_port())}
    command = [*TRAIN, *NOISY.split(), "--out", tmp_path]
    finish(*(start(command, **env, SLURM_PROCID=rank) for rank in "01"))
    torch.testing.assert_close(weights(tmp_path), expected, rtol=0, atol=1e-6)


def test_torchrun_across_two_hosts_that_share_no_folder(tmp_path, expected):
    torchrun = "-m torch.distributed.run --nnodes 2 --master-addr 10.0.0.1 --node-rank"

    def node(rank, folder):
        launcher = [*net.prefix(rank), sys.executable, *torchrun.split(), rank]
        return start([*launcher, *TRAIN[1:], *NOISY.split(), "--out", tmp_path / folder])

    with jobs.hosts(2) as net:
        finish(node(0, "first"), node(1, "second"))
    torch.testing.assert_close(weights(tmp_path / "first"), expected, rtol=0, atol=1e-6)
    assert not (tmp_path / "second").exists()

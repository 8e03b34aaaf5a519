"""Local workers. They are plain Python here, since importing torch would only cost time."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from gradwire.errors import GradwireError, UsageError
from gradwire.launch import Command, WorkerError, launch, supervise, threads_each

SLEEP = "import time; time.sleep(90)"


def python(code, *args):
    return [sys.executable, "-c", code, *args]


def state(pid):
    listing = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True)
    return listing.stdout.strip()[:1]


def eventually(condition):
    deadline = time.monotonic() + 30
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.05)
    return condition()


def test_workers_learn_their_rank_and_share_the_cores(capfd, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "eth0")
    code = """
import json, os
names = "RANK LOCAL_RANK WORLD_SIZE OMP_NUM_THREADS GLOO_SOCKET_IFNAME GRADWIRE_STORE"
os.write(1, (json.dumps([os.environ.get(name) for name in names.split()]) + "\\n").encode())
os.write(2, b"a warning\\n")
"""
    launch(python(code), 3, timeout=60)
    out, err = capfd.readouterr()
    rows = sorted(json.loads(line) for line in out.splitlines())
    store = rows[0][-1]
    assert rows == [[rank, rank, "3", str(threads_each(3)), None, store] for rank in "012"]
    assert not Path(store).parent.exists()
    assert err == "a warning\n"
    assert threads_each(1) >= threads_each(2) >= threads_each(10_000) == 1


def test_a_failure_ends_the_rest_and_only_its_cause_is_shown(capfd):
    def fail(error):
        return f"""
import sys, gradwire.errors as errors, gradwire.launch as launch
def main():
    raise errors.{error}
sys.exit(launch.exit_status(main))
"""

    codes = [fail("PeerError('rank 1 is gone')"), fail("UsageError('a bad file')"), SLEEP]
    with pytest.raises(WorkerError) as caught:
        supervise([Command(python(code)) for code in codes], timeout=60)
    assert (str(caught.value), caught.value.status) == ("gradwire: error: a bad file", 2)
    assert capfd.readouterr().err == ""


def test_a_killed_worker_is_named():
    codes = ["raise OSError('connection reset')", "import os; os.kill(os.getpid(), 9)"]
    with pytest.raises(WorkerError, match=r"^Worker 1 was ended by signal 9") as caught:
        supervise([Command(python(code)) for code in codes], timeout=60)
    assert caught.value.status == 137


def test_the_deadline_stops_workers():
    with pytest.raises(GradwireError, match=r"still running after 0\.2 s"):
        launch(python(SLEEP), 2, timeout=0.2)


def test_a_missing_program_is_a_usage_error(tmp_path):
    with pytest.raises(UsageError, match=r"Cannot start .*absent: No such file"):
        launch([str(tmp_path / "absent")], 2)


PARENT = """
import signal, sys
from gradwire.launch import exit_status, launch
signal.signal(signal.SIGINT, signal.default_int_handler)  # A background shell job ignores it.
sys.exit(exit_status(lambda: launch([sys.executable, "-c", sys.argv[1]], 2)))
"""
WORKER_WITH_A_STUBBORN_CHILD = """
import os, signal, time
signal.signal(signal.SIGTERM, signal.SIG_IGN)
if child := os.fork():
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    os.write(1, f"{os.getpid()} {child} {os.getpgrp()}\\n".encode())
time.sleep(90)
"""


@pytest.fixture
def job(tmp_path):
    with subprocess.Popen(
        python(PARENT, WORKER_WITH_A_STUBBORN_CHILD),
        env={**os.environ, "TMPDIR": str(tmp_path)},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as parent:
        try:
            yield parent, [[int(pid) for pid in parent.stdout.readline().split()] for _ in "01"]
        finally:
            parent.kill()


@pytest.mark.parametrize(
    ("number", "status"),
    [(signal.SIGINT, 130), (signal.SIGTERM, 143), (signal.SIGUSR1, 138), (signal.SIGKILL, -9)],
)
def test_no_end_of_the_parent_leaves_a_process(job, tmp_path, number, status):
    parent, rows = job
    pids = {pid for row in rows for pid in row}
    assert len(pids) == 5 and all(state(pid) for pid in pids)
    parent.send_signal(number)
    _, err = parent.communicate(timeout=30)
    assert parent.returncode == status
    assert "Traceback" not in err
    assert eventually(lambda: all(state(pid) in ("", "Z") for pid in pids))
    assert list(tmp_path.iterdir()) == []


def test_ctrl_z_pauses_the_workers_too(job):
    parent, rows = job
    pids = [parent.pid, *(row[0] for row in rows)]
    parent.send_signal(signal.SIGTSTP)
    assert eventually(lambda: all(state(pid) == "T" for pid in pids))
    parent.send_signal(signal.SIGCONT)
    assert eventually(lambda: all(state(pid) in ("S", "R") for pid in pids))

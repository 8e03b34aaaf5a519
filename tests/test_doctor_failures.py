"""Errors in logs: which is the cause, whether it ended the run, and the files of one job."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gradwire.doctor import diagnosis
from gradwire.doctor.failures import FAILURES
from logs import examine, faults

TRACEBACK = 'Traceback (most recent call last):\n  File "train.py", line 9, in <module>\n'
RESET = "RuntimeError: [gloo/transport/tcp/pair.cc:534] Connection closed by peer [10.0.0.2]:51\n"
TIMEOUT = "[Rank {}] Watchdog caught collective operation timeout: WorkNCCL(OpType=ALLREDUCE)\n"
EXIT = "ERROR:torch.distributed.elastic:failed (exitcode: {}) local_rank: 2 (pid: 77) of binary\n"
CANCELLED = "slurmstepd: error: *** JOB 7 ON n1 CANCELLED AT 2025-01-01T10:00:00 {}***\n"
MESSAGES = {
    "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB": "out_of_memory",
    "RuntimeError: DefaultCPUAllocator: can't allocate memory": "out_of_memory",
    "slurmstepd: error: Detected 1 oom_kill event in StepId=7.0.": "out_of_memory",
    EXIT.format(-9): "out_of_memory",
    "job.sh: line 4: 812 Killed    python train.py": "out_of_memory",
    TIMEOUT.format(1): "lost_worker",
    "RuntimeError: Timed out waiting 1800000ms for recv operation to complete": "lost_worker",
    RESET: "lost_worker",
    CANCELLED.format("DUE TO NODE FAILURE "): "lost_worker",
    "RuntimeError: Address already in use": "address_in_use",
    "RuntimeError: Expected to have finished reduction in the prior": "unused_parameters",
    "RuntimeError: It looks like your LightningModule has parameters that were not used in "
    "producing the loss": "unused_parameters",
    "RuntimeError: Expected to mark a variable ready only once.": "marked_ready_twice",
    "OSError: [Errno 28] No space left on device": "disk_full",
    "RuntimeError: DataLoader worker (pid 31) is killed by signal: Bus error.": "loader_died",
    "RuntimeError: DataLoader worker (pid(s) 31) exited unexpectedly": "loader_died",
    "RuntimeError: CUDA error: device-side assert triggered": "device_assert",
    "RuntimeError: CUDA error: an illegal memory access was encountered": "device_error",
    "FloatingPointError: Minimum loss scale reached (0.0001).": "loss_scale_collapse",
    "Loss is nan, stopping training": "nan",
    "WARNING: Training diverged.": "diverged",
    f"{TRACEBACK}KeyError: 'labels'": "crash",
    f"{TRACEBACK}RuntimeError: Caught KeyError in DataLoader worker process 0.": "crash",
    TRACEBACK: "crash",
    "Segmentation fault (core dumped)": "crash",
    EXIT.format(1): "crash",
}
STOPS = (CANCELLED.format(""), CANCELLED.format("DUE TO TIME LIMIT "), "KeyboardInterrupt\n")
STOPS += (
    "RuntimeError: DataLoader worker (pid 31) is killed by signal: Hangup.\n",
    EXIT.format(-15),
)


def _steps(first, count, label=""):
    steps = range(first, first + count)
    return "".join(f"{label}step {10 * n} loss {1 + 9 / (n + 3):.4f}\n" for n in steps)


def _first(text):
    (found,) = examine(text)
    return found.findings[0]


@pytest.mark.parametrize("message", MESSAGES)
def test_each_message_alone_and_among_readings(message):
    line = f"{message.rstrip()}\n"
    for text in (line, _steps(0, 9) + line, _steps(0, 9) + line + _steps(9, 1)):
        assert faults(examine(text)) == {MESSAGES[message]}


def test_every_row_of_the_table_is_tried():
    events = [e for text in (*MESSAGES, *STOPS) for e in examine(text)[0].run.events]
    assert set(FAILURES) <= {event.failure for event in events}


@pytest.mark.parametrize("stop", STOPS)
def test_a_job_that_is_stopped_is_neither_healthy_nor_at_fault(stop):
    (found,) = examine(_steps(0, 9) + stop + RESET + EXIT.format(-9))
    assert (found.verdict, found.findings[0].code) == ("unclear", "cancelled")


@settings(max_examples=25, derandomize=True, deadline=None, database=None)
@given(st.permutations([f"[rank0]: {RESET}", f"[rank1]: {RESET}", "", EXIT.format(1)]))
def test_the_cause_is_named_wherever_it_stands_among_its_echoes(lines):
    cause = f"{TRACEBACK}[rank3]: ValueError: bad batch\n"
    found = _first(_steps(0, 9) + "".join(line or cause for line in lines))
    assert found.code == "crash" and "on rank 3" in found.evidence and "bad batch" in found.evidence


def test_the_rank_that_prints_no_timeout_is_named():
    found = _first("".join(map(TIMEOUT.format, (3, 0, 1))) + EXIT.format(-9))
    assert found.code == "lost_worker"
    assert "on rank 3" in found.evidence and "from rank 2, so look there" in found.evidence


def test_a_later_line_says_why_a_process_died():
    died = "RuntimeError: DataLoader worker (pid 31) is killed by signal: Killed.\n"
    assert _first(f"{died}slurmstepd: error: Detected 1 oom-kill event(s)").code == "out_of_memory"


@pytest.mark.parametrize(
    "passing",
    [
        "WARNING: CUDA out of memory, skipping this batch\n",
        "[W socket.cpp:426] The server socket has failed to bind (Address already in use).\n",
        f"Exception ignored in: <function __del__>\n{TRACEBACK}AssertionError: not a child\n",
        "a.py:3: UserWarning: Failed to load an extension: OSError: no such file\n",
        "Namespace(backend='gloo', timeout=30)\n",
        "MeanSquaredError: 0.25\n",
        '    raise RuntimeError("CUDA out of memory")\n',
    ],
)
def test_an_error_that_the_run_outlives_is_no_fault(passing):
    for before in (0, 8):
        text = _steps(0, before) + passing + _steps(before, 10 - before)
        assert [found.verdict for found in examine(text)] == ["healthy"]


def test_how_long_a_run_must_go_on_after_a_traceback():
    error = f"{TRACEBACK}RuntimeError: CUDA out of memory.\n"
    verdicts = [examine(_steps(0, 9) + error + _steps(9, n))[0].verdict for n in (2, 10, 50)]
    assert verdicts == ["faulty", "unclear", "healthy"]


def test_the_only_reading_may_come_after_the_error():
    assert _first(f"{TRACEBACK}OSError: Disk quota exceeded\n{_steps(7, 1)}").code == "disk_full"


def test_an_error_belongs_to_the_run_that_it_ended():
    failed, sound = examine(_steps(0, 9) + EXIT.format(-9) + "world_size: 1\n" + _steps(0, 9))
    assert (failed.verdict, sound.verdict) == ("faulty", "healthy")


def test_an_error_is_found_in_a_flood_of_echoes():
    echoes = f"[rank0]: {RESET}" * 20_000
    assert _first(f"{echoes}OSError: No space left on device\n{echoes}").code == "disk_full"


def test_a_live_finding_in_a_log_counts():
    text = _steps(0, 4) + "WARNING:gradwire:warning network_bound: All wait.\n" + _steps(4, 200)
    assert faults(examine(text)) == {"network_bound"}


def _job(folder, files, **options):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return diagnosis.examine([str(folder)], **options)


def _rank_log(rank, label=""):
    speed = 400 if rank == 1 else 1000
    line = "{}step {} loss {:.4f} {} samples/s\n"
    return "".join(line.format(label, n, 9 / n + rank / 99, speed + n) for n in range(1, 12))


@pytest.mark.parametrize(
    "name", ["rank{}.log", "log.txt.rank{}", "workerlog.{}", "attempt_0/{}/stdout.log"]
)
def test_a_file_for_each_rank(tmp_path, name):
    (found,) = _job(tmp_path, {name.format(rank): _rank_log(rank) for rank in range(3)})
    assert (found.run.workers, faults([found])) == (3, {"straggler"})
    assert found.findings[0].evidence.startswith("Worker 1 ")


def test_numbered_files_are_one_job_only_if_something_says_so(tmp_path):
    plain = {f"train_{n}.log": _rank_log(n) for n in range(3)}
    assert len(_job(tmp_path / "a", plain)) == 3
    assert len(_job(tmp_path / "a", plain, one_job=True)) == 1
    labelled = {f"train_{n}.log": _rank_log(n, f"[rank{n}]: ") for n in range(3)}
    assert len(_job(tmp_path / "b", labelled)) == 1
    assert len(_job(tmp_path / "c", {f"rank{n}.log": _rank_log(n) for n in (8, 16)})) == 2


def test_the_cause_is_found_in_another_ranks_file(tmp_path):
    endings = (TIMEOUT.format(0), f"{TRACEBACK}OSError: Disk quota exceeded\n", RESET)
    (found,) = _job(tmp_path, {f"rank{n}.log": _rank_log(2 * n) + e for n, e in enumerate(endings)})
    assert faults([found]) == {"disk_full"}
    assert "on rank 1, at line 14 of rank1.log" in found.findings[0].evidence


def test_standard_output_and_standard_error_are_one_job(tmp_path):
    files = {
        "7.out": _steps(0, 9),
        "7.err": "Killed\n",
        "8.out": _steps(0, 9),
        "8.err": "SetupError: no such shell\n" + "See the manual.\n" * 9,
    }
    assert [(one.verdict, len(one.run.series)) for one in _job(tmp_path, files)] == [
        ("faulty", 1),
        ("healthy", 1),
    ]

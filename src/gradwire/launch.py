"""Worker processes on this machine: start them, watch them, and leave none behind.

The workers and their descendants share one process group, led by a watchdog shell that reads a
pipe from the parent. However the parent ends, `kill -9` included, the pipe closes, and the
watchdog removes the scratch folder and kills the group.

Workers write straight to the parent's standard output. Their standard error is held back, because
one failure makes every rank complain and only the first complaint names the cause.
"""

import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from types import FrameType

from gradwire.cores import cores
from gradwire.errors import GradwireError, PeerError, UsageError

_WATCHDOG = """trap '' HUP INT TERM TSTP USR1; read -r _; rm -rf -- "$1"; kill -s KILL 0"""
_USAGE_STATUS = 2
_PEER_STATUS = 3
# The rank that fails first can be slower to exit than the ranks that it takes down.
_SETTLE_SECONDS = 2.0
_TERMINATE_SECONDS = 5.0


@dataclass(frozen=True)
class Command:
    """One worker. `env` is added to the parent's environment; an empty value unsets a name."""

    argv: Sequence[str]
    env: Mapping[str, str] = field(default_factory=dict)


class WorkerError(GradwireError):
    """A worker failed. The message is its own, and `status` is the exit status to pass on."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


def launch(
    argv: Sequence[str],
    workers: int,
    *,
    timeout: float | None = None,
    grace: float = _TERMINATE_SECONDS,
    elastic: bool = False,
) -> None:
    """Run `argv` as `workers` ranks that `gradwire.init()` joins into one job on loopback."""
    if workers < 1:
        raise UsageError(f"A job needs at least 1 worker, not {workers}.")
    shared = {
        "WORLD_SIZE": str(workers),
        "LOCAL_WORLD_SIZE": str(workers),
        "OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS") or str(threads_each(workers)),
        # An interface exported for jobs across hosts must not expose this one. Cleared, it leaves
        # the choice to init(), which takes loopback.
        "GLOO_SOCKET_IFNAME": "",
    }
    ranks = [{**shared, "RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(workers)]
    commands = [Command(argv, env) for env in ranks]
    supervise(commands, timeout=timeout, grace=grace, elastic=elastic)


def threads_each(workers: int) -> int:
    """A worker's share of the cores that this process may use."""
    return max(1, len(cores()) // workers)


def supervise(
    commands: Sequence[Command],
    *,
    timeout: float | None = None,
    grace: float = _TERMINATE_SECONDS,
    elastic: bool = False,
) -> None:
    """Run `commands` side by side until all succeed, one fails or `timeout` seconds pass.

    Each finds a fresh path in GRADWIRE_STORE, the file store where `gradwire.init()` meets the
    others. A failure raises WorkerError, and SIGTERM or SIGUSR1 SystemExit, once all have ended.
    After those signals or Ctrl-C they have `grace` seconds to do so.

    `elastic` workers go on without one that fails, and have succeeded once any has.
    """
    scratch = Path(tempfile.mkdtemp(prefix="gradwire-"))
    logs = [scratch / f"stderr-{index}" for index in range(len(commands))]
    workers: list[subprocess.Popen[bytes]] = []
    leader = subprocess.Popen(
        ["/bin/sh", "-c", _WATCHDOG, "gradwire-watchdog", scratch],
        stdin=subprocess.PIPE,
        process_group=0,
    )
    try:
        with _relay_signals(leader.pid):
            for command, log in zip(commands, logs, strict=True):
                workers.append(_start(command, log, scratch / "store", leader.pid))
            if not (elastic and _outlast(workers)):
                _watch(workers, logs, timeout)
            grace = _TERMINATE_SECONDS
        for text in dict.fromkeys(log.read_text(errors="replace") for log in logs):
            sys.stderr.write(text)
    except GradwireError:
        grace = _TERMINATE_SECONDS
        raise
    finally:
        try:
            os.killpg(leader.pid, signal.SIGTERM)
            _wait(lambda: not _running(workers), grace)
        finally:
            leader.communicate()
            for worker in workers:
                worker.kill()  # It may have left the group.
                worker.wait()


def exit_status(main: Callable[[], int]) -> int:
    """Call a program's `main`, and turn the errors that users cause into a message and a status."""
    try:
        return main()
    except WorkerError as error:
        print(error, file=sys.stderr)
        return error.status
    except GradwireError as error:
        print(f"gradwire: error: {error}", file=sys.stderr)
        if isinstance(error, UsageError):
            return _USAGE_STATUS
        return _PEER_STATUS if isinstance(error, PeerError) else 1
    except KeyboardInterrupt:
        print("\ngradwire: interrupted", file=sys.stderr)
        return 128 + signal.SIGINT
    except BrokenPipeError:
        # The reader has gone, as with `| head`. Python would complain again on its last flush.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE


@contextmanager
def watchdog(seconds: float, explain: Callable[[], object]) -> Iterator[None]:
    """Call `explain` and end this process, if the block lasts for over `seconds`.

    A wait inside torch's collectives cannot be interrupted in any other way. The launcher then
    ends the other ranks.
    """

    def give_up() -> None:
        explain()
        os._exit(1)

    timer = threading.Timer(seconds, give_up)
    timer.daemon = True
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


def _start(command: Command, log: Path, store: Path, group: int) -> subprocess.Popen[bytes]:
    env = {**os.environ, "GRADWIRE_STORE": str(store), **command.env}
    env = {name: value for name, value in env.items() if value or name not in command.env}
    with log.open("wb") as stderr:
        try:
            return subprocess.Popen(
                command.argv, env=env, stdin=subprocess.DEVNULL, stderr=stderr, process_group=group
            )
        except OSError as error:
            raise UsageError(f"Cannot start {command.argv[0]}: {error.strerror}.") from error


def _watch(workers: list[subprocess.Popen[bytes]], logs: list[Path], timeout: float | None) -> None:
    def ended() -> bool:
        return None not in [worker.poll() for worker in workers]

    if not _wait(lambda: ended() or any(worker.returncode for worker in workers), timeout):
        late = ", ".join(str(i) for i, worker in enumerate(workers) if worker.returncode is None)
        raise GradwireError(f"Workers still running after {timeout:g} s were stopped: {late}.")
    _wait(lambda: not _running(workers), _SETTLE_SECONDS)
    failed = {i: worker.returncode for i, worker in enumerate(workers) if worker.returncode}
    if not failed:
        return

    def blame(index: int) -> tuple[bool, bool, int]:
        # A worker that reports a peer's failure is a witness. One that is killed has no last words.
        killed = failed[index] < 0 and failed[index] != -signal.SIGABRT
        return failed[index] == _PEER_STATUS, not killed, logs[index].stat().st_mtime_ns

    first = min(failed, key=blame)
    raise _failure(first, failed[first], logs[first].read_text(errors="replace").rstrip())


def _outlast(workers: list[subprocess.Popen[bytes]]) -> bool:
    """Wait until one has succeeded, or none can. Returns whether one has."""

    def decided() -> bool:
        statuses = {worker.poll() for worker in workers}
        return bool({0, _USAGE_STATUS} & statuses) or (any(statuses) and not _running(workers))

    _wait(decided, None)
    _wait(lambda: not _running(workers), _SETTLE_SECONDS)
    return any(worker.returncode == 0 for worker in workers)


def _running(workers: list[subprocess.Popen[bytes]]) -> bool:
    """Whether any worker can still end by itself, which one that is stopped cannot."""

    def stopped(pid: int) -> bool:
        with suppress(AttributeError, ChildProcessError):  # macOS has no waitid before Python 3.13
            return os.waitid(os.P_PID, pid, os.WSTOPPED | os.WNOHANG | os.WNOWAIT) is not None
        return False

    return any(worker.poll() is None and not stopped(worker.pid) for worker in workers)


def _failure(index: int, status: int, stderr: str) -> WorkerError:
    if status > 0:
        return WorkerError(stderr or f"Worker {index} ended with status {status}.", status)
    message = f"Worker {index} was ended by signal {-status} ({signal.strsignal(-status)})."
    if status == -signal.SIGKILL:
        message += " Usual cause: the machine ran out of memory."
    return WorkerError(f"{stderr}\n{message}".lstrip(), 128 - status)


def _wait(done: Callable[[], bool], seconds: float | None) -> bool:
    start = time.monotonic()
    while not done():
        if seconds is not None and time.monotonic() - start > seconds:
            return False
        time.sleep(0.05)
    return True


@contextmanager
def _relay_signals(group: int) -> Iterator[None]:
    """Let SIGTERM and SIGUSR1 unwind the parent, and Ctrl-Z reach workers that do not see it."""

    def terminate(number: int, _: FrameType | None) -> None:
        raise SystemExit(128 + number)

    def suspend(number: int, _: FrameType | None) -> None:
        os.killpg(group, signal.SIGTSTP)
        os.kill(os.getpid(), signal.SIGSTOP)
        with suppress(ProcessLookupError):
            os.killpg(group, signal.SIGCONT)

    previous = {}
    if threading.current_thread() is threading.main_thread():
        for number in (signal.SIGTERM, signal.SIGUSR1):
            previous[number] = signal.signal(number, terminate)
        previous[signal.SIGTSTP] = signal.signal(signal.SIGTSTP, suspend)
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)

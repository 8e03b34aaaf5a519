"""The folder of a run: its lock, its files, and the checkpoint that a command resumes from.

Each file is replaced whole or not at all, except the metrics, which are appended to.
"""

import dataclasses
import errno
import fcntl
import json
import os
import time
import zlib
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor, nn

from gradwire.comm import team
from gradwire.data.source import reading
from gradwire.doctor.reading import run_folder
from gradwire.errors import PeerError, UsageError, escaped
from gradwire.files import replace, writing
from gradwire.subspace.module import Subspace, encode_state
from gradwire.train import checkpoint
from gradwire.train.config import Config
from gradwire.train.metrics import METRICS, VERSION, to_json
from gradwire.world import host_id

CHECKPOINT, MODEL, SUMMARY = "checkpoint.safetensors", "model.safetensors", "summary.json"
SUBSPACE = "subspace.safetensors"
# The checkpoint is written first and removed last, so whatever a kill leaves can be resumed.
_FILES = (SUMMARY, MODEL, SUBSPACE, run_folder.FINDINGS, METRICS, CHECKPOINT)
# The workers of a job that has just been killed take a moment to go.
_LOCK_SECONDS = 5.0
_LOCK = ".lock"


def holds_run(folder: Path) -> bool:
    return any(os.path.lexists(folder / name) for name in _FILES)


def is_finished(folder: Path) -> bool:
    return os.path.lexists(folder / SUMMARY)


def holds_elastic_run(folder: Path) -> bool:
    """Whether an elastic run has begun in `folder` and not finished. It may still be running."""
    with suppress(OSError):
        return (folder / _LOCK).stat().st_size > 0 and not is_finished(folder)
    return False


def read_metrics(folder: Path, start: int = 0) -> bytes:
    with suppress(OSError), (folder / METRICS).open("rb") as file:
        file.seek(start)
        return file.read()
    return b""


def check_usable(folder: Path, *, may_hold_run: bool) -> None:
    """Raise UsageError unless a run can go into `folder`. Nothing is created."""
    if not may_hold_run and holds_run(folder):
        raise UsageError(
            f"{folder} already holds a run. Add --resume to go on with it or --overwrite to "
            "replace it, or choose another --out."
        )
    nearest = next(path for path in (folder, *folder.absolute().parents) if os.path.lexists(path))
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        raise UsageError(f"{nearest} is not a folder that you can write to. Choose another --out.")


class RunFolder:
    """A run's folder, locked for it. The summary is written last, so it marks a finished run.

    An elastic `job` writes its name into the lock file. Its next rank 0 may `take_over` from one
    that is frozen or cut off. That one then finds the lock file replaced, and writes nothing more.
    """

    def __init__(self, path: Path, *, job: str = "", take_over: bool = False) -> None:
        self.path, self._job = path, job
        #: Whether a checkpoint has been written since it was taken.
        self.saved = False
        with writing(path):
            path.mkdir(parents=True, exist_ok=True)
            self._lock = self._open_lock()
            self.was_ours = bool(job) and os.pread(self._lock, 100, 0) == job.encode()
            if take_over and self.was_ours and not self._try_lock():
                (path / _LOCK).unlink()
                os.close(self._lock)
                self._lock = self._open_lock()
        deadline = time.monotonic() + (0.0 if self.was_ours else _LOCK_SECONDS)
        while not self._try_lock():
            if time.monotonic() > deadline:
                os.close(self._lock)
                raise UsageError(f"Another run is using {path}. End it, or choose another --out.")
            time.sleep(0.1)
        with writing(path):
            os.ftruncate(self._lock, os.pwrite(self._lock, job.encode(), 0))
            for left in path.glob(".*.partial") if job else ():
                left.unlink(missing_ok=True)

    @property
    def is_held(self) -> bool:
        with suppress(OSError):
            return os.path.samestat(os.fstat(self._lock), (self.path / _LOCK).stat())
        return False

    def close(self) -> None:
        os.close(self._lock)

    def clear(self) -> None:
        """Remove a run's own files, and no others."""
        with writing(self.path):
            for events in self.path.glob("tensorboard/events.out.tfevents.*"):
                events.unlink()
            for name in _FILES:
                (self.path / name).unlink(missing_ok=True)

    def rewind(self, metrics_bytes: int) -> None:
        """Go back to a checkpoint: the steps after it will be made and logged again."""
        with writing(self.path):
            (self.path / SUMMARY).unlink(missing_ok=True)
            if self.metrics_bytes() > metrics_bytes:
                os.truncate(self.path / METRICS, metrics_bytes)

    def metrics(self) -> bytes:
        return read_metrics(self.path)

    def replace_metrics(self, content: bytes) -> None:
        """Go back to these metrics, which another host may have written."""
        self.rewind(len(content))
        if self.metrics() != content:
            self._write(METRICS, content)

    def metrics_bytes(self) -> int:
        """The length of the metrics, once they are on disk."""
        with (
            writing(self.path / METRICS),
            suppress(FileNotFoundError),
            (self.path / METRICS).open("rb") as file,
        ):
            os.fsync(file.fileno())
            return os.fstat(file.fileno()).st_size
        return 0

    def live_record(self) -> run_folder.LiveRecord:
        with reading(self.path):
            return run_folder.read(self.path)

    def save_live_record(self, record: run_folder.LiveRecord) -> None:
        self._write(run_folder.FINDINGS, record.encode())

    def save_checkpoint(self, content: bytes) -> None:
        self._write(CHECKPOINT, content)
        self.saved = True

    def save_model(self, model: nn.Module, description: Mapping[str, Any]) -> None:
        """Write the weights. Each value of `description` becomes JSON in the file's metadata."""
        if isinstance(model, Subspace):
            self._write(SUBSPACE, encode_state(model.state_dict()))
        state = model.export() if isinstance(model, Subspace) else model.state_dict()
        tensors = {name: value for name, value in state.items() if isinstance(value, Tensor)}
        metadata = {k: json.dumps(v) for k, v in {"version": VERSION, **description}.items()}
        self._write(MODEL, safetensors.torch.save(checkpoint.separate(tensors), metadata))

    def save_summary(self, summary: Mapping[str, Any]) -> None:
        self._write(SUMMARY, to_json(summary, indent=2).encode())

    def _open_lock(self) -> int:
        return os.open(self.path / _LOCK, os.O_RDWR | os.O_CREAT, 0o666)

    def _try_lock(self) -> bool:
        # Unlike flock, this lock is not inherited, so no loader process can keep it alive.
        try:
            fcntl.lockf(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            # Some network file systems have no locks.
            return error.errno not in (errno.EACCES, errno.EAGAIN)
        return True

    def _write(self, name: str, content: bytes) -> None:
        if self._job and not self.is_held:
            raise PeerError(f"Another rank has taken over {escaped(self.path)}.")
        advice = "\nMake room, or copy the folder elsewhere."
        if (self.path / CHECKPOINT).exists():
            advice += " The last checkpoint is intact: go on from it with --resume."
        with writing(self.path / name, advice):
            replace(self.path / name, content, locked=not self._job)


def torchrun_agent() -> int | None:
    """A number for the torchrun process that started this rank, and would start it again."""
    if "TORCHELASTIC_RESTART_COUNT" not in os.environ:
        return None
    # Its files lie under a folder with a random name, as .../attempt_0/0/error.json.
    errors = os.environ.get("TORCHELASTIC_ERROR_FILE", "")
    own = errors.rpartition("/attempt_")[0] or os.getppid()
    return zlib.crc32(f"{host_id()} {own}".encode())


def find_checkpoint(
    config: Config, rank: int, agents: list[int | None]
) -> checkpoint.Checkpoint | None:
    """The checkpoint to resume, for all ranks. This is a collective call.

    Only rank 0 looks at the folder, so hosts need not share one.
    """
    content, found = b"", None
    with team.together():
        if rank == 0 and config.out is not None:
            content, found = _checkpoint_to_resume(config, config.out, agents)
    content = team.from_first(content)
    return found or (checkpoint.decode(content, "Rank 0's checkpoint") if content else None)


def find_own_checkpoint(config: Config) -> checkpoint.Checkpoint | None:
    """This rank's checkpoint for an elastic run, which resumes an unfinished one unasked."""
    if (folder := config.out) is None:
        return None
    if not config.overwrite and holds_elastic_run(folder):
        if not os.path.lexists(folder / CHECKPOINT):
            return None
        config = dataclasses.replace(config, resume=True)
    return _checkpoint_to_resume(config, folder, [])[1]


def saved_step(folder: Path) -> int:
    """The step of the folder's checkpoint, or -1."""
    with reading(path := folder / CHECKPOINT):
        found = checkpoint.decode(path.read_bytes(), path) if path.exists() else None
    return int(found.run["place"]["step"]) if found else -1


def _checkpoint_to_resume(
    config: Config, folder: Path, agents: list[int | None]
) -> tuple[bytes, checkpoint.Checkpoint | None]:
    """Its bytes and its content, if there is one. Raises if the run may not use the folder."""
    path, known = folder / CHECKPOINT, set(agents) - {None}
    if (config.resume or known) and os.path.lexists(path):
        try:
            with reading(path):
                content = path.read_bytes()
            found = checkpoint.decode(content, path)
        except UsageError:
            if config.resume:
                raise
        else:
            # A restart by torchrun goes on with its own run, and with no other.
            if config.resume or not known.isdisjoint(found.run["agents"]):
                check_usable(folder, may_hold_run=True)
                return content, found
    if config.resume and holds_run(folder):
        raise UsageError(f"The run in {folder} has no checkpoint to resume. Choose another --out.")
    check_usable(folder, may_hold_run=config.overwrite)
    return b"", None

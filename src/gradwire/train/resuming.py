"""Finds the checkpoint that a command should go on from, and gives it to all ranks."""

import os
import zlib
from dataclasses import replace
from pathlib import Path

from gradwire.comm import team
from gradwire.data.source import reading
from gradwire.errors import UsageError
from gradwire.train import checkpoint, output
from gradwire.train.config import Config
from gradwire.world import host_id


def agent() -> int | None:
    """A number for the torchrun process that started this rank, and would start it again."""
    if "TORCHELASTIC_RESTART_COUNT" not in os.environ:
        return None
    # Its files lie under a folder with a random name, as .../attempt_0/0/error.json.
    errors = os.environ.get("TORCHELASTIC_ERROR_FILE", "")
    own = errors.rpartition("/attempt_")[0] or os.getppid()
    return zlib.crc32(f"{host_id()} {own}".encode())


def find(config: Config, rank: int, agents: list[int | None]) -> checkpoint.Checkpoint | None:
    """Only rank 0 looks at the folder, so hosts need not share one. This is a collective call."""
    content, found = b"", None
    with team.together():
        if rank == 0 and config.out is not None:
            content, found = _read(config, config.out, agents)
    content = team.from_first(content)
    return found or (checkpoint.decode(content, "Rank 0's checkpoint") if content else None)


def find_own(config: Config) -> checkpoint.Checkpoint | None:
    """For an elastic run, which goes on by itself from one that it has not finished."""
    if (folder := config.out) is None:
        return None
    if not config.overwrite and output.holds_elastic_run(folder):
        if not os.path.lexists(folder / output.CHECKPOINT):
            return None
        config = replace(config, resume=True)
    return _read(config, folder, [])[1]


def saved_step(folder: Path) -> int:
    """That of the folder's checkpoint, or -1."""
    with reading(path := folder / output.CHECKPOINT):
        found = checkpoint.decode(path.read_bytes(), path) if path.exists() else None
    return int(found.run["place"]["step"]) if found else -1


def _read(
    config: Config, folder: Path, agents: list[int | None]
) -> tuple[bytes, checkpoint.Checkpoint | None]:
    path, known = folder / output.CHECKPOINT, set(agents) - {None}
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
                output.check_usable(folder, may_hold_run=True)
                return content, found
    if config.resume and output.holds_run(folder):
        raise UsageError(f"The run in {folder} has no checkpoint to resume. Choose another --out.")
    output.check_usable(folder, may_hold_run=config.overwrite)
    return b"", None

"""Writing a file so that a kill or a power cut leaves the old one or the new one."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from gradwire.errors import GradwireError, escaped


@contextmanager
def writing(
    path: Path, advice: str = "", kind: type[GradwireError] = GradwireError
) -> Iterator[None]:
    """Turn the system's refusal into an error of ours."""
    try:
        yield
    except OSError as error:
        raise kind(f"Cannot write {escaped(path)}: {error.strerror or error}.{advice}") from error


def replace(path: Path, content: bytes, *, locked: bool = False) -> None:
    """Replace the file whole or not at all.

    A writer that has the folder `locked` uses one temporary name, so that it overwrites what a
    kill has left. Others may be several, as when every rank saves to one path.
    """
    partial = path.parent / f".{path.name}{'' if locked else '.' + secrets.token_hex(4)}.partial"
    with partial.open("wb") as file:
        try:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    _sync(path.parent)


def point(path: Path, target: str) -> None:
    """Make `path` a symbolic link to a folder beside it, in one step."""
    _sync(path.parent / target)
    partial = path.parent / f".{path.name}.partial"
    partial.unlink(missing_ok=True)
    partial.symlink_to(target, target_is_directory=True)
    partial.replace(path)
    _sync(path.parent)


def _sync(path: Path) -> None:
    """A new name outlasts a power cut only once its folder is on disk too."""
    with suppress(OSError):
        folder = os.open(path, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def write(path: Path, content: bytes) -> None:
    with writing(path):
        replace(path, content)

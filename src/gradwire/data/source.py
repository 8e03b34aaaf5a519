"""A file's bytes, read at any offset from any process, with nothing kept in memory.

Reads name their offset, so forked loaders can share a descriptor. Files are not mapped, because
mapped pages count against a process's memory. Whatever cannot be read at random, such as gzip, is
first unpacked into a temporary file that has no name and so vanishes with the process.
"""

import gzip
import os
import tempfile
import weakref
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from gradwire import inputs
from gradwire.errors import UsageError, escaped

BLOCK = 1 << 20
#: Deflate cannot shrink anything by more than this factor.
MAX_DEFLATE_RATIO = 1032

Unpack = Callable[[], Iterable[bytes]]


def damaged(name: object, offset: int, problem: str, *, unpacked: bool = False) -> UsageError:
    where = f"offset {offset}" + (" (unpacked)" if unpacked else "")
    return UsageError(f"{escaped(name)}, {where}: {problem}.\nDownload or write the file again.")


@contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UsageError(f"Cannot read {escaped(path)}: {error.strerror or error}.") from error


def refuse_stand_in(path: Path, content: bytes | None = None) -> None:
    """Raise if a file, whose `content` may be at hand, is a Git LFS pointer or an HTML page."""
    if problem := inputs.stand_in(_stored_head(path) if content is None else content):
        raise UsageError(f"{escaped(path)} {problem}")


def is_gzip(path: Path) -> bool:
    return _stored_head(path).startswith(b"\x1f\x8b")


def _stored_head(path: Path) -> bytes:
    with reading(path), path.open("rb") as file:
        return file.read(inputs.HEAD_BYTES)


def stream(path: Path, limit: int | None = None) -> Iterator[bytes]:
    """The first `limit` bytes of a file, or all, unpacked if it is gzipped whatever its name."""
    offset = 0
    with reading(path), gzip.open(path) if is_gzip(path) else path.open("rb") as file:
        try:
            while block := file.read1(BLOCK if limit is None else min(BLOCK, limit - offset)):
                offset += len(block)
                yield block
        except EOFError as error:
            raise damaged(path, offset, "the gzip stream is cut short", unpacked=True) from error
        except (gzip.BadGzipFile, zlib.error) as error:
            problem = f"the gzip stream is corrupt ({error})"
            raise damaged(path, offset, problem, unpacked=True) from error


def head(path: Path, count: int) -> bytes:
    refuse_stand_in(path)
    return b"".join(stream(path, count))


class ByteSource:
    """The bytes of `path`, or those that `unpack` makes of it."""

    def __init__(self, path: Path, unpack: Unpack | None = None) -> None:
        refuse_stand_in(path)
        self.path, self._unpack = path, unpack
        if unpack is None:
            with reading(path):
                self._descriptor = os.open(path, os.O_RDONLY)
        else:
            self._descriptor = _spool(path, unpack())
        weakref.finalize(self, os.close, self._descriptor)
        self.size = os.fstat(self._descriptor).st_size

    @staticmethod
    def of(path: Path, limit: int | None = None) -> "ByteSource":
        """A file that may be gzipped, in which case at most `limit` bytes are unpacked."""
        return ByteSource(path, partial(stream, path, limit) if is_gzip(path) else None)

    def read(self, offset: int, count: int) -> bytes:
        """Exactly `count` bytes."""
        try:
            data = os.pread(self._descriptor, count, offset)
        except OSError as error:
            raise self.damaged(offset, f"it cannot be read ({error.strerror})") from error
        if len(data) == count:
            return data
        if not data:
            raise self.damaged(offset, f"the file ends {count} bytes too soon")
        return data + self.read(offset + len(data), count - len(data))

    def blocks(self) -> Iterator[bytes]:
        return (self.read(at, min(BLOCK, self.size - at)) for at in range(0, self.size, BLOCK))

    def damaged(self, offset: int, problem: str) -> UsageError:
        return damaged(self.path, offset, problem, unpacked=self._unpack is not None)

    def __reduce__(self) -> tuple[Any, ...]:
        return ByteSource, (self.path.absolute(), self._unpack)


def _spool(path: Path, blocks: Iterable[bytes]) -> int:
    try:
        with tempfile.TemporaryFile() as file:
            file.writelines(blocks)
            file.flush()
            return os.dup(file.fileno())
    except OSError as error:
        raise UsageError(
            f"Cannot unpack {path} into {tempfile.gettempdir()}: {error.strerror}.\n"
            "Set TMPDIR to a folder with more room, or store the data uncompressed."
        ) from error

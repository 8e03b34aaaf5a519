"""One IDX file, the format of MNIST.

A file holds two zero bytes, a type code, the number of dimensions, a big-endian 32-bit size for
each dimension, and then the values, big-endian too.
"""

import gzip
import io
import math
import struct
import zlib
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gradwire.errors import UsageError

_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_MAX_DIMENSIONS = 8
# Deflate cannot shrink anything by more than this factor.
_MAX_GZIP_RATIO = 1032
_CHUNK = 1 << 20


def read_idx(path: Path) -> NDArray[Any]:
    """Read an IDX file, gzipped or not whatever its name, or raise UsageError."""
    try:
        with path.open("rb") as file:
            size = path.stat().st_size
            if file.peek(2)[:2] != b"\x1f\x8b":
                return _Reader(path, file, size, packed=False).array()
            with gzip.GzipFile(fileobj=file) as unpacked:
                return _Reader(path, unpacked, size, packed=True).array()
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from error


class _Reader:
    def __init__(self, path: Path, stream: io.BufferedIOBase, size: int, *, packed: bool) -> None:
        self._path = path
        self._stream = stream
        self._size = size
        self._packed = packed
        self._offset = 0

    def array(self) -> NDArray[Any]:
        magic = self._exactly(4, "the header")
        zero, code, dimensions = struct.unpack(">HBB", magic)
        if zero or code not in _TYPES or not 0 < dimensions <= _MAX_DIMENSIONS:
            raise self._error(0, f"it starts with {magic.hex(' ')}, which is not an IDX header")
        shape = struct.unpack(f">{dimensions}I", self._exactly(4 * dimensions, "the header"))
        dtype = np.dtype(_TYPES[code])
        claim = f"{' x '.join(map(str, shape))} values"
        length = math.prod(shape) * dtype.itemsize
        if length == 0:
            raise self._error(4, f"its header claims {claim}, so it is empty")
        if self._packed and length > self._size * _MAX_GZIP_RATIO:
            raise self._error(4, f"its header claims {claim}, too many for {self._size} bytes")
        if not self._packed and self._offset + length > self._size:
            raise self._error(self._size, f"the file ends, but its header claims {claim}")
        values = self._exactly(length, f"the {claim} that its header claims")
        # Reading on to the end also makes gzip verify its checksum.
        if self._some(1):
            raise self._error(self._offset - 1, f"data follows the {claim} that its header claims")
        return (
            np.frombuffer(values, dtype).reshape(shape).astype(dtype.newbyteorder("="), copy=False)
        )

    def _exactly(self, count: int, what: str) -> bytearray:
        # Memory grows with the bytes that are there, not with the header's claim.
        data = bytearray()
        while len(data) < count:
            if not (chunk := self._some(min(count - len(data), _CHUNK))):
                raise self._error(self._offset, f"the file ends within {what}")
            data += chunk
        return data

    def _some(self, count: int) -> bytes:
        try:
            chunk = self._stream.read1(count)
        except EOFError as error:
            raise self._error(self._offset, "the gzip stream is cut short") from error
        except (gzip.BadGzipFile, zlib.error) as error:
            raise self._error(self._offset, f"the gzip stream is corrupt ({error})") from error
        self._offset += len(chunk)
        return chunk

    def _error(self, offset: int, problem: str) -> UsageError:
        where = f"offset {offset}" + (" (unpacked)" if self._packed else "")
        return UsageError(f"{self._path}, {where}: {problem}.\nDownload or write the file again.")

"""NumPy's `.npz`: a zip archive of arrays. Pickled objects in it are never loaded."""

import math
import struct
import tokenize
import zipfile
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
from numpy.lib import format as npy

from gradwire.data import arrays
from gradwire.data.images import ImageSet
from gradwire.data.source import BLOCK, MAX_DEFLATE_RATIO, ByteSource, damaged, reading
from gradwire.errors import UsageError

MAGIC = b"PK\x03\x04"
# What zipfile and NumPy's parser of headers raise on damaged bytes.
_DAMAGE = (
    *(zipfile.BadZipFile, zlib.error, EOFError, OSError, NotImplementedError, RuntimeError),
    *(ValueError, SyntaxError, TypeError, tokenize.TokenError, struct.error),
)


def find(path: Path) -> dict[str, Callable[[], ImageSet]]:
    with reading(path):
        size = path.stat().st_size
    try:
        with zipfile.ZipFile(path) as archive:
            members = {i.filename[:-4]: i for i in archive.infolist() if i.filename[-4:] == ".npy"}
            others = len(archive.infolist()) - len(members)
    except _DAMAGE as error:
        raise damaged(path, size, f"the archive ends without a sound index ({error})") from error
    if others and not members:
        raise UsageError(f"{path} is an archive. Unpack it, and name the folder.")

    def read(images: str, labels: str) -> ImageSet:
        pixels = arrays.ArrayPixels(_open(path, members[images]), f"{images} in {path}")
        return arrays.image_set(str(path), pixels, arrays.whole(_open(path, members[labels])))

    return arrays.pair_up(path, members, read)


def _open(path: Path, member: zipfile.ZipInfo) -> arrays.Stored:
    name, at = member.filename, member.header_offset
    try:
        with zipfile.ZipFile(path) as archive, archive.open(name) as file:
            old = npy.read_magic(file) == (1, 0)
            header = npy.read_array_header_1_0 if old else npy.read_array_header_2_0
            (shape, fortran, dtype), start = header(file), file.tell()
    except _DAMAGE as error:
        raise damaged(path, at, f"the header of {name} is corrupt ({error})") from error
    if dtype.hasobject:
        raise UsageError(
            f"{name} in {path} holds pickled objects, which can run code. "
            "Save an array of numbers, or put images of mixed sizes in class folders."
        )
    room = min(member.file_size, path.stat().st_size * MAX_DEFLATE_RATIO)
    if min(shape, default=0) < 1 or not 0 < math.prod(shape) * dtype.itemsize <= room - start:
        raise damaged(path, at, f"{name} claims {dtype} of shape {shape}, in {room} bytes")
    if fortran and len(shape) > 1:
        reorder = partial(_reordered, path, member, start, shape, dtype.str)
        return arrays.Stored(ByteSource(path, reorder), 0, shape, dtype)
    if member.compress_type != zipfile.ZIP_STORED:
        return arrays.Stored(
            ByteSource(path, partial(_unpacked, path, member)), start, shape, dtype
        )
    # Reading it through once is what verifies its checksum.
    for _ in _unpacked(path, member):
        pass
    source = ByteSource(path)
    local_header = 30 + sum(struct.unpack("<HH", source.read(at + 26, 4)))
    return arrays.Stored(source, at + local_header + start, shape, dtype)


def _unpacked(path: Path, member: zipfile.ZipInfo) -> Iterator[bytes]:
    try:
        with zipfile.ZipFile(path) as archive, archive.open(member.filename) as file:
            while block := file.read(BLOCK):
                yield block
    except _DAMAGE as error:
        problem = f"{member.filename}, which starts there, is corrupt ({error})"
        raise damaged(path, member.header_offset, problem) from error


def _reordered(
    path: Path, member: zipfile.ZipInfo, start: int, shape: tuple[int, ...], dtype: str
) -> Iterator[bytes]:
    values = np.frombuffer(b"".join(_unpacked(path, member)), dtype, math.prod(shape), start)
    return (row.tobytes() for row in values.reshape(shape, order="F"))

"""HDF5 files, through h5py."""

import math
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gradwire.data import arrays
from gradwire.data.decoding import decode
from gradwire.data.images import Image, ImageSet, Pixels
from gradwire.data.source import ByteSource, damaged
from gradwire.errors import UsageError, escaped, need

MAGIC = b"\x89HDF\r\n\x1a\n"
# One image costs reading every chunk that it touches. Past this many images' worth, a copy pays.
_MOST_ROWS_A_CHUNK = 4
_DAMAGE = (OSError, KeyError, RuntimeError, ValueError, TypeError, OverflowError)


def find(path: Path) -> dict[str, Callable[[], ImageSet]]:
    h5py = _h5py()
    keys: list[str] = []
    with _guarded(path), _file(path) as file:
        file.visit_links(keys.append)
        # Every link is looked at before any is followed, since one may lead through another.
        for key in keys:
            if isinstance(link := file.get(key, getlink=True), h5py.ExternalLink):
                raise _outside(path, f"{key} is a link to {link.filename}")
        keys = [key for key in keys if isinstance(file.get(key), h5py.Dataset)]
        for key in keys:
            if others := _other_files(file[key]):
                raise _outside(path, f"the data of {key} is stored in {others[0]}")
    return arrays.pair_up(path, keys, partial(_read, path))


class _Array:
    """A data set in a file. Each process opens the file anew: a handle does not survive a fork."""

    def __init__(self, path: Path, key: str) -> None:
        self.path, self.key = path.absolute(), key
        self._opened: tuple[int, Any] | None = None
        with _guarded(path), _file(path) as file:
            data = file[key]
            self.shape: tuple[int, ...] = tuple(data.shape or ())
            self.dtype: np.dtype[Any] = data.dtype
            self.chunks: tuple[int, ...] | None = data.chunks
            self.offset: int | None = data.id.get_offset()
            if not self.shape or not (data.is_virtual or _is_written(data)):
                problem = f"{key} claims the shape {self.shape}, but not all of that is stored"
                raise damaged(path, _h5py().h5o.get_info(data.id).addr, problem)

    def rows(self, start: int, stop: int) -> NDArray[Any]:
        try:
            if self._opened is None or self._opened[0] != os.getpid():
                self._opened = os.getpid(), _file(self.path)[self.key]
            return np.asarray(self._opened[1][start:stop])
        except _DAMAGE as error:
            problem = f"{self.key} cannot be read from row {start} ({error})"
            raise damaged(self.path, self._place(start), problem) from error

    def close(self) -> None:
        self._opened = None

    def _place(self, row: int) -> int:
        if self._opened is None or self.chunks is None:
            return self.offset or 0
        corner = (row - row % self.chunks[0], *[0] * (len(self.shape) - 1))
        with _guarded(self.path):
            return int(self._opened[1].id.get_chunk_info_by_coord(corner).byte_offset or 0)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_opened": None}


class _Encoded:
    """A JPEG or PNG in each row."""

    def __init__(self, array: _Array) -> None:
        self._array = array

    def __len__(self) -> int:
        return self._array.shape[0]

    def __getitem__(self, index: int) -> Image:
        name = f"{self._array.path}, row {index} of {self._array.key}"
        return decode(bytes(self._array.rows(index, index + 1)[0]), name, partial(damaged, name))


def _read(path: Path, images_key: str, labels_key: str) -> ImageSet:
    images, labels = _Array(path, images_key), arrays.whole(_Array(path, labels_key))
    pixels: Pixels
    if images.dtype.hasobject and len(images.shape) == 1:
        pixels = _Encoded(images)
    else:
        pixels = arrays.ArrayPixels(_quickest(images), f"{images_key} in {path}")
    images.close()
    return arrays.image_set(
        str(path), pixels, labels.astype("S") if labels.dtype == "O" else labels
    )


def _quickest(array: _Array) -> arrays.Array:
    if array.dtype.kind not in "biuf":
        return array
    if array.offset is not None:
        return arrays.Stored(ByteSource(array.path), array.offset, array.shape, array.dtype)
    if array.chunks is not None and array.chunks[0] > _MOST_ROWS_A_CHUNK:
        copy = ByteSource(array.path, partial(_in_order, array, array.chunks[0]))
        return arrays.Stored(copy, 0, array.shape, array.dtype)
    return array


def _in_order(array: _Array, rows: int) -> Iterator[bytes]:
    return (block.tobytes() for block in arrays.blocks(array, rows))


def _other_files(data: Any) -> list[str]:
    """The files that a data set's external storage or virtual layout would read."""
    if data.is_virtual:
        return [part.file_name for part in data.virtual_sources() if part.file_name != "."]
    return [name for name, _, _ in data.external or ()]


def _outside(path: Path, problem: str) -> UsageError:
    return UsageError(
        f"{escaped(path)}: {escaped(problem)}. A data file may not make gradwire read other files."
        "\nCopy the arrays themselves into one HDF5 file."
    )


def _is_written(data: Any) -> bool:
    """HDF5 reads what was never written as zeros, whatever size the header claims."""
    if data.chunks is None:
        return bool(data.id.get_storage_size() >= data.size > 0)
    chunks = math.prod(-(-size // step) for size, step in zip(data.shape, data.chunks, strict=True))
    return bool(data.id.get_num_chunks() >= chunks > 0)


def _h5py() -> Any:
    return need("h5py", "hdf5", "Reading HDF5")


def _file(path: Path) -> Any:
    return _h5py().File(path, "r")


@contextmanager
def _guarded(path: Path) -> Iterator[None]:
    try:
        yield
    except UsageError:
        raise
    except _DAMAGE as error:
        if isinstance(error, PermissionError | BlockingIOError):
            raise UsageError(f"Cannot read {path}: {error}.") from error
        offset = path.stat().st_size if "truncated" in str(error) else 0
        raise damaged(path, offset, f"HDF5 cannot read its structure ({error})") from error

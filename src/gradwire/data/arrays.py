"""Images that are stored as the rows of one array, in any usual layout and type."""

import math
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from gradwire.data import labels as labelling
from gradwire.data import names
from gradwire.data.images import Chain, Image, ImageSet, Pixels
from gradwire.data.source import BLOCK, ByteSource
from gradwire.errors import UsageError

_CHANNELS = (1, 3, 4)
_ROLES = {
    "image": ("images", "image", "imgs", "img", "x", "data", "features", "inputs"),
    "label": ("labels", "label", "y", "targets", "target"),
}
# The usual ranges of pixel values, narrowest first.
_SPANS = ((0.0, 1.0), (0.0, 255.0), (-1.0, 1.0))


class Array(Protocol):
    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> np.dtype[Any]: ...

    def rows(self, start: int, stop: int) -> NDArray[Any]: ...


class Stored:
    """An array in C order, at `offset` of `source`."""

    def __init__(
        self, source: ByteSource, offset: int, shape: tuple[int, ...], dtype: np.dtype[Any]
    ) -> None:
        self.source, self.offset, self.shape, self.dtype = source, offset, shape, dtype
        self._row_bytes = math.prod(shape[1:]) * dtype.itemsize

    def rows(self, start: int, stop: int) -> NDArray[Any]:
        row = self._row_bytes
        data = self.source.read(self.offset + start * row, (stop - start) * row)
        return np.frombuffer(data, self.dtype).reshape(stop - start, *self.shape[1:])


def whole(array: Array) -> NDArray[Any]:
    return array.rows(0, array.shape[0])


def blocks(array: Array, multiple: int = 1) -> Iterator[NDArray[Any]]:
    """All rows, about a megabyte at a time, in runs that are multiples of `multiple`."""
    row = max(1, math.prod(array.shape[1:]) * array.dtype.itemsize)
    step = max(1, BLOCK // row // multiple) * multiple
    count = array.shape[0]
    return (array.rows(at, min(at + step, count)) for at in range(0, count, step))


class ArrayPixels:
    """`span` is the range of stored values that becomes 0 to 255. Alpha is left out."""

    def __init__(self, array: Array, origin: object) -> None:
        self._array = array
        shape = array.shape[1:]
        if len(shape) == 1:
            shape = _unflatten(shape[0])
        elif len(shape) == 2:
            shape = (1, *shape)
        self._shape = shape
        self._channels_last = len(array.shape) == 4 and shape[2] in _CHANNELS
        known = len(shape) == 3 and (self._channels_last or shape[0] in _CHANNELS)
        if not known or 0 in array.shape or array.dtype.kind not in "biuf":
            raise UsageError(
                f"{origin} holds {array.dtype} of shape {array.shape}, not images. Write numbers "
                "of shape (N, H, W), or (N, H, W, C) or (N, C, H, W) with 1, 3 or 4 channels."
            )
        self.span = None if array.dtype == np.uint8 else _span(array, origin)

    def __len__(self) -> int:
        return self._array.shape[0]

    def __getitem__(self, index: int) -> Image:
        image = self._array.rows(index, index + 1).reshape(self._shape)
        if self._channels_last:
            image = image.transpose(2, 0, 1)
        if self.span is not None:
            low, high = self.span
            scaled = (image.astype(np.float64) - low) * (255 / (high - low))
            image = scaled.round().clip(0, 255).astype(np.uint8)
        return image[:3]


def share_span(sets: Iterable[ImageSet]) -> None:
    """Give a stored value one meaning in all splits and shards: that of the first array."""
    arrays = [array for each in sets for array in _arrays_in(each.pixels) if array.span]
    for array in arrays[1:]:
        # Two usual ranges that differ are two conventions, and each array keeps its own.
        if array.span not in _SPANS or arrays[0].span not in _SPANS:
            array.span = arrays[0].span


def image_set(
    origin: str, pixels: Pixels, labels: NDArray[Any], place: Callable[[int], str] | None = None
) -> ImageSet:
    labels, classes = labelling.from_array(labels, origin, place)
    if len(labels) != len(pixels):
        raise UsageError(
            f"{origin} has {len(pixels)} images, but {len(labels)} labels. Give each image one."
        )
    return ImageSet(origin=origin, pixels=pixels, labels=labels, names=classes)


def pair_up(
    origin: object, keys: Iterable[str], read: Callable[[str, str], ImageSet]
) -> dict[str, Callable[[], ImageSet]]:
    """For each split among an archive's arrays, `read` with the keys of images and labels."""
    keys = list(keys)
    parsed = {key: names.parse(key) for key in keys}
    openers: dict[str, Callable[[], ImageSet]] = {}
    for split in dict.fromkeys(split for _, split in parsed.values()):
        last = {rest[-1]: key for key, (rest, its) in parsed.items() if its == split and rest}
        image, label = (next((last[w] for w in ws if w in last), None) for ws in _ROLES.values())
        if image and label:
            openers[split] = partial(read, image, label)
    if not openers and sorted(keys) == ["arr_0", "arr_1"]:
        openers[""] = partial(read, "arr_0", "arr_1")
    if not openers:
        raise UsageError(
            f"{origin} holds {', '.join(keys[:8]) or 'no arrays'}. "
            "Name its two arrays `images` and `labels`."
        )
    return openers


def is_unencoded(pixels: Pixels) -> bool:
    return bool(_arrays_in(pixels))


def _arrays_in(pixels: Pixels) -> list[ArrayPixels]:
    parts = pixels.parts if isinstance(pixels, Chain) else [pixels]
    return [part for part in parts if isinstance(part, ArrayPixels)]


def _unflatten(length: int) -> tuple[int, ...]:
    """A square image as MNIST's and CIFAR's flat copies hold it, or else one row of pixels."""
    for channels in (1, 3):
        side = math.isqrt(length // channels)
        if channels * side * side == length:
            return channels, side, side
    return 1, 1, length


def _span(array: Array, origin: object) -> tuple[float, float]:
    low, high, done = math.inf, -math.inf, 0
    for block in blocks(array):
        if not (finite := np.isfinite(block.reshape(len(block), -1)).all(1)).all():
            raise UsageError(
                f"{origin}: image {done + int(finite.argmin())} holds NaN or infinity. Remove it."
            )
        low, high = min(low, float(block.min())), max(high, float(block.max()))
        done += len(block)
    # Real numbers of a few units, such as standardised pixels, would not survive rounding.
    spans = [s for s in _SPANS if s[1] == 1 or high > 32 or array.dtype.kind != "f"]
    return next((s for s in spans if s[0] <= low and high <= s[1]), (low, max(high, low + 1e-9)))

"""From stored images to a model's input: one shape, normalised, cropped and flipped."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import PIL.Image
from numpy.typing import NDArray

from gradwire.data.images import Image
from gradwire.models.parts import Shape

#: Images of one size stay as they are up to this side. Others are scaled to at most the next.
_KEPT_SIDE, _SCALED_SIDE = 256, 224
#: A crop moves the image by up to this share of its side.
_SHIFT = 1 / 8
#: In photographs, neighbouring pixels correlate at 0.8 or more.
_LEAST_SMOOTHNESS = 0.6
#: How far above chance the classes' lopsidedness may be, and its largest share of their contrast.
_MOST_ASYMMETRY, _MOST_ASYMMETRIC_SHARE = 2.0, 0.1
_THUMBNAIL = 8
#: Of a strip, only this many times the length that is needed is scaled.
_MOST_SLACK = 8


def common_shape(shapes: Sequence[tuple[int, ...]], side: int | None) -> Shape:
    channels = max(shape[0] for shape in shapes)
    (height, width), count = Counter(shape[1:] for shape in shapes).most_common(1)[0]
    if side is None and 2 * count > len(shapes) and height * width <= _KEPT_SIDE**2:
        return channels, height, width
    side = side or min(_SCALED_SIDE, int(np.median([min(shape[1:]) for shape in shapes])))
    return channels, side, side


def fit(
    image: Image, shape: Shape, augment: str = "none", dice: Sequence[float] = (0.5, 0.5, 1.0)
) -> Image:
    """Scale `image` to cover `shape` and cut that out. `dice`, from 0 to 1, augment it."""
    channels, height, width = shape
    if len(image) != channels:
        image = image.repeat(3, 0) if channels == 3 else image.mean(0, keepdims=True).astype("u1")
    if (scale := max(height / image.shape[1], width / image.shape[2])) != 1:
        image = _middle(image, *(math.ceil(_MOST_SLACK * side / scale) for side in shape[1:]))
        rows, columns = (round(side * scale) for side in image.shape[1:])
        image = _resized(image, rows, columns)
    for axis, side, throw in ((1, height, dice[0]), (2, width, dice[1])):
        slack, shift = image.shape[axis] - side, round(side * _SHIFT)
        start = int(throw * (slack + 2 * shift + 1)) - shift if "crop" in augment else slack // 2
        if start or slack:
            # Past the edge, the last row or column repeats.
            image = image.take(np.arange(start, start + side), axis, mode="clip")
    return image[:, :, ::-1] if "flip" in augment and dice[2] < 0.5 else image


def _middle(image: Image, height: int, width: int) -> Image:
    """At most that much of `image`. Scaling all of a thin strip would take gigabytes."""
    top, left = max(0, image.shape[1] - height) // 2, max(0, image.shape[2] - width) // 2
    return image[:, top : top + height, left : left + width]


def _resized(image: Image, height: int, width: int) -> Image:
    picture = PIL.Image.fromarray(image[0] if len(image) == 1 else image.transpose(1, 2, 0))
    scaled = np.asarray(picture.resize((width, height), PIL.Image.Resampling.BILINEAR))
    return scaled.reshape(height, width, -1).transpose(2, 0, 1)


@dataclass(frozen=True)
class Survey:
    """Each channel's mean and deviation on the scale of 0 to 255, and the augmentation to use."""

    mean: list[float]
    std: list[float]
    augment: str


def survey(images: Iterable[Image], shape: Shape, classes: NDArray[np.int64]) -> Survey:
    """Look at some images of `shape`, whose `classes` are given in the same order.

    Crops suit colour photographs, but not centred figures, where grey is usual, or noise-like
    patterns. Flips also need classes that do not tell left from right, as digits do.
    """
    # Counting is exact, so every rank gets the same figures.
    counts, steps, thumbnails = np.zeros((shape[0], 256), np.int64), 0, []
    for image in images:
        counts += [np.bincount(channel.ravel(), minlength=256) for channel in image]
        if shape[0] == 3:
            steps += int(np.square(np.diff(image.astype(np.int32))).sum(dtype=np.int64))
            thumbnails.append(_resized(image, _THUMBNAIL, _THUMBNAIL))
    shares, levels = counts / counts.sum(1, keepdims=True), np.arange(256)
    mean = (shares * levels).sum(1)
    variance = (shares * (levels - mean[:, None]) ** 2).sum(1)
    augment = "none"
    if thumbnails and min(shape[1:]) >= 2 * _THUMBNAIL and variance.any():
        smoothness = 1 - steps / counts.sum() / (2 * variance.mean())
        if smoothness >= _LEAST_SMOOTHNESS:
            augment = "crop" if _is_lopsided(np.array(thumbnails, float), classes) else "crop-flip"
    # A constant channel must not divide by zero.
    return Survey(mean.tolist(), [value or 1.0 for value in np.sqrt(variance).tolist()], augment)


def _is_lopsided(thumbnails: NDArray[np.float64], classes: NDArray[np.int64]) -> bool:
    """Whether the classes' mean images differ in what a mirror changes, by more than chance."""
    _, groups, sizes = np.unique(classes, return_inverse=True, return_counts=True)
    if not 1 < len(sizes) < len(classes):
        return False

    def variation(part: NDArray[np.float64]) -> tuple[float, float]:
        """Between the classes, and what chance alone would give."""
        values = (part - part.mean(0)).reshape(len(part), -1)
        sums = np.zeros((len(sizes), values.shape[1]))
        np.add.at(sums, groups, values)
        between = float((sums**2 / sizes[:, None]).sum())
        within = float((values**2).sum()) - between
        return between, within * (len(sizes) - 1) / (len(classes) - len(sizes))

    odd, odd_chance = variation(thumbnails - thumbnails[..., ::-1])
    even, even_chance = variation(thumbnails + thumbnails[..., ::-1])
    real = odd > _MOST_ASYMMETRY * odd_chance
    return real and odd - odd_chance > _MOST_ASYMMETRIC_SHARE * (even - even_chance)

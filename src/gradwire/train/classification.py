"""Learning each input's class, or its set of tags. Images are scaled, normalised and augmented."""

import math
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import PIL.Image
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, nn

from gradwire import models
from gradwire.data import arrays, labels
from gradwire.data.images import Image, ImageSet
from gradwire.errors import UsageError
from gradwire.models.parts import Shape
from gradwire.train.config import Config
from gradwire.train.seeding import Purpose, stream
from gradwire.train.task import SUPPORTED, Arrays, BatchScore, LearningTask, logits_of, split

#: How many images are read to find the usual size. Then how many, or how many values at most, to
#: find the statistics.
_PROBED, _SURVEYED, _SURVEYED_VALUES = 256, 4096, 2**26
#: Images of one size stay as they are up to this side. Others are scaled to at most the next.
_KEPT_SIDE, _SCALED_SIDE = 256, 224
#: A crop moves the image by up to this share of its side.
_SHIFT = 1 / 8
#: In photographs, neighbouring pixels correlate at 0.8 or more.
_LEAST_SMOOTHNESS = 0.6
#: Flips are left out if the classes differ in left-right asymmetry by this many times chance, and
#: by this share of their other differences.
_MOST_ASYMMETRY, _MOST_ASYMMETRIC_SHARE = 2.0, 0.1
_THUMBNAIL = 8
#: A long, thin image is cut to this many times the needed length before it is scaled.
_MOST_SLACK = 8


class Classification(LearningTask):
    """The task of a classifier, for images or for any arrays of one shape."""

    _moments: Tensor

    def __init__(self, sets: Sequence[ImageSet], config: Config) -> None:
        self._seed = config.seed
        sets, how = _as_classes(sets)
        self.train, self.validation = split(sets, config.seed)
        first = sets[0]
        self._tagging = first.labels.ndim == 2
        self._classes = first.labels.shape[1] if self._tagging else first.classes or 0
        self.checksum = zlib.crc32(b"".join(each.labels.tobytes() for each in sets))
        self.description = {"classes": self._classes, "first_label": first.first_label}
        if first.names:
            self.description["names"] = first.names
        self.note = f"{self._classes} {'tags' if self._tagging else 'classes'}{how}"
        if not self._tagging:
            counts = np.bincount(self.validation.dataset.labels[self.validation.indices])
            if np.count_nonzero(counts) > 1:
                self.majority_share = float(counts.max() / counts.sum())
        self._images = first.pixels[0].dtype == np.uint8
        if self._images:
            self._survey_images(config)
        else:
            self._shape: Any = first.pixels[0].shape
            self.noun, self.slow_to_load = "samples", False
            if config.augment not in ("auto", "none") or config.image_size:
                raise UsageError(
                    f"{first.origin} gives inputs that go to the model as they are. "
                    "Yield uint8 images, or leave out --augment and --image-size."
                )
        self.description["shape"] = self._shape
        channels = self._shape[0] if self._shape else 1
        self.facts = {"classes": self._classes, "shape": self._shape, "channels": channels}

    def reference_model(self, name: str) -> nn.Module:
        if name not in models.CLASSIFIERS or (name != "mlp" and len(self._shape) != 3):
            fitting = models.CLASSIFIERS if len(self._shape) == 3 else ["mlp"]
            raise UsageError(
                f"--model {name} cannot classify inputs of shape {self._shape}. "
                f"Choose from: {', '.join(fitting)}."
            )
        # With channels last, LeNet's step on a CPU takes little more than half the time.
        model = models.CLASSIFIERS[name](self._shape, self._classes)
        model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        return model

    def load(self, dataset: ImageSet, indices: Sequence[int], epoch: int | None) -> Arrays:
        inputs = [dataset.pixels[index] for index in indices]
        if self._images and epoch is not None and self._augment != "none":
            # Each sample has its own stream, whichever rank it falls to.
            draws = (
                stream(self._seed, Purpose.AUGMENT, epoch, i).random(3).tolist() for i in indices
            )
            pairs = zip(inputs, draws, strict=True)
            inputs = [fit(x, self._shape, self._augment, own) for x, own in pairs]
        elif self._images:
            inputs = [x if x.shape == self._shape else fit(x, self._shape) for x in inputs]
        for index, each in zip(indices, inputs, strict=True):
            if each.shape != self._shape or (each.dtype == np.uint8) != self._images:
                raise UsageError(
                    f"Sample {index} of {dataset.origin} is {each.dtype} of shape {each.shape}, "
                    f"unlike the first one's {self._shape}. Make all alike, or yield uint8 images."
                )
        return np.stack(inputs), dataset.labels[list(indices)]

    def score(self, model: nn.Module, batch: Sequence[Tensor]) -> BatchScore:
        inputs, wanted = batch
        if self._images:
            self._moments = self._moments.to(inputs.device)
            inputs = (inputs.contiguous() - self._moments[0]) / self._moments[1]
        logits = logits_of(model(inputs), (len(inputs), self._classes))
        if self._tagging:
            logits = logits[:, : self._classes]
            loss = F.binary_cross_entropy_with_logits(logits, wanted)
            right = ((logits > 0) == (wanted > 0)).all(1)
        else:
            loss, right = F.cross_entropy(logits, wanted), logits.argmax(1) == wanted
        return BatchScore(loss, right.sum(dtype=torch.float64) / len(right), len(right))

    def _survey_images(self, config: Config) -> None:
        dataset: ImageSet = self.train.dataset
        shapes = [dataset.pixels[index].shape for index in self.train.some(_PROBED)]
        self._shape = shape = common_shape(shapes, config.image_size)
        chosen = self.train.some(min(_SURVEYED, _SURVEYED_VALUES // int(np.prod(shape)) + 1))

        def images() -> Iterator[Image]:
            for index in chosen:
                image = fit(dataset.pixels[index], shape)
                self.checksum = zlib.crc32(image.tobytes(), self.checksum)
                yield image

        groups = dataset.labels[chosen]
        found = survey(images(), shape, groups.argmax(1) if self._tagging else groups)
        self._augment = found.augment if config.augment == "auto" else config.augment
        self._moments = torch.tensor([found.mean, found.std]).view(2, -1, 1, 1)
        self.description |= {"mean": found.mean, "std": found.std}
        self.noun = "images"
        self.note += f", {'x'.join(map(str, shape))}, augmentation: {self._augment}"
        plain = arrays.is_unencoded(dataset.pixels) and set(shapes) == {shape}
        self.slow_to_load = not plain or self._augment != "none"


def _as_classes(sets: Sequence[ImageSet]) -> tuple[Sequence[ImageSet], str]:
    """Sets whose labels are classes or rows of tags, and a remark on how they came to be."""
    first, remark = sets[0], ""
    rows = {each.labels.shape[1:] for each in sets}
    if len(rows) == 1 and all(labels.are_tags(each.labels) for each in sets):
        return sets, remark
    if rows != {()}:
        sample = first.pixels[0]
        if sample.dtype == np.int64 and rows == {sample.shape}:
            raise UsageError(f"{first.origin} has a label for each token. {SUPPORTED}")
        remark = " (each image's first label)"
        sets = [replace(each, labels=each.labels.reshape(len(each), -1)[:, 0]) for each in sets]
    for each in sets:
        labels.require_classes(each.labels, lambda at, o=each.origin: f"{o}, record {at}")  # type: ignore[misc]
    if first.classes is None:
        sets = labels.number(sets)
    if sets[0].labels.min() == sets[0].labels.max():
        raise UsageError(
            f"Every training sample in {first.origin} has the same label. "
            "A classifier needs at least two classes."
        )
    if len(sets) == 2 and not np.isin(sets[1].labels, sets[0].labels).any():
        raise UsageError(
            f"No label of {sets[1].origin} occurs in {first.origin}, so the accuracy would be "
            "exactly 0. Number the classes alike in both."
        )
    return sets, remark


def common_shape(shapes: Sequence[tuple[int, ...]], side: int | None) -> Shape:
    """The shape that all images are brought to: their usual one, or a square."""
    channels = max(shape[0] for shape in shapes)
    (height, width), count = Counter(shape[1:] for shape in shapes).most_common(1)[0]
    if side is None and 2 * count > len(shapes) and height * width <= _KEPT_SIDE**2:
        return channels, height, width
    side = side or min(_SCALED_SIDE, int(np.median([min(shape[1:]) for shape in shapes])))
    return channels, side, side


def fit(
    image: Image, shape: Shape, augment: str = "none", draws: Sequence[float] = (0.5, 0.5, 1.0)
) -> Image:
    """Scale `image` to cover `shape` and cut that out. `draws`, from 0 to 1, decide `augment`."""
    channels, height, width = shape
    if len(image) != channels:
        image = image.repeat(3, 0) if channels == 3 else image.mean(0, keepdims=True).astype("u1")
    if (scale := max(height / image.shape[1], width / image.shape[2])) != 1:
        image = _middle(image, *(math.ceil(_MOST_SLACK * side / scale) for side in shape[1:]))
        rows, columns = (round(side * scale) for side in image.shape[1:])
        image = _resized(image, rows, columns)
    for axis, side, draw in ((1, height, draws[0]), (2, width, draws[1])):
        slack, shift = image.shape[axis] - side, round(side * _SHIFT)
        start = int(draw * (slack + 2 * shift + 1)) - shift if "crop" in augment else slack // 2
        if start or slack:
            # Past the edge, the last row or column repeats.
            image = image.take(np.arange(start, start + side), axis, mode="clip")
    return image[:, :, ::-1] if "flip" in augment and draws[2] < 0.5 else image


def _middle(image: Image, height: int, width: int) -> Image:
    """At most that much of `image`. Scaling all of a thin strip would take gigabytes."""
    top, left = max(0, image.shape[1] - height) // 2, max(0, image.shape[2] - width) // 2
    return image[:, top : top + height, left : left + width]


def _resized(image: Image, height: int, width: int) -> Image:
    picture = PIL.Image.fromarray(image[0] if len(image) == 1 else image.transpose(1, 2, 0))
    scaled = np.asarray(picture.resize((width, height), PIL.Image.Resampling.BILINEAR))
    return scaled.reshape(height, width, -1).transpose(2, 0, 1)


@dataclass(frozen=True)
class ImageStatistics:
    """Each channel's mean and deviation on the scale of 0 to 255, and the augmentation to use."""

    mean: list[float]
    std: list[float]
    augment: str


def survey(images: Iterable[Image], shape: Shape, classes: NDArray[np.int64]) -> ImageStatistics:
    """The statistics of some images of `shape`, whose `classes` are given in the same order.

    Crops suit colour photographs. They do not suit centred figures, which are usually grey, or
    patterns like noise. Flips also need classes that do not depend on left and right, as digits do.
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
            augment = (
                "crop" if _is_asymmetric(np.array(thumbnails, float), classes) else "crop-flip"
            )
    # A constant channel must not divide by zero.
    return ImageStatistics(
        mean.tolist(), [value or 1.0 for value in np.sqrt(variance).tolist()], augment
    )


def _is_asymmetric(thumbnails: NDArray[np.float64], classes: NDArray[np.int64]) -> bool:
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

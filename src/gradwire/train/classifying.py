"""Learning each input's class, or its set of tags."""

import zlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gradwire import models
from gradwire.data import arrays, labels
from gradwire.data.images import Image, ImageSet
from gradwire.errors import UsageError
from gradwire.train import pictures
from gradwire.train.config import Config
from gradwire.train.seeding import Use, stream
from gradwire.train.task import SUPPORTED, Arrays, Outcome, Task, logits_of, split

#: How many images show the set's sizes, and how many, or how many values, its statistics.
_PROBED, _SURVEYED, _SURVEYED_VALUES = 256, 4096, 2**26


class Classifying(Task):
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
            dice = (stream(self._seed, Use.AUGMENT, epoch, i).random(3).tolist() for i in indices)
            pairs = zip(inputs, dice, strict=True)
            inputs = [pictures.fit(x, self._shape, self._augment, throws) for x, throws in pairs]
        elif self._images:
            inputs = [x if x.shape == self._shape else pictures.fit(x, self._shape) for x in inputs]
        for index, each in zip(indices, inputs, strict=True):
            if each.shape != self._shape or (each.dtype == np.uint8) != self._images:
                raise UsageError(
                    f"Sample {index} of {dataset.origin} is {each.dtype} of shape {each.shape}, "
                    f"unlike the first one's {self._shape}. Make all alike, or yield uint8 images."
                )
        return np.stack(inputs), dataset.labels[list(indices)]

    def score(self, model: nn.Module, batch: Sequence[Tensor]) -> Outcome:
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
        return Outcome(loss, right.sum(dtype=torch.float64) / len(right), len(right))

    def _survey_images(self, config: Config) -> None:
        dataset: ImageSet = self.train.dataset
        shapes = [dataset.pixels[index].shape for index in self.train.some(_PROBED)]
        self._shape = shape = pictures.common_shape(shapes, config.image_size)
        chosen = self.train.some(min(_SURVEYED, _SURVEYED_VALUES // int(np.prod(shape)) + 1))

        def images() -> Iterator[Image]:
            for index in chosen:
                image = pictures.fit(dataset.pixels[index], shape)
                self.checksum = zlib.crc32(image.tobytes(), self.checksum)
                yield image

        groups = dataset.labels[chosen]
        survey = pictures.survey(images(), shape, groups.argmax(1) if self._tagging else groups)
        self._augment = survey.augment if config.augment == "auto" else config.augment
        self._moments = torch.tensor([survey.mean, survey.std]).view(2, -1, 1, 1)
        self.description |= {"mean": survey.mean, "std": survey.std}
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

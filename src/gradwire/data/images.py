"""Labelled images in memory."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.utils.data import Dataset


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class ImageSet(Dataset[tuple[Tensor, int]]):
    """`images` is uint8 NCHW and `labels` int64 from 0. Class 0 is `first_label` in the files."""

    images: Tensor
    labels: Tensor
    classes: int
    first_label: int = 0

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        # A copy, so that a transform which works in place cannot change later epochs.
        return self.images[index].clone(), int(self.labels[index])

    @property
    def shape(self) -> tuple[int, int, int]:
        """An image's channels, height and width."""
        _, channels, height, width = self.images.shape
        return channels, height, width

    def subset(self, indices: Tensor) -> "ImageSet":
        """The samples at `indices`, with this set's classes."""
        return replace(self, images=self.images[indices], labels=self.labels[indices])

    def moments(self) -> tuple[list[float], list[float]]:
        """Each channel's mean and standard deviation, on the scale of 0 to 255."""
        # Counting is exact, so every rank gets the same figures whatever its thread count.
        levels = torch.arange(256, dtype=torch.float64)
        means, deviations = [], []
        for channel in self.images.unbind(1):
            counts = torch.bincount(channel.flatten(), minlength=256)
            mean = (counts * levels).sum() / counts.sum()
            means.append(float(mean))
            deviations.append(float(((counts * (levels - mean) ** 2).sum() / counts.sum()).sqrt()))
        return means, deviations


@dataclass(frozen=True)
class Splits:
    """A training set and, if its source has one, a validation set with the same classes."""

    train: ImageSet
    validation: ImageSet | None

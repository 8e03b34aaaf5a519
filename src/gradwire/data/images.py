"""Labelled images, whatever their format. Labels are in memory, and pixels are read on demand."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import Dataset

Image = NDArray[np.uint8]


class Pixels(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Image:
        """Channels, rows and columns. The array may be read-only."""


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class ImageSet(Dataset[tuple[Tensor, Any]]):
    """`labels` has a number for each image, or a row of numbers that is padded with NaN.

    Once they are numbered as classes, class 0 is `first_label` in the files, or `names[0]`.
    """

    origin: str
    pixels: Pixels
    labels: NDArray[Any]
    classes: int | None = None
    first_label: int = 0
    names: tuple[str, ...] | None = None

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Tensor, Any]:
        index = range(len(self))[index]
        image, label = torch.from_numpy(self.pixels[index].copy()), self.labels[index]
        return image, torch.from_numpy(label[~np.isnan(label)]) if label.ndim else label.item()


class Chain:
    """Several files' images, one after another."""

    def __init__(self, parts: Sequence[Pixels]) -> None:
        self.parts = parts
        self._starts = [0, *accumulate(map(len, parts))]

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: int) -> Image:
        part = bisect_right(self._starts, index) - 1
        return self.parts[part][index - self._starts[part]]


def join(sets: Sequence[ImageSet]) -> ImageSet:
    """The shards of one set, whose labels have one meaning."""
    if len(sets) == 1:
        return sets[0]
    labels = [each.labels for each in sets]
    if any(each.ndim > 1 for each in labels):
        rows = [each.reshape(len(each), -1).astype(np.float32) for each in labels]
        width = max(each.shape[1] for each in rows)
        labels = [
            np.pad(each, ((0, 0), (0, width - each.shape[1])), constant_values=np.nan)
            for each in rows
        ]
    pixels = Chain([each.pixels for each in sets])
    return replace(sets[0], pixels=pixels, labels=np.concatenate(labels))

"""From a Config to data and a model, with every check that one process can make alone."""

import zlib
from dataclasses import dataclass

import torch
from torch import nn

from gradwire import data, models
from gradwire.data.images import ImageSet
from gradwire.errors import UsageError
from gradwire.train.config import Config

_HELD_OUT = 10  # One sample in this many, when the data has no validation set.


@dataclass(frozen=True, kw_only=True)
class Setup:
    """What a rank needs to start. The model expects `(pixels - mean) / std`, channel by channel."""

    train: ImageSet
    validation: ImageSet
    held_out: bool
    mean: list[float]
    std: list[float]
    model: nn.Module

    def checksum(self) -> int:
        """A number that differs when two ranks hold different data."""
        total = 0
        for split in (self.train, self.validation):
            for tensor in (split.images, split.labels):
                total = zlib.crc32(tensor.contiguous().numpy().data, total)
        return total


def uses_cuda(config: Config) -> bool:
    """Whether the run computes on GPUs."""
    if config.device == "cuda" and not torch.cuda.is_available():
        raise UsageError("--device cuda needs a GPU, and PyTorch sees none. Use --device cpu.")
    return config.device != "cpu" and torch.cuda.is_available()


def local_workers(config: Config) -> int:
    """How many workers to start when no launcher has decided: one a GPU, or else two."""
    return config.workers or (torch.cuda.device_count() if uses_cuda(config) else 2)


def prepare(config: Config, workers: int) -> Setup:
    """Load the data and build the model for a job of `workers` ranks, or raise UsageError."""
    if config.workers not in (None, workers):
        raise UsageError(
            f"--workers {config.workers} conflicts with the launcher, which started {workers}. "
            "Leave --workers out."
        )
    if config.batch_size < workers:
        raise UsageError(
            f"--batch-size {config.batch_size} is shared among {workers} workers, so some would "
            f"have no sample. Raise it to at least {workers}, or use fewer workers."
        )
    uses_cuda(config)
    splits = data.open_splits(config.data or data.SAMPLE)
    train, validation = splits.train, splits.validation
    if len(train.labels.unique()) < 2:
        raise UsageError(
            f"Every training image in {config.data} has the same label. "
            "A classifier needs at least two classes."
        )
    if validation is None:
        order = torch.randperm(len(train), generator=torch.Generator().manual_seed(config.seed))
        count = max(1, len(train) // _HELD_OUT)
        train, validation = train.subset(order[count:]), train.subset(order[:count])
    mean, std = train.moments()
    torch.manual_seed(config.seed)
    return Setup(
        train=train,
        validation=validation,
        held_out=splits.validation is None,
        mean=mean,
        # A constant channel, such as an opaque alpha, must not divide by zero.
        std=[deviation or 1.0 for deviation in std],
        model=models.build(config.model, train.shape, train.classes),
    )

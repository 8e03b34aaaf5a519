"""What the loop needs to know of a kind of learning, such as classifying or translating."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor, nn

from gradwire.errors import UsageError
from gradwire.subspace.module import Subspace
from gradwire.train.seeding import Purpose, stream

# With no validation set, one sample in this many is held out, but no more than the next.
_HELD_OUT, _MOST_HELD_OUT = 10, 10_000

SUPPORTED = (
    "gradwire train learns one class or one set of tags a sample, or a translation. For a "
    "language model, or a label at each position, use gradwire.DistributedOptimizer in your loop."
)

Arrays = tuple[NDArray[Any], ...]


class Split:
    """The samples of `dataset` at `indices`, or all."""

    def __init__(self, dataset: Any, indices: NDArray[np.int64] | None = None) -> None:
        self.dataset = dataset
        self.indices = np.arange(len(dataset)) if indices is None else indices

    def __len__(self) -> int:
        return len(self.indices)

    def some(self, count: int) -> list[int]:
        """Up to `count` indices into the data set, from all over it, the same on every rank."""
        if count >= len(self):
            return sorted(self.indices.tolist())
        return sorted(np.random.default_rng(0).choice(self.indices, count, False).tolist())


def split(sets: Sequence[Any], seed: int) -> tuple[Split, Split]:
    """The training and validation samples, of two data sets or of one."""
    if len(sets) == 2:
        return Split(sets[0]), Split(sets[1])
    (dataset,) = sets
    if len(dataset) < 2:
        raise UsageError(f"{dataset.origin} has one sample. Training needs more.")
    order = stream(seed, Purpose.HELD_OUT).permutation(len(dataset))
    count = min(_MOST_HELD_OUT, max(1, len(dataset) // _HELD_OUT))
    return Split(dataset, np.sort(order[count:])), Split(dataset, np.sort(order[:count]))


class BatchScore(NamedTuple):
    """A batch's loss and accuracy, as means over `weight` samples or tokens."""

    loss: Tensor
    accuracy: Tensor
    weight: int


class LearningTask(ABC):
    """A data set's two splits, and how to load and score their batches."""

    train: Split
    validation: Split
    #: What samples are called, and a few words on them.
    noun: str
    note: str
    #: What a model's factory may ask for.
    facts: dict[str, Any]
    #: What it takes to use the weights without the data, as JSON.
    description: dict[str, Any]
    #: A checksum of the labels or words, and of some inputs.
    checksum: int
    #: Whether reading a sample is work enough for a process of its own.
    slow_to_load: bool
    #: Whether the loss is a mean over samples, and not over tokens.
    weighs_samples = True
    #: The validation accuracy of always giving the most frequent class, where there are classes.
    majority_share: float | None = None

    def fingerprint(self) -> list[int]:
        """Numbers by which ranks, and a resumed run, check that they have the same data."""
        return [len(self.train), len(self.validation), self.checksum]

    @abstractmethod
    def reference_model(self, name: str) -> nn.Module: ...

    @abstractmethod
    def load(self, dataset: Any, indices: Sequence[int], epoch: int | None) -> Arrays:
        """A batch for training in `epoch`, or else for validation. A loader process may call it."""

    @abstractmethod
    def score(self, model: nn.Module, batch: Sequence[Tensor]) -> BatchScore: ...


def unwrapped(model: nn.Module) -> nn.Module:
    """The module that holds the layers."""
    return model.model if isinstance(model, Subspace) else model


def logits_of(output: Any, shape: Sequence[int]) -> Tensor:
    """A model's logits, which must have `shape`. Spare classes do no harm."""
    logits = getattr(output, "logits", output[0] if isinstance(output, tuple) else output)
    found = tuple(logits.shape) if isinstance(logits, Tensor) else None
    if found and (len(found), len(shape)) == (3, 2) and found[-1] > 1:
        raise UsageError(f"The model gives {found}: logits for each position. {SUPPORTED}")
    if not found or found[:-1] != tuple(shape[:-1]) or found[-1] < shape[-1]:
        raise UsageError(
            f"The model gives {found or type(logits).__name__}, but this data needs logits of "
            f"shape {tuple(shape)}. Size its last layer by its factory's arguments."
        )
    assert isinstance(logits, Tensor)
    return logits.float()

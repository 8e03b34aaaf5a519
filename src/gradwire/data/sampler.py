"""Which samples a rank reads. An epoch's order is the same for any number of ranks."""

import sys
from collections.abc import Iterator, Mapping, Sized
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch.utils.data import BatchSampler, Sampler

from gradwire import world
from gradwire.errors import UsageError

_VERSION = 1


class ShardSampler(Sampler[int]):
    """This rank's share of `dataset`, in a new order on each pass. No sample is repeated.

    Ranks take turns at one order, so their shards differ in length by at most one. Where that
    would give some ranks of a shuffled DataLoader a batch more than the others, the epoch leaves
    out those last few samples instead. `batches` never leaves any out.
    """

    def __init__(self, dataset: Sized, *, shuffle: bool = True, seed: int = 0) -> None:
        if not isinstance(dataset, Sized):
            raise UsageError(f"ShardSampler needs a data set with a length, not {type(dataset)}.")
        if not isinstance(seed, int | np.integer) or seed < 0:
            raise UsageError(f"seed must be a whole number from 0 up, not {seed!r}.")
        self._dataset, self._shuffle, self._seed = dataset, bool(shuffle), int(seed)
        #: The epoch of the latest pass and its first place in the order, or those of the next.
        self._epoch = self._start = 0
        #: How far all ranks together have come in that pass, or None if it has not begun.
        self._reached: int | None = None

    @property
    def epoch(self) -> int:
        """The epoch in progress, or the next one if every sample has been handed out."""
        return int(self.state_dict()["epoch"])

    def set_epoch(self, epoch: int) -> None:
        """Choose the next pass's order. A position that was loaded for that epoch still holds."""
        if not isinstance(epoch, int | np.integer) or epoch < 0:
            raise UsageError(f"epoch must be a whole number from 0 up, not {epoch!r}.")
        if epoch != self._epoch or self._reached is not None:
            self._epoch, self._start, self._reached = int(epoch), 0, None

    def __len__(self) -> int:
        """This rank's samples in a whole epoch."""
        rank, size = world.place()
        return len(range(rank, self._end(0, _batching()), size))

    def __iter__(self) -> Iterator[int]:
        return self._samples(_batching())

    def batches(self, batch_size: int) -> Iterator[list[int]]:
        """This rank's part of each batch of `batch_size` samples, counted over all ranks.

        All ranks get equally many parts, so a part of the last batch may be empty.
        """
        if batch_size < 1:
            raise UsageError(f"batch_size must be at least 1, not {batch_size}.")
        (rank, size), order = world.place(), self._begin()
        for at in range(self._start, len(order), batch_size):
            self._reached = at + batch_size
            yield order[at : at + batch_size][rank::size].tolist()

    def state_dict(self, consumed: int | None = None) -> dict[str, Any]:
        """The place after the last sample handed out. It loads on any rank of any job.

        Loader processes read ahead. With those, pass `consumed`: how many samples this rank has
        really used since the pass began.
        """
        epoch, position = self._epoch, self._start if self._reached is None else self._reached
        if consumed is not None:
            position = self._start + consumed * world.place()[1]
        if position >= len(self._dataset) and position:
            epoch, position = epoch + 1, 0
        return {"version": _VERSION, "epoch": epoch, "position": position, **self._identity()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass go on from a saved place."""
        if state.get("version") != _VERSION:
            raise UsageError("This state is not a ShardSampler's, or is from a later gradwire.")
        if state["samples"] != len(self._dataset):
            raise UsageError(
                f"The state is for {state['samples']} samples, but the data set has "
                f"{len(self._dataset)}. Resume on the same data, or call set_epoch() instead."
            )
        self._shuffle, self._seed = state["shuffle"], state["seed"]
        self._epoch, self._start, self._reached = state["epoch"], state["position"], None

    def _identity(self) -> dict[str, Any]:
        return {"samples": len(self._dataset), "shuffle": self._shuffle, "seed": self._seed}

    def _samples(self, batching: BatchSampler | None) -> Iterator[int]:
        (rank, size), order = world.place(), self._begin()
        end = self._end(self._start, batching)
        for at in range(self._start, end - rank, size):
            self._reached = at + size if at + size < end else len(order)
            yield int(order[at + rank])
        self._reached = len(order)

    def _begin(self) -> NDArray[np.int64]:
        if self._reached is not None:
            self._epoch, self._start = self._epoch + 1, 0
        self._reached = self._start
        if not self._shuffle:
            return np.arange(len(self._dataset))
        return np.random.default_rng([self._seed, self._epoch]).permutation(len(self._dataset))

    def _end(self, start: int, batching: BatchSampler | None) -> int:
        samples = len(self._dataset)
        each, spare = divmod(samples - start, world.place()[1])
        if batching is None or not self._shuffle:
            return samples
        # One sample more opens a batch, or completes one that would have been dropped.
        uneven = (each + batching.drop_last) % batching.batch_size == 0
        return samples - spare if uneven else samples


def _batching() -> BatchSampler | None:
    """The BatchSampler that is asking, if one is. Torch tells a sampler nothing of batches."""
    asker = sys._getframe(2).f_locals.get("self")
    return asker if isinstance(asker, BatchSampler) else None

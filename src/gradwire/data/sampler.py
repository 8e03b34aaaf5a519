"""Which samples a rank reads. An epoch's order is the same for any number of ranks."""

import sys
from collections.abc import Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass
from types import FrameType
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch.utils.data import BatchSampler, IterableDataset, Sampler

from gradwire import world
from gradwire.errors import UsageError

_VERSION = 1
#: The methods from which a wrapper reads a sampler.
_READING_METHODS = frozenset(("__init__", "__iter__", "__len__", "__next__", "set_epoch"))


@dataclass(frozen=True)
class _Reader:
    """A loader or another sampler that reads a ShardSampler. `batcher` is None if not known."""

    batcher: BatchSampler | None = None


class ShardSampler(Sampler[int]):
    """This rank's share of `dataset`, in a new order on each pass. No sample is repeated.

    Ranks take turns at one order, so their shards differ in length by at most one. The samples
    that only some ranks get are the remainder. `batches` never leaves any out.

    Args:
        drop_last: True leaves out the remainder, so that all ranks have equally many samples.
            False keeps it. By default, a shuffled epoch leaves it out if it could give some ranks
            of a DataLoader, or of another sampler around this one, a batch more than the others.
    """

    #: The default also serves samplers that were pickled without this attribute.
    _drop_last: bool | None = None

    def __init__(
        self, dataset: Sized, *, shuffle: bool = True, seed: int = 0, drop_last: bool | None = None
    ) -> None:
        if not isinstance(dataset, Sized):
            raise UsageError(f"ShardSampler needs a data set with a length, not {type(dataset)}.")
        if not isinstance(seed, int | np.integer) or seed < 0:
            raise UsageError(f"seed must be a whole number from 0 up, not {seed!r}.")
        self._dataset, self._shuffle, self._seed = dataset, bool(shuffle), int(seed)
        self._drop_last = None if drop_last is None else bool(drop_last)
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
        return len(range(rank, self._end(0, _find_reader(self, sys._getframe(1))), size))

    def __iter__(self) -> Iterator[int]:
        return self._samples(_find_reader(self, sys._getframe(1)))

    def batches(self, batch_size: int) -> Iterator[list[int]]:
        """This rank's part of each batch of `batch_size` samples, counted over all ranks.

        All ranks get equally many parts, so a part of the last batch may be empty.
        """
        if batch_size < 1:
            raise UsageError(f"batch_size must be at least 1, not {batch_size}.")
        (rank, size), order = world.place(), self._begin()
        for at in range(self._start, len(order), batch_size):
            self._reached = at + batch_size
            batch = order[at : at + batch_size]
            yield deal(batch, even_shares(len(batch), size), rank)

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

    def _samples(self, reader: _Reader | None) -> Iterator[int]:
        (rank, size), order = world.place(), self._begin()
        # An iterator may be made first and handed to a loader later.
        end = self._end(self._start, reader or _find_reader(self, sys._getframe(1)))
        for at in range(self._start, end - rank, size):
            self._reached = at + size if at + size < end else len(order)
            yield int(order[at + rank])
        self._reached = len(order)

    def _begin(self) -> NDArray[np.int64]:
        if self._reached is not None:
            self._epoch, self._start = self._epoch + 1, 0
        self._reached = self._start
        return epoch_order(self._epoch, **self._identity())

    def _end(self, start: int, reader: _Reader | None) -> int:
        """Where in the order a pass from `start` ends."""
        samples = len(self._dataset)
        each, remainder = divmod(samples - start, world.place()[1])
        if (drop := self._drop_last) is None and remainder and self._shuffle and reader:
            drop = not self._has_room(reader.batcher, each)
        return samples - remainder if drop else samples

    def _has_room(self, batcher: BatchSampler | None, each: int) -> bool:
        """Whether shards of `each` samples and of one more are known to give as many batches."""
        # A subclass of BatchSampler need not have the attributes of its base.
        source, batch_size, drop_last = (
            getattr(batcher, name, None) for name in ("sampler", "batch_size", "drop_last")
        )
        if not isinstance(batch_size, int) or drop_last is None:
            return False
        # One sample more opens a batch, or completes one that would have been dropped.
        return (each + drop_last) % batch_size != 0 and self._passes_through(source)

    def _passes_through(self, source: Any) -> bool:
        """Whether `source`, which is this sampler or wraps it, yields an index for each of ours."""
        place = self._epoch, self._start, self._reached
        try:
            # A length of 0 does not show how many indices it yields for each.
            return 0 < len(source) == len(self._dataset) // world.place()[1]
        except (TypeError, NotImplementedError):
            return False
        finally:
            # A wrapper may find its length by iterating.
            self._epoch, self._start, self._reached = place


def epoch_order(epoch: int, *, samples: int, shuffle: bool, seed: int) -> NDArray[np.int64]:
    if not shuffle:
        return np.arange(samples)
    return np.random.default_rng([seed, epoch]).permutation(samples)


def even_shares(count: int, ranks: int) -> list[int]:
    return [len(range(rank, count, ranks)) for rank in range(ranks)]


def deal(batch: NDArray[np.int64], shares: Sequence[int], rank: int) -> list[int]:
    """A rank's samples. As with cards, the ranks take turns until each has its share."""
    ranks = np.repeat(np.arange(len(shares)), shares)
    turns = np.concatenate([np.arange(share) for share in shares])
    part: list[int] = batch[ranks[np.argsort(turns, kind="stable")] == rank].tolist()
    return part


def _find_reader(sampler: ShardSampler, caller: FrameType) -> _Reader | None:
    """What reads `sampler`, or None if the program iterates over it directly.

    Torch tells a sampler nothing of batches, so this looks up the call stack.
    """
    reader = None
    frame: FrameType | None = caller
    while frame is not None:
        if frame.f_code is ShardSampler._passes_through.__code__:
            # That method compares lengths without the remainder, so all ranks get one answer.
            return _Reader()
        # Reading f_locals keeps a copy of a frame's variables alive, so other frames are skipped.
        if frame is caller or frame.f_code.co_name in _READING_METHODS:
            owner = frame.f_locals.get("self")
            if isinstance(owner, BatchSampler):
                return _Reader(owner)
            if owner is not sampler and isinstance(owner, Sampler | IterableDataset):
                reader = _Reader()
        if frame.f_globals.get("__name__", "").startswith("torch.utils.data."):
            reader = _Reader()
        frame = frame.f_back
    return reader

"""Which samples this rank gets of each global batch of one pass, as micro-batches."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gradwire.data.sampler import deal
from gradwire.loading import shares


class Deal(NamedTuple):
    """Every rank's count of samples, and this rank's samples."""

    shares: list[int]
    pieces: list[list[int]]


class Dealer:
    """A batch sampler for a DataLoader, which reads ahead. A batch that is dealt stays as it is.

    `split` cuts a rank's part into micro-batches. Shares are whole `unit`s.
    """

    def __init__(
        self, batch_size: int, unit: int, split: Callable[[list[int]], list[list[int]]]
    ) -> None:
        self._batch_size, self._unit, self._split = batch_size, unit, split
        self.begin(np.arange(0), 0, [1.0])

    def begin(self, order: NDArray[np.int64], rank: int, speeds: Sequence[float]) -> None:
        """Begin a pass over `order`."""
        self._order, self._rank = order, rank
        self._speeds = [(0, speeds)]
        self._deals: dict[int, Deal] = {}
        #: The batches of the pass, and how many have been dealt.
        self.batches, self.dealt = -(-len(order) // self._batch_size), 0

    def change(self, speeds: Sequence[float], first: int) -> None:
        """Go by other speeds from the batch numbered `first`, which no rank has dealt yet."""
        self._speeds = [self._speeds[-1], (first, speeds)]

    def deal(self, number: int) -> Deal:
        if number not in self._deals:
            batch = self._order[number * self._batch_size :][: self._batch_size]
            speeds = [each for first, each in self._speeds if first <= number][-1]
            counts = shares.divide(len(batch), speeds, self._unit)
            part = deal(batch, counts, self._rank)
            self._deals[number] = Deal(counts, self._split(part) if part else [])
            self.dealt = max(self.dealt, number + 1)
        return self._deals[number]

    def forget(self, number: int) -> None:
        """A batch has been used. The DataLoader may have yet to pass one with no piece."""
        if self._deals[number].pieces:
            del self._deals[number]

    def __iter__(self) -> Iterator[list[int]]:
        for number in range(self.batches):
            yield from self.deal(number).pieces

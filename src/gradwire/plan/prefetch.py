"""The order in which a pass reads its weights, learnt from the pass before, and what to keep."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress

# A script that never calls backward must not grow the record for ever.
_READS_A_WEIGHT = 64


class ReadOrder:
    """Weights are numbers. A pass has two lists of them: forward's and backward's."""

    def __init__(self) -> None:
        self._known: tuple[list[int], list[int]] = [], []
        self._seen: tuple[list[int], list[int]] = [], []
        self._in_backward, self._at, self._most = False, 0, 0

    def extend(self, weights: Sequence[int]) -> None:
        """Until a pass shows otherwise, forward reads them in order, and backward in reverse."""
        self._known[0].extend(weights)
        self._known[1][:0] = reversed(weights)
        self._most += _READS_A_WEIGHT * len(weights)

    def note(self, weight: int, *, backward: bool, training: bool) -> None:
        """A read. An evaluation moves the place in the order, but does not change the order."""
        seen, known = self._seen[backward], self._known[backward]
        if training and seen[-1:] != [weight] and len(seen) < self._most:
            seen.append(weight)
        for start in (self._at if backward == self._in_backward else 0, 0):
            with suppress(ValueError):
                self._at, self._in_backward = known.index(weight, start), backward
                return

    def end_pass(self) -> None:
        if self._seen[0]:
            self._known = self._seen
        self._seen = [], []
        self.rewind()

    def rewind(self) -> None:
        self._in_backward, self._at = False, 0

    def upcoming(self, *, training: bool, lasts: Callable[[int], bool]) -> Iterator[int]:
        """The reads to come. Those of the next pass count for a weight whose value `lasts`."""
        forward, backward = self._known
        yield from self._known[self._in_backward][self._at :]
        if training and not self._in_backward:
            yield from backward
        yield from filter(lasts, forward) if training else forward


def worth_holding(reads: Iterable[int], nbytes: Callable[[int], int], limit: int) -> list[int]:
    """The next different weights that fit in `limit` together, in the order of their use."""
    found: dict[int, None] = {}
    for weight in reads:
        if weight not in found:
            if (limit := limit - nbytes(weight)) < 0:
                break
            found[weight] = None
    return list(found)

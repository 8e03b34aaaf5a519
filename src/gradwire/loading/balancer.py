"""Measures each rank's speed, and has all ranks change their shares at the same batch.

A rank's time is all of its step but the waits for other ranks, so it includes loading. Part of it
does not shrink with the share. So the speeds are measured again after each change, until all ranks
take equally long.
"""

import logging
import time
from statistics import median

from gradwire import compat
from gradwire.comm import joining, team
from gradwire.loading import shares
from gradwire.loading.dealer import Dealer

#: Steps in a measurement: after a change, and once the shares have settled.
_QUICK, _SETTLED = 4, 10
#: Shares move only if that would shorten the step by this much.
_LEAST_GAIN = 0.02
_OWN_COLLECTIVES = (
    "gradwire: The loop calls torch.distributed in each step. Time spent waiting there counts as "
    "work, so balance=True cannot tell which rank is slow. Use gradwire.Speedometer for metrics, "
    "or make that call only every few steps."
)


class Balancer:
    """For one set of `size` ranks, of which this is `rank`."""

    def __init__(self, rank: int, size: int, batch_size: int, unit: int) -> None:
        self._rank, self._batch_size, self._unit = rank, batch_size, unit
        #: Samples a second.
        self.speeds = [1.0] * size
        self._shares = shares.divide(batch_size, self.speeds, unit)
        self._seconds: list[float] = []
        self._steps, self._with_collectives, self._warned = _QUICK, 0, rank != 0
        self.restart()

    def restart(self) -> None:
        """A step begins."""
        self._began = time.perf_counter() - joining.seconds_waited()
        self._collectives = compat.collectives_launched()

    def count_step(self, dealer: Dealer, dealt: list[int]) -> None:
        """A step with these shares has ended. This is a collective call."""
        if dealt == self._shares and len(dealt) > 1:
            self._seconds.append(time.perf_counter() - joining.seconds_waited() - self._began)
            self._with_collectives += compat.collectives_launched() > self._collectives
            if len(self._seconds) == self._steps:
                self._compare(dealer)
        self.restart()

    def _compare(self, dealer: Dealer) -> None:
        if self._with_collectives == self._steps and not self._warned:
            logging.getLogger("gradwire").warning(_OWN_COLLECTIVES)
            self._warned = True
        mine = [0] * len(self._shares)
        mine[self._rank] = max(1, round(1e6 * median(self._seconds)))
        *micros, first = team.start_highest([*mine, dealer.dealt])()
        pairs = zip(self._shares, micros, strict=True)
        speeds = [1e6 * (share or self._unit) / taken for share, taken in pairs]
        better = shares.divide(self._batch_size, speeds, self._unit)
        gain = 1 - shares.seconds(better, speeds) / shares.seconds(self._shares, speeds)
        self._seconds, self._with_collectives, self._steps = [], 0, _SETTLED
        if gain > _LEAST_GAIN:
            self.speeds, self._shares, self._steps = speeds, better, _QUICK
            dealer.change(speeds, first)

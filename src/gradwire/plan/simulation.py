"""Orders the transfers of some slices, and predicts the step time. Pure: no torch, no clock.

The link carries transfers first in, first out, and a new one is issued whenever fewer than a
window of bytes is in flight. Reduces go first, in the order in which backward makes their
gradients, because clipping waits for all of them. Gathers fill the link's idle time and then
follow, those that the next forward needs soonest going first.

An order stays fixed while the speed of computing drifts. One that just fits a slow backward holds
up a quick one, whose last reduces queue behind gathers. So orders are judged over a range of
speeds.
"""

import heapq
import math
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

from gradwire.plan.schedule import Kind, Transfer

# Bookkeeping in Python, as multiples of one small torch call. Large tensors leave the caches cold
# each time, which is why a transfer takes so many.
_CALLS_A_TRANSFER, _CALLS_A_PEER, _CALLS_A_GUARD = 230, 40, 55
# One core copies about 5 GB a second from main memory, on fast and slow machines alike.
_SECONDS_A_COPIED_BYTE = 0.2e-9


@dataclass(frozen=True)
class Pace:
    """`backward` ends at the last gradient; `forward` lasts from `step()` to the next first one.

    `update` is the optimizer's time for all gradients, and `clipped` puts a barrier before it.
    `contention` is the share of the transfers' processor time that training loses. Later steps
    may compute for any of `drifts` times as long.
    """

    backward: float = 0.0
    forward: float = 0.0
    update: float = 0.0
    clipped: bool = False
    contention: float = 1.0
    drifts: tuple[float, ...] = (1.0,)


@dataclass(frozen=True)
class Network:
    """`parties` exchange each slice, each with `bandwidth` bytes a second of its own.

    `effort` is the processor time for sending a byte and receiving another. On loopback that is
    all of the wire time, so that overlap gains nothing unless a core is spare.
    """

    parties: int
    bandwidth: float
    latency: float
    two_levels: bool = False
    effort: float = 0.0
    #: Seconds for one small torch call on the slowest rank, or else on a typical server.
    call: float = 1.5e-6

    @property
    def overhead(self) -> float:
        """Processor seconds for one transfer, whatever its size."""
        return self.call * (_CALLS_A_TRANSFER + _CALLS_A_PEER * (self.parties - 1))

    def share(self, kind: Kind) -> float:
        """How many times its slice a party sends in a transfer."""
        return self.parties - 1 if kind == Kind.ALL_REDUCE else 1 - 1 / self.parties

    def summing(self, kind: Kind, nbytes: int) -> float:
        """Processor seconds for the sums of a transfer."""
        return 0.0 if kind == Kind.GATHER else self.share(kind) * nbytes * _SECONDS_A_COPIED_BYTE


@dataclass(frozen=True)
class Load:
    """A slice. Times are as in `planner.Gradient`, and `first` is a reduce or an all-reduce."""

    nbytes: int
    ready: float
    needed: float
    packed: bool
    first: Kind


class Outcome(NamedTuple):
    """An order, its step time at the measured pace, and the mean over the pace's drifts."""

    order: tuple[Transfer, ...]
    seconds: float
    expected: float


def simulate(
    loads: Sequence[Load], pace: Pace, network: Network, window: int, *, priority: bool, guards: int
) -> Outcome:
    """The best order of transfers for slices in order of readiness.

    `guards` counts the tensors that stay in flight after backward: none in an inline plan.
    """
    orders = dict.fromkeys(_arrange(loads, network, window, priority, d) for d in pace.drifts)
    barrier = pace.clipped and guards > 0

    def step(order: Sequence[Transfer], drift: float) -> float:
        return _step(
            loads, _carry(loads, order, network, window, drift), pace, network, drift, barrier
        )

    means = {order: fmean(step(order, drift) for drift in pace.drifts) for order in orders}
    order = min(means, key=means.__getitem__)
    costs = _costs(loads, order, pace, network, guards)
    return Outcome(order, step(order, 1.0) + costs, means[order] + costs)


def _step(
    loads: Sequence[Load],
    ends: Mapping[Transfer, float],
    pace: Pace,
    network: Network,
    drift: float,
    barrier: bool,
) -> float:
    """From the first gradient of one backward pass to that of the next."""
    landed = {index: at for (_, index), at in ends.items()}
    clock = drift * pace.backward
    if barrier:
        pushed = [at for (kind, _), at in ends.items() if kind != Kind.GATHER]
        clock = max([clock, *pushed]) + network.latency + network.overhead
    total = max(1, sum(load.nbytes for load in loads))
    computed = 0.0
    for index in sorted(landed, key=lambda index: (loads[index].needed, landed[index])):
        needed = drift * min(loads[index].needed, pace.forward)
        clock = max(clock + needed - computed, landed[index])
        clock += pace.update * loads[index].nbytes / total
        computed = needed
    return clock + drift * pace.forward - computed


def _costs(
    loads: Sequence[Load], order: Sequence[Transfer], pace: Pace, network: Network, guards: int
) -> float:
    """Seconds that a step loses besides waiting for an ideal link."""
    moves = [(kind, loads[index].nbytes) for kind, index in order]
    background = sum(network.overhead + network.summing(*move) for move in moves)
    copied = 2 * sum(load.nbytes for load in loads if load.packed)
    seconds = _SECONDS_A_COPIED_BYTE * copied + network.call * _CALLS_A_GUARD * guards
    if guards:
        background += network.effort * sum(network.share(kind) * n for kind, n in moves)
    if guards and network.parties > 2:
        # Senders are never quite in step, so their slices queue at each receiver's link.
        largest = max(nbytes for _, nbytes in moves)
        seconds += 2 * largest * network.share(Kind.REDUCE) / network.bandwidth
    return seconds + pace.contention * background


def _arrange(
    loads: Sequence[Load], network: Network, window: int, priority: bool, drift: float
) -> tuple[Transfer, ...]:
    """The order that keeps the link busy if computing takes `drift` times as long."""
    link = _Link(loads, network, window)
    summed: list[tuple[float, int]] = []
    pushed = 0
    while pushed < len(loads) or link.flying or summed:
        for kind, index in link.finished():
            if kind == Kind.REDUCE:
                heapq.heappush(summed, (loads[index].needed, index))
        ready = drift * loads[pushed].ready if pushed < len(loads) else math.inf
        if link.has_room and ready <= link.now and (priority or not summed):
            link.issue(Transfer(loads[pushed].first, pushed))
            pushed += 1
        elif link.has_room and summed:
            link.issue(Transfer(Kind.GATHER, heapq.heappop(summed)[1]))
        else:
            link.wait(ready if link.has_room else math.inf)
    return tuple(link.ends)


def _carry(
    loads: Sequence[Load], order: Sequence[Transfer], network: Network, window: int, drift: float
) -> dict[Transfer, float]:
    """When each transfer of a fixed order ends."""
    link = _Link(loads, network, window)
    for transfer in order:
        kind, index = transfer
        if kind == Kind.GATHER:
            link.now = max(link.now, link.ends[Transfer(Kind.REDUCE, index)])
        else:
            link.now = max(link.now, drift * loads[index].ready)
        link.finished()
        while not link.has_room:
            link.wait()
            link.finished()
        link.issue(transfer)
    return link.ends


class _Link:
    def __init__(self, loads: Sequence[Load], network: Network, window: int) -> None:
        self._loads, self._network, self._window = loads, network, window
        self.now = self._free_at = 0.0
        #: When each transfer ends, in order of issue.
        self.ends: dict[Transfer, float] = {}
        self.flying: deque[tuple[float, int, Transfer]] = deque()
        self._in_flight = 0

    @property
    def has_room(self) -> bool:
        return self._in_flight < self._window or not self.flying

    def issue(self, transfer: Transfer) -> None:
        network, nbytes = self._network, self._loads[transfer.slice].nbytes
        sending = nbytes * network.share(transfer.kind) / network.bandwidth
        self._free_at = max(self._free_at, self.now) + max(network.overhead, sending)
        end = self.ends[transfer] = self._free_at + network.latency
        weight = transfer.kind.weigh(nbytes, network.parties)
        self.flying.append((end, weight, transfer))
        self._in_flight += weight

    def wait(self, until: float = math.inf) -> None:
        """Until the next transfer ends, or `until` if that is sooner."""
        self.now = min(until, self.flying[0][0]) if self.flying else until

    def finished(self) -> list[Transfer]:
        """Take out the transfers that have ended by now."""
        ended = []
        while self.flying and self.flying[0][0] <= self.now:
            _, weight, transfer = self.flying.popleft()
            self._in_flight -= weight
            ended.append(transfer)
        return ended

"""Orders the transfers of some slices, and predicts the step time. Pure: no torch, no clock.

The link carries transfers first in, first out, and a new one is issued whenever fewer than a
window of bytes is in flight. Pushes go first, in the order in which backward makes their
gradients, because clipping waits for all of them. Pulls fill the link's idle time and then
follow, those that the next forward needs soonest going first.
"""

import heapq
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

from gradwire.wire.schedule import Kind, Transfer

# Processor time of all threads, as measured on a 2-core cloud machine with cold caches.
_SECONDS_A_TRANSFER = 350e-6
_SECONDS_A_PEER = 60e-6
_SECONDS_A_GUARD = 80e-6
_SECONDS_A_COPIED_BYTE = 0.2e-9


@dataclass(frozen=True)
class Pace:
    """`backward` ends at the last gradient; `forward` lasts from `step()` to the next first one.

    `update` is the optimizer's time for all gradients, and `clipped` puts a barrier before it.
    `contention` is the share of the transfers' processor time that training loses.
    """

    backward: float = 0.0
    forward: float = 0.0
    update: float = 0.0
    clipped: bool = False
    contention: float = 1.0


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

    @property
    def overhead(self) -> float:
        """Processor seconds for one transfer, whatever its size."""
        return _SECONDS_A_TRANSFER + _SECONDS_A_PEER * (self.parties - 1)

    def share(self, kind: Kind) -> float:
        """How many times its slice a party sends in a transfer."""
        return self.parties - 1 if kind == Kind.SWAP else 1 - 1 / self.parties

    def summing(self, kind: Kind, nbytes: int) -> float:
        """Processor seconds for the sums of a transfer."""
        return 0.0 if kind == Kind.PULL else self.share(kind) * nbytes * _SECONDS_A_COPIED_BYTE


@dataclass(frozen=True)
class Load:
    """A slice. Times are as in `planner.Gradient`, and `first` is a push or a swap."""

    nbytes: int
    ready: float
    needed: float
    packed: bool
    first: Kind


def simulate(
    loads: Sequence[Load], pace: Pace, network: Network, window: int, *, priority: bool, guards: int
) -> tuple[tuple[Transfer, ...], float]:
    """The order of transfers for slices in order of readiness, and the step time that it gives.

    `guards` counts the tensors that stay in flight after backward: none in an inline plan.
    """
    timed = _carry(loads, network, window, priority)
    order = tuple(transfer for transfer, _ in timed)
    landed = {index: at for (_, index), at in timed}
    clock = pace.backward
    if pace.clipped and guards:
        pushed = [at for (kind, _), at in timed if kind != Kind.PULL]
        clock = max([clock, *pushed]) + network.latency + network.overhead
    total = max(1, sum(load.nbytes for load in loads))
    computed = 0.0
    for index in sorted(landed, key=lambda index: (loads[index].needed, landed[index])):
        needed = min(loads[index].needed, pace.forward)
        clock = max(clock + needed - computed, landed[index])
        clock += pace.update * loads[index].nbytes / total
        computed = needed
    costs = _costs(loads, order, pace, network, guards)
    return order, clock + pace.forward - computed + costs


def _costs(
    loads: Sequence[Load], order: Sequence[Transfer], pace: Pace, network: Network, guards: int
) -> float:
    """Seconds that a step loses besides waiting for an ideal link."""
    moves = [(kind, loads[index].nbytes) for kind, index in order]
    background = sum(network.overhead + network.summing(*move) for move in moves)
    copied = 2 * sum(load.nbytes for load in loads if load.packed)
    seconds = _SECONDS_A_COPIED_BYTE * copied + _SECONDS_A_GUARD * guards
    if guards:
        background += network.effort * sum(network.share(kind) * n for kind, n in moves)
    if guards and network.parties > 2:
        # Senders are never quite in step, so their slices queue at each receiver's link.
        largest = max(nbytes for _, nbytes in moves)
        seconds += 2 * largest * network.share(Kind.PUSH) / network.bandwidth
    return seconds + pace.contention * background


def _carry(
    loads: Sequence[Load], network: Network, window: int, priority: bool
) -> list[tuple[Transfer, float]]:
    """Each transfer in order of issue, with the time at which it ends."""
    timed: list[tuple[Transfer, float]] = []
    flying: deque[tuple[Transfer, float]] = deque()
    summed: list[tuple[float, int]] = []
    now = free_at = 0.0
    pushed = in_flight = 0
    while pushed < len(loads) or flying or summed:
        while flying and flying[0][1] <= now:
            kind, index = flying.popleft()[0]
            in_flight -= kind.weigh(loads[index].nbytes, network.parties)
            if kind == Kind.PUSH:
                heapq.heappush(summed, (loads[index].needed, index))
        room = in_flight < window or not flying
        can_push = pushed < len(loads) and loads[pushed].ready <= now
        if room and can_push and (priority or not summed):
            index, pushed = pushed, pushed + 1
            kind = loads[index].first
        elif room and summed:
            index, kind = heapq.heappop(summed)[1], Kind.PULL
        else:
            times = [flying[0][1]] if flying else []
            if room and pushed < len(loads):
                times.append(loads[pushed].ready)
            now = min(times, default=now)
            continue
        nbytes = loads[index].nbytes
        sending = nbytes * network.share(kind) / network.bandwidth
        free_at = max(free_at, now) + max(network.overhead, sending)
        timed.append((Transfer(kind, index), free_at + network.latency))
        flying.append(timed[-1])
        in_flight += kind.weigh(nbytes, network.parties)
    return timed

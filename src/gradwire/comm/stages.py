"""The messages and sums that each transfer of a point-to-point reduction consists of.

With two levels, each host has a delegate for each slice, and its ranks take turns at that.
The delegate gathers and sums its host's values, pushes and pulls with the other delegates, and
spreads the result. Each of those stages has a lane, so that none holds up another.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from gradwire.comm.channel import Message, Tag
from gradwire.comm.inboxes import Inbox
from gradwire.comm.lane import Task
from gradwire.plan.schedule import Kind

if TYPE_CHECKING:
    from gradwire.comm.point_to_point import PointToPoint

NETWORK, GATHER, SPREAD = "network", "gather", "spread"
_TAGS_A_SLICE = 4
PUSH_TAG, PULL_TAG, _GATHER_TAG, _SPREAD_TAG = range(_TAGS_A_SLICE)


def average(parts: Sequence[Tensor], mine: int, scale: float, out: Tensor) -> None:
    """Write `scale` times the sum of `parts`, added in order. All but `mine` may be spoiled."""
    rest = parts[1:]
    if out.dtype.itemsize < 4:
        total = parts[0].float()
    elif mine != 0 or not rest:
        total = parts[0]
    else:
        total, rest = parts[1], [parts[0], *parts[2:]]
    for part in rest:
        total.add_(part)
    torch.mul(total, scale, out=out)


class Journey:
    """What the stages of one slice share on this rank."""

    def __init__(self, reduction: PointToPoint, index: int) -> None:
        self.reduction, self.index = reduction, index
        self.link, self.two_levels = reduction.link, reduction.topology.two_levels
        self.rank = self.link.rank
        self.length, self.dtype = reduction.layout.lengths[index], reduction.layout.dtypes[index]
        self.parties = reduction.parties(index)
        self.bounds = reduction.layout.bounds(index, len(self.parties))
        self.host = reduction.topology.host
        self.delegate = self.host[index % len(self.host)]
        #: How many of this rank's stages have finished.
        self.finished = self.stages = 0
        #: The values to send next, and then the average.
        self.values: Tensor
        #: The part of the average that this rank has summed.
        self.mine: Tensor
        #: Under a codec, each owner's coded sum.
        self.messages: list[Tensor] = []
        #: Receives of the average, posted as soon as its memory is free.
        self.posted: list[Message] = []
        self._tag = reduction.layout.schedule.fingerprint + index * _TAGS_A_SLICE

    def send(self, tensor: Tensor, peer: int, tag: int) -> Message:
        return self.link.data.send(tensor, peer, Tag.hashed(self._tag + tag))

    def receive(self, tensor: Tensor, peer: int, tag: int) -> Message:
        return self.link.data.receive(tensor, peer, Tag.hashed(self._tag + tag))

    def parts(self, tensor: Tensor) -> Sequence[Tensor]:
        return tensor.tensor_split(self.bounds[1:-1])

    def others(self, ranks: Sequence[int]) -> list[tuple[int, int]]:
        """(position, rank) of the other ranks, starting after this one to spread the load."""
        me = ranks.index(self.rank)
        return [(at % len(ranks), ranks[at % len(ranks)]) for at in range(me + 1, me + len(ranks))]


class Stage(Task):
    """One stage of a slice. The first waits for the slice's tensors, later ones for the last."""

    sums = False

    def __init__(self, journey: Journey) -> None:
        super().__init__()
        self.journey, self._position = journey, journey.stages
        journey.stages += 1
        self.nbytes = journey.length * journey.dtype.itemsize
        self._inbox: Inbox | None = None

    def ready(self) -> bool:
        journey = self.journey
        return journey.finished == self._position and journey.reduction.offered(journey.index)

    def start(self) -> None:
        if self._position == 0:
            self.journey.values = self.journey.reduction.source(self.journey.index)
        self._send()

    def finish(self) -> None:
        journey = self.journey
        self._use()
        if self._inbox is not None:
            journey.reduction.inboxes.give_back(self._inbox)
        # Another lane may run the next stage to its end as soon as the count has risen.
        journey.finished = self._position + 1
        if self._position + 1 == journey.stages:
            del journey.values
            journey.reduction.land(journey.index)
        elif journey.two_levels:
            journey.link.lane(NETWORK).pump()
            journey.link.lane(SPREAD).pump()

    def _send(self) -> None:
        raise NotImplementedError

    def _use(self) -> None:
        """Use what arrived."""

    def _expect(
        self, ranks: Sequence[int], elements: int, tag: int, dtype: torch.dtype | None = None
    ) -> None:
        journey = self.journey
        self._inbox = journey.reduction.inboxes.take(
            len(ranks) - 1, elements, dtype or journey.dtype
        )
        peers = [rank for rank in ranks if rank != journey.rank]
        for row, peer in zip(self._inbox.rows, peers, strict=True):
            self.messages.append(journey.receive(row, peer, tag))

    def _sum(self, ranks: Sequence[int], mine: Tensor, out: Tensor) -> None:
        assert self._inbox is not None
        me, theirs = ranks.index(self.journey.rank), self._inbox.rows
        # The first level divides, so that a host's sum cannot overflow in half precision.
        scale = 1 / self.journey.link.size if self._position == 0 else 1.0
        average([*theirs[:me], mine, *theirs[me:]], me, scale, out)

    def _claim(self) -> Tensor:
        """Make `journey.values` the place of the average, and return what it was before."""
        journey, before = self.journey, self.journey.values
        if self._position == 0:
            journey.values = journey.reduction.result(journey.index, before)
        return before


class _Push(Stage):
    name, sums = "push", True

    def expect(self) -> None:
        journey = self.journey
        me = journey.parties.index(journey.rank)
        self._expect(journey.parties, journey.bounds[me + 1] - journey.bounds[me], PUSH_TAG)

    def _send(self) -> None:
        journey = self.journey
        self._parts = journey.parts(journey.values)
        # A sum cannot come back before its part has left, so one memory can await both. Posting
        # now spares the pull a handshake behind everything in flight.
        if self._position or journey.reduction.in_place_now(journey.index):
            self._await_sums(self._parts)
        for party, peer in journey.others(journey.parties):
            self.messages.append(journey.send(self._parts[party], peer, PUSH_TAG))

    def _use(self) -> None:
        journey, source = self.journey, self._claim()
        parts = self._parts if journey.values is source else journey.parts(journey.values)
        if not journey.posted:
            self._await_sums(parts)
        me = journey.parties.index(journey.rank)
        journey.mine = parts[me]
        self._sum(journey.parties, self._parts[me], journey.mine)
        del self._parts
        journey.reduction.summed(journey.index)

    def _await_sums(self, parts: Sequence[Tensor]) -> None:
        journey = self.journey
        for party, peer in journey.others(journey.parties):
            journey.posted.append(journey.receive(parts[party], peer, PULL_TAG))


class _Pull(Stage):
    name = "pull"

    def _send(self) -> None:
        journey = self.journey
        self.messages, journey.posted = journey.posted, []
        for _, peer in journey.others(journey.parties):
            self.messages.append(journey.send(journey.mine, peer, PULL_TAG))
        del journey.mine


class _Swap(Stage):
    name, sums = "push_and_pull", True

    def __init__(self, journey: Journey) -> None:
        super().__init__(journey)
        self.nbytes = Kind.SWAP.weigh(self.nbytes, len(journey.parties))

    def expect(self) -> None:
        self._expect(self.journey.parties, self.journey.length, PUSH_TAG)

    def _send(self) -> None:
        journey = self.journey
        for _, peer in journey.others(journey.parties):
            self.messages.append(journey.send(journey.values, peer, PUSH_TAG))

    def _use(self) -> None:
        journey, source = self.journey, self._claim()
        self._sum(journey.parties, source, journey.values)
        journey.reduction.summed(journey.index)


class _Gather(Stage):
    def expect(self) -> None:
        journey = self.journey
        if journey.rank == journey.delegate:
            self._expect(journey.host, journey.length, _GATHER_TAG)

    def _send(self) -> None:
        journey = self.journey
        if journey.rank != journey.delegate:
            self.messages.append(journey.send(journey.values, journey.delegate, _GATHER_TAG))

    def _use(self) -> None:
        journey, source = self.journey, self._claim()
        if journey.rank == journey.delegate:
            self._sum(journey.host, source, journey.values)
        else:
            journey.posted.append(journey.receive(journey.values, journey.delegate, _SPREAD_TAG))


class _Spread(Stage):
    def _send(self) -> None:
        journey = self.journey
        self.messages, journey.posted = journey.posted, []
        if journey.rank == journey.delegate:
            for _, peer in journey.others(journey.host):
                self.messages.append(journey.send(journey.values, peer, _SPREAD_TAG))


_PLAIN: Mapping[Kind, type[Stage]] = {Kind.PUSH: _Push, Kind.PULL: _Pull, Kind.SWAP: _Swap}


def make(reduction: PointToPoint, coded: Mapping[Kind, type[Stage]]) -> dict[str, list[Stage]]:
    """This rank's stages, by lane. Each lane keeps the schedule's order, so none can deadlock."""
    two_levels = reduction.topology.two_levels
    lanes: dict[str, list[Stage]] = {NETWORK: []}
    if two_levels:
        lanes |= {SPREAD: [], GATHER: []}
    journeys = [Journey(reduction, index) for index in range(len(reduction.slices))]
    for kind, index in reduction.layout.schedule.order:
        journey = journeys[index]
        if two_levels and kind != Kind.PULL:
            lanes[GATHER].append(_Gather(journey))
        if journey.rank in journey.parties:
            crossings = coded if index in reduction.layout.coded else _PLAIN
            lanes[NETWORK].append(crossings[kind](journey))
        if two_levels and kind != Kind.PUSH:
            lanes[SPREAD].append(_Spread(journey))
    return lanes

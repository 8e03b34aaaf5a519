"""The push and the pull of a slice under a lossy codec.

A rank adds its gradient to its residual and sends each owner that part, coded. An owner sums in
float32 and codes the sum. All ranks, the owner too, take the average from that one message.
"""

from itertools import pairwise

import torch
from torch import Tensor

from gradwire.comm.codecs import padded
from gradwire.comm.stages import PULL_TAG, PUSH_TAG, Journey, Stage


class _Coded(Stage):
    def __init__(self, journey: Journey) -> None:
        super().__init__(journey)
        assert journey.reduction.residuals is not None
        self._codec = journey.reduction.residuals.codec
        self._spans = [(padded(low), padded(high)) for low, high in pairwise(journey.bounds)]
        self._sizes = [self._codec.nbytes(high - low) for low, high in self._spans]
        self._me = journey.parties.index(journey.rank)
        self.nbytes = sum(self._sizes)

    def _decode(self, party: int) -> None:
        journey, (low, high) = self.journey, self._spans[party]
        out = journey.values[low:high]
        direct = out.dtype == torch.float32 and len(out) == high - low
        sums = out if direct else out.new_empty(high - low, dtype=torch.float32)
        if high > low:
            self._codec.decode_times(journey.messages[party], 1 / journey.link.size, sums)
            if not direct:
                out.copy_(sums[: len(out)])


class CodedPush(_Coded):
    name, sums = "push", True

    def expect(self) -> None:
        self._expect(self.journey.parties, self._sizes[self._me], PUSH_TAG, torch.uint8)

    def _send(self) -> None:
        journey = self.journey
        residual = journey.reduction.owed[journey.index]
        # The sum within a host has already been divided by the number of ranks.
        undo = journey.link.size if self._position else 1
        residual[: journey.length].add_(journey.values, alpha=undo)
        journey.messages = [residual.new_empty(size, dtype=torch.uint8) for size in self._sizes]
        for party, peer in journey.others(journey.parties):
            journey.posted.append(journey.receive(journey.messages[party], peer, PULL_TAG))
            self.messages.append(journey.send(self._encode(party), peer, PUSH_TAG))

    def _use(self) -> None:
        assert self._inbox is not None
        journey, total = self.journey, self._part(self._me)
        self._claim()
        for row in self._inbox.rows if len(total) else ():
            self._codec.add_to(row, total)
        journey.messages[self._me] = self._encode(self._me)
        self._decode(self._me)
        journey.reduction.summed(journey.index)

    def _part(self, party: int) -> Tensor:
        return self.journey.reduction.owed[self.journey.index][slice(*self._spans[party])]

    def _encode(self, party: int) -> Tensor:
        part = self._part(party)
        return self._codec.encode(part) if len(part) else self.journey.messages[party]


class CodedPull(_Coded):
    name = "pull"

    def _send(self) -> None:
        journey = self.journey
        self.messages, journey.posted = journey.posted, []
        for _, peer in journey.others(journey.parties):
            self.messages.append(journey.send(journey.messages[self._me], peer, PULL_TAG))

    def _use(self) -> None:
        for party, _ in self.journey.others(self.journey.parties):
            self._decode(party)
        self.journey.messages = []

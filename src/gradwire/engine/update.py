"""One `step()` of the user's optimizer, which runs bucket by bucket as the gradients land."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from gradwire import grains, updater
from gradwire.engine import guard
from gradwire.engine.bucket import Bucket
from gradwire.engine.round import Round
from gradwire.engine.table import Record
from gradwire.updater import Part, Updater


class Update:
    """It has the optimizer's settings of the moment at which it is made."""

    def __init__(
        self, optimizer: Optimizer, groups: Mapping[Record, int], records: list[Record]
    ) -> None:
        self.optimizer, self._groups, self._updater = optimizer, groups, Updater.frozen(optimizer)
        self._left = len(records)
        self._reads_marks = grains.needs_trial(updater.plain_class(optimizer))
        #: An alias of each weight, until it is updated.
        self.weights: dict[Record, Tensor] = {}
        self._kept: dict[Record, Kept] = {}

    def protect(
        self, record: Record, kept: Sequence[Tensor], round: Round, buckets: Sequence[Bucket]
    ) -> None:
        """Guard a weight's aliases and the tensors of its state, until it is updated."""
        self._kept[record] = Kept(kept, round, buckets)

    def run(self, records: list[Record], grads: list[Any]) -> None:
        states = vars(self.optimizer)["state"]
        parts = [self._part(r, grad, states) for r, grad in zip(records, grads, strict=True)]
        befores = [part.state.copy() for part in parts]
        if parts:
            self._updater.apply(parts)
        for record, part, before in zip(records, parts, befores, strict=True):
            changed = {k: v for k, v in part.state.items() if k not in before or before[k] is not v}
            record.state_in_place = not changed and len(before) == len(part.state)
            if not record.state_in_place:
                state = states.setdefault(record.param, {})
                state.update(changed)
                for name in before.keys() - part.state.keys():
                    del state[name]
            if record in self._kept:
                self._kept.pop(record).release()
        self._left -= len(records)
        if not self._left:
            guard.release_optimizer(self.optimizer, self)

    def cancel(self) -> list[Record]:
        """Take off its guards. Returns the weights that it has not updated."""
        while self._kept:
            self._kept.popitem()[1].release()
        guard.release_optimizer(self.optimizer, self)
        left, self.weights = list(self.weights), {}
        return left

    def _part(self, record: Record, grad: Tensor, states: Mapping[Tensor, Any]) -> Part:
        value, state = self.weights.pop(record), dict(states.get(record.param, ()))
        if (kept := self._kept.get(record)) is not None:
            state = {name: kept.plain.get(id(each), each) for name, each in state.items()}
        if self._reads_marks:
            updater.like(record.param, value)
        return Part(value, grad, state, self._groups[record])


class Kept:
    """The keeper of the guards on the other ways to one weight and its state."""

    def __init__(
        self, tensors: Sequence[Tensor], round: guard.Pending, buckets: Sequence[Any]
    ) -> None:
        self._tensors, self._round, self._buckets = tensors, round, buckets
        #: By the `id` of each tensor: an alias with no guard.
        self.plain = {id(tensor): guard.protect(tensor, self) for tensor in tensors}

    def touched(self, use: guard.Use) -> None:
        self._round.settle(self._buckets)

    def release(self) -> None:
        for tensor in self._tensors:
            guard.release(tensor, self)

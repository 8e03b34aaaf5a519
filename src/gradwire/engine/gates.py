"""Gates: a step puts off each update that can wait, until its weight is needed.

A gate is the keeper of the guard on one weight, from one `step()` to the weight's next use.
Code that takes a raw pointer passes any guard unseen. So a weight's update is put off only after
its gates have seen some training forwards read it, and only while nothing else holds its memory.
"""

import sys
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from gradwire import compat
from gradwire.comm.link import Link
from gradwire.engine import guard
from gradwire.engine.bucket import Bucket, Operation
from gradwire.engine.clock import Clock
from gradwire.engine.guard import Use
from gradwire.engine.round import Round
from gradwire.engine.table import Record
from gradwire.errors import GradwireError
from gradwire.updater import Part, Updater

#: The training forwards that must be seen to read a weight.
PROBES = 2
_PROBING = "is still being probed for reads that the guard cannot see"


@dataclass(frozen=True)
class Outcome:
    """How many parameters a step put off, and why it did not put off the rest."""

    deferred: int
    reason: str


class Gate:
    """With no `bucket`, the weight is up to date, and the gate only watches for a training read."""

    def __init__(self, gates: "Gates", record: Record, round: Round, bucket: Bucket | None) -> None:
        self._gates, self.record, self._round, self.bucket = gates, record, round, bucket
        self.saw_training = False
        #: The backward pass, if any, in which it saw its first read.
        self.read_in_backward: int | None = None

    def touched(self, use: Use) -> None:
        gates, clock = self._gates, self._gates.clock
        if (training := clock.in_training) and self.record.index not in gates.needed:
            gates.needed[self.record.index] = clock.now() - clock.stepped_at
        if self.bucket is not None:
            self.read_in_backward = compat.running_backward() if use is Use.OTHER else None
            self._round.settle([self.bucket])
        # An EMA update or an evaluation proves nothing about the reads of a training forward.
        self.saw_training |= training and use is Use.TRAINING
        if self.bucket is not None or self.saw_training or use is Use.UNGUARDED:
            guard.release(self.record.param, self)

    def zero_later(self) -> bool:
        return False


class Gates:
    """The gates of one table. Guarded tensors keep them alive, if the optimizer is dropped."""

    def __init__(self, clock: Clock) -> None:
        self.clock = clock
        #: The latest round whose backward pass has ended.
        self.round: Round | None = None
        #: By index: the gates that have yet to be judged.
        self.active: dict[int, Gate] = {}
        #: By index: the seconds of computing from the last step to the first read.
        self.needed: dict[int, float] = {}

    def judge(self, index: int, link: Link) -> None:
        """A gradient proves that forward read the parameter, so its gate must have seen that."""
        if (gate := self.active.pop(index, None)) is None:
            return
        record = gate.record
        missed_forward = gate.read_in_backward == compat.running_backward()
        if not (guard.release(record.param, gate) or missed_forward):
            record.seen_reads += gate.saw_training
        elif gate.bucket is None:
            record.read_unseen = True
        else:
            link.raise_everywhere(
                GradwireError(
                    f"Parameter {record.name} was read by code that gradwire cannot see (such as "
                    "a C++ extension), perhaps before its last update. Earlier steps did not read "
                    "it that way.\nCall optimizer.synchronize() before that code, or pass "
                    "priority=False."
                )
            )

    def open_all(self) -> None:
        """Apply all pending updates, and take all guards off. Any thread may call it."""
        gates = self.active.copy()
        if self.round is not None:
            self.round.settle_all()
        for gate in gates.values():
            gate.touched(Use.UNGUARDED)

    def prepare_whole_step(self, groups: Mapping[Record, int]) -> None:
        """Get these parameters and their gradients ready for the optimizer's own `step()`."""
        round = self.round
        indices = [record.index for record in groups]
        if round is not None and round.pending:
            round.settle(dict.fromkeys(filter(None, map(round.bucket_of, indices))))
        self._drop(indices)
        self.needed.update(dict.fromkeys(indices, 0.0))

    def step(self, optimizer: Optimizer, groups: Mapping[Record, int]) -> Outcome:
        """Put off what can wait, and update the rest. `groups` has each parameter's group.

        Every wait comes before the first change, so an interrupted step has done nothing.
        """
        round = self.round
        assert round is not None
        with compat.unguarded():
            records = [record for record in groups if record.param.grad is not None]
        self._drop([record.index for record in records])
        while True:
            with guard.lock:
                with compat.unguarded():
                    now = {r: why for r in records if (why := _why_now(r, round, optimizer))}
                first = list(filter(None, (round.bucket_of(record.index) for record in now)))
                if not first or round.has_landed(first):
                    update = _Update(optimizer, groups, records)
                    self._put_off(round, update, [r for r in records if r not in now])
                    round.settle(first)
                    self._update_now(round, update, now)
                    break
            round.wait(first)
        compat.mark_stepped(optimizer)
        return Outcome(len(records) - len(now), _summary(now))

    def _put_off(self, round: Round, update: "_Update", records: list[Record]) -> None:
        operation = Operation(update.run)
        with compat.plain_modes():
            for record in records:
                bucket = round.bucket_of(record.index)
                assert bucket is not None
                self.needed.pop(record.index, None)
                self.active[record.index] = gate = Gate(self, record, round, bucket)
                update.weights[record] = guard.protect(record.param, gate)
                bucket.enqueue(operation, record)
        guard.protect_optimizer(update.optimizer, round)

    def _update_now(self, round: Round, update: "_Update", reasons: Mapping[Record, str]) -> None:
        update.weights.update({record: record.param.detach() for record in reasons})
        with self.clock.working(), torch.no_grad():
            update.run(list(reasons), [record.param.grad for record in reasons])
        for record, reason in reasons.items():
            self.needed[record.index] = 0.0
            if reason == _PROBING:
                del self.needed[record.index]
                self.active[record.index] = gate = Gate(self, record, round, None)
                guard.watch(record.param, gate)

    def _drop(self, indices: Sequence[int]) -> None:
        """Take off the gates of earlier steps, whose updates must come first."""
        for index in self.active.keys() & indices if self.active else ():
            self.active[index].touched(Use.UNGUARDED)
            del self.active[index]


class _Update:
    """One `step()` of the user's optimizer, with the settings of that moment."""

    def __init__(
        self, optimizer: Optimizer, groups: Mapping[Record, int], records: list[Record]
    ) -> None:
        self.optimizer, self._groups, self._updater = optimizer, groups, Updater.frozen(optimizer)
        self._left = len(records)
        #: An alias of each weight, until it is updated.
        self.weights: dict[Record, Tensor] = {}

    def run(self, records: list[Record], grads: list[Any]) -> None:
        states = vars(self.optimizer)["state"]
        parts = [
            Part(self.weights.pop(record), grad, states.get(record.param, {}), self._groups[record])
            for record, grad in zip(records, grads, strict=True)
        ]
        if parts:
            self._updater.apply(parts)
        for record, part in zip(records, parts, strict=True):
            if part.state:
                states[record.param] = part.state
        self._left -= len(records)
        if not self._left:
            guard.release_optimizer(self.optimizer)


def _why_now(record: Record, round: Round, optimizer: Optimizer) -> str | None:
    param, bucket = record.param, round.bucket_of(record.index)
    if record.read_unseen:
        return "is read by code that the guard cannot see"
    if bucket is None or not bucket.carries(record):
        return "had landed by then, since a gradient was read or has an alias"
    if not guard.can_protect(param):
        return "is a tensor subclass"
    if compat.aliases(param) or (param.is_cpu and param.untyped_storage().is_shared()):
        return "shares its memory with another tensor, such as a kept state_dict()"
    if compat.holders(param) > 0:
        return "is held by a TorchScript module or by a graph that is still alive"
    if _state_is_kept_for(optimizer, param):
        return "has optimizer state that something else holds"
    return None if record.seen_reads >= PROBES else _PROBING


def _summary(reasons: Mapping[Record, str]) -> str:
    firsts = {reason: record.name for record, reason in reversed(list(reasons.items()))}
    return "; ".join(
        f"{firsts[reason]} {reason}" + (f" (and {count - 1} more)" if count > 1 else "")
        for reason, count in Counter(reasons.values()).items()
    )


def _references(holder: dict[Any, Any], key: Any) -> int:
    return sys.getrefcount(holder[key])


# What `_references` gives for a value that only its holder refers to.
_ALONE = _references({0: []}, 0)


def state_is_kept(optimizer: Optimizer) -> bool:
    """Whether someone holds the optimizer's table of state, and could read it past the guard."""
    return _references(vars(optimizer), "state") > _ALONE


def _state_is_kept_for(optimizer: Optimizer, param: Tensor) -> bool:
    """The same for the state of one parameter, as a kept `state_dict()` does."""
    states = vars(optimizer)["state"]
    if param not in states:
        return False
    if _references(states, param) > _ALONE:
        return True
    state = states[param]
    return any(
        isinstance(state[name], Tensor)
        and (_references(state, name) > _ALONE or compat.aliases(state[name]) > 0)
        for name in state
    )

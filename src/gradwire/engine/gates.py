"""Gates: a step puts off each update that can wait, until its weight is needed.

A gate is the keeper of the guard on one weight, from one `step()` to the weight's next use.
Code that takes a raw pointer passes any guard unseen. So a weight's update is put off only after
its gates have seen some training forwards read it, and only while each way to it has a guard.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from gradwire import compat
from gradwire.comm.link import Link
from gradwire.compat import calls
from gradwire.engine import causes, guard, kept
from gradwire.engine.bucket import Bucket, DenseBucket, Operation
from gradwire.engine.causes import Cause
from gradwire.engine.clock import START, Clock, Reading
from gradwire.engine.guard import Use
from gradwire.engine.notices import Notices
from gradwire.engine.round import Round
from gradwire.engine.table import Record
from gradwire.engine.update import Update
from gradwire.errors import GradwireError

#: The training forwards that must be seen to read a weight.
PROBES = 2


@dataclass(frozen=True)
class Deferral:
    """How many parameters a step put off, and why it did not put off the rest."""

    deferred: int
    reason: str


class Gate:
    """With no `buckets`, the weight is up to date, and it only watches for a training read."""

    def __init__(
        self, gates: "Gates", record: Record, round: guard.Pending, buckets: Sequence[Any]
    ) -> None:
        self._gates, self.record, self._round, self.buckets = gates, record, round, buckets
        self.saw_training = False
        #: The backward pass, if any, in which it saw its first read.
        self.read_in_backward: int | None = None

    def touched(self, use: Use) -> None:
        gates, clock = self._gates, self._gates.clock
        if (training := clock.in_training) and self.record.index not in gates.needed:
            gates.needed[self.record.index] = clock.read()
        if self.buckets:
            self.read_in_backward = compat.running_backward() if use is Use.OTHER else None
            if training and use is Use.OTHER:
                gates.note_other_read(self.record)
            self._round.settle(self.buckets)
        # An EMA update or an evaluation proves nothing about the reads of a training forward.
        self.saw_training |= training and use is Use.TRAINING
        if self.buckets or self.saw_training or use is Use.UNGUARDED:
            guard.release(self.record.param, self)


class Gates:
    """The gates of one table. Guarded tensors keep them alive, if the optimizer is dropped."""

    def __init__(self, clock: Clock, notices: Notices) -> None:
        self.clock, self.notices = clock, notices
        #: The latest round whose backward pass has ended.
        self.round: Round | None = None
        #: By index: the gates that have yet to be judged.
        self.active: dict[int, Gate] = {}
        #: By index: when it was first read after the last step.
        self.needed: dict[int, Reading] = {}
        self._read_in_forward: bool | None = None

    def note_other_read(self, record: Record) -> None:
        """A forward without gradients overlaps like any other. A copy of all weights does not."""
        if self._read_in_forward is None:
            self._read_in_forward = calls.is_running()
        if not self._read_in_forward:
            self.notices.lose(causes.WEIGHTS_READ, record.spec.nbytes)

    def judge(self, index: int, link: Link) -> None:
        """A gradient proves that forward read the parameter, so its gate must have seen that."""
        if (gate := self.active.pop(index, None)) is None:
            return
        record = gate.record
        missed_forward = gate.read_in_backward == compat.running_backward()
        if not (guard.release(record.param, gate) or missed_forward):
            record.seen_reads += gate.saw_training
        elif not gate.buckets:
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
        """Apply all pending updates, and take the guards off the weights. Any thread may."""
        gates = self.active.copy()
        if self.round is not None:
            self.round.settle_all()
        for gate in gates.values():
            gate.touched(Use.UNGUARDED)

    def unwatch_all(self) -> None:
        if self.round is not None:
            self.round.unwatch(self.round.watched)

    def prepare_whole_step(self, groups: Mapping[Record, int], cause: Cause) -> Deferral:
        """Get these parameters and their gradients ready for the optimizer's own `step()`."""
        round = self.round
        indices = [record.index for record in groups]
        if round is not None:
            round.unwatch(indices)
        if round is not None and round.pending:
            round.settle(dict.fromkeys(filter(None, map(round.bucket_of, indices))))
        self.drop(indices)
        self.needed.update(dict.fromkeys(indices, START))
        if cause.cure:
            self.notices.lose(cause, sum(record.spec.nbytes for record in groups))
        return Deferral(0, cause.what)

    def step(self, optimizer: Optimizer, groups: Mapping[Record, int]) -> Deferral:
        """Put off what can wait, and update the rest. `groups` has each parameter's group.

        Every wait comes before the first change, so an interrupted step has done nothing.
        """
        round = self.round
        assert round is not None
        with compat.unguarded():
            records = [record for record in groups if record.param.grad is not None]
        self.drop([record.index for record in records])
        round.unwatch(record.index for record in groups)
        while True:
            with guard.lock:
                with compat.unguarded():
                    found = {record: _other_ways(record, round, optimizer) for record in records}
                    units = _join_units(found, round, optimizer)
                now = {record: why for record, why in found.items() if isinstance(why, Cause)}
                first = list(filter(None, (round.bucket_of(record.index) for record in now)))
                if not first or round.has_landed(first):
                    update = Update(optimizer, groups, records)
                    later = {r: ways for r, ways in found.items() if isinstance(ways, list)}
                    self._put_off(round, update, later, units)
                    round.settle(first)
                    self._update_now(round, update, now)
                    break
                del found
            round.wait(first)
        compat.mark_stepped(optimizer)
        self._read_in_forward = None
        return Deferral(len(records) - len(now), summary(now))

    def put_off(self, record: Record, round: guard.Pending, buckets: Sequence[Any]) -> Tensor:
        """Guard a weight until `buckets` are settled. Returns an alias with no guard."""
        self.needed.pop(record.index, None)
        self.active[record.index] = gate = Gate(self, record, round, buckets)
        return guard.protect(record.param, gate)

    def probe(self, record: Record, round: guard.Pending) -> None:
        """Watch for a training forward's read of a weight that is up to date."""
        self.needed.pop(record.index, None)
        self.active[record.index] = gate = Gate(self, record, round, ())
        guard.watch(record.param, gate)

    def _put_off(
        self,
        round: Round,
        update: Update,
        ways: Mapping[Record, list[Tensor]],
        units: Mapping[Record, Sequence[Bucket]],
    ) -> None:
        operation = Operation(update.run, update.cancel)
        with compat.plain_modes():
            for record, others in ways.items():
                bucket = round.bucket_of(record.index)
                assert bucket is not None
                buckets = units.get(record) or [bucket]
                update.weights[record] = self.put_off(record, round, buckets)
                if others:
                    update.protect(record, others, round, buckets)
                bucket.enqueue(operation, record)
        if ways:
            guard.protect_optimizer(update.optimizer, update, round)

    def _update_now(self, round: Round, update: Update, reasons: Mapping[Record, Cause]) -> None:
        update.weights.update({record: record.param.detach() for record in reasons})
        with self.clock.working(), torch.no_grad():
            update.run(list(reasons), [record.param.grad for record in reasons])
        for record, cause in reasons.items():
            self.needed[record.index] = START
            if cause is causes.PROBING:
                self.probe(record, round)
            elif isinstance(bucket := round.bucket_of(record.index), DenseBucket):
                if cause is not causes.LANDED:
                    self.notices.lose(cause, record.spec.nbytes)
                elif bucket not in round.unasked:
                    self.notices.lose(cause, record.spec.nbytes, round.read_at)

    def drop(self, indices: Sequence[int]) -> None:
        """Take off the gates of earlier steps, whose updates must come first."""
        for index in self.active.keys() & indices if self.active else ():
            self.active[index].touched(Use.UNGUARDED)
            del self.active[index]


def _join_units(
    found: dict[Record, list[Tensor] | Cause], round: Round, optimizer: Optimizer
) -> dict[Record, list[Bucket]]:
    """Judge again the weights that lie side by side in one buffer, as cuDNN's recurrent ones do.

    Each leads to the others' memory. So all wait or none does, and reading one updates them all.
    Returns the buckets of each one's unit.
    """
    aliased = {id(record.param): record for record, why in found.items() if why is causes.ALIASED}
    buckets = {}
    for params in kept.side_by_side(record.param for record in aliased.values()) if aliased else ():
        unit = [aliased[id(param)] for param in params]
        ways = {record: _other_ways(record, round, optimizer, params) for record in unit}
        cause = next((why for why in ways.values() if isinstance(why, Cause)), None)
        found.update(ways if cause is None else dict.fromkeys(unit, cause))
        together = list(dict.fromkeys(filter(None, (round.bucket_of(r.index) for r in unit))))
        buckets.update(dict.fromkeys(unit, together))
    return buckets


def _other_ways(
    record: Record, round: Round, optimizer: Optimizer, unit: Sequence[Tensor] = ()
) -> list[Tensor] | Cause:
    """The other tensors to guard along with a weight, or why its update cannot wait."""
    param, bucket = record.param, round.bucket_of(record.index)
    if record.read_unseen:
        return causes.READ_UNSEEN
    if bucket is None or not bucket.carries(record):
        return causes.LANDED
    if isinstance(aliases := _aliases(param, unit), Cause):
        return aliases
    if (state := kept.state_of(optimizer, param, in_place=record.state_in_place)) is None:
        return causes.STATE_KEPT
    return aliases + state if record.seen_reads >= PROBES else causes.PROBING


def aliases_to_guard(record: Record) -> list[Tensor] | Cause:
    """The same for a weight that has been updated, and has only to arrive."""
    if record.read_unseen:
        return causes.READ_UNSEEN
    aliases = _aliases(record.param, ())
    return aliases if isinstance(aliases, Cause) or record.seen_reads >= PROBES else causes.PROBING


def _aliases(param: Tensor, unit: Sequence[Tensor]) -> list[Tensor] | Cause:
    if not guard.can_protect(param):
        return causes.SUBCLASS
    if (aliases := kept.aliases_of(param, unit)) is None:
        return causes.ALIASED
    return causes.HELD if compat.holders(param) > 0 else aliases


def summary(reasons: Mapping[Record, Cause]) -> str:
    firsts = {cause: record.name for record, cause in reversed(list(reasons.items()))}
    return "; ".join(
        cause.what.replace("a weight", firsts[cause], 1)
        + (f" (and {count - 1} more)" if count > 1 else "")
        for cause, count in Counter(reasons.values()).items()
    )

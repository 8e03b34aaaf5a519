"""`step()` on shards: each rank updates the parts that it owns, and starts them on their way.

It all happens inside the call, on the caller's thread. So a rank that goes on to wait for something
else has nothing left that its peers need. Only the weights' arrival overlaps the next forward.
"""

import zlib
from collections.abc import Iterator, Mapping, Sequence

import torch
from torch.optim import Optimizer

from gradwire import compat
from gradwire.engine import causes
from gradwire.engine.causes import Cause
from gradwire.engine.gates import Deferral
from gradwire.engine.table import Record, parameters_of
from gradwire.shards.gradients import ShardedGradient, gradient_of
from gradwire.shards.model import Shards
from gradwire.shards.ownership import ShardMap, Unit
from gradwire.shards.resident import Gather
from gradwire.shards.update import PartsUpdate, Work

WHOLE_GRADIENTS = Cause("each rank updates a shard, and then sends it")
#: A step updates up to this share of the weights at a time, and sends them before it goes on.
_BATCH_SHARE = 1 / 16


class Stepper:
    def __init__(self, shards: Shards) -> None:
        self._shards, self._settings, self._map = shards, shards.settings, shards.map
        self._service, self._resident, self._cache = shards.service, shards.resident, shards.cache

    def step(self, optimizer: Optimizer, number: int) -> Deferral:
        """Update this rank's parts, and start the new weights on their way."""
        states = self._shards.states_of(optimizer)
        with compat.plain_modes():
            groups = self._to_update(optimizer)
            resident = [record for record in groups if record.index not in self._cache.weights]
            ways = self._resident.judge(resident, self._why_at_once())
            units = _by_priority(self._map, groups)
            what, checksum = f"called step() for step {number}", _checksum(groups)
            with (
                self._shards.changing(what, checksum),
                states.stepping(optimizer, list(groups)) as step,
            ):
                gathers = self._resident.post(
                    filter(self._is_resident, units), self._settings.narrow
                )
                self._service.still_changing(left := {record.index for record in groups})
                # Another optimizer may be about to change weights that this one leaves alone.
                others = self._awaiting_others(optimizer)
                for batch in [units] if step.tried else _batches(units, self._map.window):
                    self._update(step, batch, groups, gathers)
                    left.difference_update(r.index for unit in batch for r in unit.starts)
                    self._service.still_changing(left)
                    if self._settings.priority and self._cache.weights:
                        self._cache.prefetch(until=left | others)
                self._shards.exchange.advance()
                torch.autograd.graph.increment_version([record.param for record in groups])
                outcome = self._resident.put_off(gathers, ways)
        compat.mark_stepped(optimizer)
        return Deferral(outcome.deferred + len(groups) - len(resident), outcome.reason)

    def _is_resident(self, unit: Unit) -> bool:
        return next(iter(unit.starts)).index not in self._cache.weights

    def _why_at_once(self) -> Cause | None:
        if self._settings.level == "optimizer":
            return WHOLE_GRADIENTS
        return None if self._settings.priority else causes.NO_PRIORITY

    def _to_update(self, optimizer: Optimizer) -> dict[Record, list[int]]:
        """The parameters that have a gradient, each with the groups that list it."""
        groups: dict[Record, list[int]] = {}
        for number, group in enumerate(optimizer.param_groups):
            for param in group["params"]:
                if (record := self._shards.table.by_id.get(id(param))) and param.grad is not None:
                    if not record.spec.fits(param):
                        raise self._shards.misfit(record, param)
                    groups.setdefault(record, []).append(number)
        return groups

    def _awaiting_others(self, optimizer: Optimizer) -> set[int]:
        own = set(map(id, parameters_of(optimizer)))
        for key in own & self._shards.table.by_id.keys():
            if (gradient := gradient_of(self._shards.table.by_id[key].param)) is not None:
                gradient.applied = gradient.ledger
        gradients = (gradient_of(weight.record.param) for weight in self._cache.weights.values())
        return {each.index for each in gradients if each and each.applied is not each.ledger}

    def _update(
        self,
        step: PartsUpdate,
        units: Sequence[Unit],
        groups: Mapping[Record, Sequence[int]],
        gathers: Mapping[Unit, Gather],
    ) -> None:
        members = {unit: [record for record in unit.starts if record in groups] for unit in units}
        owned = (
            record for each in members.values() for record in each if self._map.cuts[record].own
        )
        works = {record: self._work(record, groups[record]) for record in owned}
        with self._shards.clock.working():
            step.apply(list(works.values()))
        for unit, records in members.items():
            if unit in gathers:
                parts = {record: works[record].weight for record in records if record in works}
                self._resident.send(gathers[unit], {r: r.param.data for r in records}, parts)
            else:
                weight = self._cache.weights[records[0].index]
                self._cache.note_update(weight, rounded=self._settings.narrow is not None)

    def _work(self, record: Record, groups: Sequence[int]) -> Work:
        cut, spec, grad = self._map.cuts[record], record.spec, record.param.grad
        assert grad is not None
        if record.index in self._cache.weights:
            weight = self._cache.weights[record.index].part.values
        else:
            weight = cut.take(spec.flatten(record.param.data))
        if not isinstance(grad, ShardedGradient):
            return Work(record, weight, cut.take(spec.flatten(grad.to_dense())), groups)
        assert grad.gradient.part is not None
        return Work(record, weight, grad.gradient.part, groups)


def _by_priority(shard_map: ShardMap, records: Mapping[Record, object]) -> list[Unit]:
    """The units of `records`, as the next forward will need them.

    Packs take long to update for their bytes, so some large tensors go ahead to keep the link busy.
    """
    units = [
        unit for unit in reversed(shard_map.units) if not records.keys().isdisjoint(unit.starts)
    ]
    ahead, room = dict[Unit, None](), shard_map.window
    for unit in (unit for unit in units if not unit.packed):
        if room > 0:
            ahead[unit], room = None, room - unit.nbytes
    return [*ahead, *(unit for unit in units if unit not in ahead)]


def _batches(units: Sequence[Unit], window: int) -> Iterator[list[Unit]]:
    """They start small, so that the link gets work at once, and grow to save launches."""
    most, least = sum(unit.nbytes for unit in units) * _BATCH_SHARE, window / 4
    batch: list[Unit] = []
    for unit in units:
        batch.append(unit)
        if sum(each.nbytes for each in batch) >= least or unit is units[-1]:
            yield batch
            batch, least = [], max(least, min(2 * least, most))


def _checksum(records: Mapping[Record, object]) -> int:
    """Of which gradients exist, and how often each has been changed since it was averaged."""
    found = [(record.index, gradient_of(record.param)) for record in records]
    changes = [(index, g and g.ledger and g.ledger.changes[index]) for index, g in found]
    return zlib.crc32(repr(changes).encode())

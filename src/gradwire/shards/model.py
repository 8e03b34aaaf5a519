"""The shards of one model: its link, its shard map, and the step that updates what a rank owns."""

import weakref
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from gradwire import compat, devices, heap
from gradwire.comm import collectives, joining
from gradwire.engine import causes, clock, replicas, sharing
from gradwire.engine.causes import Cause
from gradwire.engine.gates import Gates, Outcome
from gradwire.engine.notices import Notices
from gradwire.engine.table import Named, ParameterTable, Record, parameters_of
from gradwire.errors import UsageError
from gradwire.shards import meta, released
from gradwire.shards.cache import Cache, weight_of
from gradwire.shards.gradients import ShardedGradient, gradient_of
from gradwire.shards.ownership import ShardMap, Unit
from gradwire.shards.resident import Gather, Resident
from gradwire.shards.service import Service
from gradwire.shards.states import States, Step, Work, needs_whole_tensors

_NARROW = {"bf16": torch.bfloat16, "fp16": torch.float16}
#: A step updates up to this share of the weights at a time, and sends them before it goes on.
_BATCH_SHARE = 1 / 16
_UNLIKE = (
    "their gradients differ in which exist, or in how often they have been scaled.\nClip, scale "
    "and clear gradients alike on all ranks. If a rank may skip backward(), clip with "
    "optimizer.clip_grad_norm_()."
)


@dataclass(frozen=True, kw_only=True)
class Settings:
    #: "optimizer", "gradients" or "weights".
    level: str
    compression: str | None
    weight_memory: int | None
    kvstore: str
    priority: bool
    timeout: float

    @property
    def narrow(self) -> torch.dtype | None:
        return _NARROW.get(self.compression or "")


class _Lease:
    """The link stays open while something holds it."""


class Shards:
    """Making one is a collective call, and so are all its methods."""

    WHOLE_GRADIENTS = Cause("each rank updates a shard, and then sends it")

    def __init__(self, group: dist.ProcessGroup, settings: Settings, named: Named) -> None:
        self.group, self.settings, self._lease = group, settings, _Lease()
        self.link = link = joining.open_link(group, settings.timeout, owner=self._lease)
        with compat.plain_modes():
            places = {param.device for _, param in named}
            self.exchange = sharing.open_exchange(
                link, places, settings.kvstore, None, for_shards=True
            )
        heap.keep_warm()
        self.table = ParameterTable([], [], compiled=False, said=set())
        self.map = ShardMap(self.exchange)
        self.clock = clock.for_device(link, devices.home(places))
        self.notices = Notices(speaks=link.rank == 0, said=self.table.said)
        self.gates = Gates(self.clock, self.notices)
        self.resident = Resident(self.exchange, self.map, self.gates)
        self.service = Service(link, joining.find_topology(link))
        self.cache = Cache(self.service, self._lease, settings.weight_memory, settings.narrow)
        self._states = weakref.WeakKeyDictionary[Optimizer, weakref.ref[States]]()
        #: The parameters that have a single owner.
        self._whole: set[Record] = set()
        self._blank: meta.Blank | None = None

    def add(
        self,
        named: Named,
        model: nn.Module | None,
        optimizer: Optimizer | None,
        compared: Mapping[str, Any],
        blank: meta.Blank | None = None,
    ) -> bool:
        """Take in the parameters that are new, and return whether any is.

        Given their `model`, they start from rank 0's values. `compared` must be equal on all ranks.
        """
        table, new = self.table, [(n, p) for n, p in named if id(p) not in self.table.by_id]
        with compat.plain_modes():
            replicas.check(self.link, new, {**vars(self.settings), "timeout": 0, **compared})
            records = [table.append(name, param) for name, param in new]
            if optimizer is not None and needs_whole_tensors(optimizer):
                self._whole.update(table.groups_in(optimizer).keys() & set(records))
            self.map.place(records, self._whole.__contains__)
            weights = self.settings.level == "weights"
            large = self._agree(records if weights else [], released.can_release)
            blanks = [record for record in large if blank and record.param in blank]
            self._release(blanks, self._unset_part)
        if blank is not None:
            self._blank, self.cache.commit = blank, _committer(self.service, self.cache)
            blank.fill({id(record.param) for record in blanks})
            blank.initialize(self.link)
            self.cache.commit()
        with compat.plain_modes():
            if model is not None and new:
                whole = [(r.name, r.param) for r in records if r.index not in self.cache.weights]
                replicas.start_from_first(self.link, whole, model)
            self._release([r for r in large if r.index not in self.cache.weights], self._own_values)
            self.cache.arrange(large)
            self.service.meet("sharded its model")
        return bool(new)

    def states_of(self, optimizer: Optimizer) -> States:
        """Its state, which is cut into parts for any parameters that are new to it."""
        records = list(self.table.groups_in(optimizer))
        if (states := self._known_states(optimizer)) is None:
            on_request, narrow = self.settings.level == "optimizer", self.settings.narrow
            states = States(
                optimizer, self.table, self.map, self.service, narrow, on_request=on_request
            )
            self._states[optimizer] = weakref.ref(states)
        if states.lacks(records):
            cut = (
                [r for r in records if r not in self._whole]
                if needs_whole_tensors(optimizer)
                else []
            )
            with compat.plain_modes():
                if cut:
                    self._give_whole(cut)
                with self.service.changing("sharded an optimizer"):
                    states.adopt(optimizer, records)
        return states

    def step(self, optimizer: Optimizer, number: int) -> Outcome:
        """Update this rank's parts, and start the new weights on their way."""
        states = self.states_of(optimizer)
        with compat.plain_modes():
            groups = self._to_update(optimizer)
            resident = [record for record in groups if record.index not in self.cache.weights]
            ways = self.resident.judge(resident, self._why_at_once())
            units = _by_priority(self.map, groups)
            what, checksum = f"called step() for step {number}", _checksum(groups)
            with self._changing(what, checksum), states.stepping(optimizer, list(groups)) as step:
                gathers = self.resident.post(filter(self._is_resident, units), self.settings.narrow)
                self.service.still_changing(left := {record.index for record in groups})
                # Another optimizer may be about to change weights that this one leaves alone.
                others = self._awaiting_others(optimizer)
                for batch in [units] if step.tried else _batches(units, self.map.window):
                    self._update(step, batch, groups, gathers)
                    left.difference_update(r.index for unit in batch for r in unit.starts)
                    self.service.still_changing(left)
                    if self.settings.priority and self.cache.weights:
                        self.cache.prefetch(until=left | others)
                self.exchange.advance()
                torch.autograd.graph.increment_version([record.param for record in groups])
                outcome = self.resident.put_off(gathers, ways)
        compat.mark_stepped(optimizer)
        return Outcome(outcome.deferred + len(groups) - len(resident), outcome.reason)

    def synchronize(self) -> None:
        """Wait for the gathers. One rank may call it alone."""
        self.link.check()
        self.resident.settle_all()
        self.gates.open_all()

    def consolidate(self, optimizer: Optimizer) -> None:
        states = self.states_of(optimizer)
        self.synchronize()
        self.service.meet("called consolidate_state_dict()")
        states.consolidated = True

    def check_initialized(self) -> None:
        blank, self._blank = self._blank, None
        if blank is not None:
            weights = self.cache.weights.values()
            with compat.plain_modes():
                own = {id(w.record.param): self._present_part(w.record) for w in weights}
            blank.check(own)

    def close(self) -> None:
        """Leave every rank with whole, ordinary weights."""
        try:
            self.synchronize()
            released.restore(record.param for record in self.table.records)
            for states in filter(None, map(self._known_states, list(self._states))):
                states.close()
        finally:
            joining.release(self.link, wait=True)

    def misfit(self, record: Record, tensor: Tensor) -> UsageError:
        spec = record.spec
        return UsageError(
            f"Parameter {record.name} was {spec.dtype} {tuple(spec.shape)} on {spec.device} when it "
            f"was sharded, but is now {tensor.dtype} {tuple(tensor.shape)} on {tensor.device}.\n"
            "Move and cast the model before you wrap it or its optimizer."
        )

    def _known_states(self, optimizer: Optimizer) -> States | None:
        return self._states[optimizer]() if optimizer in self._states else None

    def _agree(self, records: Sequence[Record], test: Callable[[Record], bool]) -> list[Record]:
        """Those that pass the test on every rank."""
        mine = [record.index for record in records if test(record)]
        everyone = collectives.all_gather_json(self.link, mine, "named the weights to release")
        common = set(mine).intersection(*everyone)
        return [record for record in records if record.index in common]

    def _release(self, records: Sequence[Record], values: Callable[[Record], Tensor]) -> None:
        for record in records:
            released.release(self.cache, record, self.map.cuts[record], values(record))

    def _own_values(self, record: Record) -> Tensor:
        return self.map.cuts[record].take(record.spec.flatten(record.param.data), copy=True)

    def _unset_part(self, record: Record) -> Tensor:
        spec, length = record.spec, self.map.cuts[record].length
        return torch.full((length,), meta.unset(spec.dtype), dtype=spec.dtype, device=spec.device)

    def _present_part(self, record: Record) -> Tensor:
        weight = self.cache.weights[record.index]
        return self.cache.own_part(weight) if weight_of(record.param) is weight else record.param

    def _is_resident(self, unit: Unit) -> bool:
        return next(iter(unit.starts)).index not in self.cache.weights

    def _why_at_once(self) -> Cause | None:
        if self.settings.level == "optimizer":
            return self.WHOLE_GRADIENTS
        return None if self.settings.priority else causes.NO_PRIORITY

    def _to_update(self, optimizer: Optimizer) -> dict[Record, list[int]]:
        """The parameters that have a gradient, each with the groups that list it."""
        groups: dict[Record, list[int]] = {}
        for number, group in enumerate(optimizer.param_groups):
            for param in group["params"]:
                if (record := self.table.by_id.get(id(param))) and param.grad is not None:
                    if not record.spec.fits(param):
                        raise self.misfit(record, param)
                    groups.setdefault(record, []).append(number)
        return groups

    def _awaiting_others(self, optimizer: Optimizer) -> set[int]:
        own = set(map(id, parameters_of(optimizer)))
        for key in own & self.table.by_id.keys():
            if (gradient := gradient_of(self.table.by_id[key].param)) is not None:
                gradient.applied = gradient.ledger
        gradients = (gradient_of(weight.record.param) for weight in self.cache.weights.values())
        return {each.index for each in gradients if each and each.applied is not each.ledger}

    def _update(
        self,
        step: Step,
        units: Sequence[Unit],
        groups: Mapping[Record, Sequence[int]],
        gathers: Mapping[Unit, Gather],
    ) -> None:
        members = {unit: [record for record in unit.starts if record in groups] for unit in units}
        owned = (
            record for each in members.values() for record in each if self.map.cuts[record].own
        )
        works = {record: self._work(record, groups[record]) for record in owned}
        with self.clock.working():
            step.apply(list(works.values()))
        for unit, records in members.items():
            if unit in gathers:
                parts = {record: works[record].weight for record in records if record in works}
                self.resident.send(gathers[unit], {r: r.param.data for r in records}, parts)
            else:
                weight = self.cache.weights[records[0].index]
                self.cache.note_update(weight, rounded=self.settings.narrow is not None)

    def _work(self, record: Record, groups: Sequence[int]) -> Work:
        cut, spec, grad = self.map.cuts[record], record.spec, record.param.grad
        assert grad is not None
        if record.index in self.cache.weights:
            weight = self.cache.weights[record.index].part.values
        else:
            weight = cut.take(spec.flatten(record.param.data))
        if not isinstance(grad, ShardedGradient):
            return Work(record, weight, cut.take(spec.flatten(grad.to_dense())), groups)
        assert grad.gradient.part is not None
        return Work(record, weight, grad.gradient.part, groups)

    @contextmanager
    def _changing(self, what: str, checksum: int = 0) -> Iterator[None]:
        with self.service.changing(what, checksum, _UNLIKE):
            for weight in self.cache.weights.values():
                if not weight.record.spec.fits(weight.record.param):
                    raise self.misfit(weight.record, weight.record.param)
                released.take_back(weight)
            self.cache.write_back()
            yield

    def _give_whole(self, records: Sequence[Record]) -> None:
        """Move each of these to a single owner, with its gradient, one unit at a time."""
        for states in filter(None, map(self._known_states, list(self._states))):
            if taken := [record for record in records if not states.lacks([record])]:
                raise UsageError(
                    f"Two optimizers train {taken[0].name}, and only the later needs it whole.\n"
                    "Wrap or step the optimizer that needs whole tensors first."
                )
        self.synchronize()
        with self._changing("sharded an optimizer that needs whole tensors"):
            before, old = self.map.copy(), dict.fromkeys(self.map.unit_of[r] for r in records)
            self._whole.update(records)
            self.map.place(records, self._whole.__contains__)
            for unit in old:
                members = [record for record in records if before.unit_of[record] is unit]
                graded = {r: g for r in members if (g := gradient_of(r.param)) is not None}
                parts = {
                    r: r.spec.empty().view(-1)[:0] if g.part is None else g.part
                    for r, g in graded.items()
                }
                for record, part in self._move(before, unit, parts).items():
                    graded[record].part = part if len(part) else None
                weights = {
                    r: self.cache.weights[r.index] for r in members if r.index in self.cache.weights
                }
                parts = {record: weight.part.values for record, weight in weights.items()}
                for record, part in self._move(before, unit, parts).items():
                    self.cache.replace(weights[record], self.map.cuts[record], part)

    def _move(
        self, before: ShardMap, unit: Unit, parts: Mapping[Record, Tensor]
    ) -> dict[Record, Tensor]:
        """Parts by the map `before`, cut by the present one."""
        if not parts:
            return {}
        wholes = {record: record.spec.empty() for record in parts}
        gather = Gather(self.exchange, before, unit, unit.dtype)
        self.exchange.submit(self.map.window)
        gather.send(wholes, parts)
        self.exchange.advance()
        self.link.wait(lambda: gather.landed)
        gather.unpack()
        return {r: self.map.cuts[r].take(r.spec.flatten(w), copy=True) for r, w in wholes.items()}


def _committer(service: Service, cache: Cache) -> Callable[[], None]:
    def commit() -> None:
        with (
            compat.plain_modes(),
            service.changing("changed a weight of a model from the meta device"),
        ):
            cache.write_back()

    return commit


def _by_priority(shard_map: ShardMap, records: Mapping[Record, object]) -> list[Unit]:
    """The units of `records`, as the next forward will need them.

    Packs take long to update for their bytes, so some large tensors go ahead to keep the link busy.
    """
    units = [
        unit for unit in reversed(shard_map.units) if not records.keys().isdisjoint(unit.starts)
    ]
    ahead, room = {}, shard_map.window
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

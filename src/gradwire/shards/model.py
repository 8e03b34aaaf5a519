"""The shards of one model: its link, its shard map, and the parts that this rank owns."""

import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from gradwire import compat, devices, heap
from gradwire.comm import collectives, joining
from gradwire.compat import dispatch
from gradwire.engine import clock, kept, replicas, sharing
from gradwire.engine.gates import Gates
from gradwire.engine.notices import Notices
from gradwire.engine.table import Named, ParameterTable, Record
from gradwire.errors import UsageError
from gradwire.shards import meta, released
from gradwire.shards.cache import Cache, weight_of
from gradwire.shards.gradients import gradient_of
from gradwire.shards.ownership import ShardMap, Unit
from gradwire.shards.resident import Gather, Resident
from gradwire.shards.service import Service
from gradwire.shards.states import States, needs_whole_tensors

_NARROW = {"bf16": torch.bfloat16, "fp16": torch.float16}
_UNLIKE = (
    "their gradients differ in which exist, or in how often they have been scaled.\nClip, scale "
    "and clear gradients alike on all ranks. If a rank may skip backward(), clip with "
    "optimizer.clip_grad_norm_()."
)


@dataclass(frozen=True, kw_only=True)
class ShardSettings:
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

    def __init__(self, group: dist.ProcessGroup, settings: ShardSettings, named: Named) -> None:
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
        self.service.finishing = weakref.WeakMethod(self.gates.open_all)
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
            _refuse_overlap([(n, p) for n, p in new if not (blank and p in blank)])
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
            cut = [record for record in records if record not in self._whole]
            with compat.plain_modes():
                if cut and needs_whole_tensors(optimizer):
                    self._give_whole(cut)
                with self.service.changing("sharded an optimizer"):
                    states.adopt(optimizer, records)
        return states

    @contextmanager
    def changing(self, what: str, checksum: int = 0) -> Iterator[None]:
        """A block in which owners change their parts. They first take over the script's changes."""
        with self.service.changing(what, checksum, _UNLIKE):
            for weight in self.cache.weights.values():
                if not weight.record.spec.fits(weight.record.param):
                    raise self.misfit(weight.record, weight.record.param)
                released.take_back(weight)
            self.cache.write_back()
            yield

    def synchronize(self) -> None:
        """Wait for all transfers. One rank may call it alone."""
        self.link.check()
        self.service.wait_for_all()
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
            f"Parameter {record.name} was {spec.dtype} {tuple(spec.shape)} on {spec.device} when "
            f"it was sharded, but is now {tensor.dtype} {tuple(tensor.shape)} on {tensor.device}.\n"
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

    def _give_whole(self, records: Sequence[Record]) -> None:
        """Move each of these to a single owner, with its gradient, one unit at a time."""
        for states in filter(None, map(self._known_states, list(self._states))):
            if taken := [record for record in records if not states.lacks([record])]:
                raise UsageError(
                    f"Two optimizers train {taken[0].name}, and only the later needs it whole.\n"
                    "Wrap or step the optimizer that needs whole tensors first."
                )
        self.synchronize()
        with self.changing("sharded an optimizer that needs whole tensors"):
            before, old = self.map.copy(), dict.fromkeys(self.map.unit_of[r] for r in records)
            self._whole.update(records)
            self.map.place(records, self._whole.__contains__)
            for unit in old:
                members = [record for record in records if before.unit_of[record] is unit]
                graded = {r: g for r in members if (g := gradient_of(r.param)) is not None}
                none = torch.empty(0, dtype=unit.dtype, device=unit.device)
                parts = {r: none if g.part is None else g.part for r, g in graded.items()}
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


def _refuse_overlap(named: Named) -> None:
    """DDP would apply both parameters' updates to the memory, and here one would undo the other."""
    plain = ((n, p) for n, p in named if p.requires_grad and p.numel() and dispatch.can_trap(p))
    spans = sorted((str(p.device), p.data_ptr(), kept.extent(p), name) for name, p in plain)
    for (device, start, nbytes, name), following in pairwise(spans):
        if (device, start + nbytes) > following[:2] and device == following[0]:
            raise UsageError(
                f"Parameters {name} and {following[3]} share memory, so they cannot be sharded.\n"
                "Tie them by assigning the same nn.Parameter to both places."
            )


def _committer(service: Service, cache: Cache) -> Callable[[], None]:
    def commit() -> None:
        with (
            compat.plain_modes(),
            service.changing("changed a weight of a model from the meta device"),
        ):
            cache.write_back()

    return commit

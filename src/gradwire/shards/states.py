"""One optimizer's state, of which this rank has the parts that it owns.

`optimizer.state` holds those parts: vectors for an optimizer that treats each element on its own,
and whole tensors at their one owner for any other. Hooks on the optimizer make `state_dict()` and
`load_state_dict()` speak of whole tensors, so a checkpoint does not depend on the number of ranks.
"""

import json
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from gradwire import compat, devices, grains, updater
from gradwire.compat import checkpoint
from gradwire.engine import trial
from gradwire.engine.table import ParameterTable, Record, Spec, parameters_of
from gradwire.errors import UsageError
from gradwire.shards.ownership import Cut, ShardMap, wire_dtype
from gradwire.shards.service import Item, Service
from gradwire.shards.spread import Spread
from gradwire.updater import Part, State, Updater

#: The entry with a weight's exact value, while the model has a rounded one.
MASTER = "gradwire_master"
#: The entries that are one number for all elements, in the states of torch's optimizers.
_SINGLE = ("step", "mu_product", "eta", "mu")
#: The indices of the items that describe all of a rank's states: their length, and their JSON.
_LENGTH, _TEXT = -1, -2
_TRIAL_STEPS = 2


class Work(NamedTuple):
    """This rank's parts of a weight and its gradient, and each group that lists the weight."""

    record: Record
    weight: Tensor
    grad: Tensor
    groups: Sequence[int]


class _Source:
    """The states by index, for the service."""

    def __init__(self, whole: bool) -> None:
        self.whole, self.states = whole, dict[int, State]()
        #: When the device will have made the last update.
        self.updated = devices.Event(devices.HOST)

    def is_single(self, name: str, value: object) -> bool:
        if not isinstance(value, Tensor):
            return True
        return value.ndim == 0 and not value.is_complex() if self.whole else name in _SINGLE

    def describe(self) -> str:
        self.updated.wait()
        return json.dumps(
            {
                index: {name: self._describe(name, value) for name, value in state.items()}
                for index, state in self.states.items()
            }
        )

    def part(self, index: int, name: str) -> Tensor:
        value: Tensor = self.states[index][name]
        return Spec.of(value).flatten(value)

    def read(self, item: Item) -> Sequence[Tensor]:
        if item.number < 0:
            text = torch.frombuffer(bytearray(self.describe().encode()), dtype=torch.uint8)
            return [
                text if item.number == _TEXT else torch.tensor([len(text)], device=devices.HOST)
            ]
        self.updated.wait()
        name = next(name for name in self.states[item.number] if _number(name) == item.detail)
        return [self.part(item.number, name).cpu()]

    def _describe(self, name: str, value: object) -> dict[str, Any]:
        if not isinstance(value, Tensor):
            return {"value": value}
        dtype, spec = str(value.dtype).removeprefix("torch."), Spec.of(value)
        if self.is_single(name, value):
            return {"dtype": dtype, "value": value.item()}
        return {"dtype": dtype, "shape": list(spec.shape), "stride": spec.stride}


class States:
    """With `on_request`, `state_dict()` raises unless the script has consolidated since its step."""

    def __init__(
        self,
        optimizer: Optimizer,
        table: ParameterTable,
        shard_map: ShardMap,
        service: Service,
        narrow: torch.dtype | None,
        *,
        on_request: bool,
    ) -> None:
        self._table, self._map, self._service, self._narrow = table, shard_map, service, narrow
        self._on_request = on_request
        self._source = _Source(whole=needs_whole_tensors(optimizer))
        self._number = len(service.sources)
        service.sources.append(self._source)
        self._records: set[Record] = set()
        #: Updates and loads so far. A `state_dict()` is of one such moment.
        self._moment = 0
        self._trials_left = _TRIAL_STEPS * grains.needs_trial(updater.plain_class(optimizer))
        #: Whether `state_dict()` gives ordinary tensors, and those once the link has closed.
        self.consolidated = False
        self._last: dict[Record, State] | None = None
        self._closed = False
        self._loading: dict[Record, State] = {}
        optimizer.register_state_dict_post_hook(self._make_whole, prepend=True)
        optimizer.register_load_state_dict_pre_hook(self._cut_loaded)
        optimizer.register_load_state_dict_post_hook(self._take_loaded, prepend=True)
        updater.mark_spread(optimizer)

    def lacks(self, records: Sequence[Record]) -> bool:
        return not self._records.issuperset(records)

    def adopt(self, optimizer: Optimizer, records: Sequence[Record]) -> None:
        """Cut down any state that the optimizer has already made for parameters that are new here."""
        for record in (record for record in records if record not in self._records):
            self._records.add(record)
            if state := optimizer.state.get(record.param):
                optimizer.state[record.param] = self._own(record, state)
                self._source.states[record.index] = optimizer.state[record.param]

    @contextmanager
    def stepping(self, optimizer: Optimizer, records: Sequence[Record]) -> Iterator["Step"]:
        """Inside a change of epoch."""
        self._moment, self.consolidated = self._moment + 1, False
        # Every rank gets an entry, since callers go by whether `optimizer.state` is empty.
        for record in records:
            optimizer.state.setdefault(record.param, {})
        self._source.states = {r.index: optimizer.state.get(r.param, {}) for r in self._records}
        tried, self._trials_left = self._trials_left > 0, self._trials_left - bool(records)
        yield Step(optimizer, self._source, self._narrow, tried)
        self._source.updated = devices.Event(devices.home(r.spec.device for r in records))

    def close(self) -> None:
        if self.consolidated:
            self._last = {r: _fetched(state) for r, state in self._spread().items()}
        self._closed = True

    def _make_whole(self, optimizer: Optimizer, state_dict: dict[str, Any]) -> None:
        by_parts = checkpoint.is_calling() and not self._closed
        if not (self.consolidated or by_parts) and (self._on_request or self._closed):
            raise updater.spread_state_error()
        states = self._spread() if self._last is None else self._last
        for number, record in self._numbered(optimizer, state_dict):
            state_dict["state"].pop(number, None)
            if state := states.get(record):
                eager = self.consolidated and not by_parts
                state_dict["state"][number] = _fetched(state) if eager else state
        state_dict["state"] = dict(
            sorted(state_dict["state"].items(), key=lambda x: str(x[0]).zfill(20))
        )

    def _numbered(
        self, optimizer: Optimizer, state_dict: Mapping[str, Any]
    ) -> list[tuple[Any, Record]]:
        """Each of this object's parameters, with its key in a `state_dict()`."""
        keys = [key for group in state_dict["param_groups"] for key in group["params"]]
        records = (self._table.by_id.get(id(param)) for param in parameters_of(optimizer))
        return [(key, r) for key, r in zip(keys, records, strict=False) if r in self._records]

    def _spread(self) -> dict[Record, State]:
        with self._service.lock, compat.plain_modes():
            described = [
                json.loads(self._description(rank)) for rank in range(self._service.link.size)
            ]
            return {
                record: {name: self._entry(record, name, form) for name, form in forms.items()}
                for record in self._records
                for owner in self._map.cuts[record].owners[:1]
                if (forms := described[owner].get(str(record.index)))
            }

    def _description(self, rank: int) -> str:
        if rank == self._service.link.rank:
            return self._source.describe()
        length = torch.empty(1, dtype=torch.int64, device=devices.HOST)
        self._read(Item(self._number, _LENGTH), {rank: [length]})
        text = torch.empty(int(length), dtype=torch.uint8, device=devices.HOST)
        self._read(Item(self._number, _TEXT), {rank: [text]})
        return text.numpy().tobytes().decode()

    def _read(self, item: Item, places: dict[int, Sequence[Tensor]]) -> None:
        self._service.wait(self._service.fetch(item, places))

    def _entry(self, record: Record, name: str, form: Mapping[str, Any]) -> Any:
        if "dtype" not in form:
            return form["value"]
        dtype, cut = getattr(torch, form["dtype"]), self._map.cuts[record]
        if "value" in form:
            return torch.tensor(form["value"], dtype=dtype, device=devices.HOST)
        cut = replace(cut, spec=replace(cut.spec, dtype=dtype))
        if self._source.whole:
            spec = replace(cut.spec, shape=torch.Size(form["shape"]), stride=tuple(form["stride"]))
            cut = Cut.whole(spec, cut.owners[0], cut.rank, len(cut.spans))
        part = self._source.part(record.index, name) if cut.own else torch.empty(0, dtype=dtype)
        item = Item(self._number, record.index, _number(name))
        return Spread.of(cut, part, partial(self._fetch, item, cut, part, self._moment))

    def _fetch(self, item: Item, cut: Cut, own: Tensor, moment: int) -> Tensor:
        with self._service.lock, compat.plain_modes():
            if moment != self._moment or self._closed:
                raise UsageError(
                    "This state_dict() of a sharded optimizer is out of date, and its values are "
                    "gone.\nSave it, or keep a copy.deepcopy() of it, before the next step."
                )
            flat = torch.empty(cut.spec.elements, dtype=cut.spec.dtype, device=devices.HOST)
            for theirs in (replace(cut, rank=owner) for owner in cut.owners):
                if theirs.rank != cut.rank:
                    part = torch.empty(theirs.length, dtype=flat.dtype, device=devices.HOST)
                    self._read(item, {theirs.rank: [part]})
                theirs.put(own if theirs.rank == cut.rank else part, flat)
            return cut.spec.unflatten(flat)

    def _own(self, record: Record, state: Mapping[str, Any]) -> State:
        """This rank's part of a whole state."""
        cut, own = self._map.cuts[record], {}
        with compat.plain_modes():
            for name, value in state.items() if cut.own else ():
                if self._source.is_single(name, value):
                    own[name] = updater.copied(value)
                elif isinstance(value, Spread) and value.cut.own == self._spans(cut, value):
                    own[name] = (
                        value.cut.spec.unflatten(value.part) if self._source.whole else value.part
                    )
                elif self._source.whole:
                    own[name] = value.clone()
                elif value.shape == cut.spec.shape:
                    whole = value.fetch() if isinstance(value, Spread) else value.to_dense()
                    own[name] = cut.take(cut.spec.flatten(whole), copy=True)
                else:
                    raise UsageError(
                        f"The state {name} of {record.name} has the shape {tuple(value.shape)}, and "
                        f"the parameter {tuple(cut.spec.shape)}.\nLoad the state of the same model."
                    )
        return own

    def _spans(self, cut: Cut, value: "Spread") -> object:
        """What this rank must have of `value` to take it over as it is."""
        ours = getattr(value.fetch, "func", None) == self._fetch
        return ours and (((0, value.numel()),) if self._source.whole else cut.own)

    def _cut_loaded(self, optimizer: Optimizer, state_dict: dict[str, Any]) -> dict[str, Any]:
        states, self._loading = dict(state_dict["state"]), {}
        sizes = [
            [len(g["params"]) for g in groups]
            for groups in (optimizer.param_groups, state_dict["param_groups"])
        ]
        # torch refuses groups that do not match, and says why.
        for key, record in self._numbered(optimizer, state_dict) if sizes[0] == sizes[1] else ():
            if state := states.pop(key, None):
                self._loading[record] = own = self._own(record, state)
                states |= {key: own} if own else {}
        return state_dict | {"state": states}

    def _take_loaded(self, optimizer: Optimizer) -> None:
        loaded, self._loading = self._loading, {}
        for record, own in loaded.items():
            state = optimizer.state.setdefault(record.param, {})
            # torch has cast the state to the weight's type, which is too narrow beside a master.
            for name, value in own.items() if MASTER in own else ():
                if not self._source.is_single(name, value):
                    state[name] = value.to(record.spec.device)
        with self._service.changing("called load_state_dict() of the optimizer"):
            self._moment, self.consolidated = self._moment + 1, False
            self._source.states = {r.index: optimizer.state.get(r.param, {}) for r in self._records}


class Step:
    """Runs the user's optimizer on this rank's parts, a few at a time."""

    def __init__(
        self, optimizer: Optimizer, source: _Source, narrow: torch.dtype | None, tried: bool
    ) -> None:
        self._optimizer, self._source, self._narrow = optimizer, source, narrow
        self._updater = Updater.frozen(optimizer)
        #: Whether the step checks that the optimizer treats each tensor alone, and so needs them all.
        self.tried = tried

    def apply(self, works: Sequence[Work]) -> None:
        parts, masters = [], {}
        for record, weight, grad, groups in works:
            state, spec = self._source.states[record.index], record.spec
            if self._source.whole:
                weight, grad = spec.unflatten(weight), spec.unflatten(grad)
            value = weight
            if self._narrow is not None and spec.dtype.is_floating_point:
                value = _master(weight, state, wire_dtype(spec.dtype, self._narrow))
                masters[record] = weight, value
            aliases = (updater.like(record.param, value.detach()) for _ in groups)
            parts += [
                Part(a, grad.to(value.dtype), state, g)
                for a, g in zip(aliases, groups, strict=True)
            ]
        if parts:
            self._updater.apply(parts, trial.required if self.tried else None)
        for record, (weight, master) in masters.items():
            self._source.states[record.index][MASTER] = master
            weight.copy_(master.to(wire_dtype(weight.dtype, self._narrow)))


def needs_whole_tensors(optimizer: Optimizer) -> bool:
    return updater.grain(optimizer) is not grains.Grain.ELEMENT


def _master(weight: Tensor, state: State, rounded: torch.dtype) -> Tensor:
    """Take it out of the state. Where the script has changed the weight, the weight counts."""
    if (master := state.pop(MASTER, None)) is not None:
        return torch.where(master.to(rounded) == weight, master, weight)
    wide = torch.promote_types(weight.dtype, torch.float32)
    # A state that was saved without a master has the weight's type.
    for name, value in state.items():
        if isinstance(value, Tensor) and value.dtype == weight.dtype:
            state[name] = value.to(wide)
    return weight.to(wide, copy=True)


def _number(name: str) -> int:
    return zlib.crc32(name.encode())


def _fetched(state: State) -> State:
    return {
        name: each.fetch() if isinstance(each, Spread) else each for name, each in state.items()
    }

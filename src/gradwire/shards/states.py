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
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from gradwire import compat, devices, grains, signals, updater
from gradwire.compat import checkpoint
from gradwire.engine.table import ParameterTable, Record, Spec, parameters_of
from gradwire.errors import UsageError
from gradwire.shards.ownership import Cut, ShardMap
from gradwire.shards.service import Item, Service
from gradwire.shards.spread import Fetcher, Spread
from gradwire.shards.update import MASTER, PartsUpdate
from gradwire.updater import State

#: The entries that are one number for all elements, in the states of torch's optimizers.
_SINGLE = ("step", "mu_product", "eta", "mu")
#: The indices of the items that describe all of a rank's states: their length, and their JSON.
_LENGTH, _TEXT = -1, -2
_TRIAL_STEPS = 2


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
    """With `on_request`, `state_dict()` raises unless the script has just consolidated."""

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
        optimizer.register_step_pre_hook(self._refuse_own_step)
        updater.mark_spread(optimizer)

    def lacks(self, records: Sequence[Record]) -> bool:
        return not self._records.issuperset(records)

    def adopt(self, optimizer: Optimizer, records: Sequence[Record]) -> None:
        """Cut down any state that the optimizer has made for parameters that are new here."""
        for record in (record for record in records if record not in self._records):
            updater.mark_spread(optimizer, [record.param])
            self._records.add(record)
            if state := optimizer.state.get(record.param):
                optimizer.state[record.param] = self._own(record, state)
                self._source.states[record.index] = optimizer.state[record.param]

    @contextmanager
    def stepping(self, optimizer: Optimizer, records: Sequence[Record]) -> Iterator[PartsUpdate]:
        """Inside a change of epoch."""
        self._moment, self.consolidated = self._moment + 1, False
        # Every rank gets an entry, since callers go by whether `optimizer.state` is empty.
        for record in records:
            optimizer.state.setdefault(record.param, {})
        self._source.states = {r.index: optimizer.state.get(r.param, {}) for r in self._records}
        tried, self._trials_left = self._trials_left > 0, self._trials_left - bool(records)
        source = self._source
        yield PartsUpdate(optimizer, source.states, self._narrow, whole=source.whole, tried=tried)
        self._source.updated = devices.Event(devices.home(r.spec.device for r in records))

    def close(self) -> None:
        if self.consolidated:
            self._last = {r: _fetched(state) for r, state in self._spread().items()}
        self._closed = True

    def _refuse_own_step(self, optimizer: Optimizer, args: tuple[Any, ...], _: object) -> None:
        """Under DDP's class, the step that runs is a stand-in's, for the other parameters."""
        if any(self._table.by_id.get(id(p)) in self._records for p in parameters_of(args[0])):
            raise updater.spread_before_error()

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
        with signals.Hold(), self._service.lock, compat.plain_modes():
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
        return Spread.of(cut, part, Fetcher(self._fetch, item, cut, part, self._moment))

    def _fetch(self, item: Item, cut: Cut, own: Tensor, moment: int) -> Tensor:
        with signals.Hold(), self._service.lock, compat.plain_modes():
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
                        f"The state {name} of {record.name} has the shape {tuple(value.shape)}, "
                        f"not {tuple(cut.spec.shape)}.\nLoad the state of the same model."
                    )
        return own

    def _spans(self, cut: Cut, value: "Spread") -> object:
        """What this rank must have of `value` to take it over as it is."""
        ours = value.fetch.func == self._fetch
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


def needs_whole_tensors(optimizer: Optimizer) -> bool:
    return updater.grain(optimizer) is not grains.Grain.ELEMENT


def _number(name: str) -> int:
    return zlib.crc32(name.encode())


def _fetched(state: State) -> State:
    return {
        name: each.fetch() if isinstance(each, Spread) else each for name, each in state.items()
    }

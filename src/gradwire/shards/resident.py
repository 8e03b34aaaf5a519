"""The weights that stay whole in memory. After an update, all parts are gathered in place.

A gather may end during the next forward. The engine's gates then make a weight's first read wait.
"""

from collections.abc import Iterable, Mapping, Sequence

import torch
from torch import Tensor

from gradwire import compat, devices, signals
from gradwire.comm.exchange import Exchange
from gradwire.engine import causes, gates, guard
from gradwire.engine.causes import Cause
from gradwire.engine.gates import Deferral, Gates
from gradwire.engine.table import Record
from gradwire.engine.update import Kept
from gradwire.shards.ownership import ShardMap, Unit, wire_dtype


class Gather:
    """Makes some tensors of a unit whole. Making one posts it."""

    def __init__(
        self, exchange: Exchange, shard_map: ShardMap, unit: Unit, dtype: torch.dtype
    ) -> None:
        self._exchange, self._map, self.unit, self._dtype = exchange, shard_map, unit, dtype
        self._handles = [(at, exchange.gather(slice)) for at, slice in unit.slices(dtype)]
        self._flats: Mapping[Record, Tensor] = {}
        self._wholes: Mapping[Record, Tensor] = {}
        self.kept: list[Kept] = []

    @property
    def landed(self) -> bool:
        return all(handle.done for _, handle in reversed(self._handles))

    def send(self, wholes: Mapping[Record, Tensor], parts: Mapping[Record, Tensor]) -> None:
        """`wholes` will get all ranks' `parts`. Their memory is the exchange's until `unpack`."""
        unit, self._wholes = self.unit, wholes
        self._flats = {record: record.spec.flatten(whole) for record, whole in wholes.items()}
        if unit.packed:
            vector = torch.zeros(unit.length, dtype=self._dtype, device=unit.device)
        else:
            # Narrow values arrive in the first half of the weight's own memory.
            (flat,) = self._flats.values()
            vector = flat.view(self._dtype)[: unit.length]
        for record, part in parts.items():
            self._map.cuts[record].put(part.to(self._dtype), unit.place(record, vector))
        for at, handle in self._handles:
            handle.supply(vector[at])
        self._vector: Tensor | None = vector
        self._exchange.advance(busy=True)

    def unpack(self) -> None:
        """Once it has landed."""
        unit, vector, flats = self.unit, self._vector, self._flats
        assert vector is not None
        for _, handle in self._handles:
            handle.result()
        if unit.packed:
            compat.copy_all(list(flats.values()), [unit.place(record, vector) for record in flats])
        for record, flat in flats.items():
            if self._dtype != unit.dtype and not unit.packed:
                flat.copy_(vector.clone())
            if flat.data_ptr() != self._wholes[record].data_ptr():
                self._wholes[record].copy_(record.spec.unflatten(flat))
        self._handles, self._vector, self._flats, self._wholes = [], None, {}, {}
        while self.kept:
            self.kept.pop().release()


class Resident:
    def __init__(self, exchange: Exchange, shard_map: ShardMap, all_gates: Gates) -> None:
        self._exchange, self._map, self._gates = exchange, shard_map, all_gates
        #: The gathers that have been sent and not unpacked, each with the stream of its step.
        self._pending: dict[Gather, devices.Stream] = {}

    def judge(
        self, records: Sequence[Record], cause: Cause | None
    ) -> dict[Record, list[Tensor] | Cause]:
        """For each weight: its aliases to guard, or why its gather must end inside the step."""
        self._gates.drop([record.index for record in records])
        return {record: cause or gates.aliases_to_guard(record) for record in records}

    def post(self, units: Iterable[Unit], narrow: torch.dtype | None) -> dict[Unit, Gather]:
        exchange = self._exchange
        posted = {u: Gather(exchange, self._map, u, wire_dtype(u.dtype, narrow)) for u in units}
        exchange.submit(self._map.window)
        return posted

    def send(
        self, gather: Gather, wholes: Mapping[Record, Tensor], parts: Mapping[Record, Tensor]
    ) -> None:
        gather.send(wholes, parts)
        self._pending[gather] = devices.Stream.current(gather.unit.device)

    def put_off(
        self, gathers: Mapping[Unit, Gather], ways: Mapping[Record, list[Tensor] | Cause]
    ) -> Deferral:
        """Guard the weights that can wait, and wait for the others."""
        now = {record: why for record, why in ways.items() if isinstance(why, Cause)}
        awaited = dict.fromkeys(gathers[self._map.unit_of[record]] for record in now)
        self.settle(awaited)
        deferred = 0
        with guard.lock:
            for record, aliases in ways.items():
                gather = gathers[self._map.unit_of[record]]
                if aliases is causes.PROBING:
                    self._gates.probe(record, self)
                elif isinstance(aliases, Cause):
                    self._gates.notices.lose(aliases, record.spec.nbytes)
                elif gather in self._pending:
                    self._gates.put_off(record, self, [gather])
                    gather.kept += [Kept(aliases, self, [gather])] if aliases else []
                    deferred += 1
        if deferred:
            guard.register(self)
        return Deferral(deferred, gates.summary(now))

    def settle(self, gathers: Iterable[Gather]) -> None:
        """Any thread may call it, as it may `Round.settle`."""
        for gather in gathers:
            if (stream := self._pending.get(gather)) is None:
                continue
            self._gates.clock.wait(lambda: gather.landed)  # noqa: B023
            with signals.Hold(), guard.lock, compat.plain_modes(), stream.entered():
                if gather in self._pending:
                    with compat.traced("pull"):
                        gather.unpack()
                    del self._pending[gather]
            stream.join()

    def settle_all(self) -> None:
        self.settle(list(self._pending))

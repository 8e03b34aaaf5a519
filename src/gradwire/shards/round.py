"""One averaged backward pass under `shard`: each unit goes to its owners, and is then freed.

All ranks reduce the units in one order. Backward is held up while too many bytes are waiting to
leave, which is what bounds the memory of whole gradients on a slow link. That costs no time while
the link stays busy. If it then stands idle in two rounds running, as when a model's last layers
are its largest, later rounds let more wait.
"""

import time
from collections import deque
from collections.abc import Callable, Collection, Mapping

import torch
from torch import Tensor

from gradwire import compat
from gradwire.comm.exchange import Exchange, Handle
from gradwire.engine.table import Record
from gradwire.shards.ledger import GradientShard
from gradwire.shards.ownership import ShardMap, Unit, wire_dtype

LEAST_BACKLOG = 4 * 2**20
_FIRST_SHARE, _MOST_SHARE = 1 / 16, 0.6
#: The share of a pass that must have been lost for the backlog to grow.
_WORTH = 0.03


def backlog_limit(sizes: Collection[int], doublings: int = 0) -> int:
    """The bytes of whole gradients that may wait while backward makes the next."""
    total, largest = sum(sizes), max(sizes, default=0)
    first = max(LEAST_BACKLOG, int(total * _FIRST_SHARE), largest)
    return max(first, min(first * 2**doublings, int(total * _MOST_SHARE) - largest))


class _Reduce:
    def __init__(self, unit: Unit, records: list[Record], dtype: torch.dtype) -> None:
        self.unit, self.records, self.dtype = unit, records, dtype
        self.handles: list[tuple[slice, Handle]] = []
        #: The tensors whose gradients are not complete yet.
        self.missing = set(records)
        self.sent = False


class ShardRound:
    """Making one posts the reduces of `gradients`. Each adds its mean to a `Gradient.part`."""

    def __init__(
        self,
        exchange: Exchange,
        shard_map: ShardMap,
        gradients: Mapping[Record, GradientShard],
        narrow: torch.dtype | None,
        doublings: int = 0,
    ) -> None:
        self._exchange, self._map, self.gradients = exchange, shard_map, gradients
        self._queue: deque[_Reduce] = deque()
        for unit in shard_map.units:
            if records := [record for record in unit.starts if record in gradients]:
                self._queue.append(reduce := _Reduce(unit, records, wire_dtype(unit.dtype, narrow)))
                reduce.handles = [(at, exchange.reduce(s)) for at, s in unit.slices(reduce.dtype)]
        exchange.submit(shard_map.window)
        self._reduces = {record: reduce for reduce in self._queue for record in reduce.records}
        sizes = [reduce.unit.nbytes for reduce in self._queue]
        self._limit, self._backlog = backlog_limit(sizes, doublings), 0
        self._can_grow = backlog_limit(sizes, doublings + 1) > self._limit
        self._started = self._busy_until = time.perf_counter()
        #: Seconds for which backward has been held up, and of idle link since the last time.
        self._held_up = self._idle = 0.0
        #: The tensors of which this rank has sent a gradient.
        self.present: set[Record] = set()

    @property
    def wants_more_room(self) -> bool:
        lost = min(self._held_up, self._idle)
        return self._can_grow and lost > _WORTH * (time.perf_counter() - self._started)

    def add(self, record: Record, expected: Callable[[int], bool]) -> None:
        """A gradient is complete. `expected` says whether backward will still reach a tensor."""
        if self._held_up and not (self._exchange.on_stream or self._relieve() or self._backlog):
            self._idle += time.perf_counter() - self._busy_until
            self._note_landing()
        reduce = self._reduces[record]
        reduce.missing.discard(record)
        if not (reduce.missing or reduce.sent):
            self._send(reduce)
        while self._queue and self._relieve():
            # An unused layer must not hold up all behind it. If it comes after all, it goes again.
            if any(expected(each.index) for each in self._queue[0].missing):
                break
            self._send(self._queue[0])

    def send_rest(self) -> None:
        for reduce in list(self._queue):
            if not reduce.sent:
                self._send(reduce)
                self._relieve()
        self._exchange.advance()

    def finish(self) -> None:
        while self._queue:
            self._collect()

    def _send(self, reduce: _Reduce) -> None:
        unit, reduce.sent, flats = reduce.unit, True, {}
        for record in reduce.records:
            gradient = self.gradients[record]
            if (grad := gradient.local) is not None:
                flats[record], gradient.local = record.spec.flatten(grad.detach().to_dense()), None
        self.present.update(flats)
        if flats and not unit.packed:
            vector = flats[reduce.records[0]].to(reduce.dtype)
        else:
            vector = torch.zeros(unit.length, dtype=reduce.dtype, device=unit.device)
            if flats:
                compat.copy_all([unit.place(r, vector) for r in flats], list(flats.values()))
        with compat.traced("push"):
            for at, handle in reduce.handles:
                handle.then = self._note_landing
                # Autograd or a hook may still read a gradient's memory.
                handle.supply(vector[at], _never)
            self._exchange.advance(busy=True)
        self._backlog += unit.nbytes

    def _relieve(self) -> bool:
        """Collect what has landed or must. Returns whether too much waits behind an unsent unit."""
        while self._queue:
            head, full = self._queue[0], self._backlog > self._limit
            if not head.sent:
                return full
            landed = all(handle.done for _, handle in head.handles)
            # On a stream, collecting is the wait, and a reduce that is not enqueued is being held.
            if not (full and landed if self._exchange.on_stream else full or landed):
                break
            started = time.perf_counter()
            self._collect()
            if not landed:
                self._held_up, self._idle = self._held_up + time.perf_counter() - started, 0.0
        return False

    def _note_landing(self) -> None:
        self._busy_until = time.perf_counter()

    def _collect(self) -> None:
        reduce = self._queue[0]
        self._exchange.link.wait(lambda: all(handle.done for _, handle in reduce.handles))
        fresh = {r for r in reduce.records if self.gradients[r].part is None}
        places: dict[bool, list[Tensor]] = {True: [], False: []}
        means: dict[bool, list[Tensor]] = {True: [], False: []}
        for at, handle in reduce.handles:
            low, high = self._exchange.owned(handle.slice, self._exchange.link.rank)
            own = handle.part(low, high)
            for record, start, span in self._map.own_ranges(reduce.unit, at.start, handle.slice):
                if record in self.gradients:
                    mean = own[span[0] - low : span[1] - low]
                    places[record in fresh].append(self._part(record)[start : start + len(mean)])
                    means[record in fresh].append(mean)
        if places[True]:
            compat.copy_all(places[True], means[True])
        if places[False]:
            compat.add_all(places[False], means[False])
        reduce.handles = []
        self._backlog -= self._queue.popleft().unit.nbytes

    def _part(self, record: Record) -> Tensor:
        gradient, spec = self.gradients[record], record.spec
        if gradient.part is None:
            length = self._map.cuts[record].length
            gradient.part = torch.empty(length, dtype=spec.dtype, device=spec.device)
        return gradient.part


def _never() -> bool:
    return False

"""Buckets: gradients that travel and land together. A bucket alone writes their state in flight.

A large gradient travels from its own memory, and its average arrives there: nothing is copied.
Small ones are packed into a buffer. A bucket lasts for one round, and goes through each phase
in order.
"""

from collections import deque
from collections.abc import Callable, Collection, Container, Sequence
from enum import Enum, auto
from functools import partial
from itertools import count

import torch
from torch import Tensor

from gradwire import compat
from gradwire.comm.exchange import Exchange, Handle, Slice
from gradwire.engine import guard
from gradwire.engine.layout import BucketLayout, Layout
from gradwire.engine.roll_call import Entry
from gradwire.engine.table import Record
from gradwire.errors import UsageError
from gradwire.plan.schedule import Kind

#: Gets a bucket's parameters and their gradients, with the buffer if they are packed.
Observer = Callable[[Sequence[Record], Sequence[Tensor], Tensor | None], None]
#: Gets each slice as its reduce ends, when this rank's own part holds the mean.
Inspector = Callable[[Slice, Tensor], None]


class BucketPhase(Enum):
    #: Backward is making its gradients.
    FILLING = auto()
    #: They are on their way, while backward goes on.
    SENT = auto()
    #: Backward has ended. Operations queue up until the averages have landed and are wanted.
    PENDING = auto()
    #: Each `.grad` holds its average, the operations have run, and the bucket holds nothing.
    DONE = auto()


class Operation:
    """Work on averaged gradients. Operations run in the order in which they were made."""

    _orders = count()

    def __init__(
        self,
        run: Callable[[list[Record], list[Tensor]], object],
        cancel: Callable[[], list[Record]] = list,
    ) -> None:
        self.run, self.order = run, next(self._orders)
        #: Called if the averages never land. It returns the weights that it leaves as they were.
        self.cancel = cancel


class Bucket:
    """What all buckets do. It puts itself into `arrivals` when its averages have landed."""

    def __init__(self, records: Sequence[Record], arrivals: "deque[Bucket]") -> None:
        self.records, self.phase = records, BucketPhase.FILLING
        #: By index: the tensors that will hold the averages, which are usually each `.grad`.
        self.grads: dict[int, Tensor] = {}
        #: Those that lack a dense gradient here. Only the roll call shows if they get one.
        self.unsure: list[Record] = []
        #: Whether something else shares a gradient's memory, and could read it past a guard.
        self.aliased = False
        self.queue: list[tuple[Operation, Record]] = []
        self._arrivals = arrivals
        self._versions: dict[int, int] = {}
        self._unguarded: dict[int, Tensor] = {}
        self._keepers: dict[int, guard.Keeper] = {}

    @property
    def landed(self) -> bool:
        raise NotImplementedError

    def before_gradient(self, record: Record) -> None:
        if record.index in self.grads:
            record.late = True

    def add(self, record: Record, grad: Tensor) -> bool:
        """Take a gradient that has just been accumulated. Returns whether the bucket has left."""
        self.grads[record.index], self._versions[record.index] = grad, compat.version(grad)
        return False

    def is_unchanged(self, record: Record) -> bool:
        """Whether `.grad` is as this pass accumulated it."""
        grad = record.param.grad
        same = grad is not None and grad is self.grads.get(record.index)
        return same and compat.version(self.grads[record.index]) == self._versions[record.index]

    def close(self, entry: Entry, *, guarded: bool) -> None:
        """Backward has ended: send what has not left, and note in `entry` what is unusual."""
        raise NotImplementedError

    def protect(self, keeper_for: Callable[["Bucket", Record], guard.Keeper]) -> bool:
        """Guard the gradients until they are final. Returns False if that cannot be done."""
        if self.aliased or not all(map(guard.can_protect, self.grads.values())):
            return False
        for record in self.records:
            if (grad := self.grads.get(record.index)) is not None:
                self._keepers[record.index] = keeper = keeper_for(self, record)
                self._unguarded[record.index] = guard.protect(grad, keeper)
        return True

    def carries(self, record: Record) -> bool:
        """Whether the parameter's present `.grad` is still waiting for its average here."""
        grad = self.grads.get(record.index)
        return self.phase is BucketPhase.PENDING and grad is not None and grad is record.param.grad

    def enqueue(self, operation: Operation, record: Record) -> None:
        assert self.phase is BucketPhase.PENDING
        self.queue.append((operation, record))

    def abandon(self) -> None:
        """Backward has failed. Drop the gradients that it touched, and send what peers await."""
        for record in self.records:
            if record.param.grad is self.grads.get(record.index):
                record.param.grad = None
        if self.phase is BucketPhase.FILLING:
            self.grads = {}
            self._send_zeros()
        self.phase = BucketPhase.PENDING

    def values(self, index: int) -> Tensor:
        """A gradient's memory, with no guard."""
        return self._unguarded[index] if index in self._unguarded else self.grads[index]

    def confirm(self) -> None:
        """Raise unless the averages, which have landed, are whole."""

    def unpack(self) -> None:
        """Leave the averages, which have landed, in the gradients."""
        raise NotImplementedError

    def release(self, watched: Container[int] = ()) -> None:
        for index, keeper in self._keepers.items():
            guard.release(self.grads[index], keeper, watching=index in watched)
        self.phase = BucketPhase.DONE
        self.grads, self.queue, self._unguarded, self._keepers = {}, [], {}, {}

    def _send_zeros(self) -> None:
        """Only dense transfers are posted before the roll call."""

    def _note_arrival(self) -> None:
        if self.landed:
            self._arrivals.append(self)

    def _has_aliases(self, grad: Tensor) -> bool:
        return compat.aliases(grad) > 0

    def _take_final_gradients(self, entry: Entry) -> None:
        for record in self.records if self._versions else ():
            record.late |= record.index in self._versions and not self.is_unchanged(record)
        self.grads = grads = {}
        for record in self.records:
            grad = record.param.grad
            if grad is not None:
                grads[record.index] = grad
                if grad.layout is torch.strided and record.spec.fits(grad):
                    continue
                _check_form(record, grad)
            self.unsure.append(record)
            entry.note_not_dense(record.index, sparse=grad is not None)


class DenseBucket(Bucket):
    """Gradients that travel whole, in the slices of a layout."""

    def __init__(
        self,
        layout: BucketLayout,
        exchange: Exchange,
        arrivals: "deque[Bucket]",
        observe: Observer,
        held_back: Collection[int] | None,
    ) -> None:
        super().__init__(layout.records, arrivals)
        self.layout, self._exchange, self._observe = layout, exchange, observe
        #: Whether it may leave before backward ends.
        self._streams = held_back is not None and not (
            held_back and any(record.index in held_back for record in self.records)
        )
        #: What gradients grew by after they had left, as a weight in two checkpoints does.
        self.growth: dict[int, Tensor] = {}
        #: The sum of each slice that came through the codec, which shows if that is not finite.
        self.coded_totals: list[Tensor] = []
        self._reduces: dict[Slice, Handle] = {}
        self._gathers: dict[Slice, Handle] = {}
        self._regrown: set[int] = set()
        #: For a large gradient: it or a copy in wire order, and that memory as a vector.
        self._borrowed: tuple[Tensor, Tensor] | None = None
        self._exclusive: bool | None = None

    @property
    def landed(self) -> bool:
        return all(handle.done for handle in reversed(self._gathers.values()))

    def post(self, kind: Kind, slice: Slice, inspect: Inspector | None) -> None:
        exchange = self._exchange
        if kind is Kind.GATHER:
            handle = exchange.gather(slice, after=self._reduces[slice])
        else:
            handle = exchange.reduce(slice) if kind is Kind.REDUCE else exchange.all_reduce(slice)
            self._reduces[slice], handle.inspect = handle, inspect and partial(inspect, slice)
        if kind is not Kind.REDUCE:
            self._gathers[slice], handle.then = handle, self._note_arrival

    def before_gradient(self, record: Record) -> None:
        super().before_gradient(record)
        if self.phase is BucketPhase.SENT and record.index not in self._regrown:
            # The memory belongs to the exchange now, so the growth accumulates apart.
            self._regrown.add(record.index)
            record.param.grad = None

    def add(self, record: Record, grad: Tensor) -> bool:
        if self.phase is not BucketPhase.FILLING:
            return False
        super().add(record, grad)
        if record.late or grad.layout is not torch.strided or not record.spec.fits(grad):
            self._streams = False
        if not self._streams or len(self.grads) < len(self.records):
            return False
        self.send(self.grads)
        return True

    def send(self, grads: dict[int, Tensor]) -> None:
        """Supply the exchange with a dense gradient for each parameter."""
        self.grads, self.phase = grads, BucketPhase.SENT
        layout, values = self.layout, [grads[record.index] for record in self.records]
        if layout.buffer is not None:
            if layout.coded:
                # An overflow leaves NaN in the gaps between tensors.
                layout.buffer.zero_()
            compat.copy_all(layout.views, values)
            self._observe(self.records, values, layout.buffer)
            return next(iter(self._reduces.values())).supply(layout.buffer)
        self._observe(self.records, values, None)
        dense = self.records[0].spec.conform(values[0])
        self._borrowed = dense, (flat := compat.borrow(dense))
        for slice, ((_, start, stop),) in layout.slices.items():
            part = flat if len(layout.slices) == 1 else flat[start:stop]
            self._reduces[slice].supply(part, self._may_overwrite)
        return None

    def close(self, entry: Entry, *, guarded: bool) -> None:
        if self.phase is BucketPhase.SENT:
            self._check_sent(entry)
        else:
            self._take_final_gradients(entry)
            for record in self.unsure:
                own = self.grads.get(record.index)
                dense = record.spec.empty().zero_() if own is None else own.to_dense()
                self.grads[record.index] = dense
            self.send(self.grads)
        if self._borrowed is not None:
            self._exclusive = self._may_overwrite()
        self.aliased = guarded and any(map(self._has_aliases, self.grads.values()))
        self.phase = BucketPhase.PENDING

    def confirm(self) -> None:
        for handle in self._gathers.values():
            handle.confirm()

    def unpack(self) -> None:
        layout = self.layout
        for slice, handle in self._gathers.items():
            result = handle.result()
            if layout.coded:
                self.coded_totals.append(handle.total())
            if result is not (memory := self._reduces[slice].supplied):
                assert memory is not None
                memory.copy_(result)
        grads = [self.values(record.index) for record in self.records]
        if self._borrowed is None:
            compat.copy_all(grads, layout.views)
        elif self._borrowed[0] is not self.grads[self.records[0].index]:
            grads[0].copy_(self._borrowed[0])

    def release(self, watched: Container[int] = ()) -> None:
        super().release(watched)
        self._reduces, self._gathers, self._borrowed, self.growth = {}, {}, None, {}

    def _send_zeros(self) -> None:
        self.send({record.index: record.spec.empty().zero_() for record in self.records})

    def _may_overwrite(self) -> bool:
        """Autograd can hand a parameter a view of a gradient that other nodes have yet to read."""
        borrowed = self._borrowed
        if self._exclusive is None and borrowed and compat.aliases(borrowed[0]) <= 1:
            self._exclusive = True
        return bool(self._exclusive)

    def _has_aliases(self, grad: Tensor) -> bool:
        return compat.aliases(grad) > (self._borrowed is not None and self._borrowed[0] is grad)

    def _check_sent(self, entry: Entry) -> None:
        for record in self.records:
            index, param = record.index, record.param
            if index in self._regrown:
                if param.grad is not None:
                    self.growth[index] = param.grad.to_dense()
                    entry.note_growth(index)
                param.grad = self.grads[index]
            elif not self.is_unchanged(record):
                record.late = True
                # Views of one tensor share a version, so only a lone gradient proves a change.
                if param.grad is not self.grads[index] or not self._has_aliases(self.grads[index]):
                    raise UsageError(
                        f"The gradient of {record.name} was changed during backward, after it had "
                        "been sent.\nChange it in a hook on that parameter, or after backward()."
                    )


def post(
    layout: Layout,
    exchange: Exchange,
    arrivals: "deque[Bucket]",
    observe: Observer = lambda *_: None,
    *,
    held_back: Collection[int] | None = None,
    inspect: Inspector | None = None,
) -> list[DenseBucket]:
    """Make the buckets of a layout, and post their transfers in the schedule's order.

    Buckets leave as they fill, except those with a tensor in `held_back`, or all if that is None.
    """
    buckets = {
        each: DenseBucket(each, exchange, arrivals, observe, held_back) for each in layout.buckets
    }
    for kind, number in layout.schedule.order:
        slice, owner = layout.slices[number]
        buckets[owner].post(kind, slice, inspect)
    exchange.submit(layout.schedule.window)
    return list(buckets.values())


def _check_form(record: Record, grad: Tensor) -> None:
    spec = record.spec
    if grad.layout not in (torch.strided, torch.sparse_coo):
        raise UsageError(
            f"The gradient of {record.name} is {grad.layout}. Make that parameter dense."
        )
    if not spec.fits(grad):
        raise UsageError(
            f"Parameter {record.name} was {spec.dtype} {tuple(spec.shape)} on {spec.device} when "
            f"the optimizer was wrapped, but its gradient is {grad.dtype} {tuple(grad.shape)} on "
            f"{grad.device}.\nMove and cast the model before you create the DistributedOptimizer."
        )

"""Buckets: gradients that travel and land together. A bucket alone writes their state in flight.

A large gradient travels from its own memory, and its average arrives there: nothing is copied.
Small ones are packed into a buffer. A bucket lasts for one round, and goes through each `Phase`
in order.
"""

import math
from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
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


class Phase(Enum):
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

    def __init__(self, run: Callable[[list[Record], list[Tensor]], object]) -> None:
        self.run, self.order = run, next(self._orders)


class Bucket:
    """What all buckets do. It puts itself into `arrivals` when its averages have landed."""

    def __init__(self, records: Sequence[Record], arrivals: "deque[Bucket]") -> None:
        self.records, self.phase = records, Phase.FILLING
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
        return self.phase is Phase.PENDING and grad is not None and grad is record.param.grad

    def enqueue(self, operation: Operation, record: Record) -> None:
        assert self.phase is Phase.PENDING
        self.queue.append((operation, record))

    def has_queued(self, records: Collection[Record]) -> bool:
        return any(record in records for _, record in self.queue)

    def values(self, index: int) -> Tensor:
        """A gradient's memory, with no guard."""
        return self._unguarded[index] if index in self._unguarded else self.grads[index]

    def unpack(self) -> None:
        """Leave the averages, which have landed, in the gradients."""
        raise NotImplementedError

    def release(self) -> None:
        for index, keeper in self._keepers.items():
            guard.release(self.grads[index], keeper)
        self.phase = Phase.DONE
        self.grads, self.queue, self._unguarded, self._keepers = {}, [], {}, {}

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
        #: Whether an average that came through the codec is not finite.
        self.overflowed = False
        self._reduces: dict[Slice, Handle] = {}
        self._gathers: dict[Slice, Handle] = {}
        self._squares: dict[Slice, float] = {}
        self._regrown: set[int] = set()
        #: For a large gradient: it or a copy in wire order, and that memory as a vector.
        self._borrowed: tuple[Tensor, Tensor] | None = None
        self._exclusive: bool | None = None

    @property
    def landed(self) -> bool:
        return all(handle.done for handle in reversed(self._gathers.values()))

    @property
    def reduced(self) -> bool:
        """Whether this rank has the averages of the parts that it owns."""
        return all(handle.done for handle in self._reduces.values())

    def post(self, kind: Kind, slice: Slice, *, squares: bool) -> None:
        """Post a transfer. With `squares`, an owner squares its part as soon as it has it."""
        exchange = self._exchange
        if kind is Kind.ALL_REDUCE:
            self._reduces[slice] = self._gathers[slice] = exchange.all_reduce(slice)
        elif kind is Kind.GATHER:
            self._gathers[slice] = exchange.gather(slice, after=self._reduces[slice])
        else:
            self._reduces[slice] = handle = exchange.reduce(slice)
            handle.then = partial(self._square, slice, handle) if squares else None
            return
        self._gathers[slice].then = self._note_arrival

    def before_gradient(self, record: Record) -> None:
        super().before_gradient(record)
        if self.phase is Phase.SENT and record.index not in self._regrown:
            # The memory belongs to the exchange now, so the growth accumulates apart.
            self._regrown.add(record.index)
            record.param.grad = None

    def add(self, record: Record, grad: Tensor) -> bool:
        if self.phase is not Phase.FILLING:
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
        self.grads, self.phase = grads, Phase.SENT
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
        if self.phase is Phase.SENT:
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
        self.phase = Phase.PENDING

    def unpack(self) -> None:
        layout = self.layout
        for slice, handle in self._gathers.items():
            result = handle.result()
            if layout.coded and not math.isfinite(result.sum(dtype=torch.float32).item()):
                self.overflowed = True
            if result is not (memory := self._reduces[slice].values):
                assert memory is not None
                memory.copy_(result)
        grads = [self.values(record.index) for record in self.records]
        if self._borrowed is None:
            compat.copy_all(grads, layout.views)
        elif self._borrowed[0] is not self.grads[self.records[0].index]:
            grads[0].copy_(self._borrowed[0])

    def release(self) -> None:
        super().release()
        self._reduces, self._gathers, self._borrowed, self.growth = {}, {}, None, {}

    def owned_squares(self, records: Collection[Record]) -> Iterator[float | Tensor]:
        """This rank's share of some averages: tensors, or sums of their squares.

        Over all ranks, that covers each element once. The bucket must be `reduced`, or done.
        """
        pending = self.phase is Phase.PENDING
        for slice in self.layout.slices:
            low, high = self._exchange.owned(slice)
            if pending and len(records) == len(self.records):
                yield self._squares.get(slice) or self._reduces[slice].result()[low:high]
                continue
            for record, start, stop, at in self.layout.places(slice):
                first, last = max(low, at), min(high, at + stop - start)
                if first >= last or record not in records:
                    continue
                if pending:
                    yield self._reduces[slice].result()[first:last]
                elif (grad := record.param.grad) is not None:
                    flat = record.spec.flatten(grad.to_dense())
                    yield flat[start + first - at : start + last - at]

    def _square(self, slice: Slice, handle: Handle) -> None:
        low, high = self._exchange.owned(slice)
        self._squares[slice] = squared_norms([handle.result()[low:high]])[0]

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
    squares: bool = False,
) -> list[DenseBucket]:
    """Make the buckets of a layout, and post their transfers in the schedule's order.

    Buckets leave as they fill, except those with a tensor in `held_back`, or all if that is None.
    """
    buckets = {
        each: DenseBucket(each, exchange, arrivals, observe, held_back) for each in layout.buckets
    }
    for kind, number in layout.schedule.order:
        slice, owner = layout.slices[number]
        buckets[owner].post(kind, slice, squares=squares and not exchange.on_stream)
    exchange.submit(layout.schedule.window)
    return list(buckets.values())


def squared_norms(tensors: Sequence[Tensor]) -> list[float]:
    """Each tensor's sum of squares, worked out in float64, in no particular order."""
    by_device: dict[torch.device, list[Tensor]] = {}
    for tensor in tensors:
        values = tensor.coalesce().values() if tensor.is_sparse else tensor
        real = torch.view_as_real(values.resolve_conj()) if values.is_complex() else values
        by_device.setdefault(tensor.device, []).append(real)
    norms = (torch.stack(list(compat.norms(group))).tolist() for group in by_device.values())
    return [norm * norm for group in norms for norm in group]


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

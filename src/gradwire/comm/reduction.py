"""One averaging of a set of tensors over the ranks, as a schedule says.

A large tensor travels from its own memory, and its average arrives there: nothing is copied.
Small tensors are packed into a buffer that lasts as long as the schedule. This module keeps
the books; `point_to_point` and `collective` move the bytes.
"""

import math
import threading
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from gradwire import compat
from gradwire.comm.codecs import BLOCK, Codec
from gradwire.comm.link import Link
from gradwire.plan.schedule import Piece, Schedule, length, part_bounds


@dataclass(frozen=True)
class Spec:
    """The form of a tensor. The strides are dense, and fix the order of elements on the wire."""

    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    @staticmethod
    def of(tensor: Tensor) -> "Spec":
        dense = torch.empty_like(tensor, device="meta")
        return Spec(tuple(tensor.shape), dense.stride(), tensor.dtype, tensor.device)

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.elements * self.dtype.itemsize

    def zeros(self, layout: torch.layout = torch.strided) -> Tensor:
        if layout == torch.strided:
            return self.empty().zero_()
        return torch.zeros(self.shape, dtype=self.dtype, device=self.device, layout=layout)

    def empty(self) -> Tensor:
        return torch.empty_strided(self.shape, self.stride, dtype=self.dtype, device=self.device)

    def conform(self, tensor: Tensor) -> Tensor:
        """`tensor` itself if its memory is in wire order, else a copy that is."""
        stride = tensor.stride()
        same = stride == self.stride or all(
            size == 1 or a == b for size, a, b in zip(self.shape, stride, self.stride, strict=True)
        )
        if same and not tensor.is_conj() and not tensor.is_neg():
            return tensor
        return self.empty().copy_(tensor)


class Layout:
    """A schedule, with the buffers of its packed slices. One reduction uses it at a time."""

    def __init__(
        self, schedule: Schedule, specs: Sequence[Spec], *, on_host: bool, codec: Codec | None
    ) -> None:
        self.schedule, self.specs = schedule, specs
        self.lengths = [length(pieces) for pieces in schedule.slices]
        self.dtypes = [specs[pieces[0].tensor].dtype for pieces in schedule.slices]
        #: The slices that travel through the codec.
        self.coded = {i for i, dtype in enumerate(self.dtypes) if codec and codec.ratio(dtype) < 1}
        self.slices_of: dict[int, list[int]] = {}
        self.buffers: dict[int, Tensor] = {}
        self.views: dict[int, Tensor] = {}
        for index, pieces in enumerate(schedule.slices):
            for piece in pieces:
                self.slices_of.setdefault(piece.tensor, []).append(index)
            if len(pieces) > 1:
                self._make_buffer(index, "cpu" if on_host else specs[pieces[0].tensor].device)

    def bounds(self, index: int, parts: int) -> list[int]:
        """Where each owner's part of a slice starts, and where the last one ends."""
        return part_bounds(self.lengths[index], parts, BLOCK if index in self.coded else 1)

    def _make_buffer(self, index: int, device: torch.device | str) -> None:
        # A codec's blocks leave gaps between tensors.
        buffer = torch.zeros(self.lengths[index], dtype=self.dtypes[index], device=device)
        self.buffers[index] = buffer
        offset = 0
        for tensor, _, elements in self.schedule.slices[index]:
            spec = self.specs[tensor]
            self.views[tensor] = buffer.as_strided(spec.shape, spec.stride, offset)
            offset += elements


class Operand:
    """A tensor that is too large to pack, as one run of memory."""

    def __init__(self, tensor: Tensor, spec: Spec) -> None:
        self.dense = spec.conform(tensor)
        start = self.dense.storage_offset() * tensor.itemsize
        # A storage of its own counts as one alias, however many views are in flight.
        storage = self.dense.untyped_storage()[start : start + tensor.nbytes]
        self.flat = torch.empty(0, dtype=spec.dtype, device=spec.device).set_(storage)
        self._writable: bool | None = None

    def writable(self, *, patient: bool = True) -> bool:
        """Whether the average may overwrite the tensor while backward still runs.

        Autograd can hand a parameter a view of a gradient that other nodes have yet to read.
        """
        if self._writable is None:
            if not patient and compat.aliases(self.dense) > 1:
                return False
            # Autograd drops its own references just after the hook that offers the tensor.
            for _ in range(4):
                if compat.aliases(self.dense) <= 1:
                    break
                time.sleep(0.0005)
            self._writable = compat.aliases(self.dense) <= 1
        return self._writable


class Reduction(ABC):
    """Offer each tensor, wait until it shows up in `landed`, then collect it."""

    def __init__(self, link: Link, layout: Layout) -> None:
        self.link, self.layout = link, layout
        self.slices = layout.schedule.slices
        #: Tensors whose average has arrived, oldest first.
        self.landed: deque[int] = deque()
        self.landed_at = 0.0
        self._tensors: dict[int, Tensor] = {}
        self._operands: dict[int, Operand] = {}
        #: When the CUDA stream will have written each offered tensor.
        self._events: dict[int, torch.cuda.Event] = {}
        self._missing = [len(pieces) for pieces in self.slices]
        self._flying = {tensor: len(found) for tensor, found in layout.slices_of.items()}
        self._flying_lock = threading.Lock()
        #: Where each slice's average arrives, and whether that is the tensor's own memory.
        self._results: dict[int, tuple[Tensor, bool]] = {}
        #: The squared norm of this rank's part of each slice, if worked out ahead.
        self._squares: dict[int, float] = {}

    def offer(self, tensors: Iterable[tuple[int, Tensor]], *, busy: bool = False) -> None:
        """Hand over tensors, by number. Nothing else may touch them until they are collected.

        A `busy` caller leaves the sending to another thread, where that is possible.
        """
        complete = False
        for number, tensor in tensors:
            self._tensors[number] = tensor
            if number not in self.layout.views:
                self._operands[number] = Operand(tensor, self.layout.specs[number])
            if tensor.is_cuda:
                self._events[number] = torch.cuda.current_stream(tensor.device).record_event()
            for index in self.layout.slices_of[number]:
                self._missing[index] -= 1
                complete = complete or not self._missing[index]
        if complete or not busy:
            with compat.traced("push"):
                self._advance(busy)

    def aliases(self, number: int) -> int:
        """How many aliases of an offered tensor exist outside this reduction."""
        tensor, operand = self._tensors[number], self._operands.get(number)
        return compat.aliases(tensor) - (operand is not None and operand.dense is tensor)

    @property
    def finished(self) -> bool:
        return not self._flying

    def take(self, wanted: int) -> list[int]:
        """Pop the landed tensors that are worth collecting now, on the way to `wanted`."""
        return [self.landed.popleft() for _ in range(len(self.landed))]

    def collect(self, numbers: Iterable[int]) -> None:
        """Leave the average in each of these landed tensors, and let go of them."""
        targets, sources = [], []
        for number in numbers:
            tensor = self._tensors.pop(number)
            self._arrive(number)
            if number in self.layout.views:
                targets.append(tensor)
                sources.append(self.layout.views[number])
                continue
            operand = self._operands.pop(number)
            for index in self.layout.slices_of[number]:
                result, in_place = self._results.pop(index)
                if not in_place:
                    _, start, stop = self.slices[index][0]
                    operand.flat[start:stop].copy_(result)
            if operand.dense is not tensor:
                tensor.copy_(operand.dense)
        if targets:
            compat.copy_all(targets, sources)

    def squared_norm(self, flying: Collection[int], collected: Mapping[int, Tensor]) -> Tensor:
        """This rank's share of the squared norm of some averages, in float64 on the CPU.

        `flying` names tensors that are still in this reduction; `collected` gives the present
        values of others. It waits for the pushes, not for the pulls.
        """
        self.wait_summed()
        views, squares = [], []
        specs, mine = self.layout.specs, self.layout.slices_of
        flats = {n: flatten(t.to_dense(), specs[n]) for n, t in collected.items() if n in mine}
        for index, pieces in enumerate(self.slices):
            low, high = self._owned(index)
            if low == high:
                continue
            if all(piece.tensor in flying for piece in pieces):
                if index in self._squares:
                    squares.append(self._squares[index])
                else:
                    views.append(self._sum_of(index))
                continue
            for (number, start, stop), offset in _overlaps(pieces, low, high):
                if number in flying:
                    views.append(self._sum_of(index)[offset : offset + stop - start])
                elif number in flats:
                    views.append(flats[number][start:stop])
        return squared_norm(views) + sum(squares)

    def unused(self, number: int, average: Tensor) -> None:  # noqa: B027
        """No rank had this gradient, so its average goes nowhere. Only a codec makes it nonzero."""

    def _source(self, index: int) -> Tensor:
        """This rank's values of a slice whose tensors have all been offered."""
        pieces = self.slices[index]
        if len(pieces) == 1:
            number, start, stop = pieces[0]
            return self._operands[number].flat[start:stop]
        numbers = [piece.tensor for piece in pieces]
        views = self.layout.views
        compat.copy_all([views[n] for n in numbers], [self._tensors[n] for n in numbers])
        return self.layout.buffers[index]

    def land(self, index: int) -> None:
        """The whole average of a slice has arrived."""
        self.landed_at = time.perf_counter()
        with self._flying_lock:
            for piece in self.slices[index]:
                self._flying[piece.tensor] -= 1
                if not self._flying[piece.tensor]:
                    self.landed.append(piece.tensor)
                    del self._flying[piece.tensor]

    @abstractmethod
    def wait_summed(self) -> None:
        """Wait until this rank has the sums of the parts that it owns."""

    @abstractmethod
    def _advance(self, busy: bool) -> None:
        """Start the transfers that the latest offer makes possible."""

    @abstractmethod
    def _arrive(self, number: int) -> None:
        """Make a landed tensor's results safe to read from the calling thread."""

    @abstractmethod
    def _owned(self, index: int) -> tuple[int, int]:
        """The range of a slice that this rank sums."""

    @abstractmethod
    def _sum_of(self, index: int) -> Tensor:
        """The average over that range."""


def flatten(tensor: Tensor, spec: Spec) -> Tensor:
    """The elements of `tensor` in wire order."""
    dense = spec.conform(tensor)
    return dense.as_strided((dense.numel(),), (1,))


def as_real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def squared_norm(tensors: Iterable[Tensor]) -> Tensor:
    """The sum of squares of all elements, in float64 on the CPU."""
    by_device: dict[torch.device, list[Tensor]] = {}
    for tensor in tensors:
        values = tensor.coalesce().values() if tensor.is_sparse else tensor
        by_device.setdefault(tensor.device, []).append(as_real(values))
    total = torch.zeros((), dtype=torch.float64, device="cpu")
    for group in by_device.values():
        total += torch.stack(list(compat.norms(group))).square_().sum().cpu()
    return total


def _overlaps(pieces: Sequence[Piece], low: int, high: int) -> Iterable[tuple[Piece, int]]:
    """What of each piece lies in `low:high` of its slice, and how far past `low` that starts."""
    at = 0
    for number, start, stop in pieces:
        first, last = max(low, at), min(high, at + stop - start)
        if first < last:
            yield Piece(number, start + first - at, start + last - at), first - low
        at += stop - start

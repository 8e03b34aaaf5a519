"""Each averaged gradient's sum of squares, known before the gradient itself has arrived.

Owners square their parts as soon as they have summed them, and publish one number for each tensor
to all ranks. So reading a norm is no collective call, and one rank may do it alone.

Clipping scales by the norm, so every rank must get the same bits. A rank that has the gradient
already, because it read that, answers with the published number too. It measures the gradient only
to see whether the script has changed it, which all ranks have then done alike.

The numbers are float64 vectors on the gradients' device, so the host never waits for a GPU.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence

import torch
from torch import Tensor

from gradwire import compat, devices
from gradwire.comm import collectives
from gradwire.comm.channel import Tag
from gradwire.comm.exchange import Exchange, Slice
from gradwire.comm.nccl import DeviceExchange
from gradwire.engine.layout import Layout
from gradwire.engine.table import Record

_WIDE = (torch.float32, torch.float64, torch.complex64, torch.complex128)
# Between these sums of squares, scaling neither overflows float32 nor loses much to underflow.
_LEAST, _MOST = 1e-40, 1e70
_MOST_FACTOR = 1e15


class _Publication:
    """The owners' numbers for one round."""

    arrived = True

    def __init__(self, exchange: Exchange, layout: Layout) -> None:
        self._exchange, self._layout = exchange, layout

    def inspect(self, slice: Slice, means: Tensor) -> None:
        """Hear of a reduced slice, on the thread that completed it."""
        raise NotImplementedError

    def totals(self, device: torch.device) -> Tensor:
        """By index, once they have `arrived`."""
        raise NotImplementedError

    def _own_parts(self, slice: Slice, means: Tensor) -> dict[int, Tensor]:
        low, high = self._exchange.owned(slice, self._exchange.link.rank)
        return {
            record.index: means[max(low, at) : min(high, at + stop - start)]
            for record, start, stop, at in self._layout.slices[slice.number][1].places(slice)
            if max(low, at) < min(high, at + stop - start)
        }


class _ByMessage(_Publication):
    """For sums in host memory. Making one posts its receives, and the last slice publishes."""

    def __init__(self, exchange: Exchange, layout: Layout, tensors: int) -> None:
        super().__init__(exchange, layout)
        self._call = collectives.AllGather(exchange.link, Tag.NORM, tensors, torch.float64)
        self._mine: list[list[float]] = [[] for _ in range(tensors)]
        self._left = iter(reversed(range(len(layout.slices))))

    @property
    def arrived(self) -> bool:  # type: ignore[override]
        return self._call.done

    def inspect(self, slice: Slice, means: Tensor) -> None:
        parts = self._own_parts(slice, means)
        for index, square in zip(parts, squares(list(parts.values())).tolist(), strict=True):
            self._mine[index].append(square)
        if not next(self._left):
            self._call.send(_sums(self._mine, devices.HOST), None)

    def totals(self, device: torch.device) -> Tensor:
        return _sums(self._call.rows.T.tolist(), device)


class _ByCollective(_Publication):
    """For sums on the device. One launch squares all parts, since they stay in their buffers."""

    def __init__(self, exchange: DeviceExchange, layout: Layout, tensors: int) -> None:
        super().__init__(exchange, layout)
        self._on_device, self._tensors = exchange, tensors
        self._parts: list[tuple[int, Tensor]] = []
        exchange.before_gathers(self._publish)

    def inspect(self, slice: Slice, means: Tensor) -> None:
        self._parts += self._own_parts(slice, means).items()

    def totals(self, device: torch.device) -> Tensor:
        self._exchange.link.confirm(self._summed)
        self._exchange.link.join(self._summed)
        return self._totals

    def _publish(self) -> None:
        parts, self._parts, device = self._parts, [], self._exchange.device
        self._totals = totals = torch.zeros(self._tensors, dtype=torch.float64, device=device)

        def fill() -> None:
            indices = devices.vector([index for index, _ in parts], torch.int64, device)
            totals.index_add_(0, indices, squares([part for _, part in parts], device))

        self._summed = self._on_device.sum_numbers(totals, fill)


class Norms:
    """The squares of one round. Make it before the round's transfers are posted."""

    def __init__(self, exchange: Exchange, layout: Layout, table: Sequence[Record]) -> None:
        self.published: _Publication = (
            _ByCollective(exchange, layout, len(table))
            if isinstance(exchange, DeviceExchange)
            else _ByMessage(exchange, layout, len(table))
        )
        self._device = devices.home(slice.device for slice, _ in layout.slices)
        self._totals: Tensor | None = None
        #: The factors that have yet to be applied to `_totals`, each with its indices.
        self._factors: list[tuple[list[int], float | Tensor]] = []
        self._roundings = Counter[int]()
        #: The gradients whose squares no longer follow from the owners' numbers.
        self._lost: set[int] = set()

    def note_change(self, records: Iterable[Record], factor: float | Tensor | None) -> None:
        """These gradients are multiplied by `factor`, or with None changed in some other way."""
        if isinstance(factor, Tensor) and factor.is_cpu:
            factor = float(factor)
        scaled = []
        for record in records:
            if factor is not None and _scales_closely(factor, record.spec.dtype):
                scaled.append(record.index)
            else:
                self._lost.add(record.index)
        if scaled and factor is not None:
            self._factors.append((scaled, factor))
            self._roundings.update(scaled)

    def known(self, records: Iterable[Record]) -> set[Record]:
        """The dense gradients whose squares follow from what has arrived and has been noted."""
        if self._totals is None:
            self._totals = self.published.totals(self._device)
        while self._factors:
            self._scale(self._totals, *self._factors.pop(0))
        return {record for record in records if record.index not in self._lost}

    def answer(
        self,
        records: Sequence[Record],
        known: Collection[Record],
        here: Sequence[int],
        measured: Tensor,
    ) -> Tensor:
        """The squares of `records`. This rank has `measured` those at the places `here`."""
        assert self._totals is not None
        found = pick(self._totals, [record.index for record in records]).clone()
        if not here:
            return found
        allowed = [self._tolerance(records[at]) if records[at] in known else -1 for at in here]
        expected, measured = pick(found, here), devices.move(measured, self._device)
        limits = devices.vector(allowed, torch.float64, self._device) * expected.minimum(measured)
        agreed = torch.where((measured - expected).abs() <= limits, expected, measured)
        return found.index_copy_(0, devices.vector(here, torch.int64, self._device), agreed)

    def _scale(self, totals: Tensor, indices: list[int], factor: float | Tensor) -> None:
        if isinstance(factor, Tensor):
            factor = factor.to(self._device, torch.float64)
        before = pick(totals, indices)
        after = before * factor * factor
        # On a GPU, a look would wait. There only the limit on each factor holds.
        if totals.is_cpu:
            extreme = (before != 0) & ~((after > _LEAST) & (after < _MOST))
            self._lost.update(indices[place] for place in extreme.nonzero()[:, 0].tolist())
        totals.index_copy_(0, devices.vector(indices, torch.int64, self._device), after)

    def _tolerance(self, record: Record) -> float:
        dtype = record.spec.dtype
        return 1e-9 + 4 * self._roundings[record.index] * torch.finfo(dtype).eps * (dtype in _WIDE)


def squares(tensors: Sequence[Tensor], device: torch.device | None = None) -> Tensor:
    """Each tensor's sum of squares, on `device`, or else on the first GPU among them."""
    device = device or devices.home(tensor.device for tensor in tensors)
    groups = defaultdict[tuple[torch.device, torch.dtype], dict[int, Tensor]](dict)
    for place, tensor in enumerate(tensors):
        values = tensor.coalesce().values() if tensor.is_sparse else tensor
        real = torch.view_as_real(values.resolve_conj()) if values.is_complex() else values
        groups[real.device, real.dtype][place] = real
    if not groups:
        return torch.zeros(0, dtype=torch.float64, device=device)
    found = [compat.norms(list(group.values()), 2, torch.float64) for group in groups.values()]
    if len(found) == 1:
        return devices.move(found[0].square(), device)
    places = [place for group in groups.values() for place in group]
    joined = torch.cat([devices.move(norms, device) for norms in found])
    return pick(joined, sorted(range(len(places)), key=places.__getitem__)).square()


def total(numbers: Tensor) -> Tensor:
    """Processors add a vector in different orders, so on those Python does."""
    return _sums([numbers.tolist()], devices.HOST)[0] if numbers.is_cpu else numbers.sum()


def pick(vector: Tensor, indices: Sequence[int]) -> Tensor:
    """`vector[indices]`, without the wait for a copy of `indices` to the GPU."""
    if list(indices) == list(range(first := indices[0], first + len(indices))):
        return vector[first : first + len(indices)]
    return vector.index_select(0, devices.vector(indices, torch.int64, vector.device))


def _scales_closely(factor: float | Tensor, dtype: torch.dtype) -> bool:
    """In 16 bits, a product is close only if it changes exponents alone, and those have room."""
    if isinstance(factor, Tensor):
        return dtype in _WIDE
    if factor and not 1 / _MOST_FACTOR < abs(factor) < _MOST_FACTOR:
        return False
    return dtype in _WIDE or (dtype is torch.bfloat16 and math.frexp(factor)[0] == 0.5)


def _sums(lists: Iterable[Iterable[float]], device: torch.device) -> Tensor:
    """Timing decides the order in which parts are squared, so a sum must not depend on that."""
    return devices.vector([sum(sorted(numbers)) for numbers in lists], torch.float64, device)

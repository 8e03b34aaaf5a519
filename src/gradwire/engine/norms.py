"""Each averaged gradient's sum of squares, known before the gradient itself has arrived.

Owners square their parts as soon as they have summed them, and publish one number for each tensor
to all ranks. So reading a norm is no collective call, and one rank may do it alone.

Clipping scales by the norm, so every rank must get the same bits. A rank that has the gradient
already, because it read that, squares the same parts and adds them in the same order.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import count

import torch
from torch import Tensor

from gradwire import compat
from gradwire.comm import collectives
from gradwire.comm.channel import Tag
from gradwire.comm.exchange import Exchange, Slice
from gradwire.engine.layout import Layout
from gradwire.engine.table import Record


class Norms:
    """The squares of one round. Making one posts its receives."""

    def __init__(self, exchange: Exchange, layout: Layout, tensors: int) -> None:
        self._exchange, self._layout, self._tensors = exchange, layout, tensors
        self._call = collectives.AllGather(exchange.link, Tag.NORM, tensors, torch.float64)
        self._mine: list[tuple[int, float]] = []
        self._inspected = count(1)
        self._totals: list[float] = []

    @property
    def arrived(self) -> bool:
        return self._call.done

    def inspect(self, slice: Slice, means: Tensor) -> None:
        """Square this rank's part of a reduced slice, on any thread. The last slice publishes."""
        low, high = self._exchange.owned(slice, self._exchange.link.rank)
        parts = {
            record.index: means[max(low, at) : min(high, at + stop - start)]
            for record, start, stop, at in self._layout.slices[slice.number][1].places(slice)
            if max(low, at) < min(high, at + stop - start)
        }
        self._mine += list(zip(parts, squares(list(parts.values())), strict=True))
        if next(self._inspected) == len(self._layout.slices):
            by_tensor: list[list[float]] = [[] for _ in range(self._tensors)]
            for index, square in self._mine:
                by_tensor[index].append(square)
            row = torch.tensor(list(map(_total, by_tensor)), dtype=torch.float64, device="cpu")
            self._call.send(row, None)

    def published(self, index: int) -> float:
        """That of a dense gradient as it lands. The squares must have `arrived`."""
        self._totals = self._totals or list(map(_total, self._call.rows.T.tolist()))
        return self._totals[index]

    def measure(self, grads: Mapping[Record, Tensor]) -> dict[Record, float]:
        """The same numbers, from gradients that are here."""
        parts = [
            (record, rank, part)
            for record, grad in grads.items()
            for rank, part in self._parts(record, grad)
        ]
        found = {record: defaultdict[int, list[float]](list) for record in grads}
        for (record, rank, _), square in zip(parts, squares([p for *_, p in parts]), strict=True):
            found[record][rank].append(square)
        return {record: _total(map(_total, ranks.values())) for record, ranks in found.items()}

    def _parts(self, record: Record, grad: Tensor) -> Iterable[tuple[int, Tensor]]:
        """Each owner, with each part of the gradient that it has squared."""
        exchange, place = self._exchange, self._layout.place_of.get(record.index)
        if place is None or grad.layout is not torch.strided or not record.spec.fits(grad):
            yield 0, grad
            return
        flat = record.spec.flatten(grad if exchange.on_stream else grad.cpu())
        for slice, start, stop, at in self._layout.buckets[place].spans[record]:
            for rank in range(exchange.link.size):
                low, high = exchange.owned(slice, rank)
                if (first := max(low, at)) < (last := min(high, at + stop - start)):
                    yield rank, flat[start + first - at : start + last - at]


def squares(tensors: Sequence[Tensor]) -> list[float]:
    """Each tensor's sum of squares, worked out in float64."""
    by_device: dict[torch.device, dict[int, Tensor]] = {}
    for place, tensor in enumerate(tensors):
        values = tensor.coalesce().values() if tensor.is_sparse else tensor
        real = torch.view_as_real(values.resolve_conj()) if values.is_complex() else values
        by_device.setdefault(tensor.device, {})[place] = real
    found: dict[int, float] = {}
    for group in by_device.values():
        norms = torch.stack(list(compat.norms(list(group.values())))).tolist()
        found.update(zip(group, norms, strict=True))
    return [found[place] * found[place] for place in range(len(tensors))]


def scales_exactly(factor: float, dtype: torch.dtype) -> bool:
    """Whether multiplying by `factor` changes exponents alone, as GradScaler's factors do."""
    return factor == 1 or (math.frexp(factor)[0] == 0.5 and dtype is not torch.float16)


def _total(numbers: Iterable[float]) -> float:
    """Timing decides the order in which parts are squared, so the sum must not depend on that."""
    return sum(sorted(numbers))

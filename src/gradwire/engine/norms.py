"""Each averaged gradient's sum of squares, known before the gradient itself has arrived.

Owners square their parts as soon as they have summed them, and publish one number for each tensor
to all ranks. So reading a norm is no collective call, and one rank may do it alone.

Clipping scales by the norm, so every rank must get the same bits. A rank that has the gradient
already, because it read that, answers with the published number too. It measures the gradient only
to see whether the script has changed it, which all ranks have then done alike.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import count

import torch
from torch import Tensor

from gradwire import compat
from gradwire.comm import collectives
from gradwire.comm.channel import Tag
from gradwire.comm.exchange import Exchange, Slice
from gradwire.engine.layout import Layout
from gradwire.engine.table import Record

_WIDE = (torch.float32, torch.float64, torch.complex64, torch.complex128)
# Between these sums of squares, scaling neither overflows float32 nor loses much to underflow.
_LEAST, _MOST = 1e-40, 1e70


class Norms:
    """The squares of one round. Making one posts its receives."""

    def __init__(self, exchange: Exchange, layout: Layout, tensors: int) -> None:
        self._exchange, self._layout, self._tensors = exchange, layout, tensors
        self._call = collectives.AllGather(exchange.link, Tag.NORM, tensors, torch.float64)
        self._mine: list[tuple[int, float]] = []
        self._inspected = count(1)
        self._totals: list[float] = []
        self._factors: defaultdict[int, list[float | Tensor | None]] = defaultdict(list)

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

    def note_change(self, indices: Iterable[int], factor: float | Tensor | None) -> None:
        """These gradients are multiplied by `factor`, or with None changed in some other way."""
        for index in indices:
            self._factors[index].append(factor)

    def expected(self, record: Record) -> float | None:
        """That of a dense gradient, if it follows from what has `arrived` and has been noted."""
        self._totals = self._totals or list(map(_total, self._call.rows.T.tolist()))
        square, dtype = self._totals[record.index], record.spec.dtype
        for factor in self._factors.get(record.index, ()):
            if factor is None or not _scales_closely(number := float(factor), dtype):
                return None
            if square and not _LEAST < (square := square * number * number) < _MOST:
                return None
        return square

    def agreed(self, record: Record, expected: float, measured: float) -> float:
        """What a rank that has the gradient answers: the same as the others, unless it changed."""
        roundings = 4 * len(self._factors.get(record.index, ()))
        close = 1e-9 + roundings * torch.finfo(record.spec.dtype).eps * (record.spec.dtype in _WIDE)
        return expected if math.isclose(measured, expected, rel_tol=close) else measured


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


def _scales_closely(factor: float, dtype: torch.dtype) -> bool:
    """In 16 bits, a product is close only if it changes exponents alone, and those have room."""
    return dtype in _WIDE or (dtype is torch.bfloat16 and math.frexp(factor)[0] == 0.5)


def _total(numbers: Iterable[float]) -> float:
    """Timing decides the order in which parts are squared, so the sum must not depend on that."""
    return sum(sorted(numbers))

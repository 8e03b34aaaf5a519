"""A fragment: a range of the weights, with the outer optimizer's state for it."""

from collections.abc import Iterator, Mapping, Sequence
from functools import reduce
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from gradwire import compat, devices
from gradwire.comm.codecs import BLOCK, padded
from gradwire.comm.exchange import Exchange, Handle, Slice
from gradwire.engine.table import Named, Spec
from gradwire.errors import UsageError
from gradwire.plan.schedule import part_bounds

_SLICE_ELEMENTS = 1 << 18
#: In flight at once. It must fill a long link: 32 MiB is 1 Gbit/s for 270 ms.
_WINDOW_BYTES = 32 << 20

#: A parameter, and a range of its real numbers in the order of memory.
Piece = tuple[Tensor, int, int]


def cut(named: Named, count: int, exchange: Exchange) -> "list[Fragment]":
    """Up to `count` fragments of equal size."""
    for name, param in named:
        if param.layout is not torch.strided or Spec.of(param).conform(param) is not param:
            raise UsageError(
                f"local_steps cannot exchange {name}, whose memory has gaps or is sparse.\n"
                "Make that parameter contiguous."
            )
    params = [param for _, param in named]
    starts = [0, *accumulate(len(_numbers(param)) for param in params)]
    dtype = reduce(torch.promote_types, (p.dtype.to_real() for p in params), torch.bool)
    device, fragments = devices.home(param.device for param in params), list[Fragment]()
    for number, (low, high) in enumerate(pairwise(part_bounds(starts[-1], count, BLOCK))):
        spans = zip(params, pairwise(starts), strict=True)
        pieces = [
            (p, max(low, a) - a, min(high, b) - a) for p, (a, b) in spans if a < high and low < b
        ]
        if high > low:
            fragments.append(Fragment(number, pieces, dtype, device, exchange))
    return fragments


class Fragment:
    """Its `anchor` is the same on all ranks. A host's change is its distance from that."""

    def __init__(
        self,
        number: int,
        pieces: Sequence[Piece],
        dtype: torch.dtype,
        device: torch.device,
        exchange: Exchange,
    ) -> None:
        self._pieces, self._dtype, self._exchange = pieces, dtype, exchange
        self._sizes = [stop - start for _, start, stop in pieces]
        wide = torch.promote_types(dtype, torch.float32)
        self.anchor = torch.zeros(sum(self._sizes), dtype=wide, device=device)
        self._momentum = torch.zeros_like(self.anchor)
        self._residual: Tensor | None = None
        if exchange.ratio(dtype) < 1:
            elements = padded(len(self.anchor))
            self._residual = torch.zeros(elements, dtype=torch.float32, device=exchange.device)
        self._slices = list(self._cut(number, device))
        #: While it is on its way: the weights as they left, and the handles or else the mean.
        self._sent: Tensor | None = None
        self._handles: list[Handle] = []
        self._mean: Tensor | None = None

    def drop_anchor(self) -> None:
        """Measure changes from the present weights."""
        self.anchor.copy_(self._read())

    def send(self) -> Tensor:
        """Start to average the change. Returns its size, for the live checks."""
        self._sent, exchange = self._read(), self._exchange
        change = (self.anchor - self._sent).to(self._dtype)
        size: Tensor = torch.linalg.vector_norm(change, 1, dtype=self.anchor.dtype)
        reduces = [exchange.reduce(slice) for slice in self._slices]
        self._handles = [exchange.gather(each.slice, after=each) for each in reduces]
        exchange.submit(_WINDOW_BYTES)
        for handle, part in zip(reduces, change.split(_SLICE_ELEMENTS), strict=True):
            handle.supply(part)
        exchange.advance()
        return size

    def land(self) -> Tensor:
        """Wait for the mean of all ranks' changes."""
        if self._mean is None:
            for handle in self._handles:
                self._exchange.link.wait(lambda handle=handle: handle.done)  # type: ignore[misc]
                handle.confirm()
            self._mean = torch.cat([each.result() for each in self._handles]).to(self.anchor.dtype)
            self._handles = []
        return self._mean

    def apply(self, outer: tuple[float, float] | None, kept: float) -> None:
        """Move the anchor by the `outer` rate and momentum, or else to the plain mean.

        The weights go there, plus the share `kept` of their progress since they left.
        """
        mean, weights = self.land(), self._read()
        if outer is None:
            self.anchor.sub_(mean)
        else:
            self._momentum.mul_(outer[1]).add_(mean)
            self.anchor.sub_(mean.add_(self._momentum, alpha=outer[1]), alpha=outer[0])
        assert self._sent is not None
        parts = weights.sub_(self._sent).mul_(kept).add_(self.anchor).split(self._sizes)
        compat.copy_all(self._views(), list(parts))
        self._sent = self._mean = None

    def state(self, *, in_round: bool) -> dict[str, dict[str, Any]]:
        """What all ranks, this host and this rank hold. It has landed, if it is on its way."""
        return {
            "all": {"momentum": self._momentum, "mean": self._mean}
            | ({"anchor": self.anchor} if in_round else {}),
            "host": {"sent": self._sent, "weights": self._read()} if in_round else {},
            "rank": {"residual": self._residual},
        }

    def load(self, state: Mapping[str, Tensor | None]) -> None:
        """What `state` lacks starts anew."""
        given = {name: each for name, each in state.items() if each is not None}
        for name, own in (("momentum", self._momentum), ("residual", self._residual)):
            if own is not None:
                own.copy_(given[name]) if name in given else own.zero_()
        moved = {name: each.to(self.anchor, copy=True) for name, each in given.items()}
        self._sent, self._mean, self._handles = moved.get("sent"), moved.get("mean"), []
        if "weights" in moved:
            self.anchor.copy_(moved["anchor"])
            compat.copy_all(self._views(), list(moved["weights"].split(self._sizes)))

    def _cut(self, number: int, device: torch.device) -> Iterator[Slice]:
        total, residual = len(self.anchor), self._residual
        for at, start in enumerate(range(0, total, _SLICE_ELEMENTS)):
            length = min(_SLICE_ELEMENTS, total - start)
            bounds = part_bounds(length, self._exchange.topology.parties, BLOCK)
            owed = None if residual is None else residual[start:][: padded(length)]
            # Hosts choose their delegates by a slice's number, and tags follow from its key too.
            yield Slice(number + at, number << 24, length, self._dtype, bounds, device, owed)

    def _views(self) -> list[Tensor]:
        return [_numbers(param)[start:stop] for param, start, stop in self._pieces]

    def _read(self) -> Tensor:
        out = torch.empty_like(self.anchor)
        compat.copy_all(list(out.split(self._sizes)), self._views())
        return out


def _numbers(param: Tensor) -> Tensor:
    """A view of a parameter. Reading it applies any update that is pending."""
    flat = param.data.as_strided((param.numel(),), (1,))
    return torch.view_as_real(flat).view(-1) if flat.is_complex() else flat

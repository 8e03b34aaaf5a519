"""The shard map: which rank owns which elements, and in which slices those travel.

It follows from the parameters' sizes and the hosts alone, so all ranks make the same one.
"""

import copy
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import count, pairwise

import torch
from torch import Tensor

from gradwire.comm.exchange import Exchange, Slice
from gradwire.engine.table import Record, Spec
from gradwire.plan.schedule import part_bounds

#: Smaller tensors travel in packs, and their weights are never released.
SMALL_BYTES = 64 * 2**10
#: Larger slices cost less processor time, and smaller ones leave the link idle less.
SLICE_BYTES = 2**19, 2**21
_SLICES, _IN_FLIGHT = 96, 3
# Kernels may round the end of a vector otherwise than its body, so parts keep the body's stride.
_ALIGNMENT = 64

Span = tuple[int, int]


@dataclass(frozen=True)
class Cut:
    """How one tensor is spread. A rank's part is a vector: its spans of the wire order, joined."""

    spec: Spec
    spans: tuple[tuple[Span, ...], ...]
    rank: int

    @staticmethod
    def whole(spec: Spec, owner: int, rank: int, size: int) -> "Cut":
        all_of_it = ((0, spec.elements),) if spec.elements else ()
        return Cut(spec, tuple(all_of_it if each == owner else () for each in range(size)), rank)

    @property
    def own(self) -> tuple[Span, ...]:
        return self.spans[self.rank]

    @cached_property
    def length(self) -> int:
        return sum(stop - start for start, stop in self.own)

    @property
    def owners(self) -> list[int]:
        return [rank for rank, spans in enumerate(self.spans) if spans]

    def places(self, flat: Tensor, rank: int) -> list[Tensor]:
        """A view of each of a rank's spans in the whole vector."""
        return [flat[start:stop] for start, stop in self.spans[rank]]

    def pieces(self, part: Tensor) -> Sequence[Tensor]:
        """A view of each span in this rank's part."""
        return torch.split_with_sizes(part, [stop - start for start, stop in self.own])

    def take(self, flat: Tensor, *, copy: bool = False) -> Tensor:
        """This rank's part of the whole vector. Without `copy`, it may be a view."""
        places = self.places(flat, self.rank)
        return places[0] if len(places) == 1 and not copy else torch.cat([flat[:0], *places])

    def put(self, part: Tensor, flat: Tensor) -> None:
        for place, piece in zip(self.places(flat, self.rank), self.pieces(part), strict=True):
            place.copy_(piece)


class Unit:
    """One large tensor, or a pack of small ones, which travels as one vector."""

    def __init__(self, records: Sequence[Record], *, packed: bool) -> None:
        self.packed, self.dtype, self.device = packed, records[0].spec.dtype, records[0].spec.device
        #: Where each tensor starts in the vector.
        self.starts: dict[Record, int] = {}
        self.length = 0
        for record in records:
            self.starts[record] = self.length
            self.length += record.spec.elements + packed * (-record.spec.elements % _ALIGNMENT)
        self.nbytes = self.length * self.dtype.itemsize
        #: Each slice with its start in the vector.
        self.bands: list[tuple[int, Slice]] = []

    def slices(self, dtype: torch.dtype) -> Iterator[tuple[slice, Slice]]:
        """New slices for one transfer, each with its range of the vector."""
        for start, band in self.bands:
            yield slice(start, start + band.length), replace(band, dtype=dtype)

    def place(self, record: Record, vector: Tensor) -> Tensor:
        return vector[self.starts[record] : self.starts[record] + record.spec.elements]


class ShardMap:
    def __init__(self, exchange: Exchange) -> None:
        self._exchange, self._rank, self._size = exchange, exchange.link.rank, exchange.link.size
        #: In the order in which backward is expected to complete them.
        self.units: list[Unit] = []
        self.unit_of: dict[Record, Unit] = {}
        self.cuts: dict[Record, Cut] = {}
        self._numbers, self._slice_bytes = count(), 0
        #: The bytes that each rank owns, apart for the tensors that are cut and those kept whole.
        self._loads = {whole: [0] * self._size for whole in (False, True)}

    @property
    def window(self) -> int:
        """The bytes to have in flight."""
        return _IN_FLIGHT * self._slice_bytes

    def copy(self) -> "ShardMap":
        """One that a later `place` leaves as it is."""
        made = copy.copy(self)
        made.unit_of, made.cuts = dict(self.unit_of), dict(self.cuts)
        return made

    def place(self, records: Sequence[Record], is_whole: Callable[[Record], bool]) -> None:
        """Give these tensors new owners. One that `is_whole` gets a single one."""
        if not self._slice_bytes:
            share = sum(record.spec.nbytes for record in records) // _SLICES
            self._slice_bytes = min(max(share, SLICE_BYTES[0]), SLICE_BYTES[1])
        units, moved = [], set(records)
        for unit in self.units:
            # A pack keeps its layout, with gaps where these were.
            rest = copy.copy(unit)
            rest.starts = {r: at for r, at in unit.starts.items() if r not in moved}
            self.unit_of.update(dict.fromkeys(rest.starts, rest))
            units += [rest] if rest.starts else []
        new = list(self._group(records, is_whole))
        for unit in sorted(new, key=lambda unit: -unit.nbytes):
            self._cut(unit, whole=is_whole(next(iter(unit.starts))))
        self.units = sorted(units + new, key=lambda unit: -min(r.index for r in unit.starts))

    def reorder(self, arrivals: Sequence[int]) -> None:
        """Follow each gradient's place in a backward pass. A unit with none (-1) stays put."""
        last = {unit: max(arrivals[r.index] for r in unit.starts) for unit in self.units}
        arrived = iter(sorted((unit for unit in last if last[unit] >= 0), key=last.__getitem__))
        self.units = [unit if last[unit] < 0 else next(arrived) for unit in self.units]

    def own_ranges(
        self, unit: Unit, start: int, slice: Slice
    ) -> Iterator[tuple[Record, int, Span]]:
        """What this rank owns of a slice: a tensor, a start in its part, and the slice's span."""
        low, high = self._exchange.owned(slice, self._rank)
        for record, at in unit.starts.items():
            first, last = max(start + low - at, 0), min(start + high - at, record.spec.elements)
            if first < last:
                before = sum(min(b, first) - a for a, b in self.cuts[record].own if a < first)
                yield record, before, (at + first - start, at + last - start)

    def _group(
        self, records: Iterable[Record], is_whole: Callable[[Record], bool]
    ) -> Iterator[Unit]:
        kinds: dict[object, list[Record]] = {}
        for record in records:
            spec = record.spec
            if spec.nbytes >= SMALL_BYTES:
                yield Unit([record], packed=False)
            else:
                # Matrices often have an optimizer of their own, which may need them whole.
                kind = spec.dtype, spec.device, record.param.requires_grad, len(spec.shape) > 1
                kinds.setdefault((*kind, is_whole(record)), []).append(record)
        for members in kinds.values():
            share = sum(record.spec.nbytes for record in members) // (2 * self._size)
            most = min(self._slice_bytes, share) if is_whole(members[0]) else self._slice_bytes
            pack = []
            filled = 0
            for record in members:
                pack.append(record)
                filled += record.spec.nbytes
                if filled >= most or record is members[-1]:
                    yield Unit(pack, packed=True)
                    pack, filled = [], 0

    def _cut(self, unit: Unit, *, whole: bool) -> None:
        parties, loads = self._exchange.topology.parties, self._loads[whole]
        owner = loads.index(min(loads)) if whole else None
        # NCCL needs equal parts for a reduce-scatter.
        block = parties * _ALIGNMENT
        edges = part_bounds(unit.length, -(-unit.nbytes // self._slice_bytes) or 1, block)
        spans: list[list[Span]] = [[] for _ in loads]
        for start, stop in pairwise(edges):
            if start == stop:
                continue
            band = self._band(unit, stop - start, loads, owner)
            unit.bands.append((start, band))
            for rank, own in enumerate(spans):
                low, high = self._exchange.owned(band, rank)
                loads[rank] += (high - low) * unit.dtype.itemsize
                joins = bool(own) and own[-1][1] == start + low
                own.append((own.pop()[0] if joins else start + low, start + high))
        for record, at in unit.starts.items():
            within = (_within(own, at, record.spec.elements) for own in spans)
            self.cuts[record] = Cut(record.spec, tuple(within), self._rank)
            self.unit_of[record] = unit

    def _band(self, unit: Unit, length: int, loads: Sequence[int], owner: int | None) -> Slice:
        """With two levels, a slice's number decides which rank of each host owns a part."""
        topology = self._exchange.topology
        turns = max(map(len, topology.hosts)) if topology.two_levels else 1
        parties = range(topology.parties)
        choices = [[length * (at > party) for at in (*parties, len(parties))] for party in parties]
        if owner is None:
            choices = [part_bounds(length, len(parties), _ALIGNMENT)]
        bands = [
            Slice(number, 0, length, unit.dtype, bounds, unit.device, transient=True)
            for number in [next(self._numbers) for _ in range(turns)]
            for bounds in choices
        ]

        def owners(band: Slice) -> list[int]:
            ranges = (self._exchange.owned(band, rank) for rank in range(self._size))
            return [rank for rank, (low, high) in enumerate(ranges) if low < high]

        if owner is None:
            return min(bands, key=lambda band: sum(loads[rank] for rank in owners(band)))
        return next(band for band in bands if owners(band) == [owner])


def _within(spans: Iterable[Span], start: int, length: int) -> tuple[Span, ...]:
    clipped = ((max(low - start, 0), min(high - start, length)) for low, high in spans)
    return tuple((low, high) for low, high in clipped if low < high)


def wire_dtype(dtype: torch.dtype, narrow: torch.dtype | None) -> torch.dtype:
    """The type in which a tensor travels, if wider ones travel as `narrow`."""
    return narrow if narrow and dtype.is_floating_point and dtype.itemsize > 2 else dtype

"""A schedule's slices, grouped by bucket, with the buffers that last as long as the plan."""

from collections.abc import Iterator, Sequence

import torch

from gradwire.comm.codecs import BLOCK
from gradwire.comm.exchange import Exchange, Slice
from gradwire.engine.table import Record
from gradwire.plan import planner
from gradwire.plan.schedule import Pieces, Schedule, length, part_bounds


class BucketLayout:
    """One large tensor in one or more slices, or several small ones packed into one."""

    def __init__(self, records: list[Record], *, coded: bool) -> None:
        self.records, self.coded = records, coded
        self.slices: dict[Slice, Pieces] = {}
        #: For small tensors: their buffer, and a view of it for each.
        self.buffer: torch.Tensor | None = None
        self.views: list[torch.Tensor] = []

    def add(self, slice: Slice, pieces: Pieces, exchange: Exchange) -> None:
        self.slices[slice] = pieces
        if len(pieces) > 1:
            with torch.inference_mode(False):
                self.buffer = exchange.packing_buffer(slice)
                # Under a codec, each piece is padded to whole blocks.
                parts = self.buffer.split([piece.stop for piece in pieces])
                self.views = [r.spec.unflatten(p) for r, p in zip(self.records, parts, strict=True)]

    def places(self, slice: Slice) -> Iterator[tuple[Record, int, int, int]]:
        """For each piece: its parameter, its start and stop there, and its start in the slice."""
        at = 0
        for record, (_, start, stop) in zip(self.records, self.slices[slice], strict=True):
            yield record, start, stop, at
            at += stop - start


class Layout:
    """A `lossy` one goes through the exchange's codec. One round uses it at a time."""

    def __init__(
        self, schedule: Schedule, table: Sequence[Record], exchange: Exchange, *, lossy: bool
    ) -> None:
        self.schedule = schedule
        #: By the number of each slice.
        self.slices: list[tuple[Slice, BucketLayout]] = []
        buckets: dict[int, BucketLayout] = {}
        for number, pieces in enumerate(schedule.slices):
            records = [table[piece.tensor] for piece in pieces]
            dtype, elements = records[0].spec.dtype, length(pieces)
            device = records[0].spec.device
            coded = lossy and exchange.ratio(dtype) < 1
            bucket = buckets.setdefault(records[0].index, BucketLayout(records, coded=coded))
            bounds = part_bounds(elements, exchange.topology.parties, BLOCK if coded else 1)
            slice = Slice(number, schedule.fingerprint, elements, dtype, bounds, device)
            bucket.add(slice, pieces, exchange)
            self.slices.append((slice, bucket))
        self.buckets = list(buckets.values())
        self.nbytes = sum(r.spec.nbytes for bucket in self.buckets for r in bucket.records)
        #: By the index of each parameter: the place of its bucket in `buckets`.
        self.place_of = {r.index: at for at, b in enumerate(self.buckets) for r in b.records}


def describe(record: Record, ready: float = 0.0, needed: float = 0.0) -> planner.Gradient:
    """A tensor as the planner sees it, in words that are the same on every rank."""
    spec = record.spec
    kind = f"{spec.dtype} on {spec.device.type}"
    itemsize = spec.dtype.itemsize
    return planner.Gradient(record.index, spec.elements, itemsize, kind, ready, needed)

"""What a lossy codec has left out so far, and adds to the next gradient. Records hold it.

The sum of all ranks' residuals, over the number of ranks, is what the averages still owe. An owner
never sends its own part, so there its residual holds what the gather left out.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence

import torch
from torch import Tensor

from gradwire import devices
from gradwire.comm import collectives
from gradwire.comm.codecs import padded
from gradwire.comm.exchange import Exchange
from gradwire.comm.link import Link
from gradwire.engine.layout import BucketLayout, Layout
from gradwire.engine.table import Record
from gradwire.errors import UsageError


def arrange(layout: Layout, exchange: Exchange) -> None:
    """Give each coded slice its residual, which then shares the memory of its records'."""
    for bucket in (bucket for bucket in layout.buckets if bucket.coded):
        with torch.inference_mode(False):
            flats = [_residual_on(record, exchange.device) for record in bucket.records]
            whole = flats[0] if len(flats) == 1 else torch.cat(flats)
        for record, part in zip(bucket.records, whole.split(list(map(len, flats))), strict=True):
            record.residual = part
        for slice, pieces in bucket.slices.items():
            slice.residual = whole[pieces[0].start :][: padded(slice.length)]
        for record in (record for record in bucket.records if record.residual_is_mean):
            record.residual_is_mean = False
            for part, _, senders in _parts(record, bucket, exchange):
                part.mul_(senders)


def give_back(record: Record, average: Tensor, bucket: BucketLayout, exchange: Exchange) -> None:
    """Owe an average again, because no rank had the gradient and so nothing has used it."""
    flat = record.spec.flatten(average).to(exchange.device)
    for part, start, senders in _parts(record, bucket, exchange):
        owed = flat[start : start + len(part)]
        part[: len(owed)].add_(owed, alpha=senders)


def clear(records: Iterable[Record], condition: Tensor | None = None) -> None:
    """Forget what is owed. A `condition` may lie on a GPU, where reading it would wait."""
    if condition is not None and condition.is_cpu and not condition:
        return
    for residual in (record.residual for record in records if record.residual is not None):
        if condition is None or condition.is_cpu:
            residual.zero_()
        elif residual.device == condition.device:
            residual.masked_fill_(condition, 0)


def gather(link: Link, records: Sequence[Record]) -> dict[str, Tensor]:
    """By name: all ranks' residuals, in the parameter's shape after a dimension for the ranks."""
    mine = {record: record.residual for record in records if record.residual is not None}
    tables = [flat.cpu().expand(link.size, -1).clone() for flat in mine.values()]
    by_rank = [[table[rank] for table in tables] for rank in range(link.size)]
    collectives.all_gather_into(link, by_rank, "called consolidate_state_dict()")
    return {
        record.name: torch.stack(list(map(record.spec.unflatten, tables.pop(0)))) for record in mine
    }


def load(link: Link, records: Sequence[Record], saved: Mapping[str, Tensor]) -> None:
    """Those that were not saved start from zero, and those of other ranks from their mean."""
    for record in records:
        ranks, spec = saved.get(record.name), record.spec
        record.residual, record.residual_is_mean = None, False
        if ranks is None:
            continue
        if ranks.shape[1:] != spec.shape:
            raise UsageError(
                f"The saved residual of {record.name} has shape {tuple(ranks.shape[1:])}, not "
                f"{tuple(spec.shape)}. Load the state of the same model."
            )
        record.residual = _residual_on(record, devices.HOST)
        record.residual_is_mean = len(ranks) != link.size
        own = ranks.float().mean(0) if record.residual_is_mean else ranks[link.rank]
        spec.unflatten(record.residual).copy_(own)


def _parts(
    record: Record, bucket: BucketLayout, exchange: Exchange
) -> Iterator[tuple[Tensor, int, int]]:
    """For each slice: its part of the residual, where that starts, and for how many ranks it is."""
    assert record.residual is not None
    for slice, pieces in bucket.slices.items():
        for index, start, stop in pieces:
            if index == record.index:
                yield record.residual[start : padded(stop)], start, exchange.senders(slice)


def _residual_on(record: Record, device: torch.device) -> Tensor:
    if record.residual is not None:
        return record.residual.to(device)
    return torch.zeros(padded(record.spec.elements), dtype=torch.float32, device=device)

"""The training script's own collectives: agreeing at the start, and adding up metrics."""

import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import Tensor

from gradwire.errors import PeerError, UsageError


def total(values: Tensor) -> list[float]:
    """The sum of `values` over all ranks."""
    summed = values.to("cpu", torch.float64, copy=True)
    with _peers():
        dist.all_reduce(summed)
    return summed.tolist()


@contextmanager
def together() -> Iterator[None]:
    """Make a UsageError on any rank stop all ranks at the end of the block, with a message."""
    try:
        yield
    except UsageError:
        _gather([1])
        raise
    failed = [rank for rank, (flag,) in enumerate(_gather([0])) if flag]
    if failed:
        raise PeerError(f"Rank {failed[0]} could not start. Its own message gives the cause.")


def require_same(settings: Mapping[str, object]) -> None:
    """Refuse a job whose ranks differ in a setting: they would stall or learn nonsense."""
    rows = _gather([zlib.crc32(repr(value).encode()) for value in settings.values()])
    for rank, row in enumerate(rows):
        for name, theirs, first in zip(settings, row, rows[0], strict=True):
            if theirs != first:
                raise UsageError(
                    f"Rank {rank} and rank 0 differ in {name}. "
                    "Give every host the same command and the same files."
                )


def _gather(numbers: list[int]) -> list[list[int]]:
    mine = torch.tensor(numbers)
    rows = [torch.empty_like(mine) for _ in range(dist.get_world_size())]
    with _peers():
        dist.all_gather(rows, mine)
    return [row.tolist() for row in rows]


@contextmanager
def _peers() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise PeerError(
            f"Rank {dist.get_rank()} lost touch with another rank: {error}\n"
            "Usual cause: that rank failed. See its output."
        ) from error

"""Collectives among all ranks of the job, for the commands and the Speedometer.

They share one link, which the first call opens. A process that is in no group is a team of one.
"""

import json
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from gradwire.comm import collectives, joining
from gradwire.comm.channel import Tag
from gradwire.cores import cores
from gradwire.errors import GradwireError, PeerError, UsageError
from gradwire.world import host_id

_TIMEOUT = 600.0
# Long enough for another host to index a large data set, or to write a large checkpoint.
_SLOW_TIMEOUT = 3600.0
_WHAT = "reached this point of the run"


def gather(mine: Any, timeout: float = _TIMEOUT) -> list[Any]:
    """Every rank's JSON value."""
    link = joining.job_link(timeout)
    if link is None:
        return [json.loads(json.dumps(mine))]
    return collectives.all_gather_json(link, mine, _WHAT)


def barrier() -> None:
    start_highest([0])()


def start_highest(numbers: Sequence[int]) -> Callable[[], list[int]]:
    """Start to find the highest of each number over all ranks. The result waits for them."""
    if (link := joining.job_link(_TIMEOUT)) is None:
        return lambda: list(numbers)
    call = collectives.AllGather(link, Tag.VOTE, len(numbers), torch.int64)
    call.send(torch.tensor(numbers, device="cpu"), _WHAT)
    return lambda: call.result().amax(0).tolist()


def from_first(data: bytes) -> bytes:
    """Rank 0's `data`."""
    length = gather(len(data))[0]
    if (link := joining.job_link(_SLOW_TIMEOUT)) is None or not length:
        return data[:length]
    raw = bytearray(data if link.rank == 0 else length)
    chunks = torch.frombuffer(raw, dtype=torch.uint8).split(2**22)
    collectives.broadcast(link, chunks, _WHAT)
    return data if link.rank == 0 else bytes(raw)


@contextmanager
def together() -> Iterator[None]:
    """Make an error that one rank explains stop all ranks at the end of the block."""
    try:
        yield
    except GradwireError as error:
        if not isinstance(error, PeerError):
            gather(str(error), _SLOW_TIMEOUT)
        raise
    for rank, message in enumerate(gather(None, _SLOW_TIMEOUT)):
        if message is not None:
            raise PeerError(f"Rank {rank} stopped: {message}")


def share_cores() -> None:
    """Divide the cores among the ranks that may use the same ones, whoever started them."""
    mine = [host_id(), sorted(cores())]
    sharing = gather(mine).count(mine)
    if not os.environ.get("OMP_NUM_THREADS"):
        torch.set_num_threads(max(1, min(torch.get_num_threads(), len(cores()) // sharing)))


def require_same(settings: Mapping[str, object]) -> None:
    """Refuse a job whose ranks differ in a setting: they would stall or learn nonsense."""
    first, *others = gather({name: repr(value) for name, value in settings.items()})
    for rank, theirs in enumerate(others, 1):
        for name in first:
            if theirs.get(name) != first[name]:
                raise UsageError(
                    f"Rank {rank} and rank 0 differ in {name}. "
                    "Give every host the same command and the same files."
                )

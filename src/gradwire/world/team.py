"""Small collectives for a training script, on the default group, each with a deadline.

Gloo's own wait holds Ctrl-C, so these poll. A process that is in no group is a team of one.
"""

import json
import re
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from gradwire.errors import GradwireError, PeerError, UsageError

_TIMEOUT = 600.0
# Long enough for another host to index a large data set, or to write a large checkpoint.
_SLOW_TIMEOUT = 3600.0


class Highest:
    """Starts to find the highest of each number over all ranks."""

    def __init__(self, numbers: Sequence[int] | Tensor, timeout: float = _TIMEOUT) -> None:
        self._values = torch.as_tensor(numbers, device=_device())
        self._work = None
        if _size() > 1:
            options = dist.AllreduceOptions()
            options.reduceOp = dist.ReduceOp.MAX  # type: ignore[assignment]
            options.timeout = timedelta(seconds=timeout)
            with _peers():
                self._work = _group().allreduce([self._values], options)

    def result(self) -> Tensor:
        if self._work is not None:
            _wait(self._work)
        return self._values.cpu()


def gather(mine: Any, timeout: float = _TIMEOUT) -> list[Any]:
    """Every rank's JSON value."""
    text = json.dumps(mine).encode()
    longest = int(Highest([len(text)], timeout).result())
    rows = torch.zeros(_size(), longest, dtype=torch.uint8, device="cpu")
    rows[_rank()] = torch.frombuffer(bytearray(text.ljust(longest)), dtype=torch.uint8)
    return [json.loads(row.numpy().tobytes()) for row in Highest(rows, timeout).result()]


def from_first(data: bytes) -> bytes:
    """Rank 0's `data`."""
    length = gather(len(data))[0]
    if _size() == 1 or not length:
        return data[:length]
    buffer = torch.frombuffer(bytearray(data if _rank() == 0 else length), dtype=torch.uint8)
    buffer, options = buffer.to(_device()), dist.BroadcastOptions()
    options.timeout = timedelta(seconds=_SLOW_TIMEOUT)
    with _peers():
        work = _group().broadcast([buffer], options)
    _wait(work)
    return data if _rank() == 0 else buffer.cpu().numpy().tobytes()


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


def _group() -> Any:
    return dist.group.WORLD


def _size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def _rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def _device() -> str:
    """A group that has only NCCL cannot carry CPU tensors."""
    return "cuda" if _size() > 1 and "cpu:" not in dist.get_backend_config() else "cpu"


def _wait(work: dist.Work) -> None:
    started = time.monotonic()
    while not work.is_completed():
        time.sleep(min(0.05, max(1e-4, (time.monotonic() - started) / 8)))
    with _peers():
        work.wait()


@contextmanager
def _peers() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        # Gloo starts with the place in its source, and ends with advice of its own.
        cause = re.sub(r"^\[.*?\] ", "", str(error)).split(". ")[0]
        raise PeerError(
            f"Rank {_rank()} lost touch with another rank: {cause}.\n"
            "Usual cause: that rank failed. See its output."
        ) from error

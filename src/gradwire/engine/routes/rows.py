"""A matrix as its rows that are not zero, such as an embedding's gradient.

The rows are found by their values, so it does not matter how the gradient came about.
"""

import time
from collections.abc import Sequence
from functools import cache, partial

import torch
from torch import Tensor

from gradwire.comm import collectives
from gradwire.comm.link import Link
from gradwire.engine.routes import payloads
from gradwire.engine.routes.route import Route
from gradwire.engine.table import Record

_TRIAL_SHAPE = 1024, 1024


class Rows(Route):
    name, flag = "rows", 16

    def __init__(self, average: payloads.Averager, link: Link) -> None:
        self._average, self._link = average, link

    def pack(
        self, record: Record, grad: Tensor, most_bytes: float, *, unchanged: bool
    ) -> Tensor | None:
        return pack(grad, most_bytes)

    def average(self, payloads: Sequence[Tensor | None], out: Tensor) -> None:
        found = [None if payload is None else _unpack(payload, out) for payload in payloads]
        union = torch.cat([each[0] for each in found if each is not None]).unique()

        def write(numbers: Tensor, values: Tensor, into: Tensor) -> None:
            into.zero_().index_copy_(0, torch.searchsorted(union, numbers), values)

        mean = torch.empty(len(union), out.shape[1], dtype=out.dtype, device=out.device)
        self._average([each and partial(write, *each) for each in found], mean)
        if out.is_sparse:
            options = {"is_coalesced": True, "check_invariants": False}
            out.copy_(torch.sparse_coo_tensor(union[None], mean, out.shape, **options))  # type: ignore[arg-type]
        else:
            out.index_copy_(0, union, mean)

    def try_out(self, record: Record, nbytes: int, what: str) -> float:
        mine = record.spec.nbytes * _seconds_a_scanned_byte(record.spec.device)
        return float(max(collectives.all_gather_json(self._link, mine, what)))


def pack(grad: Tensor, most_bytes: float) -> Tensor | None:
    """The payload, unless it is too large. A sparse gradient's never is."""
    if grad.is_sparse:
        if grad.sparse_dim() != 1:
            return None
        grad = grad.coalesce()
        return payloads.pack([len(grad.values())], grad.indices()[0], grad.values())
    # Looking at bytes takes one vectorised pass, whatever the signs, and finds NaN too.
    numbers = grad.contiguous().view(torch.uint8).amax(1).nonzero()[:, 0]
    if payloads.size_of(numbers.nbytes, len(numbers) * grad[0].nbytes) > most_bytes:
        return None
    return payloads.pack([len(numbers)], numbers, grad.index_select(0, numbers))


def _unpack(payload: Tensor, like: Tensor) -> tuple[Tensor, Tensor]:
    count = int(payloads.header(payload)[0])
    forms = ((count,), torch.int64), ((count, like.shape[1]), like.dtype)
    numbers, values = payloads.unpack(payload.to(like.device), *forms)
    return numbers, values


@cache
def _seconds_a_scanned_byte(device: torch.device) -> float:
    table, times = torch.zeros(_TRIAL_SHAPE, dtype=torch.float32, device=device), []
    for _ in range(3):
        started = time.perf_counter()
        pack(table, 0)
        times.append(time.perf_counter() - started)
    return min(times) / table.nbytes

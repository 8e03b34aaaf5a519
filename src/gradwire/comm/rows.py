"""A matrix as its rows that are not zero, such as an embedding's gradient.

The rows are found by their values, so it does not matter how the gradient came about.
"""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from gradwire.comm import payloads
from gradwire.comm.joining import Topology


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


def average(
    messages: Sequence[Tensor | None], topology: Topology, out: Tensor, scratch: payloads.Scratch
) -> None:
    """Write the mean to `out`, which is sparse or holds this rank's own gradient."""
    found = [None if message is None else _unpack(message, out) for message in messages]
    union = torch.cat([each[0] for each in found if each is not None]).unique()

    def write(numbers: Tensor, values: Tensor, into: Tensor) -> None:
        into.zero_().index_copy_(0, torch.searchsorted(union, numbers), values)

    mean = torch.empty(len(union), out.shape[1], dtype=out.dtype, device=out.device)
    payloads.average([each and partial(write, *each) for each in found], topology, mean, scratch)
    if out.is_sparse:
        options = {"is_coalesced": True, "check_invariants": False}
        out.copy_(torch.sparse_coo_tensor(union[None], mean, out.shape, **options))  # type: ignore[arg-type]
    else:
        out.index_copy_(0, union, mean)


def _unpack(message: Tensor, like: Tensor) -> tuple[Tensor, Tensor]:
    count = int(payloads.header(message)[0])
    forms = ((count,), torch.int64), ((count, like.shape[1]), like.dtype)
    numbers, values = payloads.unpack(message.to(like.device), *forms)
    return numbers, values

"""Sums and copies of values that are dense, or sparse by rows."""

from collections.abc import Sequence

import torch
from torch import Tensor

from gradwire.comm.sums import ordered_sum


def total(tensors: Sequence[Tensor], device: torch.device | str) -> Tensor:
    """Their sum in order, which is sparse if all are. It may be the only tensor itself."""
    parts = [tensor.detach().to(device) for tensor in tensors]
    if all(part.is_sparse for part in parts):
        parts = [part.coalesce() for part in parts]
        ids, places = torch.cat([part.indices()[0] for part in parts]).unique(return_inverse=True)
        values = torch.cat([part.values() for part in parts])
        sums = values.new_zeros(len(ids), *values.shape[1:]).index_add_(0, places, values)
        return by_rows(ids, sums, parts[0].shape)
    dense = [part.to_dense() for part in parts]
    if len(dense) == 1:
        return dense[0]
    return ordered_sum(dense, keep=range(len(dense))).to(dense[0].dtype)


def by_rows(ids: Tensor, values: Tensor, shape: Sequence[int]) -> Tensor:
    """A sparse tensor from distinct row numbers in order."""
    options = {"is_coalesced": True, "check_invariants": False}
    return torch.sparse_coo_tensor(ids[None], values, tuple(shape), **options)  # type: ignore[arg-type]


def write(out: Tensor, value: Tensor) -> None:
    """Copy a value into the user's tensor. A sparse one gets the rows that the value has."""
    with torch.inference_mode(out.is_inference()), torch.no_grad():
        if out.is_sparse:
            rows = value if value.is_sparse else value.to_sparse(1)
            out.zero_().sparse_resize_and_clear_(out.shape, 1, out.ndim - 1)
            out.copy_(rows.to(out.device))
        else:
            out.copy_(value.to_dense())

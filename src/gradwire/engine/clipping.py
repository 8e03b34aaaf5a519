"""Clipping by the global norm. It waits for the reduces alone, so gathers still overlap forward."""

from collections.abc import Sequence

import torch
from torch import Tensor

from gradwire import compat
from gradwire.comm import collectives
from gradwire.comm.channel import Tag
from gradwire.comm.link import Link
from gradwire.engine import guard
from gradwire.engine.bucket import Bucket, DenseBucket, Operation, squared_norms
from gradwire.engine.roll_call import GREW, PRESENT, RollCall
from gradwire.engine.round import Round
from gradwire.engine.table import Record


def clip_locally(params: Sequence[Tensor], max_norm: float) -> Tensor:
    """Clip gradients that need nothing from other ranks."""
    grads = [param.grad for param in params if param.grad is not None]
    with torch.no_grad():
        norm, scale = _norm_and_scale(sum(squared_norms(grads)), params, max_norm)
        if grads and scale != 1:
            compat.multiply_all(grads, scale)
    return norm


def clip(round: Round, link: Link, records: Sequence[Record], max_norm: float, step: int) -> Tensor:
    """Clip the gradients of `records`. Every rank must call it, whatever it has read so far."""
    call = collectives.AllGather(link, Tag.NORM, 1, torch.float64)
    dense: dict[DenseBucket, set[Record]] = {}
    others = []
    for record in records:
        if isinstance(bucket := round.bucket_of(record.index), DenseBucket):
            dense.setdefault(bucket, set()).add(record)
        else:
            others.append(record)
    with compat.plain_modes():
        roll_call = round.wait_for_roll_call()
        changed: list[Bucket] = [b for b in dense if not _owners_have(b, dense[b], roll_call)]
        round.settle([*changed, *filter(None, (round.bucket_of(r.index) for r in others))])
        for each in dense:
            link.wait(lambda: each.reduced)  # noqa: B023
        with guard.lock:
            shares = [share for b, members in dense.items() for share in b.owned_squares(members)]
            if link.rank == 0:
                shares += [r.param.grad for r in others if r.param.grad is not None]
            squares = squared_norms([share for share in shares if isinstance(share, Tensor)])
        # Timing decides which squares were worked out ahead, so the order must not depend on it.
        mine = sum(sorted([*squares, *(share for share in shares if isinstance(share, float))]))
        call.send(
            torch.tensor([mine], dtype=torch.float64, device="cpu"), f"clipped for step {step}"
        )
        total = sum(call.result().view(-1).tolist())
        norm, scale = _norm_and_scale(total, [record.param for record in records], max_norm)
        if scale != 1:
            round.apply(Operation(lambda _, grads: compat.multiply_all(grads, scale)), records)
    return norm


def _owners_have(bucket: DenseBucket, records: set[Record], roll_call: RollCall) -> bool:
    """Whether the owners' averages are what the user would find in each `.grad`."""

    def holds_for(record: Record) -> bool:
        if record.param.grad is None:
            # What stands in for a gradient that no rank has holds zeros, or else a residual.
            return not roll_call.any_has(record.index, PRESENT) and not bucket.layout.coded
        return bucket.carries(record) and not roll_call.any_has(record.index, GREW)

    return not bucket.has_queued(records) and all(map(holds_for, records))


def _norm_and_scale(
    squares: float, params: Sequence[Tensor], max_norm: float
) -> tuple[Tensor, float]:
    """The norm, and the factor that `torch.nn.utils.clip_grad_norm_` applies."""
    double = any(param.dtype in (torch.float64, torch.complex128) for param in params)
    norm = torch.tensor(squares, dtype=torch.float64, device="cpu").sqrt()
    norm = norm.to(torch.float64 if double else torch.float32)
    scale = (max_norm / (norm + 1e-6)).clamp(max=1.0).item()
    return norm.to(params[0].device) if params else norm, scale

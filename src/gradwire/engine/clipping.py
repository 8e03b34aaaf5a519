"""`optimizer.clip_grad_norm_`. It squares in float64, so the plan does not change its result."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from gradwire import compat, devices
from gradwire.engine import norms
from gradwire.engine.round import Round
from gradwire.engine.table import Record


def clip_locally(
    params: Sequence[Tensor],
    max_norm: float,
    squares: Callable[[Sequence[Tensor]], Tensor] = norms.squares,
) -> Tensor:
    """Clip gradients that need nothing from other ranks."""
    grads = [param.grad for param in params if param.grad is not None]
    with torch.no_grad():
        norm, scale = _norm_and_scale(squares(grads), params, max_norm)
        if scale is not None:
            devices.multiply(grads, scale)
    return norm


def clip(round: Round, records: Sequence[Record], max_norm: float) -> Tensor:
    """Clip the gradients of `records`, which may be in flight."""
    round.norms_asked = True
    with compat.plain_modes():
        squares = round.squares({r: r.param.grad for r in records if r.param.grad is not None})
        norm, scale = _norm_and_scale(squares, [record.param for record in records], max_norm)
        if scale is not None:
            round.scale(records, scale)
    return norm


def _norm_and_scale(
    squares: Tensor, params: Sequence[Tensor], max_norm: float
) -> tuple[Tensor, float | Tensor | None]:
    """The norm, and the factor of `torch.nn.utils.clip_grad_norm_`, unless it is known to be 1."""
    double = any(param.dtype in (torch.float64, torch.complex128) for param in params)
    norm = norms.total(squares).sqrt().to(torch.float64 if double else torch.float32)
    scale = (max_norm / (norm + 1e-6)).clamp(max=1.0)
    if params:
        norm = devices.move(norm, params[0].device)
    if scale.is_cpu:
        return norm, None if (number := scale.item()) == 1 else number
    return norm, scale

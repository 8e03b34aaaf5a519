"""`optimizer.clip_grad_norm_`. It squares in float64, so the plan does not change its result."""

from collections.abc import Sequence

import torch
from torch import Tensor

from gradwire import compat
from gradwire.engine import norms
from gradwire.engine.round import Round
from gradwire.engine.table import Record


def clip_locally(params: Sequence[Tensor], max_norm: float) -> Tensor:
    """Clip gradients that need nothing from other ranks."""
    grads = [param.grad for param in params if param.grad is not None]
    with torch.no_grad():
        norm, scale = _norm_and_scale(sum(norms.squares(grads)), params, max_norm)
        if grads and scale != 1:
            compat.multiply_all(grads, scale)
    return norm


def clip(round: Round, records: Sequence[Record], max_norm: float) -> Tensor:
    """Clip the gradients of `records`, which may be in flight."""
    round.norms_asked = True
    with compat.plain_modes():
        squares = round.squares({r: r.param.grad for r in records if r.param.grad is not None})
        params = [record.param for record in records]
        norm, scale = _norm_and_scale(sum(sorted(squares.values())), params, max_norm)
        if scale != 1:
            round.scale(records, scale)
    return norm


def _norm_and_scale(
    squares: float, params: Sequence[Tensor], max_norm: float
) -> tuple[Tensor, float]:
    """The norm, and the factor that `torch.nn.utils.clip_grad_norm_` applies."""
    double = any(param.dtype in (torch.float64, torch.complex128) for param in params)
    norm = torch.tensor(squares, dtype=torch.float64, device="cpu").sqrt()
    norm = norm.to(torch.float64 if double else torch.float32)
    scale = (max_norm / (norm + 1e-6)).clamp(max=1.0).item()
    return norm.to(params[0].device) if params else norm, scale

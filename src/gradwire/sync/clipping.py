"""Clipping by the global norm that waits for the pushes alone, so pulls still overlap forward."""

from collections.abc import Sequence

import torch
from torch import Tensor

from gradwire import compat
from gradwire.comm import collectives
from gradwire.comm.channel import Tag
from gradwire.comm.reduction import squared_norm
from gradwire.sync.engine import Engine
from gradwire.sync.roll import PRESENT, Roll
from gradwire.sync.round import Round
from gradwire.sync.settler import Slot


def clip_alone(params: Sequence[Tensor], max_norm: float) -> Tensor:
    """Clip gradients that are already averaged."""
    grads = [param.grad for param in params if param.grad is not None]
    with torch.no_grad():
        norm, scale = _norm_and_scale(squared_norm(grads), params, max_norm)
        if grads and scale is not None:
            compat.multiply_all(grads, scale.item())
    return norm


def clip(engine: Engine, slots: Sequence[Slot], max_norm: float) -> Tensor:
    """Clip the gradients of `slots`. Every rank must call it, whatever it has read so far."""
    settler, link, round = engine.settler, engine.link, engine.settler.round
    assert round is not None
    engine.clipped = True
    params = [slot.param for slot in slots]
    if engine.inline:
        return clip_alone(params, max_norm)
    with settler.lock, compat.plain_modes():
        call = collectives.AllGather(link, Tag.NORM, 1, torch.float64)
        roll = round.wait_for_roll_call()
        settler.settle([slot for slot in slots if not _untouched(slot, round, roll)])
        flying = {slot.number: slot for slot in slots if slot.grad is not None}
        grads = {
            slot.number: slot.param.grad
            for slot in slots
            if slot.number not in flying and slot.param.grad is not None
        }
        mine = round.reduction.squared_norm(flying, grads)
        if link.rank == 0:
            mine += squared_norm(g for n, g in grads.items() if n not in round.layout.slices_of)
        call.send(mine.view(1), f"clipped for step {engine.step_number + 1}")
        squares = torch.tensor(sum(call.result().view(-1).tolist()), dtype=torch.float64)
        norm, scale = _norm_and_scale(squares, params, max_norm)
        if scale is not None:
            for slot in flying.values():
                slot.scale = scale
            if grads:
                compat.multiply_all(list(grads.values()), scale.item())
    return norm


def _untouched(slot: Slot, round: Round, roll: Roll) -> bool:
    """Whether the owners' sums are what the user would find in this slot's `.grad`."""
    if slot.number in round.routes:
        return False
    if slot.param.grad is None:
        # What stands in for a gradient that no rank has holds zeros, or else a residual.
        return not roll.flags[slot.number] & PRESENT and not round.layout.coded
    pending = slot.scale is not None or slot.update is not None or slot.zero
    return slot.grad is slot.param.grad and not pending and slot.number not in round.grown


def _norm_and_scale(
    squares: Tensor, params: Sequence[Tensor], max_norm: float
) -> tuple[Tensor, Tensor | None]:
    """The norm, and the factor that `torch.nn.utils.clip_grad_norm_` applies unless it is 1."""
    double = any(param.dtype in (torch.float64, torch.complex128) for param in params)
    norm = squares.sqrt().to(torch.float64 if double else torch.float32)
    scale = (max_norm / (norm + 1e-6)).clamp(max=1.0)
    return norm.to(params[0].device) if params else norm, None if scale == 1 else scale

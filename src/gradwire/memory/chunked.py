"""A linear layer and its cross-entropy loss, a few rows of logits at a time.

For a summed or averaged loss, forward works out the gradients too, while it has each chunk's
logits. Backward only scales them, so no logit is computed twice.

torch 2.13's `F.linear_cross_entropy` is no replacement: it computes ignored rows, holds all logits
with label smoothing, and has no double backward. `tools/time_chunked_loss.py` compares the two.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from gradwire.compat import recording
from gradwire.errors import UsageError

#: By default a chunk has this many logits, or more if it would have too few rows to be quick.
_LOGITS, _LEAST_ROWS = 1 << 21, 256
_REDUCTIONS = ("mean", "sum", "none")

_Gradients = list[Tensor | None]


def chunked_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    chunk_size: int | None = None,
) -> Tensor:
    """`F.cross_entropy` of `F.linear(hidden, weight, bias)`, without ever holding all the logits.

    Args:
        hidden: Of shape (..., width).
        weight: Of shape (classes, width), as in `nn.Linear`.
        target: Class numbers, of shape (...).
        bias: Of shape (classes,).
        ignore_index, reduction, label_smoothing: As for `F.cross_entropy`.
        chunk_size: Rows of logits to hold at a time. The default suits the number of classes.
    """
    options = _LossOptions(ignore_index, reduction, label_smoothing, chunk_size)
    return _loss(hidden, weight, target, bias, options, None)


@dataclass(frozen=True)
class _LossOptions:
    """The keyword arguments of `chunked_cross_entropy`."""

    ignore_index: int = -100
    reduction: str = "mean"
    smoothing: float = 0.0
    rows: int | None = None


def loss_and_guesses(
    hidden: Tensor, weight: Tensor, target: Tensor, bias: Tensor | None, ignore_index: int
) -> tuple[Tensor, Tensor]:
    """The mean loss, and the likeliest class for each target. An ignored one gets -1."""
    guesses = torch.full((target.numel(),), -1, device=target.device)
    loss = _loss(hidden, weight, target, bias, _LossOptions(ignore_index), guesses)
    return loss, guesses.view(target.shape)


def _loss(
    hidden: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None,
    options: _LossOptions,
    guesses: Tensor | None,
) -> Tensor:
    device = hidden.device.type if isinstance(hidden, Tensor) else "cpu"
    _check(hidden, weight, target, bias, options, casting := torch.is_autocast_enabled(device))
    casting = casting and hidden.dtype != torch.float64
    dtype = torch.get_autocast_dtype(device) if casting else hidden.dtype
    chunks = _Chunks(
        target.reshape(-1), len(weight), dtype, options, guesses, torch.is_grad_enabled()
    )
    with torch.autocast(device, enabled=False):
        loss: Tensor = _ChunkedLoss.apply(hidden.reshape(-1, weight.shape[1]), weight, bias, chunks)
    loss = loss if casting else loss.to(dtype)
    return loss.view(target.shape) if options.reduction == "none" else loss


class _Chunks:
    """The targets and options of one loss, and its computation chunk by chunk."""

    def __init__(
        self,
        target: Tensor,
        classes: int,
        dtype: torch.dtype,
        options: _LossOptions,
        guesses: Tensor | None,
        training: bool,
    ) -> None:
        self.options, self.guesses, self.training = options, guesses, training
        #: The matmuls' type, and that of the softmax and of all sums.
        self.dtype, self.wide = dtype, torch.promote_types(dtype, torch.float32)
        if target.is_cpu and recording.cpu_emulates(dtype):
            # An emulated 16-bit matmul takes about ten times as long as one in float32.
            self.dtype = self.wide
        self.rows = (target.long() != options.ignore_index).nonzero()[:, 0]
        self.labels = target[self.rows].long()
        if len(wrong := self.labels[(self.labels < 0) | (self.labels >= classes)]):
            raise UsageError(
                f"Target {int(wrong[0])} is out of bounds for {classes} classes. "
                "If it marks padding, pass it as ignore_index."
            )
        self.divisor = len(self.rows) if options.reduction == "mean" else 1
        count = -(-len(self.rows) // (options.rows or max(_LEAST_ROWS, _LOGITS // classes)))
        self._size = max(1, -(-len(self.rows) // max(1, count)))

    def split(self) -> Iterator[tuple[Tensor, Tensor]]:
        if len(self.rows):
            yield from zip(self.rows.split(self._size), self.labels.split(self._size), strict=True)

    def compute(
        self, inputs: Sequence[Any], wanted: Sequence[bool], scales: Tensor | None = None
    ) -> tuple[Tensor, _Gradients]:
        """Each row's loss, and the wanted gradients of their sum, each row times its scale."""
        hidden, weight, bias = inputs
        dtype, smoothing = self.dtype, self.options.smoothing
        gradients = [
            torch.zeros(each.shape, dtype=self.wide, device=each.device) if needed else None
            for each, needed in zip(inputs, wanted, strict=True)
        ]
        weight, bias = weight.to(dtype), None if bias is None else bias.to(dtype)
        losses = hidden.new_zeros(len(hidden), dtype=self.wide)
        for rows, labels in self.split():
            part, labels = hidden[rows].to(dtype), labels[:, None]
            logits = F.linear(part, weight, bias).to(self.wide)
            if self.guesses is not None:
                self.guesses[rows] = logits.argmax(1)
            # Each step is in place, so that one chunk of logits is all the memory it takes.
            logits -= logits.amax(1, keepdim=True)
            target_logits = logits.gather(1, labels)
            if smoothing:
                mean = logits.mean(1, keepdim=True)
                target_logits = (1 - smoothing) * target_logits + smoothing * mean
            total = logits.exp_().sum(1, keepdim=True)
            losses[rows] = (total.log() - target_logits)[:, 0]
            if any(wanted):
                logits /= total
                logits.scatter_add_(1, labels, logits.new_full(labels.shape, smoothing - 1))
                if smoothing:
                    logits -= smoothing / len(weight)
                if scales is not None:
                    logits *= scales[rows, None]
                _accumulate(gradients, logits, part, weight, rows)
            del logits
        self.guesses = None
        return losses, gradients

    def differentiable(
        self, inputs: Sequence[Any], wanted: Sequence[bool], scales: Tensor
    ) -> _Gradients:
        """The same gradients with a graph, for double backward. It holds all the logits."""
        # With aliases, a tied weight gets only the gradient of its use in this layer.
        inputs = [None if each is None else each.view_as(each) for each in inputs]
        hidden, weight, bias = (None if each is None else each.to(self.dtype) for each in inputs)
        assert hidden is not None and weight is not None
        logits = F.linear(hidden[self.rows], weight, bias).to(self.wide)
        smoothing = self.options.smoothing
        losses = F.cross_entropy(logits, self.labels, reduction="none", label_smoothing=smoothing)
        asked = [each for each, needed in zip(inputs, wanted, strict=True) if needed]
        found = iter(torch.autograd.grad(losses, asked, scales[self.rows], create_graph=True))
        return [next(found) if needed else None for needed in wanted]


def _accumulate(
    gradients: _Gradients, of_logits: Tensor, part: Tensor, weight: Tensor, rows: Tensor
) -> None:
    of_hidden, of_weight, of_bias = gradients
    if of_bias is not None:
        of_bias += of_logits.sum(0)
    of_logits = of_logits.to(weight.dtype)
    if of_hidden is not None:
        of_hidden[rows] = (of_logits @ weight).to(of_hidden.dtype)
    if of_weight is not None and of_weight.dtype == of_logits.dtype:
        of_weight.addmm_(of_logits.T, part)
    elif of_weight is not None:
        of_weight += of_logits.T @ part


class _ChunkedLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, chunks: _Chunks
    ) -> Tensor:
        by_row = chunks.options.reduction == "none"
        # float16 gradients underflow without the loss scale, which only backward knows.
        early = chunks.training and not by_row and chunks.dtype != torch.float16
        wanted = ctx.needs_input_grad[:3] if early else (False,) * 3
        losses, gradients = chunks.compute((hidden, weight, bias), wanted)
        ctx.chunks, ctx.gradients = chunks, gradients if early else None
        ctx.save_for_backward(hidden, weight, bias)
        return losses if by_row else losses.sum() / chunks.divisor

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        inputs, wanted, chunks = ctx.saved_tensors, ctx.needs_input_grad[:3], ctx.chunks
        # They are scaled in place, so a second backward pass works them out again.
        gradients, ctx.gradients = ctx.gradients, None
        scale = upstream / max(1, chunks.divisor)
        with torch.autocast(upstream.device.type, enabled=False):
            if torch.is_grad_enabled():
                gradients = chunks.differentiable(inputs, wanted, scale.expand(len(inputs[0])))
            elif gradients is None:
                gradients = chunks.compute(inputs, wanted, scale.expand(len(inputs[0])))[1]
            else:
                gradients = [None if each is None else each.mul_(scale) for each in gradients]
        return *gradients, None


def _check(
    hidden: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None,
    options: _LossOptions,
    casting: bool,
) -> None:
    given = {"hidden": hidden, "weight": weight, "target": target}
    for name, tensor in (given if bias is None else {**given, "bias": bias}).items():
        if not isinstance(tensor, Tensor):
            hint = " For a layer, pass its .weight and .bias." if name == "weight" else ""
            raise UsageError(f"{name} must be a tensor, not {type(tensor).__name__}.{hint}")
        if tensor.device != hidden.device:
            raise UsageError(f"{name} is on {tensor.device}. Move it to {hidden.device}.")
        if name == "target":
            if tensor.is_floating_point() or tensor.is_complex() or tensor.dtype == torch.bool:
                raise UsageError(
                    f"target must hold class numbers, not {tensor.dtype}. "
                    "For probabilities, use F.cross_entropy."
                )
        elif not tensor.is_floating_point() or not (casting or tensor.dtype == hidden.dtype):
            raise UsageError(
                f"{name} is {tensor.dtype}, but hidden, weight and bias need one floating-point "
                "type. Convert them, or use autocast."
            )
    if weight.dim() != 2 or hidden.shape[-1:] != weight.shape[1:] or not weight.numel():
        raise UsageError(
            f"hidden has shape {tuple(hidden.shape)} and weight {tuple(weight.shape)}. "
            "They must be (..., width) and (classes, width)."
        )
    if target.shape != hidden.shape[:-1]:
        raise UsageError(
            f"target has shape {tuple(target.shape)}, but hidden needs {tuple(hidden.shape[:-1])}."
        )
    if bias is not None and bias.shape != weight.shape[:1]:
        raise UsageError(f"bias has shape {tuple(bias.shape)}, but weight needs ({len(weight)},).")
    if options.reduction not in _REDUCTIONS:
        raise UsageError(
            f"There is no reduction {options.reduction!r}. Choose from: {', '.join(_REDUCTIONS)}."
        )
    if not 0 <= options.smoothing <= 1:
        raise UsageError(f"label_smoothing must be from 0 to 1, not {options.smoothing}.")
    if options.rows is not None and not (isinstance(options.rows, int) and options.rows > 0):
        raise UsageError(f"chunk_size must be a positive number of rows, not {options.rows!r}.")

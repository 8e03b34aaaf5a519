"""Paced models: a real network's tensors and timing, with sleep in place of arithmetic.

A sleeping rank leaves the CPU to the transport, as an accelerator does. Every layer reads its
weights before it sleeps, so a weight that is still on the wire holds forward up at the same
place as in the real network.
"""

import time
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

# A longer pause between two forward layers is a wait for weights, not Python's overhead.
_WAIT_SECONDS = 1e-3


@dataclass(frozen=True)
class Layer:
    """A module with weights, and the arithmetic from its start to that of the next one."""

    sizes: tuple[int, ...]
    flops: int


def trace(model: nn.Module, inputs: Tensor) -> list[Layer]:
    """The model's layers in order of use. On the meta device, this does no arithmetic.

    A tied weight belongs to its first layer, and its later use to the layer before that use.
    """
    counter = FlopCounterMode(display=False)
    sizes: list[tuple[int, ...]] = []
    marks: list[int] = []
    seen: set[Tensor] = set()

    def note(module: nn.Module, _: object) -> None:
        if own := [p for p in module.parameters(recurse=False) if p not in seen]:
            seen.update(own)
            sizes.append(tuple(p.numel() for p in own))
            marks.append(counter.get_total_flops())

    hooks = [module.register_forward_pre_hook(note) for module in model.modules()]
    with counter:
        model(inputs)
    for hook in hooks:
        hook.remove()
    spans = pairwise([*marks, counter.get_total_flops()])
    return [Layer(own, end - start) for own, (start, end) in zip(sizes, spans, strict=True)]


class Pacer:
    """Sleeps for layers, and takes what one sleep overran off the next.

    Only time inside a layer counts as overrun, so no layer makes up for the network.
    """

    def __init__(self) -> None:
        self._overrun = 0.0
        self._last_end = 0.0
        self.key = id(self)
        _pacers[self.key] = self

    def resume(self) -> float:
        """Starts a forward layer whose weights are at hand, and returns the time."""
        now = time.perf_counter()
        pause = now - self._last_end
        if pause > _WAIT_SECONDS:
            # Running late only shortened that wait, so it is not owed a second time.
            self._overrun = max(0.0, self._overrun - pause)
        return now

    def finish(self, start: float, seconds: float) -> None:
        """Ends a layer that began at `start` and is meant to take `seconds`."""
        due = start + seconds - self._overrun
        if (left := due - time.perf_counter()) > 0:
            time.sleep(left)
        self._last_end = time.perf_counter()
        self._overrun = max(0.0, self._last_end - due)

    def reset(self) -> None:
        self._overrun = 0.0


# An operator's arguments cannot be objects, so it finds its pacer here.
_pacers: "weakref.WeakValueDictionary[int, Pacer]" = weakref.WeakValueDictionary()


class _Sleep(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, sample: Tensor, pacer: Pacer, seconds: float, *weights: Tensor) -> Tensor:
        firsts = [weight[0].item() for weight in weights]
        start = pacer.resume()
        # Gradients follow both the rank's sample and the weights, as real ones do.
        ctx.gradients = [
            (weight.shape, sample.item() + first)
            for weight, first in zip(weights, firsts, strict=True)
        ]
        ctx.pacer, ctx.seconds = pacer, seconds
        output = sample.clone()
        pacer.finish(start, seconds)
        return output

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        start = time.perf_counter()
        scale = upstream.item()
        gradients = [torch.full(shape, scale * value) for shape, value in ctx.gradients]
        ctx.pacer.finish(start, 2 * ctx.seconds)
        return upstream, None, None, *gradients


# The same as operators, which the compiler puts in one graph with the rest. Each takes a single
# weight, since the compiler does not look into lists when it cuts a graph at DDP's buckets.
@torch.library.custom_op("gradwire::paced_forward", mutates_args=())
def _forward(sample: Tensor, weight: Tensor, pacer: int, seconds: float) -> Tensor:
    _pacers[pacer].finish(_pacers[pacer].resume(), seconds)
    return sample.clone()


@torch.library.custom_op("gradwire::paced_backward", mutates_args=())
def _backward(
    upstream: Tensor, sample: Tensor, weight: Tensor, pacer: int, seconds: float
) -> tuple[Tensor, Tensor]:
    start = time.perf_counter()
    gradient = torch.full(weight.shape, upstream.item() * (sample.item() + weight[0].item()))
    _pacers[pacer].finish(start, 2 * seconds)
    return upstream.clone(), gradient


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2])
    ctx.pace = inputs[2:]


_forward.register_fake(lambda sample, *_: torch.empty_like(sample))
_backward.register_fake(lambda up, _, weight, *__: (torch.empty_like(up), torch.empty_like(weight)))
_forward.register_autograd(
    lambda ctx, upstream: (*_backward(upstream, *ctx.saved_tensors, *ctx.pace), None, None),
    setup_context=_remember,
)


class _PacedLayer(nn.Module):
    def __init__(self, sizes: Sequence[int], seconds: float, pacer: Pacer) -> None:
        super().__init__()
        for index, size in enumerate(sizes):
            self.register_parameter(f"weight{index}", nn.Parameter(torch.zeros(size)))
        self.seconds, self.pacer = seconds, pacer

    def forward(self, sample: Tensor) -> Tensor:
        if torch.compiler.is_compiling():
            *firsts, last = self._parameters.values()
            for weight in firsts:
                sample = _forward(sample, weight, self.pacer.key, 0.0)
            slept: Tensor = _forward(sample, last, self.pacer.key, self.seconds)
            return slept
        output: Tensor = _Sleep.apply(sample, self.pacer, self.seconds, *self._parameters.values())
        return output


class PacedModel(nn.Module):
    """Takes a scalar sample and returns a loss. Forward and backward last `seconds` together."""

    def __init__(self, layers: Sequence[Layer], *, scale: float, seconds: float) -> None:
        super().__init__()
        self.pacer = Pacer()
        forward_seconds_a_flop = seconds / 3 / sum(layer.flops for layer in layers)
        self.layers = nn.Sequential()
        for layer in layers:
            sizes = [max(1, round(size * scale)) for size in layer.sizes]
            self.layers.append(_PacedLayer(sizes, layer.flops * forward_seconds_a_flop, self.pacer))
        self._seconds = [layer.flops * forward_seconds_a_flop for layer in layers]

    def stretch(self, factor: float) -> None:
        """Make passes last so many times the model's own time."""
        for layer, seconds in zip(self.layers, self._seconds, strict=True):
            vars(layer)["seconds"] = factor * seconds

    def forward(self, sample: Tensor) -> Tensor:
        self.pacer.reset()
        loss: Tensor = self.layers(sample)
        return loss

"""The optimizer and its schedule, chosen from the global batch size.

A larger batch has a less noisy gradient and takes fewer steps, so it needs a higher rate. But the
loss's curvature limits the rate at any batch size, most of all at the start. So the rate grows only
as the square root of the batch size, a warm-up leads to it, and clipping catches the steps that
still overshoot. It then stays at its peak for half the run, so that a short run gets far.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
from torch import nn

from gradwire.subspace.module import Subspace
from gradwire.train.config import Config

_BASE_BATCH = 128
#: Each optimizer's rate at the base batch, and its weight decay.
_BASES = {"sgd": (0.1, 5e-4), "adam": (1e-3, 0.0), "adamw": (1e-3, 0.01), "rmsprop": (5e-4, 0.0)}
#: Deep networks without norms bear only this share of the rate.
_FRAGILE, _FRAGILE_SHARE = ("vgg19", "alexnet", "alexnet-narrow", "squeezenet"), 0.25
_MOMENTUM = 0.9
#: Adam's usual rate is far below its limit, and a short run in a subspace must move z far.
_ADAPTIVE_SUBSPACE_GAIN = 4.0
_LARGE_BATCH = 256
#: A warm-up lasts for this share of the run, but for no more epochs or steps than these.
_WARMUP_SHARE, _WARMUP_EPOCHS, _ADAPTIVE_WARMUP_STEPS = 0.1, 5, 1000
#: The share of the rate, by the share of the steps after warm-up that are done; and in words.
_SCHEDULES: dict[str, tuple[Callable[[float], float], str]] = {
    "plateau": (lambda done: min(1, 2 - 2 * done), "linear decay to 0 in the second half"),
    "cosine": (lambda done: (1 + math.cos(math.pi * done)) / 2, "cosine decay to 0"),
    "linear": (lambda done: 1 - done, "linear decay to 0"),
    "constant": (lambda _: 1, "no decay"),
}


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """The rate climbs to `lr` in `warmup` steps, then follows `schedule` until `steps`."""

    optimizer: str
    lr: float
    warmup: int
    steps: int
    schedule: str
    clip: float
    weight_decay: float

    def rate(self, step: int) -> float:
        """The rate of a step, counted from 0."""
        if step < self.warmup:
            return self.lr * (step + 1) / self.warmup
        done = (step - self.warmup) / max(1, self.steps - self.warmup)
        return self.lr * _SCHEDULES[self.schedule][0](done)

    def build(self, params: Iterable[nn.Parameter]) -> torch.optim.Optimizer:
        lr, decay = self.lr, self.weight_decay
        if self.optimizer == "sgd":
            return torch.optim.SGD(params, lr, _MOMENTUM, weight_decay=decay, nesterov=True)
        if self.optimizer == "rmsprop":
            return torch.optim.RMSprop(params, lr, alpha=0.9, weight_decay=decay)
        adam = torch.optim.Adam if self.optimizer == "adam" else torch.optim.AdamW
        return adam(params, lr, weight_decay=decay)

    def describe(self, config: Config) -> str:
        why = "as given" if config.lr else f"chosen for batch size {config.batch_size}"
        return (
            f"Recipe: {self.optimizer}, learning rate {self.lr:g} ({why}), "
            + (f"warm-up for {self.warmup:,} steps, " if self.warmup else "no warm-up, ")
            + f"{_SCHEDULES[self.schedule][1]}, "
            + (f"gradients clipped at {self.clip:g}, " if self.clip else "no clipping, ")
            + f"weight decay {self.weight_decay:g}."
        )


def choose(config: Config, samples: int, model: nn.Module | None = None) -> Recipe:
    """Fill in what the flags leave open. `config` names its model and optimizer by now."""
    assert config.optimizer is not None
    batch, per_epoch = min(config.batch_size, samples), math.ceil(samples / config.batch_size)
    steps, adaptive = per_epoch * config.epochs, config.optimizer != "sgd"
    base, decay = _BASES[config.optimizer]
    if config.model in _FRAGILE:
        base *= _FRAGILE_SHARE
    gain = 1.0
    if isinstance(model, Subspace):
        # A step of 1 in each of `dim` coordinates moves each weight by about sqrt(dim / size).
        gain = math.sqrt(model.size / model.dim) * (_ADAPTIVE_SUBSPACE_GAIN if adaptive else 1.0)
    lr = gain * base * math.sqrt(batch / _BASE_BATCH)

    most = _WARMUP_EPOCHS * per_epoch if batch > _LARGE_BATCH else 0
    # An adaptive optimizer's first steps rest on a poor estimate of the gradient's size.
    most = max(most, _ADAPTIVE_WARMUP_STEPS if adaptive else 0)
    warmup = min(most, math.ceil(_WARMUP_SHARE * (steps - 1)))
    return Recipe(
        optimizer=config.optimizer,
        lr=config.lr or float(f"{lr:.3g}"),
        warmup=warmup if config.warmup is None else config.warmup,
        steps=steps,
        schedule=config.schedule,
        clip=config.clip,
        weight_decay=decay if config.weight_decay is None else config.weight_decay,
    )

"""The user's optimizer on this rank's parts, with float32 masters for 16-bit weights."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from gradwire import updater
from gradwire.engine import trial
from gradwire.engine.table import Record
from gradwire.shards.ownership import wire_dtype
from gradwire.updater import Part, State, Updater

#: The entry with a weight's exact value, while the model has a rounded one.
MASTER = "gradwire_master"


class Work(NamedTuple):
    """This rank's parts of a weight and its gradient, and each group that lists the weight."""

    record: Record
    weight: Tensor
    grad: Tensor
    groups: Sequence[int]


class PartsUpdate:
    """Runs the user's optimizer on this rank's parts, a few at a time."""

    def __init__(
        self,
        optimizer: Optimizer,
        states: Mapping[int, State],
        narrow: torch.dtype | None,
        *,
        whole: bool,
        tried: bool,
    ) -> None:
        self._updater, self._states = Updater.frozen(optimizer), states
        self._narrow, self._whole = narrow, whole
        #: Whether it checks that the optimizer treats each tensor alone. It then needs all at once.
        self.tried = tried

    def apply(self, works: Sequence[Work]) -> None:
        parts, masters = [], {}
        for record, weight, grad, groups in works:
            state, spec = self._states[record.index], record.spec
            if self._whole:
                weight, grad = spec.unflatten(weight), spec.unflatten(grad)
            value = weight
            if self._narrow is not None and spec.dtype.is_floating_point:
                value = _master(weight, state, wire_dtype(spec.dtype, self._narrow))
                masters[record] = weight, value
            aliases = (updater.like(record.param, value.detach()) for _ in groups)
            parts += [
                Part(a, grad.to(value.dtype), state, g)
                for a, g in zip(aliases, groups, strict=True)
            ]
        if parts:
            self._updater.apply(parts, trial.required if self.tried else None)
        for record, (weight, master) in masters.items():
            self._states[record.index][MASTER] = master
            weight.copy_(master.to(wire_dtype(weight.dtype, self._narrow)))


def _master(weight: Tensor, state: State, rounded: torch.dtype) -> Tensor:
    """Take it out of the state. Where the script has changed the weight, the weight counts."""
    if (master := state.pop(MASTER, None)) is not None:
        return torch.where(master.to(rounded) == weight, master, weight)
    wide = torch.promote_types(weight.dtype, torch.float32)
    # A state that was saved without a master has the weight's type.
    for name, value in state.items():
        if isinstance(value, Tensor) and value.dtype == weight.dtype:
            state[name] = value.to(wide)
    return weight.to(wide, copy=True)

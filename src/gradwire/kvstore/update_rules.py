"""What a push does to the stored value: replace it, or update it by an optimizer or a function."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from gradwire import updater
from gradwire.errors import UsageError
from gradwire.kvstore.arguments import Key
from gradwire.updater import Grain, Part, State

_COMMON: dict[str, Any] = {
    "wd": 0.0,
    "rescale_grad": 1.0,
    "clip_gradient": None,
    "lazy_update": True,
}
_DEFAULTS = {
    "sgd": {"learning_rate": 0.01, "momentum": 0.0, **_COMMON},
    "adam": {"learning_rate": 0.001, "beta1": 0.9, "beta2": 0.999, "epsilon": 1e-8, **_COMMON},
}


class UpdateRule:
    """The default rule, which replaces the stored value, and the base of the others."""

    #: For the file of states and for errors. Empty where there is no optimizer.
    name = ""

    def apply(
        self, key: Key, pushed: Tensor, stored: Tensor, state: State, extra: Any = None
    ) -> None:
        """Change `stored` in place. `pushed` is dense or sparse, and `extra` came with it."""
        stored.copy_(pushed.to_dense())


REPLACE = UpdateRule()


@dataclass(frozen=True)
class UserFunction(UpdateRule):
    """The function given to `set_updater`."""

    function: Callable[[Key, Tensor, Tensor], object]

    def apply(
        self, key: Key, pushed: Tensor, stored: Tensor, state: State, extra: Any = None
    ) -> None:
        self.function(key, pushed, stored)


class MXNetOptimizer(UpdateRule):
    """SGD and Adam by MXNet 1.9's formulas, which differ from torch's."""

    def __init__(self, name: str, params: Mapping[str, Any]) -> None:
        self.name = name.lower()
        if self.name not in _DEFAULTS:
            raise UsageError(
                f'Unknown optimizer {name!r}. Choose "sgd" or "adam", or pass a torch optimizer\'s '
                "class, as in set_optimizer(torch.optim.RMSprop, lr=0.01)."
            )
        self.params = {**_DEFAULTS[self.name], **params}
        for setting, value in params.items():
            if setting not in _DEFAULTS[self.name]:
                known = ", ".join(_DEFAULTS[self.name])
                raise UsageError(f"{self.name!r} has no setting {setting!r}. It takes {known}.")
            number = isinstance(value, Real) and math.isfinite(value)
            if not (number or (value is None and setting == "clip_gradient")):
                raise UsageError(f"{setting} must be a finite number, not {value!r}.")
            if setting.startswith("beta") and not 0 <= value < 1:
                raise UsageError(f"{setting} must be at least 0 and below 1, not {value}.")
            self.params[setting] = None if value is None else float(value)

    def apply(
        self, key: Key, pushed: Tensor, stored: Tensor, state: State, extra: Any = None
    ) -> None:
        adam = self.name == "adam"
        names = ("mean", "variance") if adam else ("momentum",) if self.params["momentum"] else ()
        # The square of a small gradient is 0 in half precision.
        dtype = torch.promote_types(stored.dtype, torch.float32)
        for name in names:
            if name not in state:
                state[name] = torch.zeros_like(stored, dtype=dtype)
        if adam:
            state["step"] = state.get("step", 0) + 1
        wholes = [stored, *(state[name] for name in names)]
        lazy = pushed.is_sparse and self.params["lazy_update"]
        rows = pushed.indices()[0] if lazy else ...
        parts = [whole[rows].to(dtype) for whole in wholes]
        values = pushed.values() if lazy else pushed.to_dense()
        grad = values.to(dtype) * self.params["rescale_grad"]
        if adam:
            self._adam(grad, state["step"], *parts)
        else:
            self._sgd(grad, *parts)
        for whole, part in zip(wholes, parts, strict=True):
            if lazy or whole.dtype != dtype:
                whole[rows] = part.to(whole.dtype)

    def _clip(self, grad: Tensor) -> Tensor:
        bound = self.params["clip_gradient"]
        return grad.clamp_(-bound, bound) if bound is not None and bound > 0 else grad

    def _sgd(self, grad: Tensor, weight: Tensor, momentum: Tensor | None = None) -> None:
        step = self._clip(grad)
        if self.params["wd"]:
            step.add_(weight, alpha=self.params["wd"])
        step.mul_(-self.params["learning_rate"])
        weight.add_(step if momentum is None else momentum.mul_(self.params["momentum"]).add_(step))

    def _adam(
        self, grad: Tensor, step: int, weight: Tensor, mean: Tensor, variance: Tensor
    ) -> None:
        first, second = self.params["beta1"], self.params["beta2"]
        grad = self._clip(grad.add_(weight, alpha=self.params["wd"]))
        mean.mul_(first).add_(grad, alpha=1 - first)
        variance.mul_(second).addcmul_(grad, grad, value=1 - second)
        rate = self.params["learning_rate"] * math.sqrt(1 - second**step) / (1 - first**step)
        weight.addcdiv_(mean, variance.sqrt().add_(self.params["epsilon"]), value=-rate)


class TorchOptimizer(UpdateRule):
    """A torch optimizer for each value. `in_parts` says that values may be parts of tensors."""

    def __init__(
        self, factory: Callable[..., Any], params: Mapping[str, Any], in_parts: bool
    ) -> None:
        self._factory, self._params = factory, params
        self._updaters: dict[int, tuple[Tensor, int, updater.Updater]] = {}
        try:
            trial = factory([torch.zeros(2, 2, requires_grad=True)], **params)
        except (TypeError, ValueError) as error:
            raise UsageError(
                f"The optimizer cannot be made from a list of tensors: {error}"
            ) from error
        if not isinstance(trial, Optimizer):
            raise UsageError(f"The factory gave {type(trial).__name__}, not a torch optimizer.")
        self.name = type(trial).__name__
        self._sparse, grain = isinstance(trial, torch.optim.SparseAdam), updater.grain(trial)
        if grain is Grain.MODEL or (in_parts and grain is Grain.TENSOR):
            raise UsageError(
                f"{self.name} needs more than a part of a gradient at a time, so it cannot run at "
                "the store. Push without an optimizer, pull the sums, and run it on each worker."
            )

    def apply(
        self, key: Key, pushed: Tensor, stored: Tensor, state: State, extra: Any = None
    ) -> None:
        if id(stored) not in self._updaters:
            value = stored.detach().requires_grad_()
            optimizer = self._factory([value], **self._params)
            group = next(at for at, each in enumerate(optimizer.param_groups) if each["params"])
            self._updaters[id(stored)] = value, group, updater.Updater(optimizer)
        value, group, its_updater = self._updaters[id(stored)]
        if not self._sparse:
            pushed = pushed.to_dense()
        elif not pushed.is_sparse:
            pushed = pushed.to_sparse(1)
        its_updater.apply([Part(value, pushed, state, group)])

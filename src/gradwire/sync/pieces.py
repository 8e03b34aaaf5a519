"""Runs the user's optimizer on pieces of parameters, which is right if it is element-wise."""

from collections.abc import Iterable, Mapping
from typing import Any, NoReturn

from torch import Tensor, optim

from gradwire import compat
from gradwire.errors import UsageError
from gradwire.sync import guard

State = dict[str, Any]

_ELEMENTWISE = (
    *("SGD", "Adam", "AdamW", "Adamax", "NAdam", "RAdam", "RMSprop", "Rprop", "ASGD"),
    *("Adagrad", "Adadelta"),
)
_SINGLE = ("step", "mu_product", "eta", "mu")


def check(optimizer: optim.Optimizer, option: str) -> None:
    cls = guard.plain_class(optimizer)
    if cls not in [getattr(optim, name) for name in _ELEMENTWISE]:
        raise UsageError(
            f"{option} runs the optimizer on parts of tensors, and {cls.__name__} is not known to "
            f"treat each element on its own.\nLeave that option out, or use one of torch's "
            f"{', '.join(_ELEMENTWISE)}."
        )
    if optimizer.defaults.get("differentiable") or compat.has_step_hooks(optimizer):
        raise UsageError(
            f"{option} cannot run step hooks, or an optimizer that is differentiable.\n"
            "Leave that option out, or do that work beside optimizer.step()."
        )


def is_single(name: str, value: Any) -> bool:
    """Whether an entry of a parameter's state is one number for all its elements."""
    return name in _SINGLE or not isinstance(value, Tensor)


def settings(group: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in group.items() if name not in ("params", "param_names")}


def step(
    optimizer: optim.Optimizer,
    group: Mapping[str, Any],
    pieces: Iterable[tuple[Tensor, Tensor, State]],
) -> None:
    """Update some values, each given with its gradient and its state, by a group's settings."""
    cls, state = guard.plain_class(optimizer), {}
    for value, grad, kept in pieces:
        value = value.detach().requires_grad_()
        value.grad = grad
        if not kept and cls is optim.Adagrad:
            # It makes its state when it is built, and the others in their first step.
            kept |= cls([value], **{name: group[name] for name in optimizer.defaults}).state[value]
        state[value] = kept
    stand_in = object.__new__(cls)
    vars(stand_in).update(
        vars(optimizer), state=state, param_groups=[{**group, "params": list(state)}]
    )
    with compat.traced("update"):
        compat.bare_step(cls)(stand_in)


class Whole:
    """Lets `state_dict()` work only on the whole state, since a rank's part would pass for it."""

    def __init__(self, optimizer: optim.Optimizer) -> None:
        self._optimizer = optimizer
        self._refusal = optimizer.register_state_dict_pre_hook(_refuse)

    def state_dict(self, states: Mapping[Tensor, State] | None) -> dict[str, Any]:
        if states is None:
            _refuse()
        self._refusal.remove()
        own, self._optimizer.state = self._optimizer.state, states  # type: ignore[assignment]
        try:
            return self._optimizer.state_dict()
        finally:
            self._optimizer.state = own
            self._refusal = self._optimizer.register_state_dict_pre_hook(_refuse)


def is_spread(optimizer: optim.Optimizer) -> bool:
    """Whether an earlier DistributedOptimizer has left `optimizer` with a share of its state."""
    return _refuse in compat.state_dict_pre_hooks(optimizer)


def _refuse(*_: object) -> NoReturn:
    raise UsageError(
        "This rank holds only its share of the optimizer's state.\nCall consolidate_state_dict() "
        "on all ranks, and then state_dict() of the DistributedOptimizer on the rank that saves."
    )

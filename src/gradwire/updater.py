"""Runs a torch optimizer on some of its tensors, or on parts of them.

Deferred updates, shards and stores all step an optimizer in this way. The optimizer works on
aliases that carry their own `.grad`, so an update never touches a parameter's.
"""

from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, optim

from gradwire import compat
from gradwire.errors import UsageError
from gradwire.grains import ELEMENTWISE, GRAINS, Grain

#: What an optimizer remembers for one value: tensors of its shape, and single numbers.
State = dict[str, Any]
Around = Callable[[optim.Optimizer], AbstractContextManager[object]]

#: The attribute by which a guarded optimizer's class names its own.
PLAIN_CLASS = "_gradwire_plain"
_SPREAD = "_gradwire_spread"
_IMMUTABLE = frozenset({type(None), bool, int, float, complex, str, torch.dtype})


class Part(NamedTuple):
    """A tensor to update, which is no user's object, with the number of its parameter group."""

    value: Tensor
    grad: Tensor
    state: State
    group: int = 0


class Updater:
    """An optimizer of gradwire's own, which each call binds to other tensors and states."""

    def __init__(self, optimizer: optim.Optimizer, step: Callable[[], Any] | None = None) -> None:
        self._optimizer, self._step = optimizer, step or optimizer.step
        self._groups = list(optimizer.param_groups)
        self._first_states = dict(optimizer.state)

    @classmethod
    def frozen(
        cls,
        optimizer: optim.Optimizer,
        groups: Sequence[Mapping[str, Any]] | None = None,
        attributes: Mapping[str, Any] | None = None,
    ) -> Self:
        """A stand-in for the user's optimizer, with the settings of this moment or of `groups`."""
        stand_in = object.__new__(plain_class(optimizer))
        names = optimizer.defaults.keys()
        copies = [
            {name: copied(value) if name in names else value for name, value in group.items()}
            for group in groups or optimizer.param_groups
        ]
        vars(stand_in).update(vars(optimizer), **attributes or {})
        vars(stand_in).update(state=defaultdict(dict), param_groups=copies)
        return cls(stand_in, partial(compat.bare_step(type(stand_in)), stand_in))

    def apply(self, parts: Iterable[Part], around: Around | None = None) -> None:
        """Update each value and its state in place. `around` gets the optimizer that does so."""
        optimizer, members = self._optimizer, dict[int, list[Tensor]]()
        for value, grad, state, group in parts:
            if not state:
                state |= self._first_state(value, group)
            value.grad, optimizer.state[value] = grad, state
            members.setdefault(group, []).append(value)
        optimizer.param_groups[:] = groups = [self._groups[group] for group in members]
        for settings, values in zip(groups, members.values(), strict=True):
            settings["params"] = values
        with compat.traced("update"), around(optimizer) if around else nullcontext():
            self._step()
        for settings in groups:
            for value in settings["params"]:
                value.grad = None
                del optimizer.state[value]
            settings["params"] = []

    def _first_state(self, value: Tensor, group: int) -> State:
        """Adagrad makes its state when it is built, and torch's others in their first step."""
        if type(self._optimizer) is optim.Adagrad:
            settings = {name: self._groups[group][name] for name in self._optimizer.defaults}
            return dict(optim.Adagrad([value], **settings).state[value])
        return {name: copied(each) for name, each in self._first_states.get(value, {}).items()}


def limited(
    optimizer: optim.Optimizer, keys: Container[int], attributes: Mapping[str, Any] | None = None
) -> optim.Optimizer:
    """A stand-in with the optimizer's own state, for the parameters with an `id` in `keys`."""
    stand_in = object.__new__(plain_class(optimizer))
    vars(stand_in).update(vars(optimizer), **attributes or {})
    stand_in.param_groups = [
        group | {"params": [param for param in group["params"] if id(param) in keys]}
        for group in optimizer.param_groups
    ]
    return stand_in


def like(param: Tensor, alias: Tensor) -> Tensor:
    """`alias`, with the marks that a script has put on `param` for its optimizer."""
    vars(alias).update({k: v for k, v in vars(param).items() if not k.startswith("_gradwire")})
    return alias


def plain_class(optimizer: optim.Optimizer) -> type[optim.Optimizer]:
    return getattr(type(optimizer), PLAIN_CLASS, type(optimizer))


def grain(optimizer: optim.Optimizer) -> Grain:
    return GRAINS.get(plain_class(optimizer), Grain.UNKNOWN)


def odd_setting(optimizer: optim.Optimizer) -> str | None:
    """Why a frozen stand-in cannot have the settings of `optimizer`, if it cannot."""
    if optimizer.defaults.get("differentiable"):
        return "the optimizer is differentiable"
    for group in optimizer.param_groups:
        for name in optimizer.defaults:
            if not _can_copy(value := group.get(name)):
                return f"the setting {name} is a {type(value).__name__}, which may change later"
    return None


def require_elementwise(optimizer: optim.Optimizer, option: str) -> None:
    """Refuse `option`, which steps parts of tensors, unless that gives the right result."""
    if grain(optimizer) is not Grain.ELEMENT:
        raise UsageError(
            f"{option} runs the optimizer on parts of tensors, and {type(optimizer).__name__} is "
            "not known to treat each element on its own.\nLeave that option out, or use one of "
            f"torch's {', '.join(ELEMENTWISE)}."
        )
    if optimizer.defaults.get("differentiable") or compat.has_step_hooks(optimizer):
        raise UsageError(
            f"{option} cannot run step hooks, or an optimizer that is differentiable.\n"
            "Leave that option out, or do that work beside optimizer.step()."
        )


def mark_spread(optimizer: optim.Optimizer, params: Iterable[Tensor] = ()) -> None:
    """Note that it keeps only a share of the state of `params`, which can be cut only once."""
    keys, marked = set(map(id, params)), vars(optimizer).setdefault(_SPREAD, set())
    if keys & marked:
        raise spread_before_error()
    marked |= keys


def spread_before_error() -> UsageError:
    return UsageError(
        "An earlier DistributedOptimizer or wrapper has spread this optimizer's state over the "
        "ranks.\nCreate a new optimizer, and load the consolidated state_dict() into it."
    )


def is_spread(optimizer: optim.Optimizer) -> bool:
    """Whether gradwire has left `optimizer` with a share of its state."""
    return _SPREAD in vars(optimizer)


def spread_state_error() -> UsageError:
    return UsageError(
        "This rank holds only its share of the optimizer's state.\nCall consolidate_state_dict() "
        "on all ranks, and then state_dict() of the DistributedOptimizer on the rank that saves."
    )


def copied(value: Any) -> Any:
    """A copy that later changes cannot reach: schedulers fill tensors and arrays in place."""
    if type(value) in _IMMUTABLE:
        return value
    if isinstance(value, Tensor):
        return value.clone()
    if isinstance(value, np.ndarray):
        return value.copy()
    if type(value) is dict:
        return {name: copied(each) for name, each in value.items()}
    if isinstance(value, Sequence) and not isinstance(value, str):
        return (list if isinstance(value, list) else tuple)(map(copied, value))
    return value


def _can_copy(value: Any) -> bool:
    if type(value) in _IMMUTABLE or isinstance(value, Tensor | np.ndarray | np.generic | str):
        return True
    return isinstance(value, Sequence) and all(map(_can_copy, value))

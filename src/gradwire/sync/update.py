"""One step of the user's optimizer, recorded now and applied to a few parameters at a time."""

import sys
from collections.abc import Iterable
from typing import Any

from torch import Tensor, optim

from gradwire import compat
from gradwire.sync import guard

# Their step treats each parameter on its own. A subclass may not, so the class must be exact.
_SPLITTABLE = frozenset(
    getattr(optim, name)
    for name in (
        *("SGD", "Adam", "AdamW", "Adamax", "NAdam", "RAdam", "RMSprop", "Rprop", "ASGD"),
        *("Adagrad", "Adadelta", "Adafactor", "Muon"),
    )
)


def why_whole(optimizer: optim.Optimizer) -> str | None:
    """Why the step of `optimizer` cannot be split and put off, if it cannot."""
    cls = guard.plain_class(optimizer)
    if cls not in _SPLITTABLE:
        return f"{cls.__name__} is not known to update each parameter on its own"
    if compat.has_step_hooks(optimizer):
        return "the optimizer's step has hooks"
    if optimizer.defaults.get("differentiable"):
        return "the optimizer is differentiable"
    return None


def _frozen(value: Any) -> Any:
    """A hyperparameter that later changes cannot reach: schedulers fill tensors in place."""
    if isinstance(value, Tensor):
        return value.clone()
    if type(value) in (tuple, list):
        return type(value)(map(_frozen, value))
    return value


def _references(holder: dict[Any, Any], key: Any) -> int:
    return sys.getrefcount(holder[key])


# What `_references` gives for a value that only its holder refers to.
_ALONE = _references({0: []}, 0)


def state_is_kept(optimizer: optim.Optimizer) -> bool:
    """Whether someone holds the optimizer's table of state, and could read it past the guard."""
    return _references(vars(optimizer), "state") > _ALONE


def state_is_kept_for(optimizer: optim.Optimizer, param: Tensor) -> bool:
    """The same for the state of one parameter, as a kept `state_dict()` does."""
    state = vars(optimizer)["state"]
    if param not in state:
        return False
    if _references(state, param) > _ALONE:
        return True
    entry = state[param]
    return any(
        isinstance(entry[name], Tensor)
        and (_references(entry, name) > _ALONE or compat.aliases(entry[name]) > 0)
        for name in entry
    )


def own_state(optimizer: optim.Optimizer) -> None:
    """Copy any state that was loaded without a copy.

    Otherwise a checkpoint left in a variable would count as kept state for the rest of the run.
    """
    if guard.plain_class(optimizer) in _SPLITTABLE:
        for param, entry in optimizer.state.items():
            if isinstance(param, Tensor):
                entry.update({name: _frozen(value) for name, value in entry.items()})


class Update:
    """The hyperparameters of this moment. `pending` counts the parameters still to update."""

    def __init__(self, optimizer: optim.Optimizer) -> None:
        self.optimizer = optimizer
        self.pending = 0
        self._class = guard.plain_class(optimizer)
        self._groups = [
            {name: _frozen(value) for name, value in group.items() if name != "params"}
            for group in optimizer.param_groups
        ]

    def count_off(self) -> None:
        self.pending -= 1
        if not self.pending:
            guard.release_optimizer(self.optimizer)

    def apply(self, members: Iterable[tuple[int, Tensor]]) -> None:
        """Update these parameters, each given with the number of its group."""
        groups: dict[int, list[Tensor]] = {}
        for group, param in members:
            groups.setdefault(group, []).append(param)
        # A stand-in shares the state, while the real optimizer's groups stay as the user sees them.
        stand_in = object.__new__(self._class)
        vars(stand_in).update(vars(self.optimizer))
        stand_in.param_groups = [
            {**self._groups[group], "params": params} for group, params in groups.items()
        ]
        with compat.traced("update"):
            compat.bare_step(self._class)(stand_in)

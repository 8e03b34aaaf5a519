"""Takes over the steps of a script's own optimizers, through torch's global step hooks.

The first hook puts off the updates that can wait. It then hands the optimizer's own `step` a
stand-in with only the other parameters. So the script keeps its optimizer object, and whatever
wraps that, such as a scheduler or a framework, runs as before.
"""

import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, Protocol

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from gradwire import compat, grains, signals, timeline, updater
from gradwire.compat.patches import Patch
from gradwire.engine import causes
from gradwire.engine.causes import Cause
from gradwire.engine.gates import Deferral
from gradwire.engine.reducer import Reducer
from gradwire.engine.table import parameters_of
from gradwire.engine.trial import UpdateTrial
from gradwire.errors import UsageError

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class Owner(Protocol):
    """A DDP wrapper's part in gradwire."""

    #: The `id` of each of its parameters.
    keys: set[int]

    @property
    def reducer(self) -> Reducer | None: ...

    @property
    def in_backward(self) -> bool: ...

    @property
    def shards(self) -> bool:
        """Whether `step_shards` makes all its updates."""

    def step_shards(self, optimizer: Optimizer) -> Deferral: ...

    def count_step(self, optimizer: Optimizer, outcome: Deferral, *, by_closure: bool) -> None: ...


_owners: "weakref.WeakKeyDictionary[Owner, None]" = weakref.WeakKeyDictionary()
_left_alone: "weakref.WeakSet[Optimizer]" = weakref.WeakSet()
# It lies on the optimizer, so that one whose step raised can still be collected.
_RUNNING = "_gradwire_step"


def adopt_optimizers_of(owner: Owner) -> None:
    """For as long as `owner` lives."""
    _owners[owner] = None
    weakref.finalize(owner, _PATCH.hold()).atexit = False


def leave_alone(optimizer: Optimizer) -> None:
    """A DistributedOptimizer steps it."""
    _left_alone.add(optimizer)


class _Step:
    """One call of an adopted optimizer's `step`."""

    def __init__(self, optimizer: Optimizer, owners: list[Owner]) -> None:
        self._optimizer, self._owners = optimizer, owners
        reducers = dict.fromkeys(owner.reducer for owner in owners if owner.reducer is not None)
        self._groups = {each: each.table.groups_in(optimizer) for each in reducers}
        self._trial = UpdateTrial(optimizer, speaks=any(each.notices.speaks for each in reducers))
        self._outcomes: dict[object, Deferral] = {}
        self._by_closure = False
        self._timed = ExitStack()

    def begin(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments | None:
        optimizer = self._optimizer
        self._timed.enter_context(timeline.during(timeline.Phase.STEP))
        closure = args[1] if len(args) == 2 else kwargs.get("closure")
        given = len(args) + len(kwargs) > 1 + (len(args) == 2 or "closure" in kwargs)
        cause = causes.ARGUMENTS if given or not (closure is None or callable(closure)) else None
        if cause is None and compat.has_step_pre_hooks(optimizer):
            cause = causes.HOOKS
        if sharded := any(owner.shards for owner in self._owners):
            if cause is causes.ARGUMENTS:
                raise UsageError("Under shard, step() takes no argument but a closure.")
        elif closure is not None and cause is None:
            cause = causes.of_optimizer(optimizer)
        if closure is None or cause is causes.ARGUMENTS:
            return (self._update(cause), *args[1:]), kwargs
        if cause and not sharded:
            # An optimizer that may call the closure many times, such as LBFGS, gets it itself.
            self._by_closure = True
            for reducer in self._groups:
                reducer.monitor.note_optimizer(optimizer)
            return _with_closure(optimizer, kwargs, self._then_update(closure, cause))
        with torch.enable_grad():
            loss = closure()
        return _with_closure(self._update(None), kwargs, lambda: loss)

    def end(self) -> None:
        self._trial.end()
        for owner in self._owners:
            outcome = self._outcomes.get(owner.reducer or owner, Deferral(0, ""))
            owner.count_step(self._optimizer, outcome, by_closure=self._by_closure)
        self._timed.close()

    def _then_update(self, closure: Callable[[], Any], cause: Cause) -> Callable[[], Any]:
        def evaluate() -> Any:
            loss = closure()
            self._update(cause)
            return loss

        return evaluate

    def _update(self, cause: Cause | None) -> Optimizer:
        """Put off what can wait. Returns the optimizer that is to step the rest."""
        optimizer, taken = self._optimizer, set[int]()
        with signals.Hold():
            for owner in (owner for owner in self._owners if owner.shards):
                self._outcomes[owner] = owner.step_shards(optimizer)
                taken.update(owner.keys)
            for reducer, groups in self._groups.items():
                reducer.clock.note_training_thread()
                reducer.link.check()
                reducer.end_failed_pass()
                if not self._by_closure:
                    reducer.monitor.check_weights()
                if (why := reducer.why_whole(optimizer) or cause) is None:
                    self._outcomes[reducer] = reducer.gates.step(optimizer, groups)
                    taken.update(id(record.param) for record in groups)
                else:
                    self._outcomes[reducer] = reducer.gates.prepare_whole_step(groups, why)
            if not taken:
                if self._groups and cause is not causes.ARGUMENTS:
                    self._trial.begin()
                return optimizer
        return updater.limited(optimizer, set(map(id, parameters_of(optimizer))) - taken)


def _with_closure(optimizer: Optimizer, kwargs: Mapping[str, Any], closure: Any) -> Arguments:
    return ((optimizer,), {"closure": closure}) if kwargs else ((optimizer, closure), {})


def _is_nested(optimizer: Optimizer) -> bool:
    """Whether this is a parent class's step, inside the optimizer's own."""
    own = updater.plain_class(optimizer) not in grains.GRAINS
    return own and compat.steps_running(optimizer) > 1


@compat.untraced
def _begin(optimizer: Optimizer, args: Any, kwargs: Any) -> Arguments | None:
    if optimizer in _left_alone or _is_nested(optimizer):
        return None
    vars(optimizer).pop(_RUNNING, None)
    keys = set(map(id, parameters_of(optimizer)))
    owners = [owner for owner in list(_owners) if not owner.keys.isdisjoint(keys)]
    # A step from a hook in the middle of backward acts on this rank's own gradients, as under DDP.
    if not owners or any(owner.in_backward for owner in owners):
        return None
    step = _Step(optimizer, owners)
    arguments = step.begin(args, kwargs)
    vars(optimizer)[_RUNNING] = step
    return arguments


@compat.untraced
def _end(optimizer: Optimizer) -> None:
    if _RUNNING in vars(optimizer) and not _is_nested(optimizer):
        vars(optimizer).pop(_RUNNING).end()


def _before_step(optimizer: Optimizer, args: Any, kwargs: Any) -> Arguments | None:
    # A compiled step stays as it is. Its graph waits for the gradients that it reads.
    return None if torch.compiler.is_compiling() else _begin(optimizer, args, kwargs)


def _after_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    if not torch.compiler.is_compiling():
        _end(optimizer)


@contextmanager
def _hooked() -> Iterator[None]:
    with (
        register_optimizer_step_pre_hook(_before_step),
        register_optimizer_step_post_hook(_after_step),
    ):
        yield


_PATCH = Patch(_hooked)

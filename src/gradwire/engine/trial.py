"""Checks an optimizer that is said to treat each tensor on its own, before anything relies on it.

In the first steps, a stand-in steps a copy of each tensor alone, one at a time. Then the real
optimizer steps as usual, and must give the same bits. One that fails is stepped whole for good.
"""

import logging
import weakref
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from gradwire import compat, grains, updater
from gradwire.engine.table import parameters_of
from gradwire.errors import UsageError
from gradwire.updater import Part, Updater

# The first step starts from no state, and the second from some.
_STEPS = 2
#: The steps that each optimizer has passed, or what it was found to do.
_results: "weakref.WeakKeyDictionary[Optimizer, int | str]" = weakref.WeakKeyDictionary()


def why_unproven(optimizer: Optimizer) -> str | None:
    if not grains.needs_trial(updater.plain_class(optimizer)):
        return None
    name, result = type(optimizer).__name__, _results.get(optimizer, 0)
    if isinstance(result, str):
        return f"{name} cannot be stepped in parts, since {result}"
    return f"{name} is still being checked" if result < _STEPS else None


@contextmanager
def required(optimizer: Optimizer) -> Iterator[None]:
    """Around a step that has no other way to go on: raise if the optimizer fails the check."""
    _results.pop(optimizer, None)
    (trial := UpdateTrial(optimizer, speaks=False)).begin()
    yield
    trial.end()
    if isinstance(_results.get(optimizer), str):
        raise UsageError(f"{why_unproven(optimizer)}.\nLeave shard out, or use another optimizer.")


class UpdateTrial:
    """Call `begin` once the gradients are final, and `end` after the optimizer's own step."""

    def __init__(self, optimizer: Optimizer, *, speaks: bool) -> None:
        self._optimizer, self._speaks = optimizer, speaks
        self._expected: dict[Tensor, object] | None = None

    def begin(self) -> None:
        optimizer = self._optimizer
        due = why_unproven(optimizer) and not isinstance(_results.get(optimizer), str)
        if not due or self._expected is not None:
            return
        own = _own_attributes(optimizer)
        if any(isinstance(each, Optimizer | nn.Module | nn.Parameter) for each in _leaves(own)):
            return self._fail("it holds parameters, a module or an optimizer beside its groups")
        params = parameters_of(optimizer)
        gpus = list({param.device for param in params if param.is_cuda})
        with compat.plain_modes(), torch.random.fork_rng(gpus):
            self._settings, weights, chance = _settings(optimizer), _digest(params), _chance(gpus)
            try:
                self._expected = dict(self._step_each())
            except Exception as error:
                self._fail(f"a step on some of its tensors raised {error!r}")
            if _digest(params) != weights:
                raise UsageError(
                    f"{type(optimizer).__name__} changes weights that are not in its param_groups, "
                    "so checking it has changed the model.\nDo not declare it with per_tensor."
                )
            if _chance(gpus) != chance:
                self._fail("it draws random numbers")
        return None

    def end(self) -> None:
        optimizer, expected, self._expected = self._optimizer, self._expected, None
        if expected is None or isinstance(passed := _results.get(optimizer, 0), str):
            return
        with compat.plain_modes():
            if _settings(optimizer) != self._settings:
                self._fail("its step changes its groups or attributes")
            elif any(_digest([p, optimizer.state.get(p, {})]) != expected[p] for p in expected):
                self._fail("a tensor's update depends on the others")
            else:
                _results[optimizer] = passed + bool(expected)

    def _step_each(self) -> Iterator[tuple[Tensor, object]]:
        optimizer = self._optimizer
        copies = {name: updater.copied(each) for name, each in _own_attributes(optimizer).items()}
        stand_in = Updater.frozen(optimizer, attributes=copies)
        for group, settings in reversed(list(enumerate(optimizer.param_groups))):
            for param in reversed(settings["params"]):
                if param.grad is not None:
                    value, state = param.clone(), updater.copied(optimizer.state.get(param, {}))
                    alias = updater.like(param, value.detach())
                    stand_in.apply([Part(alias, param.grad.clone(), state, group)])
                    yield param, _digest([value, state])
        # Under DDP's class, the optimizer's own step still runs, on whatever is not put off.
        compat.bare_step(updater.plain_class(optimizer))(updater.limited(optimizer, (), copies))

    def _fail(self, reason: str) -> None:
        if not isinstance(_results.get(self._optimizer), str):
            _results[self._optimizer] = reason
            if self._speaks:
                text = f"{why_unproven(self._optimizer)}. Its updates will not overlap forward."
                logging.getLogger("gradwire").warning("gradwire: %s", text)


def _own_attributes(optimizer: Optimizer) -> dict[str, Any]:
    return {name: each for name, each in vars(optimizer).items() if compat.is_own_attribute(name)}


def _settings(optimizer: Optimizer) -> object:
    """All that a stand-in cannot hand back."""
    groups = [{k: v for k, v in group.items() if k != "params"} for group in optimizer.param_groups]
    shared = {key: each for key, each in optimizer.state.items() if not isinstance(key, Tensor)}
    return _digest([groups, shared, _own_attributes(optimizer)])


def _chance(gpus: list[torch.device]) -> object:
    return _digest([torch.get_rng_state(), *map(torch.cuda.get_rng_state, gpus)])


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, Mapping | list | tuple | set):
        for each in value.items() if isinstance(value, Mapping) else value:
            yield from _leaves(each)
    else:
        yield value


def _digest(value: Any) -> list[object]:
    return [_checksum(each) if isinstance(each, Tensor) else repr(each) for each in _leaves(value)]


def _checksum(tensor: Tensor) -> int:
    flat = tensor.detach().to_dense().resolve_conj().cpu().contiguous().view(-1)
    return zlib.crc32(flat.view(torch.uint8).numpy().data) if len(flat) else 0

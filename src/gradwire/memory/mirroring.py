"""`mirror`: backward recomputes what is cheap to recompute, so that forward need not keep it.

The first forward pass on inputs of a new shape is mirrored and also traced. A simulation of that
trace picks the policy for later passes, or finds that the model is best left alone. A policy only
guides decisions that are made as the pass runs, so control flow may change freely.
"""

import math
import warnings
import weakref
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from gradwire.choices import MIRROR_LEVELS
from gradwire.compat import calls, patches, recording
from gradwire.errors import UsageError
from gradwire.memory import planning, sizes
from gradwire.memory.planning import MirrorPlan
from gradwire.memory.recorder import Recorder
from gradwire.memory.trace import Trace
from gradwire.memory.tracker import Policy

#: A plan is made anew after this many passes, in case the model has come to do more.
_LIFETIME = 10_000
#: It is also made anew after a pass that is this many times as long as the traced one.
_LONGER = 1.1
_MOST_PLANS = 256
#: Tensors are looked for down to this depth of nested inputs.
_DEEPEST = 4
#: A plan also serves smaller inputs, down to this share of the elements that it was made for.
_NEAR, _NEAR_WITH_BUDGET = 0.5, 0.85

_COMPILER_BUDGET = (
    "To make compiled code keep less, set torch._functorch.config.activation_memory_budget to a "
    "share such as 0.5 before its first call."
)
_COMPILED_MODEL = (
    "gradwire.mirror has no effect on a compiled model, because torch.compile chooses what "
    f"backward keeps. Use only one of the two. {_COMPILER_BUDGET}"
)
_COMPILED_PART = (
    "gradwire.mirror saves memory only outside the compiled parts of this model, because "
    "torch.compile chooses what they keep. The report and a budget may miss what they allocate. "
    f"{_COMPILER_BUDGET}"
)

_Model = TypeVar("_Model", bound=nn.Module)
#: Describes a call: flags and keyword names, which must be equal, and the shapes of the inputs.
_Key = tuple[tuple[Any, ...], tuple[torch.Size, ...]]


def mirror(model: _Model, level: str = "cheap", budget: int | str | None = None) -> _Model:
    """Make `model` keep fewer activations for backward, with bit-identical results.

    The model is changed in place and returned. Copies and pickles of it are plain models. Code
    that `torch.compile` compiles is not mirrored, and a warning says so.

    Args:
        level: "cheap" recomputes pointwise operators, norms and the like. "deep" also recomputes
            matmuls and convolutions. "off" undoes an earlier call.
        budget: Bytes, or a string such as "2GiB", for a step's peak beyond weights, their
            gradients and optimizer state. The fastest plan that fits is used, of either level.
            If none does, the forward pass raises `UsageError` and names the least that would.
    """
    if not isinstance(model, nn.Module):
        raise UsageError(f"mirror takes an nn.Module, not {type(model).__name__}.")
    if level not in MIRROR_LEVELS:
        raise UsageError(f"There is no level {level!r}. Choose from: {', '.join(MIRROR_LEVELS)}.")
    present = calls.override_of(model)
    if level == "off":
        if budget is not None:
            raise UsageError("level='off' cannot keep to a budget. Leave out one of the two.")
        if isinstance(present, _Mirror):
            calls.override(model, None)
        return model
    if calls.is_compiled_wrapper(model) or not isinstance(present, _Mirror | None):
        raise UsageError(f"This model is compiled. {_COMPILED_MODEL}")
    if getattr(type(model), "forward", None) is nn.Module.forward and "forward" not in vars(model):
        raise UsageError(
            f"{type(model).__name__} has no forward, so there is no call to mirror. "
            "Mirror the modules in it that you call."
        )
    limit = None if budget is None else sizes.parse(budget)
    calls.override(model, _Mirror(model, level, limit))
    return model


@dataclass(frozen=True, kw_only=True)
class Report:
    """What mirroring does on the largest inputs so far. Print it."""

    #: "cheap" or "deep", or "off" if nothing is worth dropping or the budget needs no drop.
    level: str
    #: Bytes held when forward ends, with mirroring and without.
    kept_bytes: int
    plain_bytes: int
    #: Estimates of a step's peak, as `budget` counts it.
    peak_bytes: int
    plain_peak_bytes: int
    #: The count and the bytes of the dropped tensors, by the operator that made them.
    dropped: Mapping[str, tuple[int, int]]

    def __str__(self) -> str:
        size = sizes.describe
        if self.level == "off":
            return f"Mirroring drops nothing: forward keeps {size(self.plain_bytes)} for backward."
        parts = [f"{name} x{count} ({size(n)})" for name, (count, n) in self.dropped.items()]
        more = f", and {len(parts) - 6} more kinds" if len(parts) > 7 else ""
        return (
            f"Mirroring ({self.level}) keeps {size(self.kept_bytes)} of {size(self.plain_bytes)} "
            f"for backward. Estimated peak: {size(self.peak_bytes)}, "
            f"down from {size(self.plain_peak_bytes)}.\n"
            f"Dropped: {', '.join(parts[:6] if more else parts)}{more}."
        )


def report(model: nn.Module) -> Report:
    """What a mirrored model drops and saves. It must have run forward with gradients on."""
    call = calls.override_of(model)
    if calls.is_compiled(model):
        raise UsageError(f"There is nothing to report. {_COMPILED_MODEL}")
    if not isinstance(call, _Mirror):
        raise UsageError("This model is not mirrored. Call gradwire.mirror(model) first.")
    if call.largest is None:
        raise UsageError("There is nothing to report yet. Call the model once, with gradients on.")
    plain, chosen = call.largest.plain, call.largest.chosen
    return Report(
        level="off" if chosen.policy is None else "deep" if chosen.policy.reach else "cheap",
        kept_bytes=chosen.kept,
        plain_bytes=plain.kept,
        peak_bytes=chosen.peak,
        plain_peak_bytes=plain.peak,
        dropped=chosen.dropped,
    )


@dataclass(slots=True, eq=False)
class _CachedPolicy:
    """The policy for inputs of one shape, and the limits within which it stays valid."""

    #: None runs the model plainly.
    policy: Policy | None
    #: The inputs that it was made for.
    key: _Key
    #: It was not made for a pass with more autograd nodes than this.
    most_nodes: float
    passes_left: int = _LIFETIME


class _Mirror(calls.EagerCall):
    """Replaces a module's call. Unlike a pair of hooks, it can clean up after Ctrl-C."""

    def __init__(self, model: nn.Module, level: str, budget: int | None) -> None:
        # A cycle would keep the weights until the next garbage collection.
        self._model = weakref.ref(model)
        self._level, self._budget = level, budget
        self._cache: dict[_Key, _CachedPolicy] = {}
        self._has_warned = False
        self._release = _INLINED_CALLS.hold()
        self.largest: MirrorPlan | None = None

    def __del__(self) -> None:
        self._release()
        # `model.compile()` puts its own call in place of this one, and there is no hook for that.
        if (model := self._model()) is not None and calls.is_compiled(model):
            warnings.warn(_COMPILED_MODEL, stacklevel=3)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        compiling = torch.compiler.is_compiling()
        # DataParallel's replicas share this object with the model, as some shallow copies do.
        model = None if compiling else calls.called_module()
        if model is None and (model := self._model()) is None:
            raise UsageError("The model that was mirrored is gone. Mirror this copy of it.")
        call = calls.own_call(model)
        if compiling:
            _warn_of_compiling()
        if compiling or not torch.is_grad_enabled():
            return call(*args, **kwargs)
        key = _key(model, args, kwargs)
        cached = self._cache.get(key) or self._similar(key)
        if cached is not None and cached.passes_left > 0:
            cached.passes_left -= 1
            before = recording.nodes_made()
            if cached.policy is None or not recording.can_record():
                output = call(*args, **kwargs)
            else:
                recorder = Recorder(cached.policy, most_nodes=cached.most_nodes)
                output = recorder.run(call, args, kwargs)
            if recording.nodes_made() - before > cached.most_nodes:
                cached.passes_left = 0
            return output
        return (
            self._plan(key, call, args, kwargs) if recording.can_record() else call(*args, **kwargs)
        )

    def _plan(
        self, key: _Key, call: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        """Run a traced pass, and choose the policy for later ones."""
        trace, before = Trace(), recording.nodes_made()
        cheap = self._level == "cheap" and self._budget is None
        recorder = Recorder(planning.CHEAP if cheap else planning.DEEP, trace)
        output = recorder.run(call, args, kwargs)
        if trace.has_compiled_saves and not self._has_warned:
            self._has_warned = True
            warnings.warn(_COMPILED_PART, stacklevel=4)
        if self._budget is None:
            plan = planning.for_level(trace, self._level)
        else:
            plan = planning.for_budget(trace, self._budget)
        if self.largest is None or plan.plain.peak >= self.largest.plain.peak:
            self.largest = plan
        most_nodes = _LONGER * (recording.nodes_made() - before)
        self._remember(key, _CachedPolicy(plan.chosen.policy, key, most_nodes))
        return output

    def _similar(self, key: _Key) -> _CachedPolicy | None:
        """The policy of the smallest inputs that are at least as large in every dimension."""
        near = _NEAR if self._budget is None else _NEAR_WITH_BUDGET
        count = _elements(key)
        serving = [
            cached
            for cached in set(self._cache.values())
            if cached.passes_left > 0
            and _covers(cached.key, key)
            and (cached.policy is None or count >= near * _elements(cached.key))
        ]
        if not serving:
            return None
        self._remember(key, cached := min(serving, key=lambda each: _elements(each.key)))
        return cached

    def _remember(self, key: _Key, cached: _CachedPolicy) -> None:
        if len(self._cache) >= _MOST_PLANS:
            self._cache.pop(next(iter(self._cache)), None)
        self._cache[key] = cached


@recording.run_while_compiling
def _warn_of_compiling() -> None:
    if torch.is_grad_enabled() and not torch.compiler.is_exporting():
        _warn_once(_COMPILED_MODEL)


def _note_inlined(module: nn.Module) -> None:
    """The compiler traces the `forward` of such a module, and never calls its `_Mirror`."""
    if isinstance(calls.override_of(module), _Mirror):
        _warn_of_compiling()


_INLINED_CALLS = patches.Patch(lambda: patches.inlined_calls_watched(_note_inlined))


@cache
def _warn_once(message: str) -> None:
    """Python's own filter would not do, since the compiler resets it for each graph."""
    warnings.warn(message, stacklevel=1)


def _key(model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Key:
    if len(args) == 1 and not kwargs and type(only := args[0]) is Tensor and not only.is_nested:
        # A quick path for the usual call, since microseconds count in a tiny model.
        return (model.training, recording.any_autocast()), (only.shape,)
    facts: list[Any] = [model.training, recording.any_autocast()]
    shapes: list[torch.Size] = []
    _describe(args, facts, shapes)
    if kwargs:
        facts += kwargs
        _describe(kwargs.values(), facts, shapes)
    return tuple(facts), tuple(shapes)


def _describe(
    values: Iterable[Any], facts: list[Any], shapes: list[torch.Size], depth: int = 0
) -> None:
    for value in values:
        if isinstance(value, Tensor):
            shapes.append(torch.Size([value.numel()]) if value.is_nested else value.shape)
        elif isinstance(value, bool) or value is None:
            facts.append(value)
        elif isinstance(value, int):
            # It may be the length of a loop. It is rounded, so that passing the number of the
            # training step does not cause a new plan at every step.
            shapes.append(torch.Size([value.bit_length()]))
        elif depth == _DEEPEST:
            continue
        elif isinstance(value, list | tuple):
            _describe(value, facts, shapes, depth + 1)
        elif isinstance(value, Mapping):
            _describe(value.values(), facts, shapes, depth + 1)
        elif held := getattr(value, "__dict__", None):
            # A batch as an object, such as a dataclass.
            _describe([each for each in held.values() if isinstance(each, Tensor)], facts, shapes)


def _elements(key: _Key) -> int:
    return sum(map(math.prod, key[1]))


def _covers(large: _Key, small: _Key) -> bool:
    if large[0] != small[0] or list(map(len, large[1])) != list(map(len, small[1])):
        return False
    pairs = zip(large[1], small[1], strict=True)
    return all(a >= b for one, other in pairs for a, b in zip(one, other, strict=True))

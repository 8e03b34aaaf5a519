"""Guards on objects whose value is still on its way.

A guard tells its keeper before anything reads or writes the tensor. Hooks on modules would not
do: attention, tied heads, EMA copies and `state_dict()` all read weights without calling their
module. A guard has two parts. The tensor's class becomes a subclass, whose `__torch_function__`
sees Python's calls, `data_ptr()` and pickling. A trap in the dispatcher sees every operator, also
those that constructors, autograd, `torch.func` and TorchScript call from C++.

An optimizer with updates pending is guarded too, through its `state`.
"""

import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from enum import Enum, auto
from functools import cache
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from gradwire import compat
from gradwire.compat import dispatch, patches
from gradwire.errors import GradwireError
from gradwire.updater import PLAIN_CLASS, plain_class

#: Held to put a guard on or take it off, and to change a guarded value. Nobody waits under it.
lock = threading.RLock()
# The keeper lies on the guarded object, so that it lives exactly as long as it is needed.
_ENTRY = "_gradwire_guard"


class Use(Enum):
    #: It may be part of a training forward.
    TRAINING = auto()
    #: A copy, an evaluation or the like.
    OTHER = auto()
    #: The caller looks at the tensor's class, so the guard must come off.
    UNGUARDED = auto()


class Keeper(Protocol):
    def touched(self, use: Use) -> None:
        """Bring the tensor up to date."""


class Pending(Protocol):
    def settle(self, transfers: Iterable[Any], /) -> None: ...

    def settle_all(self) -> None: ...


#: By function: what gets a call before any waiting. It may return NotImplemented.
ANSWERS: dict[Any, Callable[..., Any]] = {}
_pending: "weakref.WeakSet[Pending]" = weakref.WeakSet()


def register(pending: Pending) -> None:
    """Name something that guards wait for, for the reads that no single keeper can answer."""
    _install()
    with lock:
        _pending.add(pending)


def can_protect(tensor: Tensor) -> bool:
    """Other subclasses have ways of their own, which a guard would replace."""
    return type(tensor) in _GUARDS and dispatch.can_trap(tensor)


def protect(tensor: Tensor, keeper: Keeper) -> Tensor:
    """Guard a tensor that is out of date, and return an alias through which to change it."""
    vars(tensor)[_ENTRY] = keeper, (plain := tensor.detach())
    # The class comes first, since some methods, such as `new_tensor`, fail on the trap alone.
    tensor.__class__ = _GUARDS[type(tensor)]
    dispatch.PENDING.set(tensor, plain)
    return plain


def watch(tensor: Tensor, keeper: Keeper) -> None:
    """Tell `keeper` of Python's uses of a tensor that is up to date."""
    vars(tensor)[_ENTRY] = keeper, None
    tensor.__class__ = _GUARDS[type(tensor)]


def release(tensor: Tensor, keeper: Keeper, *, watching: bool = False) -> bool:
    """Take off the guard of `keeper`, or go on `watching`. Returns whether it was still on."""
    with lock:
        entry = vars(tensor).get(_ENTRY)
        if entry is None or entry[0] is not keeper:
            return False
        if entry[1] is not None:
            dispatch.PENDING.clear(tensor, entry[1])
        if watching:
            vars(tensor)[_ENTRY] = keeper, None
            return True
        # The class goes last: if a signal cuts this short, the tensor's next use finishes it.
        vars(tensor).pop(_ENTRY, None)
        tensor.__class__ = _PLAIN.get(type(tensor), type(tensor))
        return True


def is_protected(tensor: Tensor) -> bool:
    return type(tensor) in _PLAIN


def is_guard(kind: type) -> bool:
    return kind in _PLAIN


def keeper_of(tensor: object) -> Keeper | None:
    entry = vars(tensor).get(_ENTRY) if type(tensor) in _PLAIN else None
    return None if entry is None else entry[0]


def unguarded_class(tensor: object) -> type:
    return _PLAIN.get(type(tensor), type(tensor))


def opened(value: Any) -> Any:
    """`value`, with its tensors up to date and plain. A gradient that stays watched is aliased."""
    if type(value) in (list, tuple):
        return type(value)(map(opened, value))
    for use in (_use_now(), Use.UNGUARDED) if type(value) in _PLAIN else ():
        touch(value, use)
    if type(value) not in _PLAIN:
        return value
    with compat.unguarded():
        return value.view_as(value) if value.requires_grad else Tensor.detach(value)


def touch(tensor: Any, use: Use = Use.UNGUARDED) -> None:
    if (entry := vars(tensor).get(_ENTRY)) is not None:
        entry[0].touched(use)
        return
    with lock:
        # A copy that another thread made while the guard went on also has no keeper.
        if _ENTRY not in vars(tensor) and type(tensor) in _PLAIN:
            tensor.__class__ = _PLAIN[type(tensor)]


def _properties(*names: str) -> Iterator[Callable[..., Any]]:
    return (getattr(Tensor, name).__get__ for name in names)


# These need no value.
FREE = frozenset(
    {
        *_properties("shape", "dtype", "device", "ndim", "layout", "itemsize", "nbytes"),
        *_properties("is_cuda", "is_cpu", "is_meta", "is_sparse", "is_leaf"),
        *_properties("requires_grad", "grad", "grad_fn"),
        *(getattr(Tensor, name).__set__ for name in ("grad", "requires_grad")),
        Tensor.grad.__delete__,  # type: ignore[union-attr]
        *(Tensor.size, Tensor.dim, Tensor.numel, Tensor.nelement, Tensor.ndimension, torch.numel),
        *(Tensor.stride, Tensor.element_size, Tensor.is_contiguous, Tensor.is_floating_point),
        *(Tensor.__len__, Tensor.requires_grad_),
    }
)
_COPYING = frozenset({Tensor.detach, *_properties("data")})


def _guarded_in(values: Any) -> Iterator[Any]:
    for value in values:
        if type(value) in _PLAIN:
            yield value
        elif isinstance(value, list | tuple | set):
            yield from _guarded_in(value)
        elif isinstance(value, dict):
            yield from _guarded_in(value.values())
        elif isinstance(value, slice):
            yield from _guarded_in((value.start, value.stop, value.step))


def _use_now() -> Use:
    return Use.TRAINING if torch.is_grad_enabled() or compat.in_autograd_function() else Use.OTHER


class _Guarded:
    __slots__ = ()

    @classmethod
    @compat.untraced
    def __torch_function__(
        cls, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in FREE:
            with compat.subclasses_off():
                return func(*args, **kwargs)
        answer = ANSWERS.get(func) if args else None
        if answer and (result := answer(func, *args, **kwargs)) is not NotImplemented:
            return result
        use = Use.OTHER if func in _COPYING else _use_now()
        guarded = list(_guarded_in((*args, *kwargs.values())))
        for tensor in guarded:
            touch(tensor, use)
        if any(kind is not Tensor and kind not in _PLAIN for kind in types):
            # Other subclasses among the arguments must still get their turn.
            for tensor in guarded:
                touch(tensor)
            args, kwargs = opened(args), {name: opened(each) for name, each in kwargs.items()}
        elif not guarded or any(map(is_protected, guarded)):
            with compat.subclasses_off():
                return func(*args, **kwargs)
        return func(*args, **kwargs)

    # The rest look at the class before they read the value, so the guard goes first.

    def _unguarded(self) -> Any:
        touch(self)
        return opened(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return self._unguarded().__deepcopy__(memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._unguarded().__reduce_ex__(protocol)

    def __repr__(self) -> str:
        return repr(self._unguarded())


class _GuardedTensor(_Guarded, Tensor):  # type: ignore[misc]
    pass


class _GuardedParameter(_Guarded, nn.Parameter):  # type: ignore[misc]
    def detach(self) -> Tensor:
        # `nn.Parameter(p)` insists that detaching a subclass keeps its class.
        if sys._getframe(1).f_code is nn.Parameter.__new__.__code__:
            return nn.Parameter(self._unguarded())
        return Tensor.detach(self)


_GUARDS: dict[type, type] = {Tensor: _GuardedTensor, nn.Parameter: _GuardedParameter}
_PLAIN = {guard: plain for plain, guard in _GUARDS.items()}


@contextmanager
def _torch_prepared() -> Iterator[None]:
    stand_in = torch.empty(0, device="cpu").as_subclass(_GuardedTensor)
    # Without the first, a rank that has read a gradient would clip with other kernels than others.
    with patches.foreach_for(list(_PLAIN)), patches.steady_overrides(_PLAIN, stand_in):
        yield


#: Hold it for as long as any guard may be on.
PATCH = patches.Patch(_torch_prepared)


def _on_trap(tensors: list[Tensor], *_: object) -> None:
    for tensor in tensors:
        if (entry := vars(tensor).get(_ENTRY)) is not None:
            entry[0].touched(_use_now())
            continue
        # An alias that was made outside the dispatcher, as by `.data` in C++, has no keeper.
        for pending in _all_pending():
            pending.settle_all()
        with lock:
            if _ENTRY not in vars(tensor):
                dispatch.PENDING.clear_alias(tensor)


def _all_pending() -> list[Pending]:
    with lock:
        return list(_pending)


def _before_fork() -> None:
    """A forked child has no threads to finish a transfer, or to give up the lock."""
    try:
        for pending in _all_pending():
            # What a failed link leaves pending stays guarded, and must not hold up the rest.
            with suppress(GradwireError):
                pending.settle_all()
    finally:
        lock.acquire()


@cache
def _install() -> None:
    """Neither can be undone, and neither does anything while no tensor is guarded."""
    dispatch.PENDING.handle_with(_on_trap)
    os.register_at_fork(
        before=_before_fork, after_in_parent=lock.release, after_in_child=lock.release
    )


@cache
def _optimizer_guard(plain: Any) -> type:
    def settled(optimizer: Any) -> Any:
        for pending in list(vars(optimizer).get(_ENTRY, {}).values()):
            pending.settle_all()
        return optimizer

    members = {
        "__module__": plain.__module__,
        PLAIN_CLASS: plain,
        "state": property(
            lambda self: vars(settled(self))["state"],
            lambda self, state: vars(settled(self)).update(state=state),
        ),
        "load_state_dict": lambda self, state: plain.load_state_dict(settled(self), state),
        "__reduce_ex__": lambda self, protocol: plain.__reduce_ex__(settled(self), protocol),
    }
    return type(plain.__name__, (plain,), members)


def protect_optimizer(optimizer: Optimizer, update: object, pending: Pending) -> None:
    """Settle `pending` before anything reads or replaces the state of `optimizer`."""
    vars(optimizer).setdefault(_ENTRY, {})[update] = pending
    optimizer.__class__ = _optimizer_guard(plain_class(optimizer))  # type: ignore[arg-type]


def release_optimizer(optimizer: Optimizer, update: object) -> None:
    """An update is through. An optimizer over several models may have others pending."""
    (updates := vars(optimizer).get(_ENTRY, {})).pop(update, None)
    if not updates:
        optimizer.__class__ = plain_class(optimizer)
        vars(optimizer).pop(_ENTRY, None)

"""Guards on objects whose value is still on its way.

While a tensor is guarded, its class is a subclass whose `__torch_function__` has the value
brought up to date before anything reads or writes it. Hooks on modules would not do: attention,
tied heads, EMA copies and `state_dict()` all read weights without calling their module. An
optimizer with updates pending is guarded the same way, through its `state`.
"""

import sys
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from gradwire import compat

# The keeper lies on the guarded object, so that it lives exactly as long as it is needed.
_KEEPER = "_gradwire_keeper"


class Keeper(Protocol):
    def touched(self, tensor: Tensor, *, copying: bool) -> None:
        """Bring `tensor` up to date. `copying` says that this is no use by the model."""

    def zero_later(self, tensor: Tensor) -> bool:
        """Undertake to zero `tensor` once it has served, or return False."""


def _properties(*names: str) -> Iterator[Callable[..., Any]]:
    return (getattr(Tensor, name).__get__ for name in names)


# These need no value. `is_complex` is missing on purpose: torch.distributed asks it before it
# hands a tensor to C++, where the guard cannot see.
_FREE = frozenset(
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


def _guarded_in(values: Any) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, _Guarded):
            yield value  # type: ignore[misc]
        elif isinstance(value, list | tuple | set):
            yield from _guarded_in(value)
        elif isinstance(value, dict):
            yield from _guarded_in(value.values())
        elif isinstance(value, slice):
            yield from _guarded_in((value.start, value.stop, value.step))


def _touch(tensor: Any, *, copying: bool) -> None:
    if (keeper := vars(tensor).get(_KEEPER)) is not None:
        keeper.touched(tensor, copying=copying)


def _zero_later(tensor: Any) -> bool:
    keeper = vars(tensor).get(_KEEPER)
    return keeper is not None and bool(keeper.zero_later(tensor))


class _Guarded:
    __slots__ = ()

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _FREE:
            with compat.subclasses_off():
                return func(*args, **kwargs)
        if func is Tensor.zero_ and _zero_later(args[0]):
            return args[0]
        if func is compat.zero_all and args:
            args = ([tensor for tensor in args[0] if not _zero_later(tensor)],)
            if not args[0]:
                return None
        guarded = list(_guarded_in((args, kwargs)))
        for tensor in guarded:
            _touch(tensor, copying=func in _COPYING)
        # Other subclasses among the arguments must still get their turn.
        watched = [tensor for tensor in guarded if isinstance(tensor, _Guarded)]
        if guarded and not watched:
            return func(*args, **kwargs)
        if not guarded:
            with compat.subclasses_off():
                return func(*args, **kwargs)
        keepers = [(tensor, release(tensor)) for tensor in watched]
        try:
            return func(*args, **kwargs)
        finally:
            for tensor, keeper in keepers:
                if keeper is not None:
                    protect(tensor, keeper)

    # The rest look at the class before they read the value, so the guard goes first.

    def _drop(self) -> Any:
        _touch(self, copying=True)
        release(self)  # type: ignore[arg-type]
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return self._drop().__deepcopy__(memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._drop().__reduce_ex__(protocol)

    def __repr__(self) -> str:
        return repr(self._drop())


class _GuardedTensor(_Guarded, Tensor):  # type: ignore[misc]
    pass


class _GuardedParameter(_Guarded, nn.Parameter):  # type: ignore[misc]
    def detach(self) -> Tensor:
        # `nn.Parameter(p)` insists that detaching a subclass keeps its class.
        if sys._getframe(1).f_code is nn.Parameter.__new__.__code__:
            return nn.Parameter(self._drop())
        return Tensor.detach(self)


_GUARDS: dict[type, type] = {Tensor: _GuardedTensor, nn.Parameter: _GuardedParameter}
_PLAIN = {guard: plain for plain, guard in _GUARDS.items()}
for _guard in _PLAIN:
    # Otherwise a rank that has read a gradient would clip with other kernels than the rest.
    compat.allow_foreach(_guard)


def can_protect(tensor: Tensor) -> bool:
    """Other subclasses have ways of their own, which a guard would replace."""
    return type(tensor) in _GUARDS or type(tensor) in _PLAIN


def protect(tensor: Tensor, keeper: Keeper) -> None:
    vars(tensor)[_KEEPER] = keeper
    tensor.__class__ = _GUARDS.get(type(tensor), type(tensor))


def release(tensor: Tensor) -> Keeper | None:
    """Take the guard off, if there is one, and return its keeper."""
    if type(tensor) in _PLAIN:
        tensor.__class__ = _PLAIN[type(tensor)]
    keeper: Keeper | None = vars(tensor).pop(_KEEPER, None)
    return keeper


def is_protected(tensor: Tensor) -> bool:
    return type(tensor) in _PLAIN


@cache
def _optimizer_guard(plain: Any) -> type:
    def settled(optimizer: Any) -> Any:
        if (settle := vars(optimizer).get(_KEEPER)) is not None:
            settle()
        release_optimizer(optimizer)
        return optimizer

    members = {
        "__module__": plain.__module__,
        "_gradwire_plain": plain,
        "state": property(
            lambda self: settled(self).state,
            lambda self, state: setattr(settled(self), "state", state),
        ),
        "load_state_dict": lambda self, state: settled(self).load_state_dict(state),
        "__reduce_ex__": lambda self, protocol: settled(self).__reduce_ex__(protocol),
    }
    return type(plain.__name__, (plain,), members)


def protect_optimizer(optimizer: Optimizer, settle: Callable[[], None]) -> None:
    """Call `settle` before anything reads or replaces the state of `optimizer`."""
    vars(optimizer)[_KEEPER] = settle
    optimizer.__class__ = _optimizer_guard(plain_class(optimizer))  # type: ignore[arg-type]


def release_optimizer(optimizer: Optimizer) -> None:
    optimizer.__class__ = plain_class(optimizer)
    vars(optimizer).pop(_KEEPER, None)


def plain_class(optimizer: Optimizer) -> type[Optimizer]:
    return getattr(type(optimizer), "_gradwire_plain", type(optimizer))

"""A trap in torch's dispatcher for single tensors.

A trapped tensor has one more dispatch key, which torch leaves free and which ranks above autograd
and `torch.func`. Every operator on the tensor then comes to a Python function first, whether it
was called from Python, from TorchScript or from C++. The tensor keeps its identity, its memory and
its place in autograd, since `tensor.data = alias` sets and clears the key.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import cache
from typing import Any

import torch
from torch import Tensor

from gradwire import compat

_C: Any = torch._C
_NAME = "TESTING_ONLY_GenericWrapper"
_KEY = _C._dispatch_key_parse(_NAME)
_KEYS = _C.DispatchKeySet(_KEY)
_NO_KEYS = _KEYS - _KEYS
_libraries: list[torch.library.Library] = []


def on_trap(handler: Callable[[list[Tensor]], None]) -> None:
    """Call `handler` with an operator's trapped arguments, before that runs. Only once.

    No other tensor reaches it. It stays for good, since an alias can inherit the key.
    """

    @compat.untraced
    def fallback(operator: Any, *args: Any, **kwargs: Any) -> Any:
        with compat.unguarded(), _C._ExcludeDispatchKeyGuard(_KEYS):
            trapped = list(_trapped_in((*args, *kwargs.values())))
        handler(trapped)
        with compat.unguarded(), _C._ExcludeDispatchKeyGuard(_KEYS):
            return operator(*args, **kwargs)

    if not _libraries:
        _libraries.append(torch.library.Library("_", "IMPL"))
        _libraries[0].fallback(fallback, _NAME)


def can_trap(tensor: Tensor) -> bool:
    """Whether `tensor` is an ordinary dense one, with no key beside those of its device."""
    return bool(_C._dispatch_keys(tensor) == _templates(tensor.device, tensor.dtype)[0])


def trap(tensor: Tensor, plain: Tensor) -> None:
    """Set the trap, given an alias of the tensor. Call it under `compat.plain_modes`."""
    with _C._ExcludeDispatchKeyGuard(_KEYS):
        tensor.data = _templates(plain.device, plain.dtype)[1].data.set_(plain)


def untrap(tensor: Tensor, plain: Tensor) -> None:
    """Clear the trap, given the alias with which it was set."""
    with _C._ForceDispatchKeyGuard(_NO_KEYS, _KEYS), compat.unguarded():
        tensor.data = plain


def untrap_alias(tensor: Tensor) -> None:
    """Clear the key of a tensor that inherited it, unless that wraps another, as functorch's do."""
    with compat.plain_modes(), _C._ExcludeDispatchKeyGuard(_KEYS):
        if _C._dispatch_keys(tensor).remove(_KEY) == _templates(tensor.device, tensor.dtype)[0]:
            plain: Any = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
            tensor.data = plain.set_(tensor)


def _trapped_in(values: Iterable[Any]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, list | tuple):
            yield from _trapped_in(value)
        elif isinstance(value, Tensor) and _C._dispatch_keys(value).has(_KEY):
            yield value


class _Keyed(Tensor):
    """Only a wrapper subclass can be made with a further key."""

    @classmethod
    def __torch_dispatch__(cls, *_: Any, **__: Any) -> Any:
        raise NotImplementedError


@cache
def _templates(device: torch.device, dtype: torch.dtype) -> tuple[Any, Any]:
    """The keys of an ordinary tensor, and an empty tensor that has the trap's key too."""
    with compat.plain_modes(), _C._ExcludeDispatchKeyGuard(_KEYS), _C._DisableTorchDispatch():
        keyed = torch.empty(0, dtype=dtype, device=device)
        ordinary = _C._dispatch_keys(keyed)
        keyed.data = Tensor._make_wrapper_subclass(
            _Keyed, (0,), dtype=dtype, device=device, _extra_dispatch_keys=_KEYS
        )
    return ordinary, keyed

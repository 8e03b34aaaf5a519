"""Traps in torch's dispatcher for single tensors.

A trapped tensor has one more dispatch key, which torch leaves free and which ranks above autograd
and `torch.func`. Every operator on the tensor then comes to a Python function first, whether it
was called from Python, from TorchScript or from C++. The tensor keeps its identity, its memory and
its place in autograd, since `tensor.data = alias` sets and clears the key. Views inherit the key.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from gradwire import compat

_C: Any = torch._C
Context = AbstractContextManager[object]

#: Gets the trapped arguments, the operator and its arguments. It may return a context to run in.
Handler = Callable[[list[Tensor], Any, tuple[Any, ...], dict[str, Any]], Context | None]


class Trap:
    """One that works `under_modes` takes a moment to set up, since each operator gets a kernel.

    torch cannot find a Python fallback under a dispatch mode, or beside a subclass that has one.
    """

    def __init__(self, name: str, *, under_modes: bool = False) -> None:
        self._under_modes = under_modes
        self._name, self._key = name, _C._dispatch_key_parse(name)
        self._keys = _C.DispatchKeySet(self._key)
        self._libraries: dict[str, torch.library.Library] = {}

    def handle_with(self, handler: Handler, outermost: Callable[[], Context] = nullcontext) -> None:
        """Call `handler` before each operator on a trapped tensor. Only the first call counts.

        No other tensor reaches it. It stays for good, since an alias can inherit the key.
        """

        @compat.untraced
        def fallback(operator: Any, *args: Any, **kwargs: Any) -> Any:
            with outermost():
                with compat.unguarded(), self.disarmed():
                    trapped = list(self.trapped_in((*args, *kwargs.values())))
                around = handler(trapped, operator, args, kwargs)
                with around or nullcontext(), compat.unguarded(), self.disarmed():
                    return operator(*args, **kwargs)

        @compat.untraced
        def kernel(name: str, /, *args: Any, **kwargs: Any) -> Any:
            return fallback(_operator(name), *args, **kwargs)

        if self._libraries:
            return
        self._library("_").fallback(fallback, self._name)
        for name in _C._dispatch_get_all_op_names() if self._under_modes else ():
            library: Any = self._library(name.partition("::")[0])
            library.m.impl(name, self._name, partial(kernel, name), False)

    def disarmed(self) -> Context:
        """A context in which this thread's operators pass the trap."""
        return _C._ExcludeDispatchKeyGuard(self._keys)  # type: ignore[no-any-return]

    def armed(self) -> Context:
        return _C._SetExcludeDispatchKeyGuard(self._key, False)  # type: ignore[no-any-return]

    def set(self, tensor: Tensor, plain: Tensor) -> None:
        """Trap a tensor, given an alias of it. Call it under `compat.plain_modes`."""
        with self.disarmed():
            tensor.data = _keyed(self, plain.device, plain.dtype).data.set_(plain)

    def clear(self, tensor: Tensor, plain: Tensor) -> None:
        """Clear the trap, given the alias with which it was set."""
        with _C._ForceDispatchKeyGuard(self._keys - self._keys, self._keys), compat.unguarded():
            tensor.data = plain

    def clear_alias(self, tensor: Tensor) -> None:
        """Clear an inherited key, unless the tensor wraps another, as functorch's do."""
        with compat.plain_modes(), self.disarmed():
            if _C._dispatch_keys(tensor).remove(self._key) == _keys(tensor.device, tensor.dtype):
                plain: Any = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
                tensor.data = plain.set_(tensor)

    def _library(self, namespace: str) -> torch.library.Library:
        if namespace not in self._libraries:
            self._libraries[namespace] = torch.library.Library(namespace, "IMPL")
        return self._libraries[namespace]

    def trapped_in(self, values: Iterable[Any]) -> Iterator[Tensor]:
        for value in values:
            if isinstance(value, list | tuple):
                yield from self.trapped_in(value)
            elif isinstance(value, Tensor) and _C._dispatch_keys(value).has(self._key):
                yield value


#: For values that are on their way, and for the weights that `shard="weights"` releases.
PENDING = Trap("TESTING_ONLY_GenericWrapper")
RELEASED = Trap("DeferredInit", under_modes=True)


@contextmanager
def all_guards_on() -> Iterator[None]:
    """For a user's code, such as a signal handler, that runs in the middle of gradwire's."""
    with _C._EnableTorchFunction(), PENDING.armed(), RELEASED.armed():
        yield


def can_trap(tensor: Tensor) -> bool:
    """Whether `tensor` is an ordinary dense one, with no key beside those of its device."""
    return bool(_C._dispatch_keys(tensor) == _keys(tensor.device, tensor.dtype))


class _Keyed(Tensor):
    """Only a wrapper subclass can be made with a further key."""

    @classmethod
    def __torch_dispatch__(cls, *_: Any, **__: Any) -> Any:
        raise NotImplementedError


@cache
def _operator(name: str) -> Any:
    namespace, _, rest = name.partition("::")
    packet, _, overload = rest.partition(".")
    return getattr(getattr(getattr(torch.ops, namespace), packet), overload or "default")


@cache
def _keys(device: torch.device, dtype: torch.dtype) -> Any:
    """Those of an ordinary tensor."""
    with compat.plain_modes(), _C._DisableTorchDispatch():
        return _C._dispatch_keys(torch.empty(0, dtype=dtype, device=device))


@cache
def _keyed(trap: Trap, device: torch.device, dtype: torch.dtype) -> Any:
    """An empty tensor that has the trap's key."""
    with compat.plain_modes(), trap.disarmed(), _C._DisableTorchDispatch():
        keyed = torch.empty(0, dtype=dtype, device=device)
        keyed.data = Tensor._make_wrapper_subclass(
            _Keyed, (0,), dtype=dtype, device=device, _extra_dispatch_keys=trap._keys
        )
    return keyed

"""Standing in for a module's call, by the slot that `Module.compile` fills.

torch leaves the slot out of copies, pickles and TorchScript. A hook on the module would end up in
all of those, and a global hook would reach every model in the process.
"""

import sys
import traceback
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn.modules import module as torch_module

from gradwire import compat

#: Gets a module that is about to run, and its arguments. It may return a function for the output.
Listener = Callable[[nn.Module, tuple[Any, ...]], Callable[[Any], None] | None]


class EagerCall:
    """The base of whatever gradwire puts in the slot."""

    def __reduce__(self) -> tuple[Any, ...]:
        # For modules that copy all their attributes, as recurrent layers do.
        return type(None), ()


def override_of(module: nn.Module) -> Any:
    """What runs in place of a module's own call, or None. A tap does not count."""
    call = vars(module).get("_compiled_call_impl")
    return None if isinstance(call, _Tap) else call


def override(module: nn.Module, call: Any) -> None:
    if call is None:
        vars(module).pop("_compiled_call_impl", None)
    else:
        vars(module)["_compiled_call_impl"] = call


def called_module() -> nn.Module | None:
    """The module whose override is running, when that override asks."""
    module = sys._getframe(2).f_locals.get("self")
    return module if isinstance(module, nn.Module) else None


def is_running() -> bool:
    """Whether this thread is inside the call of any module."""
    code = nn.Module._call_impl.__code__
    return any(frame.f_code is code for frame, _ in traceback.walk_stack(sys._getframe()))


def own_call(module: nn.Module) -> Callable[..., Any]:
    """A module's hooks and forward."""
    return module._call_impl


def has_forward_hooks(module: nn.Module) -> bool:
    """Whether a hook may change what the module's `forward` gets or gives."""
    own = module._forward_pre_hooks or module._forward_hooks
    return bool(own or torch_module._global_forward_pre_hooks or torch_module._global_forward_hooks)


def is_compiled_wrapper(module: nn.Module) -> bool:
    """Whether `torch.compile(module)` made `module`."""
    frames = sys.modules.get("torch._dynamo.eval_frame")
    return frames is not None and isinstance(module, frames.OptimizedModule)


def is_compiled(module: nn.Module) -> bool:
    """Whether `torch.compile(module)` made `module`, or `module.compile()` was called."""
    return is_compiled_wrapper(module) or not isinstance(override_of(module), EagerCall | None)


def tap(module: nn.Module, listener: Listener) -> None:
    """Tell `listener` of each call of `module`, unless something else has the slot."""
    if vars(module).get("_compiled_call_impl") is None:
        override(module, _Tap(module))
    if isinstance(call := vars(module).get("_compiled_call_impl"), _Tap):
        call.listeners += (listener,)


def untap(module: nn.Module, listener: Listener) -> None:
    if isinstance(call := vars(module).get("_compiled_call_impl"), _Tap):
        call.listeners = tuple(each for each in call.listeners if each != listener)
        if not call.listeners:
            override(module, None)


class _Tap(EagerCall):
    def __init__(self, module: nn.Module) -> None:
        self._module = weakref.ref(module)
        self.listeners: tuple[Listener, ...] = ()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        compiling = torch.compiler.is_compiling()
        # DataParallel's replicas share this object with the module, as some shallow copies do.
        module: Any = None if compiling else called_module()
        module = self._module() if module is None else module
        followers = [] if compiling else [listener(module, args) for listener in self.listeners]
        output = module._call_impl(*args, **kwargs)
        for follow in filter(None, followers):
            follow(output)
        return output


compat.untraced(_Tap.__call__, callees=False)
compat.untraced(called_module)

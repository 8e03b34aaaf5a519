"""Running code around every module's call and every backward pass in the process.

A global module hook would do for calls, but torch warns about one under `torch.compile`, and
compiled graphs check that there is none.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from gradwire import compat

#: Gets the function that it stands in for, and then that function's arguments.
Around = Callable[..., Any]


@contextmanager
def intercepted(around_call: Around, around_backward: Around) -> Iterator[None]:
    """Compiled graphs may check `nn.Module`'s code. So once there are any, only the calls of what
    `torch.compile(module)` returns are intercepted.
    """
    compiled = compat.compiler_is_used()
    cls = sys.modules["torch._dynamo.eval_frame"].OptimizedModule if compiled else nn.Module
    with (
        _replaced(cls, "_call_impl", around_call),
        _replaced(torch.autograd, "_engine_run_backward", around_backward),
    ):
        yield


@contextmanager
def _replaced(owner: Any, name: str, around: Around) -> Iterator[None]:
    original, inherited = getattr(owner, name), name not in vars(owner)

    def stand_in(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return original(*args, **kwargs)
        return around(original, *args, **kwargs)

    setattr(owner, name, compat.untraced(stand_in, callees=False))
    try:
        yield
    finally:
        if inherited:
            delattr(owner, name)
        else:
            setattr(owner, name, original)

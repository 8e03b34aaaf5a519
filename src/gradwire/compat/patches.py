"""Changes to torch. Each is made when something first needs it, and undone when nothing does."""

import functools
import sys
import threading
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.utils import _foreach_utils


class Patch:
    """The context that `install` gives, entered for its first holder and left after the last."""

    def __init__(self, install: Callable[[], AbstractContextManager[object]]) -> None:
        self._install, self._undo = install, ExitStack()
        self._lock, self._holders = threading.RLock(), 0

    def hold(self) -> Callable[[], None]:
        """Returns the function that ends this hold. Call it once, from any thread."""
        with self._lock:
            self._holders += 1
            if self._holders == 1:
                self._undo.enter_context(self._install())
        return self._release

    def _release(self) -> None:
        with self._lock:
            self._holders -= 1
            if not self._holders:
                self._undo.close()


@contextmanager
def foreach_for(classes: Sequence[type]) -> Iterator[None]:
    """Let torch's clipping and optimizers pick the same kernels for `classes` as for tensors."""
    modules: Any = _foreach_utils, sys.modules["torch.optim.optimizer"]
    with ExitStack() as undo:
        for module in modules:
            for cls in classes:
                module._foreach_supported_types.append(cls)
                undo.callback(module._foreach_supported_types.remove, cls)
        yield


def steady_overrides(classes: Container[type], stand_in: Tensor) -> AbstractContextManager[None]:
    """Let a tensor lose one of `classes` in the middle of a call such as `F.layer_norm`.

    Such a call looks for overrides three times, and fails if another thread or a signal handler
    removes one in between. The override of `stand_in` answers in its place.
    """

    def find(original: Any, arguments: Any, get_type_fn: Any = None) -> Any:
        found = original(arguments, get_type_fn)
        if get_type_fn is not None:
            return found
        if not found and not torch._C._is_torch_function_mode_enabled():
            return [stand_in]
        return [stand_in if type(each) in classes else each for each in found]

    return _wrapped(torch.overrides, "_get_overloaded_args", find)


@contextmanager
def compiler_watched(
    before_tracing: Callable[[], None], piece_bytes: Callable[[list[Tensor]], int | None]
) -> Iterator[None]:
    """Follow `torch.compile` and `torch.export`.

    `piece_bytes` gets the tensors that a graph reads, before that is compiled. If it gives a
    number, the graph is cut as for DDP, after every so many bytes of parameters.
    """
    from torch._dynamo.backends.distributed import DDPOptimizer
    from torch._dynamo.output_graph import OutputGraph
    from torch._dynamo.utils import get_optimize_ddp_mode

    def start(original: Any, graph: Any, *args: Any, **kwargs: Any) -> None:
        before_tracing()
        original(graph, *args, **kwargs)

    def compile(original: Any, graph: Any, module: Any, inputs: Any) -> Any:
        backend = graph.compiler_fn
        nbytes = None if graph.export else piece_bytes([*inputs, *module.parameters()])
        if nbytes is not None and get_optimize_ddp_mode() == "ddp_optimizer":
            graph.compiler_fn = DDPOptimizer(nbytes, backend).compile_fn
        try:
            return original(graph, module, inputs)
        finally:
            graph.compiler_fn = backend

    with (
        _wrapped(OutputGraph, "__init__", start),
        _wrapped(OutputGraph, "call_user_compiler", compile),
    ):
        yield


@contextmanager
def _wrapped(owner: object, name: str, around: Callable[..., Any]) -> Iterator[None]:
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return around(original, *args, **kwargs)

    setattr(owner, name, wrapper)
    try:
        yield
    finally:
        # Someone else's patch may lie on top by now, and then this one must stay.
        if getattr(owner, name) is wrapper:
            setattr(owner, name, original)

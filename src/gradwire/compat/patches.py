"""Changes to torch. Each is made when something first needs it, and undone when nothing does."""

import functools
import sys
import threading
import weakref
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, Protocol

import torch
from torch import Tensor
from torch._guards import TracingContext
from torch.autograd.function import BackwardCFunction, Function
from torch.autograd.graph import Node
from torch.utils import _foreach_utils

#: The node of the custom function that this thread is about to run. Dynamo can trace a wrapper
#: that refers to it as a global, but not one that holds it in a closure.
_latest = threading.local()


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


def state_dicts_watched(note: Callable[[Any, Tensor], None]) -> AbstractContextManager[None]:
    """Tell `note` of each parameter and buffer, and the alias that a `state_dict()` gets."""

    def save(original: Any, module: Any, destination: Any, prefix: str, keep_vars: bool) -> None:
        original(module, destination, prefix, keep_vars)
        if not (keep_vars or torch.compiler.is_compiling()):
            for name, param in (*module._parameters.items(), *module._buffers.items()):
                if type(alias := destination.get(prefix + name)) is Tensor:
                    note(param, alias)

    return _wrapped(torch.nn.Module, "_save_to_state_dict", save)


@contextmanager
def functions_watched(
    around: Callable[[Callable[[], Any], tuple[Any, ...], Node], Any],
) -> Iterator[None]:
    """Run the `forward` of each custom autograd function through `around`.

    It gets the call, its arguments, and the node that will run backward. `apply` cannot be
    wrapped, since scripts keep aliases of it, and in torch 2.16 it is written in C++. But it makes
    the node just before it looks up `forward`, so that is the moment to wrap that.
    """
    wrapped = weakref.WeakSet[Any]()

    def watched(forward: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(forward)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling() or (node := vars(_latest).pop("node", None)) is None:
                return forward(*args, **kwargs)
            return around(functools.partial(forward, *args, **kwargs), args, node)

        return wrapper

    def plain(forward: Any) -> Any:
        """The script may have set another `forward` by now, which must stay."""
        ours = getattr(forward, "__globals__", None) is globals()
        return forward.__wrapped__ if ours else forward

    def note(node: Any) -> None:
        kind = getattr(node, "_forward_cls", Function)
        owner: Any = next(each for each in kind.__mro__ if "forward" in vars(each))
        if owner not in wrapped:
            wrapped.add(owner)
            owner.forward = _rewrapped(vars(owner)["forward"], watched)
        _latest.node = node

    BackwardCFunction.__init__ = note  # type: ignore[assignment]
    try:
        yield
    finally:
        del BackwardCFunction.__init__
        for owner in list(wrapped):
            owner.forward = _rewrapped(vars(owner)["forward"], plain)


def _rewrapped(method: Any, change: Callable[[Any], Any]) -> Any:
    """A method of the same kind, static or not, around another function."""
    if isinstance(method, staticmethod | classmethod):
        return type(method)(change(method.__func__))
    return change(method)


class CompilerListener(Protocol):
    def tracing(self) -> AbstractContextManager[object]:
        """A context around each compilation, from tracing to the first check of its guards."""

    def is_guarded(self, tensor: Tensor) -> bool:
        """Whether the tensor may have one of gradwire's guards when the graph runs again."""

    def plain_class(self, tensor: object) -> type:
        """Its class, if it had no guard."""

    def piece_bytes(self, inputs: list[Tensor]) -> int | None:
        """After how many bytes of parameters to cut a graph that reads guarded `inputs`."""

    def open(self, tensors: Sequence[Any]) -> Sequence[Any]:
        """The inputs of a piece that is about to run, up to date and without guards."""


@contextmanager
def compiler_watched(listener: CompilerListener) -> Iterator[None]:
    """Follow `torch.compile` and `torch.export`.

    A graph that reads guarded tensors is cut as for DDP, and each piece opens its inputs first.
    Only such a graph accepts a tensor with a guard on. Any other is compiled again.
    """
    from torch._dynamo import convert_frame
    from torch._dynamo.backends.distributed import DDPOptimizer
    from torch._dynamo.guards import GuardBuilder
    from torch._dynamo.output_graph import OutputGraph
    from torch._dynamo.utils import get_optimize_ddp_mode

    def trace(original: Any, *args: Any, **kwargs: Any) -> Any:
        with listener.tracing():
            return original(*args, **kwargs)

    def compile(original: Any, graph: Any, module: Any, inputs: Any) -> Any:
        backend, tensors = graph.compiler_fn, [*inputs, *module.parameters()]
        if not graph.export and any(map(listener.is_guarded, tensors)):
            graph.compiler_fn, nbytes = _gated(backend, listener), listener.piece_bytes(tensors)
            if nbytes is not None and get_optimize_ddp_mode() == "ddp_optimizer":
                graph.compiler_fn = DDPOptimizer(nbytes, graph.compiler_fn, nbytes).compile_fn
        try:
            return original(graph, module, inputs)
        finally:
            graph.compiler_fn = backend

    def match(original: Any, builder: Any, guard: Any, value: Any = None) -> None:
        tensor = builder.get(guard)
        graph = builder.check_fn_manager.output_graph
        if graph.export or not (isinstance(tensor, Tensor) and listener.is_guarded(tensor)):
            return original(builder, guard, value)  # type: ignore[no-any-return]
        kind, form = type(tensor), _form(tensor)
        add = builder.get_guard_manager(guard).add_lambda_guard
        stack = [guard.user_stack] if "arg2" in add.__doc__ else []
        text = [f"{guard.name} is a {kind.__name__} of {form}"]
        add(lambda x: listener.plain_class(x) is kind and _form(x) == form, text, *stack)
        return None

    with (
        _wrapped(convert_frame, "_compile", trace),
        _wrapped(OutputGraph, "call_user_compiler", compile),
        _wrapped(GuardBuilder, "TENSOR_MATCH", match),
    ):
        yield


@contextmanager
def inlined_calls_watched(note: Callable[[Any], None]) -> Iterator[None]:
    """Tell `note` of each module whose call `torch.compile` inlines, ignoring any override.

    Importing the compiler takes a second, so it is patched only when it begins to trace.
    """
    undo, patched = ExitStack(), False

    def call(original: Any, variable: Any, *args: Any, **kwargs: Any) -> Any:
        note(variable.value)
        return original(variable, *args, **kwargs)

    def begin(original: Any, *args: Any, **kwargs: Any) -> Any:
        nonlocal patched
        if not patched and (variables := sys.modules.get("torch._dynamo.variables.nn_module")):
            patched, cls = True, variables.UnspecializedNNModuleVariable
            undo.enter_context(_wrapped(cls, "call_function", call))
        return original(*args, **kwargs)

    with undo, _wrapped(TracingContext, "__init__", begin):
        yield


def _gated(backend: Any, listener: CompilerListener) -> Callable[..., Any]:
    def compile(module: Any, inputs: Any, **options: Any) -> Callable[..., Any]:
        constants, compiled = list(module.parameters()), backend(module, inputs, **options)

        def run(*args: Any) -> Any:
            listener.open(constants)
            return compiled(*listener.open(args))

        return run

    compile.__name__ = getattr(backend, "__name__", "backend")
    return compile


def _form(tensor: Tensor) -> tuple[object, ...]:
    with torch._C.DisableTorchFunction():
        strides = tensor.stride() if tensor.layout is torch.strided else None
        return tensor.shape, strides, tensor.dtype, tensor.device, tensor.requires_grad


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

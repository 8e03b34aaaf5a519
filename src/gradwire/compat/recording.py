"""The private torch APIs of `gradwire.memory`, mostly to record a forward pass and replay it."""

import sys
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch._C import DispatchKey
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode

from gradwire import compat

_C: Any = torch._C

#: Each switches off one thing on this thread, as a context.
no_dispatch_modes = _C._DisableTorchDispatch
no_autocast = _C._DisableAutocast
no_autograd = _C._AutoDispatchBelowADInplaceOrView
#: Counts the autograd nodes that this thread has made.
nodes_made = _C._autograd._get_sequence_nr
any_autocast = _C._is_any_autocast_enabled


class RecordingMode(TorchDispatchMode):
    """A dispatch mode under which compiled parts of a model still run compiled.

    A subclass must mark its `__torch_dispatch__` with `compat.untraced`.
    """

    supports_higher_order_operators = True

    def pack(self, tensor: Tensor) -> Any:
        """The saved-tensor hook that is in use together with this mode."""
        raise NotImplementedError

    def can_skip(self, args: Sequence[Any]) -> bool:
        """Whether the mode and its hook need not see one call. See `unwatched`."""
        return False

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        # torch's own way imports the compiler, and slows every operator.
        return False


def can_record() -> bool:
    """False under a tracer, a `torch.func` transform, or someone else's saved-tensor hooks."""
    return bool(
        _C._autograd._saved_tensors_hooks_is_enabled()
        and _C._autograd._top_saved_tensors_default_hooks(True) is None
        and _C._functorch.peek_interpreter_stack() is None
        and _C._get_tracing_state() is None
        and forward_ad._current_level < 0
        and _C._get_dispatch_mode(_C._TorchDispatchModeKey.FAKE) is None
        and _C._get_dispatch_mode(_C._TorchDispatchModeKey.PROXY) is None
    )


@cache
def _ordinary_keys() -> frozenset[int]:
    def keys(device: str) -> int:
        found = _C.DispatchKeySet(DispatchKey.ADInplaceOrView)
        for prefix in ("", "Autograd", "Autocast"):
            found = found | _C.DispatchKeySet(getattr(DispatchKey, prefix + device))
        return int(found.raw_repr())

    return frozenset(map(keys, ("CPU", "CUDA")))


def is_ordinary(tensor: Tensor) -> bool:
    """Whether `tensor` is a CPU or CUDA tensor that its storage, dtype and strides describe."""
    return _C._dispatch_keys(tensor).raw_repr() in _ordinary_keys()


def storages_in(tensor: Tensor) -> list[UntypedStorage]:
    """The memory that a write to `tensor` may change."""
    if tensor.layout == torch.sparse_coo:
        parts = [tensor._values(), tensor._indices()]
    elif tensor.layout in (torch.sparse_csr, torch.sparse_csc, torch.sparse_bsr, torch.sparse_bsc):
        parts = [tensor.values()]
    else:
        parts = [tensor] if _C._has_storage(tensor) else []
    return [part.untyped_storage() for part in parts]


def is_in_use(storage: UntypedStorage) -> bool:
    """Whether any tensor lies in `storage`."""
    return bool(_C._storage_Use_Count(storage._cdata) > 1)


def is_weight(tensor: Tensor) -> bool:
    """Whether `tensor` is a leaf that gets a gradient, or a view of one."""
    base = tensor if tensor._base is None else tensor._base
    return base.is_leaf and base.requires_grad


@cache
def _nothing(device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return torch.empty(0, device=device)


def counter_of(tensor: Tensor) -> Tensor:
    """An empty tensor that shares the version counter of `tensor`, and none of its memory."""
    with no_dispatch_modes(), _C._SetExcludeDispatchKeyGuard(DispatchKey.ADInplaceOrView, False):
        counter = tensor.detach()
        counter.data = _nothing(tensor.device)
    return counter


def with_counter(tensor: Tensor, counter: Tensor) -> Tensor:
    """An alias of `tensor` that shares the version counter of `counter`."""
    with no_dispatch_modes():
        alias = counter.detach()
        alias.data = tensor
    return alias


_LAZY_KEYS = (
    _C.DispatchKeySet(DispatchKey.Conjugate)
    | _C.DispatchKeySet(DispatchKey.Negative)
    | _C.DispatchKeySet(DispatchKey.ZeroTensor)
)


def as_outside_a_mode(*, autocast: bool) -> Any:
    """A context in which a dispatch mode's kernel sees what it would see without the mode.

    torch switches off lazy conjugation and autocast there, though some kernels use them inside.
    """
    excluded = _C._dispatch_tls_local_exclude_set() - _LAZY_KEYS
    if autocast:
        with _C._RestorePythonTLSSnapshot():
            keys = (DispatchKey.AutocastCPU, DispatchKey.AutocastCUDA)
            active = [key for key in keys if not _C._dispatch_tls_is_dispatch_key_excluded(key)]
        for key in active:
            excluded = excluded.remove(key)
    return _C._ForceDispatchKeyGuard(_C._dispatch_tls_local_include_set(), excluded)


#: A key above autograd that torch leaves free. It is only set while `unwatched` is entered.
_SPARE_KEY = "TESTING_ONLY_GenericMode"


def unwatched(
    hidden: Mapping[Any, Callable[..., bool]], skippable: Iterable[Any]
) -> Callable[[], Any]:
    """A factory of contexts that hide calls of composite operators. Call it once in a process.

    Each operator in `hidden` comes with a test of its arguments, which picks the calls to hide from
    all dispatch modes. A call of a `skippable` operator is hidden from a `RecordingMode` and its
    hook if the mode agrees, and if no other mode or hook is active.
    """
    key = _C._dispatch_key_parse(_SPARE_KEY)

    def natively(operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        with no_dispatch_modes(), _C._SetExcludeDispatchKeyGuard(key, True):
            return operator(*args, **kwargs)

    @compat.untraced
    def hide(operator: Any, keys: Any, /, *args: Any, **kwargs: Any) -> Any:
        with compat.unguarded():
            tensors = (each for each in args if isinstance(each, Tensor))
            if all(map(is_ordinary, tensors)) and hidden[operator](*args, **kwargs):
                return natively(operator, args, kwargs)
            return operator.redispatch(keys.remove(key), *args, **kwargs)

    @compat.untraced
    def skip(operator: Any, keys: Any, /, *args: Any) -> Any:
        mode: Any = _C._get_dispatch_stack_at(0) if _C._len_torch_dispatch_stack() == 1 else None
        hooks = _C._autograd._top_saved_tensors_default_hooks(False)
        own_hook = isinstance(mode, RecordingMode) and hooks is not None and hooks[0] == mode.pack
        with compat.unguarded():
            if not (own_hook and mode.can_skip(args)):
                return operator.redispatch(keys.remove(key), *args)
            try:
                _C._autograd._pop_saved_tensors_default_hooks()
                return natively(operator, args, {})
            finally:
                _C._autograd._push_saved_tensors_default_hooks(*hooks)

    # A library's kernels last as long as it does, so the factory holds both.
    libraries = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    libraries[0].fallback(torch.library.fallthrough_kernel, _SPARE_KEY)
    # Operators such as torch.cond are dispatched in Python, which knows nothing of fallbacks.
    torch._ops._HIGHER_ORDER_OP_DEFAULT_FALLTHROUGH_DISPATCH_KEYS.append(key)
    for higher in torch._ops._higher_order_ops.values():
        higher.fallthrough(key)
    for kernel, operators in ((hide, hidden), (skip, skippable)):
        for operator in operators:
            libraries[1].impl(operator, partial(kernel, operator), _SPARE_KEY, with_keyset=True)
    return lambda _=libraries: _C._IncludeDispatchKeyGuard(key)  # type: ignore[misc]


def run_while_compiling(function: Callable[[], None]) -> Callable[[], None]:
    """Make `torch.compile` call `function` as it traces, and leave it out of the graph.

    This is `torch.compiler.assume_constant_result`, which would import the compiler.
    """
    vars(function)["_dynamo_marked_constant"] = True
    return function


def in_compiled_graph() -> bool:
    """Whether this thread is inside a graph for which the compiler has made the backward pass."""
    if (runtime := sys.modules.get("torch._functorch._aot_autograd.runtime_wrappers")) is None:
        return False
    frames = traceback.walk_stack(sys._getframe())
    return any(frame.f_globals is vars(runtime) for frame, _ in frames)


def has_autocast_rule(operator: Any, device: str) -> bool:
    name, key = operator.name(), f"Autocast{device.upper()}"
    return bool(
        _C._dispatch_has_kernel(name) and _C._dispatch_has_kernel_for_dispatch_key(name, key)
    )


def cpu_emulates(dtype: torch.dtype) -> bool:
    """Whether `dtype` has 16 bits, and this processor has no matmul kernels for it."""
    if (name := {torch.bfloat16: "bf16", torch.float16: "fp16"}.get(dtype)) is None:
        return False
    built = torch.backends.mkldnn.is_available()
    return not (built and getattr(torch.ops.mkldnn, f"_is_mkldnn_{name}_supported")())


def is_profiling() -> bool:
    """Whether this thread has a profiler."""
    return bool(_C._autograd._profiler_type() != _C._profiler.ActiveProfilerType.NONE)


@contextmanager
def cpu_allocations() -> Iterator[list[int]]:
    """Yields a list that, on exit, has the bytes of each allocation and release on this thread.

    Releases are negative. The legacy profiler has no process-wide state, unlike `torch.profiler`,
    so it can run while the program's own profiler is warming up or watching another thread.
    """
    profiler = _C._profiler
    config = profiler.ProfilerConfig(
        profiler.ProfilerState.CPU,
        False,  # shapes
        True,  # memory
        False,  # stacks
        False,  # flops
        False,  # modules
        profiler._ExperimentalConfig(),
    )
    changes: list[int] = []
    _C._autograd._enable_profiler_legacy(config)
    try:
        yield changes
    finally:
        for events in _C._autograd._disable_profiler_legacy():
            changes += (each.cpu_memory_usage() for each in events if each.kind() == "memory_alloc")


def runner(operator: Any) -> Callable[..., Any]:
    """The quickest way to call an operator."""
    return operator._op if isinstance(operator, torch._ops.OpOverload) else operator


def schema(operator: Any) -> Any:
    """An operator's signature, or None for one that takes functions, as `torch.cond` does."""
    return operator._schema if isinstance(operator, torch._ops.OpOverload) else None


def makes_plain_tensors() -> bool:
    """False in inference mode, and under a transform such as vmap."""
    return not torch.is_inference_mode_enabled() and _C._functorch.peek_interpreter_stack() is None


def backward_keeps_graph() -> bool | None:
    """`retain_graph` of the backward pass that is running, or None if there is none."""
    if compat.running_backward() is None:
        return None
    return bool(_C._autograd._get_current_graph_task_keep_graph())


def _precision(backend: str, kind: str) -> tuple[Callable[[], Any], Callable[[Any], Any]]:
    calls = _C._get_fp32_precision_getter, _C._set_fp32_precision_setter
    return partial(calls[0], backend, kind), partial(calls[1], backend, kind)


_SETTINGS: list[tuple[Callable[[], Any], Callable[[Any], Any]]] = [
    (torch.get_num_threads, torch.set_num_threads),
    (torch.get_default_dtype, torch.set_default_dtype),
    (_C._get_mkldnn_enabled, _C._set_mkldnn_enabled),
    (_C._get_nnpack_enabled, _C._set_nnpack_enabled),
    (_C._get_cudnn_enabled, _C._set_cudnn_enabled),
    (_C._get_cudnn_benchmark, _C._set_cudnn_benchmark),
    (_C._get_cudnn_deterministic, _C._set_cudnn_deterministic),
    *(_precision(backend, kind) for backend in ("mkldnn", "cuda") for kind in ("matmul", "conv")),
]


def settings(*, backends: bool) -> tuple[Any, ...]:
    """The global switches that decide rounding, with or without those that choose a library."""
    if not backends:
        return torch.get_num_threads(), torch.get_default_dtype()
    return tuple(read() for read, _ in _SETTINGS)


@contextmanager
def settings_as(wanted: tuple[Any, ...]) -> Iterator[None]:
    with ExitStack() as stack:
        for (read, write), value in zip(_SETTINGS, wanted, strict=False):
            if (now := read()) != value:
                write(value)
                stack.callback(write, now)
        yield

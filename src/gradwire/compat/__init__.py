"""Every private torch API that gradwire needs. The tests named `test_compat*` pin each of them.

This module has those for tensors, autograd and optimizers. `dispatch` traps single tensors,
`operators` names those that act on gradients, `calls` stands in for a module's call, `ddp` opens up
DDP's class, `patches` changes torch itself, `passes` wraps forward and backward, `recording` serves
`mirror`, and `recovery` an elastic job.
"""

import functools
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import _disable_current_modes

_Function = TypeVar("_Function", bound=Callable[..., Any])
_Tensor = TypeVar("_Tensor", bound=Tensor)
_NOTHING = nullcontext()
_OPTIMIZER_MODULE = sys.modules["torch.optim.optimizer"]
_HOOKED_STEP = torch.optim.Optimizer.profile_hook_step(print).__code__

#: Switches off `__torch_function__` on this thread, for subclasses and modes alike.
unguarded = torch._C.DisableTorchFunction
#: The same, for subclasses alone.
subclasses_off = torch._C.DisableTorchFunctionSubclass

#: `torch.compiler.disable`, without the second that importing the compiler takes.
uncompiled = torch._disable_dynamo

#: For a subclass that sees operators in the dispatcher alone.
NO_TORCH_FUNCTION: Any = torch._C._disabled_torch_function_impl

add_all = torch._foreach_add_
copy_all = torch._foreach_copy_
multiply_all = torch._foreach_mul_
zero_all = torch._foreach_zero_
#: Joins tensors of one dtype into a vector, and cuts such a vector into views like them.
join = torch._utils._flatten_dense_tensors
split_like = torch._utils._unflatten_dense_tensors


def untraced(function: _Function, *, callees: bool = True) -> _Function:
    """Keep `torch.compile` out of a function and its `callees`, at no cost to a call."""
    frames: Any = torch._C._dynamo.eval_frame
    skip, default = frames._FrameAction.SKIP, frames._FrameAction.DEFAULT
    strategy = frames._FrameExecStrategy(skip, skip if callees else default)
    frames.set_code_exec_strategy(function.__code__, strategy)
    return function


def norms(tensors: Sequence[Tensor], order: int, dtype: torch.dtype) -> Tensor:
    """The norms of real tensors on one device, as a vector.

    A GPU takes a few launches for all the tensors, if they are dense and have one dtype.
    """
    return torch.stack(torch._foreach_norm(list(tensors), order, dtype=dtype))


def aliases(tensor: Tensor) -> int:
    """How many other tensors or storages share the memory of `tensor`."""
    # The tensor itself and the storage's Python object hold one reference each.
    return torch._C._storage_Use_Count(tensor.untyped_storage()._cdata) - 2


def borrow(tensor: Tensor) -> Tensor:
    """The memory of a dense tensor as a vector. It and all its views count as one alias."""
    start = tensor.storage_offset() * tensor.itemsize
    storage = tensor.untyped_storage()[start : start + tensor.nbytes]
    return torch.empty(0, dtype=tensor.dtype, device=tensor.device).set_(storage)


def hollow(
    cls: type[_Tensor],
    shape: Sequence[int],
    stride: Sequence[int],
    dtype: torch.dtype,
    device: torch.device,
) -> _Tensor:
    """A tensor with no memory. Its class answers all operators, by `__torch_dispatch__`."""
    with torch.inference_mode(False):
        return Tensor._make_wrapper_subclass(cls, shape, stride, dtype=dtype, device=device)


def unwrapped(tensor: Tensor) -> Tensor:
    """The tensor inside any wrappers of `torch.func`, which have no memory of their own."""
    while torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    return tensor


def is_held(param: Tensor) -> bool:
    """Whether any C++ object holds `param`, such as an autograd node that DDP has hooked."""
    return int(param._use_count()) > 1  # type: ignore[attr-defined]


def holders(param: Tensor) -> int:
    """How many C++ objects hold `param`, as a TorchScript module or a live graph does."""
    # Its Python object and its autograd node, which gradwire keeps alive, hold one each.
    return int(param._use_count()) - 2  # type: ignore[attr-defined]


def traced(name: str) -> AbstractContextManager[object]:
    """A range named `gradwire.NAME` for the profiler, which costs nothing while that is off."""
    profiler = torch.autograd.profiler
    on = name and profiler._is_profiler_enabled
    return profiler.record_function(f"gradwire.{name}") if on else _NOTHING


def unprofiled(post: Callable[..., Any], *args: Any) -> Any:
    """Post a Gloo message unseen by the profiler, which crashes on one that outlasts it."""
    if not torch.autograd.profiler._is_profiler_enabled:
        return post(*args)
    torch.autograd._enable_record_function(False)
    try:
        return post(*args)
    finally:
        torch.autograd._enable_record_function(True)


def version(tensor: Tensor) -> int:
    """A counter that every in-place change of `tensor` advances."""
    return tensor._version


def in_autograd_function() -> bool:
    """Whether this is the `forward` of a custom Function, where gradients only look disabled."""
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


@contextmanager
def plain_modes() -> Iterator[None]:
    """Run as a top-level `no_grad` block would, whatever modes the caller is in."""
    unusual = (
        torch._C._functorch.peek_interpreter_stack() is not None
        or torch._C._len_torch_dispatch_stack()
        or torch.is_inference_mode_enabled()
        or torch._C._get_tracing_state() is not None
        or torch.compiler.is_compiling()
    )
    with unguarded(), _no_modes() if unusual else _NOTHING, torch._C._DisableAutocast():
        recording = torch.is_grad_enabled()
        try:
            torch._C._set_grad_enabled(False)
            yield
        finally:
            torch._C._set_grad_enabled(recording)


@contextmanager
def _no_modes() -> Iterator[None]:
    with ExitStack() as stack:
        if torch._C._functorch.peek_interpreter_stack() is not None:
            stack.enter_context(temporarily_clear_interpreter_stack())
        if torch._C._len_torch_dispatch_stack():
            stack.enter_context(_disable_current_modes())
        if torch.is_inference_mode_enabled():
            stack.enter_context(torch.inference_mode(False))
        if (trace := torch._C._get_tracing_state()) is not None:
            torch._C._set_tracing_state(None)  # type: ignore[attr-defined]
            stack.callback(torch._C._set_tracing_state, trace)  # type: ignore[attr-defined]
        if torch.compiler.is_compiling():
            # Optimizers take other paths while this is set.
            torch.compiler._is_compiling_flag = False
            stack.callback(setattr, torch.compiler, "_is_compiling_flag", True)
        yield


def after_this_backward(callback: Callable[[], None]) -> None:
    """Call `callback` when the innermost running backward ends; drop it if that one raises."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def running_node() -> torch.autograd.graph.Node | None:
    """The autograd node that this thread is inside, as a reentrant backward is."""
    return torch._C._current_autograd_node()


def running_backward() -> int | None:
    """A number for the backward pass that this thread is inside."""
    number = torch._C._current_graph_task_id()
    return number if number >= 0 else None


def will_run(node: torch.autograd.graph.Node) -> bool:
    """Whether the innermost backward pass, if this thread is in one, reaches `node`."""
    return running_backward() is not None and bool(torch._C._will_engine_execute_node(node))


def has_gradient_hooks(param: Tensor) -> bool:
    """Whether the user has a hook on `param` that may change its gradient."""
    return bool(param._backward_hooks or param._post_accumulate_grad_hooks)


def own_parameter(module: torch.nn.Module, name: str) -> Tensor | None:
    """A module's parameter, without running a parametrization that stands in its place."""
    return module._parameters.get(name)


def is_transformed(tensor: Tensor) -> bool:
    """Whether vmap, a tracer or a mode may make a call on `tensor` mean something else."""
    modes = torch.overrides._get_current_function_mode_stack()
    return bool(
        torch._C._functorch.is_functorch_wrapped_tensor(tensor)
        or torch._C._functorch.is_legacy_batchedtensor(tensor)
        or torch._C._get_tracing_state() is not None
        or any(not isinstance(mode, DeviceContext) for mode in modes)
    )


def has_step_hooks(optimizer: torch.optim.Optimizer) -> bool:
    """Whether anything but gradwire or a learning-rate scheduler watches `optimizer.step`."""
    patched = vars(optimizer).get("step")
    return bool(
        has_step_pre_hooks(optimizer)
        or _has_others(optimizer._optimizer_step_post_hooks)
        or _has_others(_OPTIMIZER_MODULE._global_optimizer_post_hooks)
        or (patched is not None and not _is_schedulers_wrapper(patched))
    )


def has_step_pre_hooks(optimizer: torch.optim.Optimizer) -> bool:
    hooks = optimizer._optimizer_step_pre_hooks, _OPTIMIZER_MODULE._global_optimizer_pre_hooks
    return any(map(_has_others, hooks))


def _has_others(hooks: dict[int, Any]) -> bool:
    return any(
        not getattr(each, "__module__", "").startswith("gradwire.") for each in hooks.values()
    )


def is_own_attribute(name: str) -> bool:
    """Whether an optimizer's attribute comes from its class, and not from torch or gradwire."""
    known = ("state", "param_groups", "defaults", "step", "_zero_grad_profile_name", "_opt_called")
    return name not in known and not name.startswith(("_optimizer_", "_warned_", "_gradwire"))


def steps_running(optimizer: torch.optim.Optimizer) -> int:
    """How many hooked `step` methods of `optimizer` this thread is in, as by `super().step()`."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    return sum(f.f_code is _HOOKED_STEP and f.f_locals["self"] is optimizer for f in frames)


def _is_schedulers_wrapper(step: Any) -> bool:
    # functools.wraps copies the scheduler's marker to other wrappers, so look at the code.
    code = getattr(step, "__code__", None)
    return code is not None and code.co_filename == torch.optim.lr_scheduler.__file__


def bare_step(cls: Any) -> Callable[[torch.optim.Optimizer], Any]:
    """The `step` of an optimizer class without the wrapper that runs hooks."""
    step: Any = cls.step
    return step.__wrapped__ if getattr(step, "hooked", False) else step  # type: ignore[no-any-return]


def mark_stepped(optimizer: torch.optim.Optimizer) -> None:
    """Tell a scheduler of `optimizer` that a step came before its own."""
    optimizer._opt_called = True  # type: ignore[attr-defined]


def break_graph(reason: str) -> None:
    """In code that `torch.compile` is tracing."""
    torch._dynamo.graph_break(reason)


def compiler_is_used() -> bool:
    """Whether `torch.compile` has compiled anything in this process."""
    frames = sys.modules.get("torch._dynamo.convert_frame")
    return frames is not None and frames.FRAME_COUNTER > 0


def base(tensor: Tensor) -> Tensor:
    """The tensor that `tensor` is a view of, or else itself."""
    return tensor if tensor._base is None else tensor._base


def recomputes(node: Any) -> bool:
    """Whether activation checkpointing runs part of a forward again for this autograd node."""
    if "Checkpoint" in node.name():
        return True
    for field in _saved_fields(type(node)):  # type: ignore[arg-type]
        try:
            saved = getattr(node, field)
        except RuntimeError:
            # An earlier backward has freed it.
            continue
        for each in saved if isinstance(saved, tuple) else (saved,):
            hook = getattr(each, "unpack_hook", None)
            if getattr(hook, "__module__", None) == "torch.utils.checkpoint":
                return True
    return False


@functools.cache
def _saved_fields(kind: type) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_raw_saved_")]


def parameter_table(module: torch.nn.Module) -> dict[str, Any]:
    """The live table of a module's own parameters, which takes any tensor."""
    return module._parameters


def buffer_holder(module: torch.nn.Module) -> torch.nn.Module | None:
    """A bare module that shares the live table of buffers of `module`, if that has any."""
    if not len(module._buffers.keys()):
        return None
    holder = torch.nn.Module()
    holder._buffers, holder.training = module._buffers, module.training
    return holder


def buffer_tables(model: torch.nn.Module) -> list[dict[str, Tensor | None]]:
    """The live table of buffers of each module that has any. It shows later assignments."""
    return [module._buffers for module in model.modules() if len(module._buffers.keys())]


def parameter_tables(model: torch.nn.Module) -> list[dict[str, Any]]:
    """The same for parameters."""
    return [module._parameters for module in model.modules() if len(module._parameters.keys())]


def gather_in_background(root: Any) -> None:
    """Let FSDP2's prefetches overlap computing without streams, which the CPU lacks."""
    root._set_unshard_async_op(True)


def collectives_launched() -> int:
    """How many collectives this rank has launched on the groups of `torch.distributed`."""
    count = 0
    for group in list(dist.distributed_c10d._world.pg_map):
        # Backends other than NCCL, Gloo and UCC keep no count.
        with suppress(RuntimeError):
            count += group._get_sequence_number_for_group()  # type: ignore[attr-defined]
    return count


def private_group(
    backend: str, device: torch.device, store: dist.Store, rank: int, size: int, timeout: float
) -> dist.ProcessGroup:
    """A "gloo" or "nccl" group that `torch.distributed` does not know of.

    `new_group` would need the ranks outside it, or equal counts of groups on those inside.
    """
    group = dist.ProcessGroup(store, rank, size)
    limit = timedelta(seconds=timeout)
    made: Any
    if backend == "nccl":
        options = dist.ProcessGroupNCCL.Options()
        options._timeout = limit
        made = dist.ProcessGroupNCCL(store, rank, size, options)
        kind = dist.ProcessGroup.BackendType.NCCL
    else:
        made = dist.ProcessGroupGloo(store, rank, size, limit)
        kind = dist.ProcessGroup.BackendType.GLOO
    group._set_default_backend(kind)
    for served in {device.type, "cpu"} if backend == "gloo" else {device.type}:
        group._register_backend(torch.device(served), kind, made)
    return group

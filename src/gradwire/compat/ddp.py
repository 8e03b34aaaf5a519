"""torch's DDP class, with a backend of gradwire's in place of its C++ reducer.

Everything else stays torch's own code: the arguments, the first broadcast, when a forward arms a
backward pass, when buffers travel, and `join()`.
"""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.nn.parallel import distributed

from gradwire import compat

TorchsClass = distributed.DistributedDataParallel
#: The hooks that only round gradients to 16 bits, with the compression that does the same.
_HOOKS = {default_hooks.fp16_compress_hook: "fp16", default_hooks.bf16_compress_hook: "bf16"}


class Backend(Protocol):
    def arm(self, factor: float) -> None:
        """Average the next backward pass, and multiply the averages by `factor`."""

    def join_round(self) -> None:
        """Take part in the other ranks' backward pass, with zeros."""

    def follow_first(self, buffers: Sequence[Tensor]) -> bool:
        """Make the buffers rank 0's, or return False to leave that to torch."""


class Pluggable(TorchsClass):
    """A subclass gives the backend, and may give up and use torch's reducer after all."""

    reducer: Any
    logger: Any

    def _open_backend(self, params: Sequence[Tensor]) -> Backend | None:
        """The backend for these trainable parameters, or None for torch's reducer."""
        raise NotImplementedError

    def _compress_to(self, compression: str) -> None:
        raise NotImplementedError

    def _give_up(self, reason: str) -> None:
        """Close the backend, and call `_use_torchs_reducer`."""
        raise NotImplementedError

    def _use_torchs_reducer(self) -> None:
        self.logger = None
        super()._ddp_init_helper(*self.reducer.arguments)
        if self.static_graph:
            self.reducer._set_static_graph()
            self.logger._set_static_graph()

    def _unserved_option(self) -> str | None:
        """Which of the arguments needs torch's own reducer, if any."""
        mesh = vars(self).get("device_mesh")
        found = {
            "mixed_precision is set": self.mixed_precision is not None,
            "delay_all_reduce_named_params is set": bool(self._delay_all_reduce_params),
            "dynamo's python_reducer is on": self._use_python_reducer,
            "the device mesh is part of a larger one": mesh and mesh._get_root_mesh() != mesh,
        }
        return next((reason for reason, holds in found.items() if holds), None)

    def register_comm_hook(self, state: object, hook: Callable[..., Any]) -> None:
        plain = state is None or state is self.process_group
        if is_served(self) and plain and hook is default_hooks.allreduce_hook:
            return
        if is_served(self) and plain and hook in _HOOKS:
            return self._compress_to(_HOOKS[hook])
        if is_served(self):
            self._give_up(f"it has the communication hook {getattr(hook, '__name__', hook)}")
        return super().register_comm_hook(state, hook)

    def _register_builtin_comm_hook(self, comm_hook_type: Any) -> None:
        if not is_served(self):
            super()._register_builtin_comm_hook(comm_hook_type)
        elif comm_hook_type == dist.BuiltinCommHookType.FP16_COMPRESS:
            self._compress_to("fp16")

    def _register_buffer_comm_hook(self, *args: Any, **kwargs: Any) -> None:
        if is_served(self):
            self._give_up("it has a hook for its buffers")
        super()._register_buffer_comm_hook(*args, **kwargs)

    def _update_process_group(self, new_process_group: Any) -> None:
        if is_served(self):
            self._give_up("its process group was replaced")
        super()._update_process_group(new_process_group)

    def _ddp_init_helper(self, *arguments: Any) -> None:
        if (backend := self._open_backend(arguments[0])) is None:
            super()._ddp_init_helper(*arguments)
        else:
            self.reducer, self.logger = _Reducer(backend, self.process_group, arguments), _Logger()

    def _run_ddp_forward(self, *inputs: Any, **kwargs: Any) -> Any:
        # torch's would have the compiler cut graphs at DDP's buckets, without gates.
        if isinstance(self.reducer, _Reducer):
            return self.module(*inputs, **kwargs)
        return super()._run_ddp_forward(*inputs, **kwargs)

    # The compiler follows DDP's forward into this call, and would warn of what it cannot trace.
    @compat.uncompiled
    def _distributed_broadcast_coalesced(
        self, tensors: Any, buffer_size: int, authoritative_rank: int = 0
    ) -> None:
        ours = is_served(self) and not (authoritative_rank or self._join_config.enable)
        if not (ours and self.reducer.backend.follow_first(tensors)):
            super()._distributed_broadcast_coalesced(tensors, buffer_size, authoritative_rank)

    def _match_unused_params_allreduce(self) -> None:
        if not is_served(self):
            super()._match_unused_params_allreduce()

    def _get_ddp_logging_data(self) -> Any:
        return {} if is_served(self) else super()._get_ddp_logging_data()


def is_served(module: object) -> bool:
    """Whether `module` is a DDP wrapper that has no reducer of torch's."""
    return isinstance(module, Pluggable) and not isinstance(
        vars(module).get("reducer"), dist.Reducer
    )


def group_timeout(group: dist.ProcessGroup, device: torch.device) -> float:
    """The seconds for which the script has asked its collectives to wait."""
    try:
        backend: Any = group._get_backend(device)
        return float(backend.options._timeout.total_seconds())
    except (AttributeError, RuntimeError):
        # Only Gloo and NCCL say.
        return dist.constants.default_pg_timeout.total_seconds()


def _nothing(*_: object) -> None:
    """A call that only tunes or times torch's reducer."""


class _Reducer:
    """What DDP's Python code, and frameworks that copy it, call on its reducer."""

    def __init__(self, backend: Backend, group: dist.ProcessGroup, arguments: Any) -> None:
        self.backend, self._size, self.arguments = backend, group.size(), arguments
        self._active: Any = None
        self._divides_by_all = True

    prepare_for_forward = _rebuild_buckets = _push_all_rebuilt_params = _nothing
    _set_static_graph = _delay_all_reduce = _check_reducer_finalized = _nothing
    _set_ddp_runtime_logging_sample_rate = _nothing

    def _set_forward_pass_work_handle(self, work: Any, divide_by_initial_size: bool) -> None:
        self._active, self._divides_by_all = work, divide_by_initial_size

    def prepare_for_backward(self, outputs: object) -> None:
        work, self._active, factor = self._active, None, 1.0
        if work is not None and not self._divides_by_all:
            work.wait()
            factor = self._size / float(work.result()[0])
        self.backend.arm(factor)

    def _get_zeros_like_grad_buckets(self) -> list[object]:
        self.backend.join_round()
        return []


class _Logger:
    def __getattr__(self, name: str) -> Callable[..., None]:
        if name.startswith("__"):
            raise AttributeError(name)
        return _nothing


# DDP's forward runs under `torch.compile(wrapper)`, and only the module's own code is to be traced.
compat.untraced(Pluggable._run_ddp_forward, callees=False)
for _function in (
    *(_nothing, _Logger.__getattr__, _Reducer.prepare_for_backward),
    _Reducer._set_forward_pass_work_handle,
):
    compat.untraced(_function)

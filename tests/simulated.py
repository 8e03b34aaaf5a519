"""A simulated GPU, as torch's device "sim". It proves the order of work, and never speed.

Its tensors lie in host memory, and mixing them with the host's is an error, as under CUDA. An
operator is only enqueued. Each stream has a thread that runs its queue late, after random pauses,
so streams overtake each other. New memory holds NaN, and so does memory that has been freed. The
device counts launches, bytes held, and the calls for which CUDA would make the host wait.

`torch.sim` has the streams and events of `torch.cuda`, so gradwire runs the same code on both.
"""

import functools
import threading
import time
import traceback
import warnings
import weakref
from collections import Counter

import simulated_streams
import torch
import torch.distributed as dist
from simulated_streams import current_stream, note_wait
from torch import Tensor
from torch.utils import _pytree as pytree
from torch.utils import backend_registration

from gradwire import compat, devices
from gradwire.ddp import wrapper
from gradwire.engine.reducer import Reducer

aten = torch.ops.aten
_CPU_KERNEL = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_over = torch._C._construct_storage_from_data_pointer

#: The name of each operator that was enqueued.
launches = Counter()
#: By address: the memory that is in use on the device, and pinned memory.
_blocks, _pinned = {}, weakref.WeakValueDictionary()
_twins, _libraries, _aborted = {}, [], weakref.WeakKeyDictionary()


def bytes_held(since):
    """Of the memory that was taken after a time of `time.monotonic`."""
    return sum(len(block.bytes) for block in _blocks.copy().values() if block.taken >= since)


class _Block:
    """Like CUDA's allocator, it reuses freed memory in the order of the stream that took it."""

    def __init__(self, nbytes):
        self.memory = torch.full((max(1, nbytes),), 255, dtype=torch.uint8, device="cpu")
        self.bytes, self.stream, self.shared = self.memory.numpy(), current_stream(), False
        _blocks[self.memory.data_ptr()], self.taken = self, time.monotonic()

    def free(self, address):
        del _blocks[address]
        if not self.shared:
            self.stream.put(functools.partial(self.bytes.fill, 255))


def _storage(nbytes):
    block = _Block(nbytes)
    storage = _over(address := block.memory.data_ptr(), torch.device("sim", 0), nbytes)
    weakref.finalize(storage, block.free, address).atexit = False
    return storage


def _block_of(storage):
    address = storage.data_ptr()
    if (block := _blocks.get(address)) is None and storage.nbytes():
        blocks = _blocks.copy().items()
        block = next(each for at, each in blocks if at <= address < at + len(each.bytes))
    return block


def _empty_strided(size, stride, dtype=None, **_):
    dtype = dtype or torch.get_default_dtype()
    count = (
        0 if 0 in size else 1 + sum((n - 1) * step for n, step in zip(size, stride, strict=True))
    )
    tensor = torch._C._acc.create_empty_tensor((0,), dtype)
    storage = _storage(count * dtype.itemsize)
    aten.set_.source_Storage_storage_offset.redispatch(
        _CPU_KERNEL, tensor, storage, 0, size, stride
    )
    return tensor


def _empty(size, dtype=None, memory_format=None, **_):
    stride = torch.empty(size, device="meta", memory_format=memory_format).stride()
    return _empty_strided(size, stride, dtype)


def _resize(tensor, size, memory_format=None):
    if torch.Size(size).numel() > tensor.numel():
        return tensor.set_(_empty(size, tensor.dtype, memory_format))
    return aten.resize_.default.redispatch(_CPU_KERNEL, tensor, size, memory_format=memory_format)


def _is_ours(value):
    return isinstance(value, Tensor) and value.device.type == "sim"


def _on_host(value):
    """The same memory as a CPU tensor, which keeps it from the system but not from reuse."""
    if not _is_ours(value):
        return torch.device("cpu") if isinstance(value, torch.device) else value
    theirs = value.untyped_storage()
    storage = _over(theirs.data_ptr(), torch.device("cpu"), theirs.nbytes())
    storage.block = _block_of(theirs)
    alias = torch.empty(0, dtype=value.dtype, device="cpu")
    alias.set_(storage, value.storage_offset(), value.shape, value.stride())
    return alias.conj() if value.is_conj() else alias


def _is_pinned(tensor):
    return tensor.untyped_storage().data_ptr() in _pinned


def _empty_pinned(shape, dtype):
    tensor = torch.empty(shape, dtype=dtype, device="cpu")
    tensor.untyped_storage().fill_(255)
    _pinned[tensor.data_ptr()] = tensor.untyped_storage()
    return tensor


def _copy(source, target, non_blocking=False):
    launches["copy"] += 1
    aliases = (_on_host(each) if _is_ours(each) else each.data for each in (target, source))
    current_stream().put(functools.partial(Tensor.copy_, *aliases))
    host = [each for each in (source, target) if not _is_ours(each)]
    if host and source.numel() and not (non_blocking and _is_pinned(host[0])):
        note_wait()
        current_stream().flush()
    return target


def _record_stream(tensor, _):
    if block := _block_of(tensor.untyped_storage()):
        block.shared = True


def _captured(operator, value):
    if isinstance(value, Tensor) and not _is_ours(value):
        if value.ndim and "index" not in operator.name():
            raise RuntimeError(f"{operator}: expected all tensors on sim, but one is on the CPU.")
        if value.ndim:
            note_wait()
        return value.clone()
    return _on_host(value)


def _on_meta(value):
    if isinstance(value, Tensor):
        return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="meta")
    return torch.device("meta") if isinstance(value, torch.device) else value


def _results_like(operator, args, kwargs):
    """Results in the right forms, or None if those depend on the values."""
    if torch.Tag.data_dependent_output in operator.tags:
        return None
    args, kwargs = pytree.tree_map(_on_meta, (args, kwargs))
    try:
        return [operator(*args, **kwargs)]
    except (NotImplementedError, RuntimeError):
        return None


def _wrapped(argument, value):
    """torch hands over a number where the caller gave one in place of a tensor."""
    bare = isinstance(value, int) and isinstance(argument.type, torch.TensorType)
    return torch.tensor(value, device="cpu") if bare else value


def _launch(operator, *args, **kwargs):
    schema, queue = operator._schema, current_stream()
    if any(each.alias_info and not each.alias_info.is_write for each in schema.returns):
        return operator.redispatch(_CPU_KERNEL, *args, **kwargs)
    launches[schema.name] += 1
    args = tuple(map(_wrapped, schema.arguments, args))
    if schema.returns and all(each.alias_info for each in schema.returns):
        given = dict(zip((each.name for each in schema.arguments), args, strict=False)) | kwargs
        written = [given[each.name] for each in schema.arguments if each.alias_info]
        written = written[-len(schema.returns) :]
    else:
        written = []
    if any(not each.numel() for each in pytree.tree_leaves(written)) and kwargs:
        forms = _results_like(operator, args, kwargs)
        for each, form in zip(written, pytree.tree_leaves(forms), strict=True):
            each.resize_(form.shape)
    host = pytree.tree_map(functools.partial(_captured, operator), (args, kwargs))
    run = functools.partial(operator, *host[0], **host[1])
    # Random numbers are drawn now, from the host's generator.
    eager = torch.Tag.nondeterministic_seeded in operator.tags
    if written or not schema.returns:
        queue.put(run)
        if eager:
            queue.flush()
        return (written[0] if len(written) == 1 else tuple(written)) if written else None
    if eager or (forms := _results_like(operator, args, kwargs)) is None:
        if {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & {*operator.tags}:
            note_wait()
        queue.flush()
        forms = [values := run()]
        run = lambda: values  # noqa: E731
    results = pytree.tree_map_only(
        Tensor, lambda form: _empty_strided(form.shape, form.stride(), form.dtype), forms[0]
    )
    queue.put(functools.partial(_deliver, run, pytree.tree_map(_on_host, results)))
    return results


def _deliver(run, results):
    for result, value in zip(*map(pytree.tree_leaves, (results, run())), strict=True):
        if isinstance(result, Tensor) and value is not None and value.numel():
            result.copy_(value)


def _place_of_group(operator):
    return [each.name for each in operator._schema.arguments].index("process_group")


def _collective(operator, *args, **kwargs):
    """Gloo runs it in its turn on the stream, which is how NCCL's look after `wait()`."""
    launches[operator._schema.name] += 1
    group = dist.ProcessGroup.unbox(args[at := _place_of_group(operator)])
    args = (*args[:at], _twins.get(group, group).boxed(), *args[at + 1 :])
    host = pytree.tree_map(_on_host, (args, kwargs))
    aborted = _aborted.setdefault(group, threading.Event())

    def run():
        try:
            work = pytree.tree_leaves(operator(*host[0], **host[1]))[-1]
            dist.Work.unbox(work).wait()
        except RuntimeError:
            traceback.print_exc()
            aborted.wait()  # NCCL's kernel spins for as long as a peer is missing.

    current_stream().put(run)
    future = torch.futures.Future()
    future.set_result(args[0])
    done = torch._C._distributed_c10d._create_work_from_future(future).boxed()
    return done if len(operator._schema.returns) == 1 else (args[0], done)


_COLLECTIVES = ("allreduce_", "broadcast_", "reduce_", "allgather_", "alltoall_base_")
_COLLECTIVES += ("_allgather_base_", "_reduce_scatter_base_", "barrier")
#: Operators that have kernels of their own on a GPU, and that torch would otherwise take apart.
_WHOLE = "convolution convolution_backward native_layer_norm native_group_norm stack"


def _plain(kernel):
    def call(*args, **kwargs):
        with compat.plain_modes(), torch._C._AutoDispatchBelowADInplaceOrView():
            return kernel(*args, **kwargs)

    return compat.untraced(call)


def raise_after_backward():
    """Hold back gradwire's errors until backward returns.

    torch ends the process if an error passes the hooks of a device that is written in Python.
    """
    errors, backward = [], Tensor.backward

    def holding(method):
        def held(*args):
            try:
                return None if errors else method(*args)
            except Exception as error:
                return errors.append(error)

        return held

    def raising(*args, **kwargs):
        backward(*args, **kwargs)
        if errors:
            raise errors.pop()

    for name in ("before_backward", "before_gradient", "after_gradient", "after_backward"):
        setattr(Reducer, name, holding(getattr(Reducer, name)))
    Tensor.backward = raising


def serve(group):
    """Let a Gloo group take the device's tensors, on a communicator of their own. Collective."""
    install()
    if group not in _twins:
        cpu, store = torch.device("cpu"), dist.PrefixStore("sim", group.get_group_store())
        group._register_backend(
            torch.device("sim"), group.BackendType.GLOO, group._get_backend(cpu)
        )
        _twins[group] = compat.private_group("gloo", cpu, store, group.rank(), group.size(), 60)


@functools.cache
def install():
    """Give this process the device, for good. It must not have run a backward pass yet."""
    module = backend_registration._DummyBackendModule()
    for name in ("Event", "Stream", "current_stream", "stream", "synchronize"):
        setattr(module, name, getattr(simulated_streams, name))
    module.get_amp_supported_dtype = lambda: [torch.float16, torch.bfloat16]
    backend_registration._setup_privateuseone_for_python_backend("sim", module)
    _libraries[:] = every, ops, c10d = [
        torch.library.Library(n, "IMPL") for n in ("_", "aten", "c10d")
    ]
    every.fallback(_plain(_launch), "PrivateUse1")
    every.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    kernels = {"empty.memory_format": _empty, "empty_strided": _empty_strided, "resize_": _resize}
    kernels |= {"_copy_from": _copy, "_has_compatible_shallow_copy_type": lambda *_: True}
    for name in ("", ".source_Storage", ".source_Tensor", ".source_Storage_storage_offset"):
        kernels[f"set_{name}"] = functools.partial(
            getattr(aten.set_, name[1:] or "default").redispatch, _CPU_KERNEL
        )
    for name in torch._C._dispatch_get_all_op_names():
        short = name.removeprefix("aten::")
        if (short.startswith("_foreach_") and not short.endswith("out")) or short in _WHOLE.split():
            packet, _, overload = short.partition(".")
            kernels[short] = functools.partial(
                _launch, getattr(getattr(aten, packet), overload or "default")
            )
    for name, kernel in kernels.items():
        ops.impl(name, _plain(kernel), "PrivateUse1")
    ops.impl("_copy_from", torch.library.fallthrough_kernel, "Conjugate")
    for name in _COLLECTIVES:
        kernel = functools.partial(_collective, getattr(torch.ops.c10d, name).default)
        with warnings.catch_warnings(action="ignore"):
            c10d.impl(name, _plain(kernel), "PrivateUse1", allow_override=True)
    dist.ProcessGroup.abort = lambda group: _aborted.setdefault(group, threading.Event()).set()
    wrapper.DEVICE_TYPES.add("sim")
    Tensor.record_stream = _record_stream
    devices.empty_pinned = _empty_pinned

"""The memory that a kernel holds while it runs, beside its arguments and results.

For a CPU's convolutions and low-precision matmuls it is measured, because shapes do not determine
it. oneDNN picks a kernel by the processor's instruction set. That kernel may pad the channels to
the width of a vector register, copy its arguments several times, and give each thread a buffer.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradwire import compat
from gradwire.compat import recording
from gradwire.memory.operators import OpGroup, OpRule, tensors_in

_MOST_REMEMBERED = 4096


class Scratch(NamedTuple):
    """The bytes of scratch space that an operator takes in forward and in backward."""

    forward: int = 0
    backward: int = 0


_measured: dict[tuple[Any, ...], Scratch] = {}


def scratch_of(rule: OpRule, run: Callable[..., Any], args: Sequence[Any], result: Any) -> Scratch:
    """The scratch space of `run(*args)`, which has just returned `result`."""
    if rule.group is not OpGroup.PRODUCT or not all(map(recording.is_ordinary, tensors_in(args))):
        return Scratch()
    if rule.name == "mkldnn_rnn_layer":
        # Its arguments in the library's layout, and the four gates.
        nbytes = sum(each.nbytes for each in tensors_in(args)) + 5 * result[0].nbytes
        # Backward also has the gradients of both weights in that layout.
        return Scratch(nbytes, nbytes + args[1].nbytes + args[2].nbytes)
    convolution = rule.name == "convolution"
    if result.is_cpu and (convolution or _has_low_precision(result)):
        gradients = _convolution_gradients if convolution else _matmul_gradients
        # A kernel that has no backward on this processor must still run forward.
        with suppress(RuntimeError):
            return _measure_once(rule, run, gradients, args, result)
    nbytes = args[0].nbytes + args[1].nbytes + result.nbytes if convolution else 0
    return Scratch(nbytes, nbytes)


def _has_low_precision(result: Tensor) -> bool:
    """Whether a matmul may round below float32. Other matmuls go to BLAS, and take no scratch."""
    backend: Any = torch.backends.mkldnn
    lowered = backend.matmul.fp32_precision not in ("none", "ieee")
    return result.dtype in (torch.bfloat16, torch.float16) or lowered


def _convolution_gradients(args: Sequence[Any], wanted: list[bool], gradient: Tensor) -> Any:
    source, weight, bias, *options = args
    shape = None if bias is None else bias.shape
    return torch.ops.aten.convolution_backward(gradient, source, weight, shape, *options, wanted)


def _matmul_gradients(args: Sequence[Any], wanted: list[bool], gradient: Tensor) -> Any:
    def product(one: Tensor, other: Tensor, like: Tensor) -> Tensor:
        # Autograd gives a transposed matrix a transposed gradient.
        return (other.mT @ one.mT).mT if like.dim() == 2 and like.stride(0) == 1 else one @ other

    left, right = args[-2:]
    return (
        product(left.mT, gradient, right) if wanted[-1] else None,
        product(gradient, right.mT, left) if wanted[-2] else None,
    )


def _measure_once(
    rule: OpRule,
    run: Callable[..., Any],
    gradients: Callable[[Sequence[Any], list[bool], Tensor], Any],
    args: Sequence[Any],
    result: Tensor,
) -> Scratch:
    learning = torch.is_grad_enabled()
    wanted = [learning and isinstance(each, Tensor) and each.requires_grad for each in args[:3]]
    key = (rule.name, *map(_describe, args), *wanted, recording.settings(backends=True))
    if (scratch := _measured.get(key)) is None:
        forward = _measure(lambda: [run(*args)])
        # The result has the shape and layout of its own gradient, and takes no further memory.
        backward = _measure(lambda: gradients(args, wanted, result)) if any(wanted) else 0
        if len(_measured) >= _MOST_REMEMBERED:
            _measured.clear()
        scratch = _measured[key] = Scratch(forward, backward)
    return scratch


def _describe(argument: Any) -> Any:
    if isinstance(argument, Tensor):
        return argument.dtype, argument.shape, argument.stride()
    return tuple(argument) if isinstance(argument, list) else argument


def _measure(kernel: Callable[[], Sequence[Tensor | None]]) -> int:
    """The peak of what `kernel` allocates, less its results."""

    def run() -> int:
        # A new thread takes over torch's number of threads when it first asks for it.
        torch.get_num_threads()
        with (
            torch.no_grad(),
            recording.no_dispatch_modes(),
            compat.unguarded(),
            recording.cpu_allocations() as changes,
        ):
            returned = sum(each.nbytes for each in tensors_in(kernel()))
        return max(0, max(accumulate(changes), default=0) - returned)

    if not recording.is_profiling():
        return run()
    # A thread can have only one profiler.
    with ThreadPoolExecutor(1, "gradwire-scratch") as pool:
        return pool.submit(run).result()

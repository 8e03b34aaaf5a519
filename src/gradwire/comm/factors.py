"""A linear layer's weight gradient as its factors: the output's gradient and the input.

Every rank multiplies every rank's factors, its own too, by the call that autograd makes. So ranks
agree if their kernels do, which `kernels` and `probe` are there to check.
"""

import time
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial

import torch
from torch import Tensor

from gradwire.comm import payloads
from gradwire.comm.joining import Topology
from gradwire.comm.reduction import Spec

DTYPES = (torch.float32, torch.float64, torch.bfloat16, torch.float16)
#: A trial has at most this many results and multiplications. Some processors crawl in bfloat16.
_PROBE_ELEMENTS, _PROBE_PRODUCTS, _BFLOAT16_ROWS = 2**22, 2**28, 8


def pack(upstream: Tensor, inputs: Tensor) -> Tensor:
    """Both have a row for each sample, and the type in which they are multiplied."""
    return payloads.pack([len(inputs), DTYPES.index(inputs.dtype), 1.0], upstream, inputs)


def scale(message: Tensor, factor: float) -> None:
    """Have the product multiplied by `factor`."""
    payloads.header(message)[2] = factor


def average(
    messages: Sequence[Tensor | None],
    topology: Topology,
    out: Tensor,
    scratch: payloads.Scratch,
    threads: int,
) -> None:
    """Write the mean of the products, computed with as many `threads` as on the other ranks."""
    writers = [None if message is None else partial(_multiply, message) for message in messages]
    with _using(threads):
        payloads.average(writers, topology, out, scratch)


def kernels(device: torch.device) -> int:
    """A number for the settings that decide how a product is rounded."""
    backends = (torch.backends.cuda.matmul, torch.backends.mkldnn.matmul)  # type: ignore[attr-defined]
    precisions = [backend.fp32_precision for backend in backends]
    threads = torch.get_num_threads() if device.type == "cpu" else 0
    return zlib.crc32(repr((_hardware(device), precisions, threads)).encode())


def probe(spec: Spec, nbytes: int, topology: Topology) -> tuple[int, float]:
    """A checksum of a trial with payloads of about `nbytes`, and the seconds of an average."""
    outputs, width = spec.shape
    samples = max(1, nbytes // ((outputs + width) * spec.dtype.itemsize))
    rows = min(outputs, max(1, min(_PROBE_ELEMENTS, _PROBE_PRODUCTS // samples) // width))
    # Integers are the same on all machines, which random floats need not be.
    generator = torch.Generator().manual_seed(0)
    shapes = (samples, rows), (samples, width)
    draws = [torch.randint(-(2**23), 2**23, s, generator=generator, device="cpu") for s in shapes]
    upstream, inputs = (draw * 2**-23 for draw in draws)
    whole = torch.empty(rows, width, dtype=spec.dtype, device=spec.device)
    scratch = payloads.Scratch()
    checksum, seconds = 0, []
    for dtype, count in [(torch.bfloat16, _BFLOAT16_ROWS), *[(spec.dtype, rows)] * 3]:
        message, out = pack(upstream[:, :count].to(dtype), inputs.to(dtype)), whole[:count]
        started = time.perf_counter()
        average([message] * topology.size, topology, out, scratch, torch.get_num_threads())
        result = out.cpu()
        seconds.append(time.perf_counter() - started)
        checksum = zlib.crc32(result.view(torch.uint8).numpy().data, checksum)
    return checksum, min(seconds[1:]) * outputs / rows


def _multiply(message: Tensor, out: Tensor) -> None:
    samples, code, factor = payloads.header(message)[:3].tolist()
    dtype = DTYPES[int(code)]
    forms = (((int(samples), size), dtype) for size in out.shape)
    upstream, inputs = payloads.unpack(message.to(out.device), *forms)
    if dtype == out.dtype:
        torch.mm(upstream.t(), inputs, out=out)
    else:
        out.copy_(torch.mm(upstream.t(), inputs))
    if factor != 1:
        out.mul_(factor)


@cache
def _hardware(device: torch.device) -> tuple[str, str]:
    if device.type == "cuda":
        return torch.__version__, torch.cuda.get_device_name(device)
    return torch.__version__, torch.backends.cpu.get_cpu_capability()


@contextmanager
def _using(threads: int) -> Iterator[None]:
    if (before := torch.get_num_threads()) == threads:
        yield
        return
    torch.set_num_threads(threads)
    try:
        yield
    finally:
        torch.set_num_threads(before)

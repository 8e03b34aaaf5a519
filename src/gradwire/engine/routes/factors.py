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

from gradwire import compat
from gradwire.comm import collectives
from gradwire.comm.joining import Topology
from gradwire.comm.link import Link
from gradwire.engine.roll_call import Entry, RollCall
from gradwire.engine.routes import payloads
from gradwire.engine.routes.linears import DTYPES, Linears, pack
from gradwire.engine.routes.route import Route
from gradwire.engine.table import Record, Spec

#: A trial has at most this many results and multiplications. Some processors crawl in bfloat16.
_PROBE_ELEMENTS, _PROBE_PRODUCTS, _BFLOAT16_ROWS = 2**22, 2**28, 8


class Factors(Route):
    name, flag = "factors", 32

    def __init__(self, average: payloads.Averager, link: Link, linears: Linears) -> None:
        self._average, self._link, self._linears = average, link, linears
        self._trials: dict[tuple[Spec, int], tuple[int, float]] = {}
        self._threads = torch.get_num_threads()

    def pack(
        self, record: Record, grad: Tensor, most_bytes: float, *, unchanged: bool
    ) -> Tensor | None:
        proven = unchanged and not grad.is_sparse and grad.is_contiguous()
        payload = self._linears.payload(record, grad) if proven else None
        return None if payload is None or len(payload) > most_bytes else payload

    def sign(self, entry: Entry, device: torch.device) -> None:
        """Tell the other ranks how this one will multiply."""
        self._threads, entry.fields["kernels"] = torch.get_num_threads(), kernels(device)

    def fits(self, roll_call: RollCall, index: int) -> bool:
        return roll_call.same_kernels and super().fits(roll_call, index)

    def average(self, payloads: Sequence[Tensor | None], out: Tensor) -> None:
        # The roll call compared the ranks' threads as they were when backward ended.
        with _using(self._threads):
            self._average([None if p is None else partial(_multiply, p) for p in payloads], out)

    def try_out(self, record: Record, nbytes: int, what: str) -> float | None:
        if (key := (record.spec, nbytes)) not in self._trials:
            with compat.plain_modes():
                self._trials[key] = probe(*key, self._average.topology)
        trials = collectives.all_gather_json(self._link, self._trials[key], what)
        checksums, seconds = zip(*trials, strict=True)
        return max(seconds) if len(set(checksums)) == 1 else None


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
    average = payloads.Averager(topology)
    checksum, seconds = 0, []
    for dtype, count in [(torch.bfloat16, _BFLOAT16_ROWS), *[(spec.dtype, rows)] * 3]:
        message, out = pack(upstream[:, :count].to(dtype), inputs.to(dtype)), whole[:count]
        started = time.perf_counter()
        average([partial(_multiply, message)] * topology.size, out)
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

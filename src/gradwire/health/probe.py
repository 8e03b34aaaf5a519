"""Takes this rank's vitals, for well under a hundredth of a step."""

import math
import struct
import time
import zlib
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from gradwire import compat
from gradwire.compat import calls
from gradwire.cores import cores
from gradwire.health.vitals import NONE, TURNS, Vitals
from gradwire.world import host_id

# A smaller gradient is summed whole.
_WHOLE = 1 << 14


class Probe:
    """A probe that `compares` also takes checksums of the weights."""

    def __init__(self, params: Sequence[Tensor], *, compares: bool = True) -> None:
        self._params, self._sums = params if compares else (), dict[int, Tensor]()
        self._packed_total = 0.0
        self.gpu = next((param.device for param in params if param.is_cuda), None)
        # A copy to the GPU in each step would wait for it.
        self._zero = torch.zeros((), dtype=torch.int32, device=self.gpu or "cpu")
        self._place = zlib.crc32(repr((host_id(), sorted(cores()))).encode()), len(cores())
        self._then, self._waited = time.perf_counter(), 0.0
        self._late: Callable[[], Vitals] = Vitals

    def sample_packed(self, packed: Tensor) -> bool:
        """Look at many gradients at once. Returns False if each needs a look of its own."""
        if not packed.is_cpu or packed.is_complex():
            return False
        total = packed.sum(dtype=None if packed.itemsize > 2 else torch.float32).item()
        self._packed_total += abs(total) if math.isfinite(total) else 0.0
        return math.isfinite(total)

    def sample(self, index: int, grad: Tensor) -> None:
        """Look at a gradient before anything overwrites it. Guards must be off."""
        if grad.requires_grad:
            grad = grad.detach()
        if grad.layout != torch.strided:
            grad = grad.to_sparse().coalesce().values()
        if grad.is_complex():
            grad = grad.real
        elif (count := grad.numel()) > _WHOLE and (step := _step(grad.shape, grad.stride())):
            grad = grad.as_strided((-(-count // step),), (step,))
        self._sums[index] = grad.sum(dtype=None if grad.itemsize > 2 else torch.float32)

    def take(self, round: int, waited: float, gap: float, order: Sequence[int]) -> Vitals:
        """The vitals of the round that ends now. `waited` is the total so far."""
        now, sums, self._sums = time.perf_counter(), self._sums, {}
        packed, self._packed_total = self._packed_total, 0.0
        waiting = waited - self._waited if round else 0.0
        threads = 0 if self.gpu else torch.get_num_threads()
        times = now - self._then - waiting, waiting, gap
        self._then, self._waited = now, waited
        compared = self._params[round % TURNS :: TURNS]
        values = [
            *sums.values(),
            *(checksum(p) if p.requires_grad else self._zero for p in compared),
        ]
        vitals = Vitals(round, packed, NONE, *times, *self._place, threads)
        if self.gpu is None:
            return _completed(vitals, list(sums), order, [value.item() for value in values])
        joined = torch.stack([v.to(self.gpu, torch.float64) for v in values or [self._zero]])
        copy = joined.to("cpu", non_blocking=True)
        copied = torch.cuda.current_stream(self.gpu).record_event()

        def finish() -> Vitals:
            copied.synchronize()
            return _completed(vitals, list(sums), order, copy.tolist())

        earlier, self._late = self._late, finish
        return earlier()


def _completed(
    vitals: Vitals, indices: list[int], order: Sequence[int], values: list[float]
) -> Vitals:
    sums, checksums = values[: len(indices)], values[len(indices) :]
    total, bad = vitals.gradients + sum(map(abs, sums)), NONE
    if not math.isfinite(total):
        spoiled = {index for index, s in zip(indices, sums, strict=True) if not math.isfinite(s)}
        bad = next((index for index in (*order, *indices) if index in spoiled), NONE)
    weights = struct.pack(f"<{len(checksums)}i", *map(int, checksums))
    return vitals._replace(gradients=total, bad=bad, weights=weights)


@cache
def _step(shape: torch.Size, stride: tuple[int, ...]) -> int:
    """A step through memory that meets every row and every column, or 0 to take all.

    A NaN in a layer's input or output spoils whole rows or columns of its gradient.
    """
    count = shape.numel()
    # A long vector has no rows of its own, so it counts as a square.
    row = max(stride) if len(shape) > 1 else math.isqrt(count)
    dense = sum((size - 1) * step for size, step in zip(shape, stride, strict=True)) == count - 1
    step = min(row, count // row) if dense and row else 0
    while step > 1 and math.gcd(step, row) > 1:
        step -= 1
    return step if step > 1 else 0


def checksum(param: Tensor) -> Tensor:
    """A sum of whole numbers is exact, so it is the same on any machine."""
    if param.layout != torch.strided or not param.numel():
        return torch.zeros((), dtype=torch.int32, device=param.device)
    words = param.detach()
    if words.itemsize > 4:
        words = words.reshape(-1)
    kind = {1: torch.int8, 2: torch.int16}.get(words.itemsize, torch.int32)
    return words.view(kind).sum(dtype=kind)


class Gap:
    """Times the pause from `step()` to the model's next forward, in which the loader runs.

    On a GPU, the pause is that of the device.
    """

    def __init__(
        self, modules: Sequence[nn.Module], clock: Callable[[], float], gpu: torch.device | None
    ) -> None:
        self._modules, self._clock, self._gpu = modules, clock, gpu
        #: The module that ended the last pause. While none is known, all are tapped.
        self._first: nn.Module | None = None
        self._tapped: Sequence[nn.Module] = ()
        self._marks: list[Any] = []

    def start(self) -> None:
        self.stop()
        self._tapped = self._modules if self._first is None else [self._first]
        self._first, self._marks = None, [self._mark()]
        for module in self._tapped:
            calls.tap(module, self.hear)

    def stop(self) -> None:
        tapped, self._tapped = self._tapped, ()
        for module in tapped:
            calls.untap(module, self.hear)

    @compat.untraced
    def hear(self, module: nn.Module, _: object) -> None:
        if self._tapped:
            self._first = module
            self._marks.append(self._mark())
            self.stop()

    def take(self) -> float:
        """The last pause, once, or NONE."""
        self.stop()
        if len(self._marks) < 2 or (self._gpu and not self._marks[1].query()):
            return NONE
        (start, end, *_), self._marks = self._marks, []
        return float(start.elapsed_time(end) / 1e3 if self._gpu else end - start)

    def _mark(self) -> Any:
        if self._gpu is None:
            return self._clock()
        event = torch.cuda.Event(enable_timing=True)
        event.record(torch.cuda.current_stream(self._gpu))
        return event

"""Takes this rank's vitals, for well under a hundredth of a step."""

import math
import struct
import time
import weakref
import zlib
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook

from gradwire.cores import cores
from gradwire.health.vitals import NONE, TURNS, Vitals
from gradwire.world import host_id

# A smaller gradient is summed whole.
_WHOLE = 1 << 14
#: Steps between two measurements of the time before forward.
GAP_EVERY = 4
_ZERO = torch.zeros((), dtype=torch.int32, device="cpu")


class Probe:
    """`clock` gives the seconds that have not gone into waiting or into updates."""

    def __init__(
        self, params: Sequence[Tensor], clock: Callable[[], float], *, compares: bool = True
    ) -> None:
        self._params, self._sums = params if compares else (), dict[int, Tensor]()
        self._gpu = next((param.device for param in params if param.is_cuda), None)
        self._place = zlib.crc32(repr((host_id(), sorted(cores()))).encode()), len(cores())
        self._then, self._waited = time.perf_counter(), 0.0
        self._late: Callable[[], Vitals] = Vitals
        self.gap = Gap(clock, self._gpu)

    def sample(self, number: int, grad: Tensor) -> None:
        """Look at a gradient before anything overwrites it. Guards must be off."""
        if grad.requires_grad:
            grad = grad.detach()
        if grad.layout != torch.strided:
            grad = grad.to_sparse().coalesce().values()
        if grad.is_complex():
            grad = grad.real
        elif (count := grad.numel()) > _WHOLE and (step := _step(grad.shape, grad.stride())):
            grad = grad.as_strided((-(-count // step),), (step,))
        self._sums[number] = grad.sum(dtype=None if grad.itemsize > 2 else torch.float32)

    def sample_rest(self, grads: Mapping[int, Tensor]) -> None:
        """Look at those that have not been, of all gradients in the order of backward."""
        for number, grad in grads.items():
            if number in self._sums:
                self._sums[number] = self._sums.pop(number)
            else:
                self.sample(number, grad)

    def take(self, round: int, waited: float) -> Vitals:
        """The vitals of the round that ends now. `waited` is the total so far."""
        now, sums, self._sums = time.perf_counter(), self._sums, {}
        waiting = waited - self._waited
        threads = 0 if self._gpu else torch.get_num_threads()
        times = now - self._then - waiting, waiting, self.gap.take()
        self._then, self._waited = now, waited
        values = [
            *sums.values(),
            *(
                checksum(p) if p.requires_grad else _ZERO
                for p in self._params[round % TURNS :: TURNS]
            ),
        ]
        vitals = Vitals(round, 0.0, NONE, *times, *self._place, threads)
        if self._gpu is None:
            return _completed(vitals, list(sums), [value.item() for value in values])
        joined = torch.stack([v.to(self._gpu, torch.float64) for v in values or [torch.zeros(())]])
        copy = joined.to("cpu", non_blocking=True)
        copied = torch.cuda.current_stream(self._gpu).record_event()

        def finish() -> Vitals:
            copied.synchronize()
            return _completed(vitals, list(sums), copy.tolist())

        earlier, self._late = self._late, finish
        return earlier()


def _completed(vitals: Vitals, numbers: list[int], values: list[float]) -> Vitals:
    sums, checksums = values[: len(numbers)], values[len(numbers) :]
    total, bad = sum(map(abs, sums)), NONE
    if not math.isfinite(total):
        bad = next((n for n, s in zip(numbers, sums, strict=True) if not math.isfinite(s)), NONE)
    weights = struct.pack(f"<{len(checksums)}i", *map(int, checksums))
    return vitals._replace(gradients=total, bad=bad, weights=weights)


@cache
def _step(shape: torch.Size, stride: tuple[int, ...]) -> int:
    """A step through memory that meets every row and every column, or 0 to take all.

    A NaN in a layer's input or output spoils whole rows or columns of its gradient.
    """
    count, row = shape.numel(), max(stride)
    dense = sum((size - 1) * step for size, step in zip(shape, stride, strict=True)) == count - 1
    step = min(row, count // row) if dense and row else 0
    while step > 1 and math.gcd(step, row) > 1:
        step -= 1
    return step if step > 1 else 0


def checksum(param: Tensor) -> Tensor:
    """A sum of whole numbers is exact, so it is the same on any machine."""
    if param.layout != torch.strided or not param.numel():
        return _ZERO
    words = param.data
    if words.itemsize > 4:
        words = words.reshape(-1)
    kind = {1: torch.int8, 2: torch.int16}.get(words.itemsize, torch.int32)
    return words.view(kind).sum(dtype=kind)


class Gap:
    """Times the pause from `step()` to the model's next forward, in which the loader runs.

    The hook is global and lasts only for that pause: one on the model would end up in its copies.
    On a GPU, the pause is that of the device.
    """

    def __init__(self, clock: Callable[[], float], gpu: torch.device | None) -> None:
        self._clock, self._gpu = clock, gpu
        self._modules: set[int] = set()
        self._unhook: Callable[[], object] | None = None
        self._marks: list[Any] = []

    def know(self, model: nn.Module) -> None:
        """A loader's transforms may be modules too, so only these end the pause."""
        self._modules |= set(map(id, model.modules()))

    def start(self) -> None:
        self.stop()
        self._marks = [self._mark()]
        handle = register_module_forward_pre_hook(partial(_before_module, weakref.ref(self)))
        self._unhook = weakref.finalize(self, handle.remove)

    def stop(self) -> None:
        if self._unhook is not None:
            self._unhook()
            self._unhook = None

    def hear(self, module: nn.Module) -> None:
        if id(module) in self._modules and self._unhook is not None:
            self._marks.append(self._mark())
            self.stop()

    def take(self) -> float:
        """The last pause, once, or NONE."""
        self.stop()
        if len(self._marks) < 2 or (self._gpu and not self._marks[1].query()):
            return NONE
        (start, end), self._marks = self._marks, []
        return float(start.elapsed_time(end) / 1e3 if self._gpu else end - start)

    def _mark(self) -> Any:
        if self._gpu is None:
            return self._clock()
        event = torch.cuda.Event(enable_timing=True)
        event.record(torch.cuda.current_stream(self._gpu))
        return event


def _before_module(gap: "weakref.ref[Gap]", module: nn.Module, _: object) -> None:
    if not torch.compiler.is_compiling() and (alive := gap()) is not None:
        alive.hear(module)

"""Takes this rank's vitals, for well under a hundredth of a step.

On the host, each gradient is sampled as it leaves. On a GPU a launch costs more than a pass over
memory, so all are summed at once when backward ends. No average has overwritten them by then.
"""

import math
import struct
import time
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import cache

import torch
from torch import Tensor

from gradwire import compat, devices
from gradwire.cores import cores
from gradwire.health.checksums import checksums
from gradwire.health.vitals import NONE, Times, Vitals, turn
from gradwire.world import host_id

# A smaller gradient is summed whole.
_WHOLE = 1 << 14


class Probe:
    """A probe that `compares` also takes checksums of the weights."""

    def __init__(self, params: Sequence[Tensor], *, compares: bool = True) -> None:
        self._params, self._sums = params if compares else (), dict[int, float]()
        self._packed_total = 0.0
        self.device = devices.home(param.device for param in params)
        #: The gradients on a GPU, by device and type and then by index.
        self._unsummed = defaultdict[tuple[torch.device, torch.dtype], dict[int, Tensor]](dict)
        self._place = zlib.crc32(repr((host_id(), sorted(cores()))).encode()), len(cores())
        self._then, self._waited = time.perf_counter(), 0.0
        self._late: Callable[[], Vitals] = Vitals
        #: The coming round, and what fetches its checksums if they have been taken.
        self._coming = 0
        self._checksums: Callable[[], list[int]] | None = None

    def take_checksums(self) -> None:
        """Take the coming round's now, unless that has been done. No update may be pending."""
        if self._checksums is None and self._params:
            with compat.plain_modes():
                self._checksums = self._start_checksums(self._coming)

    def sample_packed(self, packed: Tensor) -> bool:
        """Look at many gradients at once. Returns False if each needs a look of its own."""
        if not packed.is_cpu or packed.is_complex():
            return False
        total = packed.sum(dtype=None if packed.itemsize > 2 else torch.float32).item()
        self._packed_total += abs(total) if math.isfinite(total) else 0.0
        return math.isfinite(total)

    def sample(self, index: int, grad: Tensor) -> None:
        """Look at a gradient before anything overwrites it. Guards must be off."""
        if grad.layout != torch.strided:
            grad = grad.detach().to_sparse().coalesce().values()
        if not grad.is_cpu and devices.has_streams(device := grad.device):
            self._unsummed[device, grad.dtype][index] = grad
            return
        if grad.requires_grad:
            grad = grad.detach()
        if grad.is_complex():
            grad = grad.real
        elif (count := grad.numel()) > _WHOLE and (step := _step(grad.shape, grad.stride())):
            grad = grad.as_strided((-(-count // step),), (step,))
        self._sums[index] = grad.sum(dtype=None if grad.itemsize > 2 else torch.float32).item()

    def take(self, round: int, waited: float, times: Times, order: Sequence[int]) -> Vitals:
        """The vitals of the round that ends now. `waited` is the total so far.

        A GPU's are those of the round before. So the host may run a whole step ahead, and no more.
        """
        now, sums, self._sums = time.perf_counter(), self._sums, {}
        packed, self._packed_total = self._packed_total, 0.0
        waiting = waited - self._waited if round else 0.0
        on_gpu = devices.has_streams(self.device)
        busy, threads = now - self._then - waiting, torch.get_num_threads() * (not on_gpu)
        self._then, self._waited = now, waited
        vitals = Vitals(round, packed, NONE, busy, waiting, *self._place, threads)
        taken = self._checksums if round == self._coming else None
        weights, later = taken or self._start_checksums(round), list(self._sum_on_gpu())
        self._checksums, self._coming = None, round + 1

        def finish() -> Vitals:
            for indices, download in later:
                sums.update(zip(indices, download.wait().tolist(), strict=True))
            return _completed(vitals, sums, order, weights())

        if not on_gpu:
            return finish()._replace(times=times)
        earlier, self._late = self._late, finish
        return earlier()._replace(times=times)

    def _start_checksums(self, round: int) -> Callable[[], list[int]]:
        """Returns what fetches those of this round's share of the weights. A frozen one has 0."""
        compared = self._params[turn(round)]
        found = [0] * len(compared)
        trained = [place for place, param in enumerate(compared) if param.requires_grad]
        if not trained:
            return lambda: found
        places, bits = checksums([compared[place] for place in trained], self.device)
        download = devices.Download(bits)

        def fetch() -> list[int]:
            for place, checksum in zip(places, download.wait().tolist(), strict=True):
                found[trained[place]] = checksum
            return found

        return fetch

    def _sum_on_gpu(self) -> Iterator[tuple[list[int], devices.Download]]:
        while self._unsummed:
            (_, dtype), grads = self._unsummed.popitem()
            real = [grad.real for grad in grads.values()] if dtype.is_complex else grads.values()
            with torch.no_grad():
                sums = compat.norms(
                    list(real), 1, torch.promote_types(dtype.to_real(), torch.float32)
                )
            yield list(grads), devices.Download(sums)


def _completed(
    vitals: Vitals, sums: dict[int, float], order: Sequence[int], weights: list[int]
) -> Vitals:
    total, bad = vitals.gradients + sum(map(abs, sums.values())), NONE
    if not math.isfinite(total):
        spoiled = {index for index, each in sums.items() if not math.isfinite(each)}
        bad = next((index for index in (*order, *sums) if index in spoiled), NONE)
    packed = struct.pack(f"<{len(weights)}i", *weights)
    return vitals._replace(gradients=total, bad=bad, weights=packed)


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

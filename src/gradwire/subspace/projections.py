"""Random matrices P of `size` rows and `dim` columns, whose columns have about unit length.

A seed must give the same matrix for ever, since a saved subspace holds nothing else of it. torch's
generators differ between devices and releases, so every number comes from NumPy's `RandomState`,
whose stream is frozen, and is rounded to float32 on the CPU. The order of the draws is part of
the stored format.
"""

import math
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from gradwire import compat
from gradwire.errors import UsageError
from gradwire.subspace import hadamard

# The share of the free memory that a dense matrix may take. Training needs the rest.
_MOST_SHARE = 0.8
_DRAWN_AT_ONCE = 2**22
_PROC, _CGROUPS = Path("/proc"), Path("/sys/fs/cgroup")


class Projection(ABC):
    """A matrix P. Its products take float32 or float64 vectors, and do not change them."""

    name: ClassVar[str]

    def __init__(self, size: int, dim: int, seed: int) -> None:
        self.size, self.dim, self.seed = size, dim, seed

    @abstractmethod
    def project(self, z: Tensor) -> Tensor:
        """P z."""

    @abstractmethod
    def adjoint(self, values: Tensor) -> Tensor:
        """The transpose of P, times `values`."""

    def __call__(self, z: Tensor) -> Tensor:
        """P z, which autograd can differentiate any number of times."""
        # DistributedOptimizer's guard sees this read of z, but would not see those that follow.
        copy = z.to(torch.promote_types(z.dtype, torch.float32), copy=True)
        product: Tensor = _MatVec.apply(copy, self, False)
        return product

    def _random(self) -> np.random.RandomState:
        return np.random.RandomState([self.seed % 2**32, self.seed >> 32])


class Fastfood(Projection):
    """The first `size` rows and `dim` columns of H G Pi H B, over sqrt(size x the sum of G²).

    With n the next power of two from `size`, B holds n random signs, H is the Hadamard matrix,
    Pi permutes, and G holds n Gaussian scales. On a z that is padded with zeros, the first H only
    repeats the transform of a short vector, so Pi picks from that one.
    """

    name = "fastfood"

    def __init__(self, size: int, dim: int, seed: int, device: torch.device) -> None:
        super().__init__(size, dim, seed)
        random, length = self._random(), _power_of_two(size)
        self._short = _power_of_two(dim)
        picks = random.permutation(length).astype(np.int64, copy=False)
        picks &= self._short - 1
        scales = random.standard_normal(length)
        scales /= math.sqrt(size * np.square(scales).sum())
        signs = 2 * random.randint(2, size=dim, dtype=np.int32) - 1
        self._picks = torch.from_numpy(picks).to(device)
        self._scales = torch.from_numpy(scales.astype(np.float32)).to(device)
        self._signs = torch.from_numpy(signs.astype(np.float32)).to(device)

    def project(self, z: Tensor) -> Tensor:
        self._follow(z)
        short = hadamard.transform(_padded(z * self._signs, self._short))
        mixed = short.index_select(0, self._picks).mul_(self._scales)
        return hadamard.transform(mixed)[: self.size]

    def adjoint(self, values: Tensor) -> Tensor:
        self._follow(values)
        mixed = hadamard.transform(_padded(values, len(self._picks))).mul_(self._scales)
        short = values.new_zeros(self._short).scatter_add_(0, self._picks, mixed)
        return hadamard.transform(short)[: self.dim] * self._signs

    def _follow(self, like: Tensor) -> None:
        """Move the matrix's parts to the device of `like`."""
        parts = (self._picks, self._scales, self._signs)
        self._picks, self._scales, self._signs = (part.to(like.device) for part in parts)


class Dense(Projection):
    """Gaussian columns, each scaled to unit length."""

    name = "dense"

    def __init__(self, size: int, dim: int, seed: int, device: torch.device) -> None:
        super().__init__(size, dim, seed)
        random = self._random()
        with self._room_for(torch.float32, device):
            self._columns = torch.empty(dim, size, dtype=torch.float32, device=device)
        for columns in self._columns.split(max(1, _DRAWN_AT_ONCE // size)):
            drawn = random.standard_normal(columns.shape)
            drawn /= np.sqrt(np.square(drawn).sum(1, keepdims=True))
            columns.copy_(torch.from_numpy(drawn.astype(np.float32)))

    def project(self, z: Tensor) -> Tensor:
        return torch.mv(self._like(z).T, z)

    def adjoint(self, values: Tensor) -> Tensor:
        return torch.mv(self._like(values), values)

    def _like(self, vector: Tensor) -> Tensor:
        if (self._columns.dtype, self._columns.device) != (vector.dtype, vector.device):
            with self._room_for(vector.dtype, vector.device):
                self._columns = self._columns.to(vector)
        return self._columns

    @contextmanager
    def _room_for(self, dtype: torch.dtype, device: torch.device) -> Iterator[None]:
        needed, free = self.size * self.dim * dtype.itemsize, free_bytes(device)
        need = f"A dense projection of {self.size:,} x {self.dim:,} needs {needed / 2**30:,.1f} GiB"
        advice = 'Use the projection "fastfood", whose memory does not grow with dim.'
        if free is not None and needed > _MOST_SHARE * free:
            spare = _MOST_SHARE * free / 2**30
            raise UsageError(f"{need}, and {device} has {spare:,.1f} GiB to spare.\n{advice}")
        try:
            yield
        except RuntimeError as error:
            raise UsageError(f"{need}, which {device} could not give.\n{advice}") from error


#: A stored subspace holds its kind's place in this table, so new kinds go last.
KINDS: dict[str, type[Fastfood | Dense]] = {kind.name: kind for kind in (Fastfood, Dense)}


class _MatVec(torch.autograd.Function):
    """P or its transpose, times a vector. Each is the other's backward, and nothing is saved."""

    @staticmethod
    def forward(vector: Tensor, projection: Projection, transposed: bool) -> Tensor:
        # Autocast would round the sums, and a dispatch mode cannot see what fht-cpu writes.
        with compat.plain_modes():
            return (projection.adjoint if transposed else projection.project)(vector.detach())

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        _, ctx.projection, ctx.transposed = inputs

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        return _MatVec.apply(grads[0], ctx.projection, not ctx.transposed), None, None

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        return _MatVec.apply(tangents[0], ctx.projection, ctx.transposed)

    @staticmethod
    def vmap(_: Any, dims: tuple[Any, ...], vectors: Tensor, *rest: Any) -> tuple[Tensor, int]:
        return torch.stack([_MatVec.apply(each, *rest) for each in vectors.unbind(dims[0])]), 0


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def _padded(values: Tensor, length: int) -> Tensor:
    padded = values.new_empty(length)
    padded[: len(values)] = values
    padded[len(values) :] = 0
    return padded


def free_bytes(device: torch.device) -> int | None:
    """How much more memory a device can give, or None if that is not known.

    Linux overcommits memory, so an allocation that is too large ends in a kill and not an error.
    """
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    return min(_host_bounds(), default=None)


def _host_bounds() -> Iterator[int]:
    with suppress(AttributeError, ValueError, OSError):
        yield os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if (available := _number(_PROC / "meminfo", "MemAvailable:")) is not None:
        yield 1024 * available
    groups = []
    with suppress(OSError):
        groups = (_PROC / "self/cgroup").read_text().splitlines()
    for _, kinds, path in (line.split(":", 2) for line in groups):
        if kinds not in ("", "memory"):
            continue
        # Version 1 of cgroups names the controller. A limit on any parent binds as well.
        names = ("memory.limit_in_bytes", "total_rss ") if kinds else ("memory.max", "anon ")
        own = Path(path.lstrip("/"))
        for folder in (_CGROUPS / kinds / each for each in (own, *own.parents)):
            if (limit := _number(folder / names[0], "")) is not None:
                yield max(0, limit - (_number(folder / "memory.stat", names[1]) or 0))


def _number(path: Path, label: str) -> int | None:
    try:
        found = re.search(rf"^{label} *(\d+)", path.read_text(), re.MULTILINE)
    except OSError:
        return None
    return int(found[1]) if found else None

"""Payloads: messages of any size that every rank sends to all others, and their average.

A payload stands for a whole gradient, in fewer bytes. Each rank expands all of them and adds in
the order of a dense reduction, so a tensor's route changes no bit of its average.
"""

import time
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from gradwire.comm import collectives
from gradwire.comm.joining import Topology
from gradwire.comm.link import Link

#: Every part of a payload starts at a multiple of this, since kernels may round by alignment.
ALIGNMENT = 64

#: Writes one rank's gradient into a tensor.
Writer = Callable[[Tensor], object]


def size_of(*nbytes: int) -> int:
    """The bytes of a payload with a header and parts of these sizes."""
    return ALIGNMENT + sum(each + -each % ALIGNMENT for each in nbytes)


def pack(numbers: Sequence[float], *parts: Tensor) -> Tensor:
    """A payload of up to eight numbers and copies of `parts`."""
    message = collectives.empty_bytes(size_of(*(part.nbytes for part in parts)))
    header(message)[: len(numbers)] = torch.tensor(numbers, dtype=torch.float64, device="cpu")
    views = unpack(message, *((part.shape, part.dtype) for part in parts))
    for view, part in zip(views, parts, strict=True):
        view.copy_(part)
    return message


def header(message: Tensor) -> Tensor:
    return message[:ALIGNMENT].view(torch.float64)


def unpack(message: Tensor, *forms: tuple[Sequence[int], torch.dtype]) -> list[Tensor]:
    parts, at = [], ALIGNMENT
    for shape, dtype in forms:
        nbytes = torch.Size(shape).numel() * dtype.itemsize
        parts.append(message[at : at + nbytes].view(dtype).view(*shape))
        at += nbytes + -nbytes % ALIGNMENT
    return parts


class Averager:
    """Called with a writer for each rank, or None for zeros, it writes their mean to `out`."""

    def __init__(self, topology: Topology) -> None:
        self.topology = topology
        # Memory for the terms is kept, because fresh memory costs a page fault every 4 KiB.
        self._spares: dict[tuple[int, torch.device], Tensor] = {}

    def __call__(self, writers: Sequence[Writer | None], out: Tensor) -> None:
        hosts, scale = self.topology.hosts, 1 / self.topology.size
        if not self.topology.two_levels:
            return self._add_up(writers, scale, 0, out)
        sums = [partial(self._add_up, [writers[rank] for rank in host], scale, 1) for host in hosts]
        return self._add_up(sums, 1.0, 0, out)

    def _add_up(
        self, terms: Sequence[Writer | None], scale: float, level: int, out: Tensor
    ) -> None:
        first, *rest = [term for term in terms if term is not None] or [Tensor.zero_]
        first(out)
        total = out.float() if out.dtype.itemsize < 4 else out
        for term in rest:
            term(spare := self._spare(out, level))
            total.add_(spare)
        torch.mul(total, scale, out=out)

    def _spare(self, like: Tensor, level: int) -> Tensor:
        key = level, like.device
        if key not in self._spares or len(self._spares[key]) < like.nbytes:
            self._spares[key] = like.new_empty(like.nbytes, dtype=torch.uint8)
        return self._spares[key][: like.nbytes].view(like.dtype).view(like.shape)


def time_transfer(link: Link, nbytes: int, what: str) -> float:
    """The seconds in which all ranks get all payloads of this size. This is a collective call."""
    by_rank = [[collectives.empty_bytes(nbytes).zero_()] for _ in range(link.size)]
    started = time.perf_counter()
    collectives.all_gather_into(link, by_rank, what)
    return float(max(collectives.all_gather_json(link, time.perf_counter() - started, what)))


def copies(topology: Topology) -> int:
    """How many payloads of one tensor leave through the busiest link."""
    if not topology.two_levels:
        return topology.size - 1
    return max(len(host) * (topology.size - len(host)) for host in topology.hosts)

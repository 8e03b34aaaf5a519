"""The roll call that every rank sends when backward ends: what it has of each tensor."""

import math
from collections.abc import Sequence
from enum import IntEnum
from functools import cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gradwire.comm.channel import Tag
from gradwire.comm.collectives import all_gather
from gradwire.comm.link import Link
from gradwire.comm.payloads import ALIGNMENT
from gradwire.errors import PeerError
from gradwire.health import vitals

#: A tensor's flags: it takes part; it has a gradient; that grew after its push; it is sparse.
TRAINABLE, PRESENT, GREW, SPARSE = 1, 2, 4, 8
_NO_WEIGHT = -1.0


class Route(IntEnum):
    """Also the flag by which a rank says that it has a payload of this kind."""

    ROWS = 16
    FACTORS = 32


@cache
def form(tensors: int) -> np.dtype[Any]:
    header = [("steps", "<i8"), ("weight", "<f8"), ("kernels", "<u4"), ("in_step", "<u4")]
    each = [("sizes", "<u4", (tensors,)), ("flags", "u1", (tensors,))]
    return np.dtype([*header, ("vitals", f"V{vitals.size(tensors)}"), *each])


class Answer:
    """This rank's part. `steps` counts its calls of `step()`."""

    def __init__(self, tensors: int, steps: int = 0, weight: float = _NO_WEIGHT) -> None:
        self._record = np.zeros(1, form(tensors))
        self._record["steps"], self._record["weight"] = steps, weight
        self.flags = bytearray(tensors)

    def offer(self, number: int, route: Route, payload: Tensor) -> None:
        self.flags[number] |= route
        self._record["sizes"][0, number] = len(payload) // ALIGNMENT

    def report(self, mine: vitals.Vitals) -> None:
        self._record["vitals"] = mine.pack(len(self.flags))

    def message(self, kernels: int = 0, in_step: bool = False) -> Tensor:
        self._record["in_step"] = in_step
        self._record["flags"], self._record["kernels"] = np.frombuffer(self.flags, "u1"), kernels
        return torch.from_numpy(self._record.view(np.uint8))


class Roll:
    """All ranks' answers. Reading them raises if the ranks are not in step."""

    def __init__(self, rows: Tensor, names: Sequence[str]) -> None:
        table = _table(rows, len(names))
        self._flags, self._sizes = table["flags"], table["sizes"]
        _compare(table["steps"].tolist(), self._flags & TRAINABLE, names)
        #: Each tensor's flags on any rank.
        self.flags: list[int] = np.bitwise_or.reduce(self._flags).tolist()
        #: The ranks that made no backward pass, and took part from inside the optimizer.
        self.in_step: list[int] = np.flatnonzero(table["in_step"]).tolist()
        self.vitals = list(map(vitals.Vitals.unpack, table["vitals"].tolist()))
        self.same_kernels = len(set(table["kernels"].tolist())) == 1

    def all_have(self, number: int, flag: int) -> bool:
        """Whether each rank that has the gradient set `flag`."""
        return all(flags & flag for flags in self._flags[:, number].tolist() if flags & PRESENT)

    def fits(self, number: int, route: Route) -> bool:
        return self.all_have(number, route) and (route == Route.ROWS or self.same_kernels)

    def sizes(self, number: int) -> list[int]:
        """The bytes of each rank's payload."""
        return [size * ALIGNMENT for size in self._sizes[:, number].tolist()]


def mean_weight(link: Link, tensors: int, step: int, mine: float) -> float:
    """The mean of all ranks' batch weights, before a round.

    The message has the form of a roll call. So a rank that set no weight meets it with its own
    roll call, and both can tell.
    """
    message = Answer(tensors, weight=mine).message()
    rows = all_gather(link, Tag.ROLL_CALL, message, f"begun backward for step {step}")
    try:
        return math.fsum(_table(rows, tensors)["weight"].tolist()) / link.size
    except PeerError as error:
        link.fail(error)
        raise


def _table(rows: Tensor, tensors: int) -> NDArray[Any]:
    table: NDArray[Any] = rows.numpy().view(form(tensors))[:, 0]
    weighted = [weight != _NO_WEIGHT for weight in table["weight"].tolist()]
    if any(weighted) and not all(weighted):
        raise PeerError(
            f"Rank {weighted.index(True)} has called set_batch_weight() for this step, and rank "
            f"{weighted.index(False)} has not.\nCall it on all ranks, with 0 for an empty batch."
        )
    return table


def _compare(steps: list[int], trainable: NDArray[Any], names: Sequence[str]) -> None:
    for rank in range(1, len(steps)):
        if steps[rank] != steps[0]:
            raise PeerError(
                f"The ranks are out of step: rank 0 has called step() {steps[0]} times before "
                f"this backward pass, and rank {rank} {steps[rank]} times.\n"
                "Every rank must call backward() and step() equally often. Put a backward "
                "pass that only some ranks make inside optimizer.no_sync()."
            )
        for number in np.flatnonzero(trainable[rank] != trainable[0]).tolist():
            frozen, free = (rank, 0) if trainable[0, number] else (0, rank)
            raise PeerError(
                f"Parameter {names[number]} is frozen on rank {frozen} but not on rank "
                f"{free}.\nChange requires_grad on all ranks at the same step."
            )

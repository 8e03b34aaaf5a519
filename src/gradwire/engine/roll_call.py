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

from gradwire import compat
from gradwire.comm import collectives
from gradwire.comm.channel import Tag
from gradwire.comm.exchange import Exchange
from gradwire.comm.nccl import DeviceExchange
from gradwire.engine.batch_weights import Count
from gradwire.engine.routes.payloads import ALIGNMENT
from gradwire.engine.table import Record
from gradwire.errors import PeerError
from gradwire.health import vitals

#: A tensor's flags: it takes part; it has a gradient; that grew after it left; it is sparse.
#: The higher bits are for routes, and say that the rank has a payload of that kind.
TRAINABLE, PRESENT, GREW, SPARSE = 1, 2, 4, 8
_NO_WEIGHT, _ON_DEVICE = -1.0, math.inf
_unpack = vitals.Vitals.unpack


class Role(IntEnum):
    """How a rank comes to take part in a round."""

    BACKWARD = 0
    #: It made no backward pass, and takes part from inside the optimizer.
    IN_STEP = 1
    #: It has run out of batches under DDP's `join()`, and sends zeros.
    JOINED = 2
    #: Its backward pass raised.
    FAILED = 3


@cache
def form(tensors: int) -> np.dtype[Any]:
    header = [("steps", "<i8"), ("clips", "<i8"), ("weight", "<f8"), ("kernels", "<u4")]
    header += [("role", "<u2"), ("wants_norms", "<u2")]
    each = [("sizes", "<u4", (tensors,)), ("flags", "u1", (tensors,))]
    return np.dtype([*header, ("vitals", f"V{vitals.size(tensors)}"), *each])


class Entry:
    """This rank's part. At first it says that each of the `trainable` has a dense gradient.

    `steps` and `clips` count the calls of a DistributedOptimizer's `step` and `clip_grad_norm_`.
    """

    def __init__(
        self,
        tensors: int,
        trainable: NDArray[np.intp],
        role: Role = Role.BACKWARD,
        *,
        steps: int = 0,
        clips: int = 0,
        wants_norms: bool = False,
    ) -> None:
        self.fields = np.zeros(1, form(tensors))
        self.fields["steps"], self.fields["clips"] = steps, clips
        self.fields["role"], self.fields["wants_norms"] = role, wants_norms
        self.fields["weight"] = _NO_WEIGHT
        self._flags = self.fields["flags"][0]
        self._flags[trainable] = TRAINABLE if role is Role.FAILED else TRAINABLE | PRESENT

    def note_not_dense(self, index: int, *, sparse: bool) -> None:
        route = int(self._flags[index]) & ~(TRAINABLE | PRESENT)
        self._flags[index] = TRAINABLE | (PRESENT | SPARSE | route if sparse else 0)

    def note_growth(self, index: int) -> None:
        self._flags[index] |= GREW

    def note_payload(self, index: int, route_flag: int, payload: Tensor) -> None:
        self._flags[index] |= route_flag
        self.fields["sizes"][0, index] = len(payload) // ALIGNMENT

    def note_vitals(self, mine: vitals.Vitals) -> None:
        self.fields["vitals"] = mine.pack(len(self._flags))

    def message(self) -> Tensor:
        return torch.from_numpy(self.fields.view(np.uint8))


class RollCall:
    """All ranks' entries. Reading them raises if the ranks are not in step."""

    def __init__(self, rows: Tensor, records: Sequence[Record]) -> None:
        table = _table(rows, len(records))
        self._flags, self._sizes = table["flags"], table["sizes"]
        roles = table["role"].tolist()
        _compare_outcomes([role == Role.FAILED for role in roles])
        _compare_calls("step", table["steps"].tolist())
        _compare_calls("clip_grad_norm_", table["clips"].tolist())
        _compare_trainable(self._flags & TRAINABLE, records)
        self._anywhere = np.bitwise_or.reduce(self._flags)
        #: The ranks that made no backward pass, and took part from inside the optimizer.
        self.in_step = [rank for rank, role in enumerate(roles) if role == Role.IN_STEP]
        self.wants_norms = bool(table["wants_norms"].any())
        #: A joined rank's weights lag on purpose, so such a round has none to compare.
        self.vitals = [] if Role.JOINED in roles else list(map(_unpack, table["vitals"].tolist()))
        self.same_kernels = len(set(table["kernels"].tolist())) == 1

    def any_has(self, index: int, flag: int) -> bool:
        return bool(self._anywhere[index] & flag)

    def all_have(self, index: int, flag: int) -> bool:
        """Whether each rank that has the gradient set `flag`."""
        return all(flags & flag for flags in self._flags[:, index].tolist() if flags & PRESENT)

    def having(self, flag: int) -> list[int]:
        """The tensors for which any rank set `flag`."""
        return np.flatnonzero(self._anywhere & flag).tolist()

    def sizes(self, index: int) -> list[int]:
        """The bytes of each rank's payload."""
        return [size * ALIGNMENT for size in self._sizes[:, index].tolist()]


def mean_weight(exchange: Exchange, tensors: int, step: int, mine: Count) -> Count:
    """The mean of all ranks' batch weights, before a round.

    The message has the form of a roll call. So a rank that set no weight meets it with its own
    roll call, and both can tell. If any rank's weight lies on its GPU, a collective there follows.
    """
    entry = Entry(tensors, np.empty(0, np.intp))
    link, device = exchange.link, exchange.device
    if not exchange.on_stream:
        mine = float(mine)
    entry.fields["weight"] = _ON_DEVICE if isinstance(mine, Tensor) else mine
    what = f"begun backward for step {step}"
    rows = collectives.all_gather(link, Tag.ROLL_CALL, entry.message(), what)
    if _ON_DEVICE not in (weights := _table(rows, tensors)["weight"].tolist()):
        return math.fsum(weights) / link.size
    assert isinstance(exchange, DeviceExchange)
    with compat.plain_modes():
        total = torch.zeros(1, dtype=torch.float64, device=device)
        total += mine.to(device) if isinstance(mine, Tensor) else mine
        link.join(exchange.sum_numbers(total))
        return total[0] / link.size


def _table(rows: Tensor, tensors: int) -> NDArray[Any]:
    table: NDArray[Any] = rows.numpy().view(form(tensors))[:, 0]
    weighted = [weight != _NO_WEIGHT for weight in table["weight"].tolist()]
    if any(weighted) and not all(weighted):
        raise PeerError(
            f"Rank {weighted.index(True)} has called set_batch_weight() for this step, and rank "
            f"{weighted.index(False)} has not.\nCall it on all ranks, with 0 for an empty batch."
        )
    return table


def _compare_outcomes(failed: list[bool]) -> None:
    if any(failed) and not all(failed):
        raise PeerError(
            f"A backward pass stopped part of the way through on rank {failed.index(True)}, but "
            f"not on rank {failed.index(False)}, so the ranks can no longer agree.\n"
            "Restart from a checkpoint. To try a pass that may fail on some ranks, run it inside "
            "no_sync()."
        )


def _compare_calls(method: str, counts: list[int]) -> None:
    for rank, count in enumerate(counts):
        if count != counts[0]:
            raise PeerError(
                f"The ranks are out of step: rank 0 has called {method}() {counts[0]} times before "
                f"this backward pass, and rank {rank} {count} times.\n"
                f"Every rank must call backward() and {method}() equally often. Put a backward "
                "pass that only some ranks make inside optimizer.no_sync()."
            )


def _compare_trainable(trainable: NDArray[Any], records: Sequence[Record]) -> None:
    for rank in range(1, len(trainable)):
        for index in np.flatnonzero(trainable[rank] != trainable[0]).tolist():
            frozen, free = (rank, 0) if trainable[0, index] else (0, rank)
            raise PeerError(
                f"Parameter {records[index].name} is frozen on rank {frozen} but not on rank "
                f"{free}.\nChange requires_grad on all ranks at the same step."
            )

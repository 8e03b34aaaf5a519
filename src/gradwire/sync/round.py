"""One averaging of the model's gradients: what a backward pass outside `no_sync()` starts.

Gradients are pushed as they appear, in the belief that each appears once. When backward ends,
every rank sends a roll call that says which gradients it had, and which grew again after their
push, as a weight in two reentrant checkpoints does. What they grew by is averaged in a second,
small reduction. The roll call also shows whether the ranks are still in step.
"""

import math
import struct
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from gradwire.errors import PeerError
from gradwire.sync import planner
from gradwire.wire.channel import Tag
from gradwire.wire.link import Link
from gradwire.wire.messages import Gather, gather
from gradwire.wire.reduction import Layout, Reduction, Spec
from gradwire.wire.transport import Transport

_TRAINABLE, _PRESENT, _GREW = 1, 2, 4
#: The calls of `step()` so far, and a batch weight or else `_NO_WEIGHT`.
_HEADER = struct.Struct("<qd")
_NO_WEIGHT = -1.0


def describe(number: int, spec: Spec, ready: float = 0.0, needed: float = 0.0) -> planner.Gradient:
    """A tensor as the planner sees it, in words that are the same on every rank."""
    kind = f"{spec.dtype} on {spec.device.type}"
    return planner.Gradient(number, spec.elements, spec.dtype.itemsize, kind, ready, needed)


def mean_weight(link: Link, tensors: int, step: int, mine: float) -> float:
    """The mean of all ranks' batch weights, before a round.

    The message has the form of a roll call. So a rank that set no weight meets it with its own
    roll call, and both can tell.
    """
    message = bytearray(_HEADER.pack(0, mine) + bytes(tensors))
    row = torch.frombuffer(message, dtype=torch.uint8)
    rows = gather(link, Tag.ROLL_CALL, row, f"begun backward for step {step}")
    try:
        return math.fsum(weight for _, weight in _headers(rows.numpy())) / link.size
    except PeerError as error:
        link.fail(error)
        raise


def _headers(table: np.ndarray) -> list[tuple[int, float]]:
    headers = [_HEADER.unpack_from(row.tobytes()) for row in table]
    weighted = [weight != _NO_WEIGHT for _, weight in headers]
    if any(weighted) and not all(weighted):
        raise PeerError(
            f"Rank {weighted.index(True)} has called set_batch_weight() for this step, and rank "
            f"{weighted.index(False)} has not.\nCall it on all ranks, with 0 for an empty batch."
        )
    return headers


class Round:
    """Offer gradients, close the round, then take and collect them as they land."""

    def __init__(
        self, transport: Transport, layout: Layout, names: Sequence[str], *, norms: bool
    ) -> None:
        self._transport, self._names = transport, names
        self._link, self.layout = transport.link, layout
        self._roll_call = Gather(self._link, Tag.ROLL_CALL, _HEADER.size + len(names), torch.uint8)
        self.reduction = transport.reduce(layout, norms=norms)
        #: Known after the roll call: the tensors that some rank had, and those that grew.
        self.present: Sequence[int] = ()
        self.grown: dict[int, Tensor] = {}
        self._growth: dict[int, Tensor] = {}
        self._message = b""
        self._repair: Reduction | None = None
        self._answered = False

    def close(
        self, absent: set[int], growth: dict[int, Tensor], steps: int, step_name: int
    ) -> None:
        """Send the roll call. `absent` tensors were offered as zeros, for lack of a gradient."""
        message = bytearray(_HEADER.pack(steps, _NO_WEIGHT) + bytes(len(self._names)))
        for number in self.layout.slices_of:
            flags = _TRAINABLE if number in absent else _TRAINABLE | _PRESENT
            message[_HEADER.size + number] = flags | (_GREW if number in growth else 0)
        self._growth, self._message = growth, bytes(message)
        mine, what = torch.frombuffer(message, dtype=torch.uint8), f"pushed for step {step_name}"
        if self._transport.collective:
            # A repair would be a collective call, and only this thread may make those.
            self._roll_call.offer(mine, what)
            self._read(self._roll_call.result())
        else:
            self._roll_call.offer(mine, what, then=self._read)

    def wait_for_roll_call(self) -> None:
        self._link.wait(lambda: self._answered)

    def wait_for_all(self) -> None:
        self._link.wait(lambda: self._repaired() and self.reduction.finished)

    def take(self, wanted: int) -> list[int]:
        """Wait for some tensors to land, and leave their averages in them."""
        self._link.wait(lambda: self._repaired() and self.reduction.landed)
        numbers = self.reduction.take(wanted)
        self.reduction.collect(numbers)
        if self._repair is not None:
            self._repair.collect([number for number in numbers if number in self.grown])
        return numbers

    def _repaired(self) -> bool:
        return self._answered and (self._repair is None or self._repair.finished)

    def _read(self, rows: Tensor) -> None:
        table = rows.numpy()
        if table.tobytes() == self._message * len(table):
            flags = list(self._message[_HEADER.size :])
        else:
            self._compare(table)
            flags = np.bitwise_or.reduce(table[:, _HEADER.size :]).tolist()
        self.present = [flag & _PRESENT for flag in flags]
        if grown := [number for number, flag in enumerate(flags) if flag & _GREW]:
            self._start_repair(grown)
        self._answered = True

    def _compare(self, table: np.ndarray) -> None:
        steps = [steps for steps, _ in _headers(table)]
        trainable = table[:, _HEADER.size :] & _TRAINABLE
        for rank in range(1, len(table)):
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
                    f"Parameter {self._names[number]} is frozen on rank {frozen} but not on rank "
                    f"{free}.\nChange requires_grad on all ranks at the same step."
                )

    def _start_repair(self, numbers: list[int]) -> None:
        specs = self.layout.specs
        for number in numbers:
            growth = self._growth.get(number)
            self.grown[number] = specs[number].empty().zero_() if growth is None else growth
        work = planner.Workload(tuple(describe(number, specs[number]) for number in numbers))
        plan = planner.first_plan(work, self._transport.topology.parties)
        self._repair = self._transport.reduce(self._transport.layout(plan.schedule, specs))
        self._repair.offer(self.grown.items())

"""What a rank holds of sharded gradients, and their norms, which all ranks know alike.

The owners publish their sums of squares when backward ends. So reading a 2-norm is no collective
call, even after scaling. Any other norm has to be measured by all ranks together.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import reduce

import torch
from torch import Tensor

from gradwire import devices
from gradwire.comm import collectives
from gradwire.comm.channel import Tag
from gradwire.comm.exchange import Exchange
from gradwire.comm.lane import Task
from gradwire.comm.nccl import DeviceExchange
from gradwire.engine import norms
from gradwire.engine.table import Record
from gradwire.errors import UsageError

CURE = (
    "Clipping, GradScaler, p.grad.norm() and scaling p.grad in place all work. To read whole "
    "gradients, pass shard_optimizer=True in place of shard."
)
_LANE = "staging"
# A float32 sum of squares outside these may have overflowed, or lost its small terms.
_LEAST, _MOST = 1e-25, 1e35


class GradientShard:
    """What this rank holds of one parameter's gradient. It lives as long as its stand-in."""

    def __init__(self, record: Record) -> None:
        self.name, self.index, self.spec = record.name, record.index, record.spec
        #: This rank's part of the average.
        self.part: Tensor | None = None
        #: What this rank has accumulated since, and not yet sent.
        self.local: Tensor | None = None
        #: That of its last round, and None while a round is at work on it.
        self.ledger: NormLedger | None = None
        #: The ledger that it had at its last step.
        self.applied: NormLedger | None = None


class NormLedger:
    """The sums of squares of one round's gradients. Making one is a collective call."""

    def __init__(
        self, exchange: Exchange, gradients: Sequence[GradientShard], tensors: int
    ) -> None:
        self._exchange, self._device = exchange, devices.home(g.spec.device for g in gradients)
        #: How often each gradient has been changed, which must be the same on all ranks.
        self.changes = [0] * tensors
        #: The gradients whose squares no longer follow from what was published.
        self._lost: set[int] = set()
        mine = torch.zeros(tensors, dtype=torch.float64, device=self._device)
        if held := {g.index: g.part for g in gradients if g.part is not None}:
            mine.index_copy_(0, self._vector(held), _squares(list(held.values()), self._device))
        self._totals: Tensor | Callable[[], Tensor] = self._start_sum(mine)

    def norms(self, gradients: Sequence[GradientShard], order: float) -> Tensor:
        indices = [gradient.index for gradient in gradients]
        if order == 2 and self._lost.isdisjoint(indices):
            return norms.pick(self._squares(), indices).sqrt()
        return self._measure(gradients, order)

    def note_change(self, indices: Sequence[int], factor: float | Tensor | None) -> None:
        """These are multiplied by `factor`, or with None changed in some other way."""
        for index in indices:
            self.changes[index] += 1
        if factor is None:
            self._lost.update(indices)
            return
        if isinstance(factor, Tensor):
            factor = devices.move(factor.double(), self._device).reshape(())
        squares = self._squares()
        squares.index_copy_(0, self._vector(indices), norms.pick(squares, indices) * factor**2)

    def note_zeroed(self, indices: Sequence[int]) -> None:
        self.note_change(indices, None)
        self._lost.difference_update(indices)
        self._squares().index_fill_(0, self._vector(indices), 0)

    def _vector(self, indices: Iterable[int]) -> Tensor:
        return devices.vector(list(indices), torch.int64, self._device)

    def _squares(self) -> Tensor:
        if not isinstance(self._totals, Tensor):
            with torch.inference_mode(False):
                self._totals = self._totals()
        return self._totals

    def _start_sum(self, mine: Tensor) -> Callable[[], Tensor]:
        link, device = self._exchange.link, self._device
        if isinstance(self._exchange, DeviceExchange):
            summed = self._exchange.sum_numbers(mine)

            def joined() -> Tensor:
                link.join(summed)
                return mine

            return joined
        call = collectives.AllGather(link, Tag.NORM, len(mine), torch.float64)
        link.submit(_LANE, [_Publication(call, devices.Download(mine))])
        # Processors add a vector in different orders, so the rows are added one by one.
        return lambda: devices.move(reduce(torch.add, call.result().unbind()), device)

    def _measure(self, gradients: Sequence[GradientShard], order: float) -> Tensor:
        """This is a collective call."""
        if not order > 0:
            raise UsageError(f"A sharded gradient has no norm of order {order}.\n{CURE}")
        zero = torch.zeros((), dtype=torch.float64, device=devices.HOST)
        mine = [
            zero if g.part is None else torch.linalg.vector_norm(g.part, order).double().cpu()
            for g in gradients
        ]
        what = "asked for a norm of gradients that all ranks must measure"
        rows = collectives.all_gather(self._exchange.link, Tag.VOTE, torch.stack(mine), what)
        joined = [_joined(column, order) for column in rows.T.tolist()]
        return devices.vector(joined, torch.float64, self._device)


class _Publication(Task):
    """Sends this rank's numbers, once they have come down from the GPU."""

    def __init__(self, call: collectives.AllGather, numbers: devices.Download) -> None:
        super().__init__()
        self._call, self._numbers = call, numbers

    def finish(self) -> None:
        self._call.send(self._numbers.wait(), None)


def _joined(parts: Sequence[float], order: float) -> float:
    if any(map(math.isnan, parts)):
        return math.nan
    if order == math.inf or (most := max(parts)) in (0, math.inf):
        return max(parts)
    return float(most * math.fsum((part / most) ** order for part in parts) ** (1 / order))


def _squares(parts: Sequence[Tensor], device: torch.device) -> Tensor:
    """On a processor, float64 takes ten times as long as a dot product, so that comes first."""
    if devices.has_streams(device):
        return norms.squares(parts, device)
    quick = [torch.dot(p, p).item() if p.dtype is torch.float32 else math.nan for p in parts]
    found = [
        total if _LEAST < total < _MOST else norms.squares([part]).item()
        for total, part in zip(quick, parts, strict=True)
    ]
    return devices.vector(found, torch.float64, device)

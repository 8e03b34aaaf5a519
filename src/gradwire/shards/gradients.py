"""What `.grad` is once its gradient has gone to the owners: a stand-in with this rank's part.

It can be scaled, clamped and zeroed in place, since every rank does that to its own part. Its
2-norm is known, since the owners publish their sums of squares when backward ends. Anything that
needs the whole gradient raises.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial, reduce
from typing import Any, NoReturn

import torch
from torch import Tensor

from gradwire import compat, devices
from gradwire.comm import collectives
from gradwire.comm.channel import Tag
from gradwire.comm.exchange import Exchange
from gradwire.comm.lane import Task
from gradwire.comm.nccl import DeviceExchange
from gradwire.compat import operators, patches
from gradwire.engine import norms
from gradwire.engine.table import Record
from gradwire.errors import UsageError

_CURE = (
    "Clipping, GradScaler, p.grad.norm() and scaling p.grad in place all work. To read whole "
    "gradients, pass shard_optimizer=True in place of shard."
)
_LANE = "staging"
# A float32 sum of squares outside these may have overflowed, or lost its small terms.
_LEAST, _MOST = 1e-25, 1e35


class Gradient:
    """What this rank holds of one parameter's gradient. It lives as long as its stand-in."""

    def __init__(self, record: Record) -> None:
        self.name, self.index, self.spec = record.name, record.index, record.spec
        #: This rank's part of the average.
        self.part: Tensor | None = None
        #: What this rank has accumulated since, and not yet sent.
        self.local: Tensor | None = None
        #: That of its last round, and None while a round is at work on it.
        self.ledger: Ledger | None = None
        #: The ledger that it had at its last step.
        self.applied: Ledger | None = None


class Ledger:
    """The sums of squares of one round's gradients. Making one is a collective call."""

    def __init__(self, exchange: Exchange, gradients: Sequence[Gradient], tensors: int) -> None:
        self._exchange, self._device = exchange, devices.home(g.spec.device for g in gradients)
        #: How often each gradient has been changed, which must be the same on all ranks.
        self.changes = [0] * tensors
        #: The gradients whose squares no longer follow from what was published.
        self._lost: set[int] = set()
        mine = torch.zeros(tensors, dtype=torch.float64, device=self._device)
        if held := {g.index: g.part for g in gradients if g.part is not None}:
            mine.index_copy_(0, self._vector(held), _squares(list(held.values()), self._device))
        self._totals: Tensor | Callable[[], Tensor] = self._start_sum(mine)

    def norms(self, gradients: Sequence[Gradient], order: float) -> Tensor:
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

    def _measure(self, gradients: Sequence[Gradient], order: float) -> Tensor:
        """This is a collective call."""
        if not order > 0:
            raise UsageError(f"A sharded gradient has no norm of order {order}.\n{_CURE}")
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


class ShardedGradient(Tensor):
    """It has the gradient's shape, and no memory."""

    gradient: Gradient
    __torch_function__ = compat.NO_TORCH_FUNCTION

    @staticmethod
    def of(gradient: Gradient) -> "ShardedGradient":
        spec = gradient.spec
        made = compat.hollow(ShardedGradient, spec.shape, spec.stride, spec.dtype, spec.device)
        made.gradient = gradient
        return made

    @classmethod
    def __torch_dispatch__(cls, operator: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        name, kwargs, target = operators.name_of(operator), kwargs or {}, args[0]
        tensors = list(target) if isinstance(target, list | tuple) else [target]
        numbers = all(map(_is_number, (*args[1:], *kwargs.values())))
        if name in ("detach", "alias"):
            return ShardedGradient.of(target.gradient)
        if name in operators.ATEN_FORM_ONLY and _among(tensors):
            spec = target.gradient.spec
            form = torch.empty_strided(spec.shape, spec.stride, dtype=spec.dtype, device="meta")
            return operator(
                form, *args[1:], **kwargs | {"device": kwargs.get("device") or spec.device}
            )
        if name in _ANSWERS and numbers and _among(tensors):
            return _ANSWERS[name](operator, target, *args[1:], **kwargs)
        return next(_sharded_in((*args, *kwargs.values())))._refuse(f"and {name} needs it whole")

    def _refuse(self, why: str) -> NoReturn:
        name = self.gradient.name
        raise UsageError(f"This rank holds only a part of the gradient of {name}, {why}.\n{_CURE}")

    def _unreadable(self, *_: object, **__: object) -> NoReturn:
        self._refuse("so it cannot be read or copied")

    numpy = tolist = data_ptr = __dlpack__ = __array__ = _unreadable
    __deepcopy__ = __reduce_ex__ = _unreadable

    def __repr__(self) -> str:  # type: ignore[override]
        return f"ShardedGradient(of {self.gradient.name}, size={tuple(self.shape)})"


#: With it, torch clips all stand-ins in one call.
PATCH = patches.Patch(partial(patches.foreach_for, [ShardedGradient]))


def gradient_of(param: Tensor) -> Gradient | None:
    grad = param.grad
    return grad.gradient if isinstance(grad, ShardedGradient) else None


def norms_of(tensors: Sequence[Tensor], order: float = 2) -> list[Tensor]:
    """In float64. Whole tensors may be among the stand-ins."""
    found: dict[int, Tensor] = {}
    for ledger, gradients in _by_ledger(tensors).items():
        for gradient in gradients.values():
            if gradient.local is not None:
                raise UsageError(
                    f"The gradient of {gradient.name} has grown under no_sync() since it was "
                    "sharded, so its norm is unknown.\nRead it after the next averaged backward."
                )
        found.update(zip(gradients, ledger.norms(list(gradients.values()), order), strict=True))
    return [
        found[at] if at in found else torch.linalg.vector_norm(each.to_dense(), order).double()
        for at, each in enumerate(tensors)
    ]


def squares_of(tensors: Sequence[Tensor]) -> Tensor:
    found = norms_of(tensors)
    return torch.stack(found).square() if found else norms.squares([])


def _sharded_in(values: Iterable[Any]) -> Any:
    for value in values:
        if isinstance(value, list | tuple):
            yield from _sharded_in(value)
        elif isinstance(value, ShardedGradient):
            yield value


def _among(tensors: Sequence[Any]) -> bool:
    return any(isinstance(each, ShardedGradient) for each in tensors)


def _is_number(value: Any) -> bool:
    if isinstance(value, Tensor):
        return value.numel() == 1 and value.ndim < 2 and not isinstance(value, ShardedGradient)
    return not isinstance(value, list | tuple)


def _by_ledger(tensors: Sequence[Any]) -> dict[Ledger, dict[int, Gradient]]:
    found: dict[Ledger, dict[int, Gradient]] = {}
    for place, tensor in enumerate(tensors):
        if isinstance(tensor, ShardedGradient):
            if tensor.gradient.ledger is None:
                tensor._refuse("and backward has not finished averaging it")
            found.setdefault(tensor.gradient.ledger, {})[place] = tensor.gradient
    return found


def _values(tensors: Sequence[Tensor]) -> list[Tensor]:
    """All that this rank holds of them."""
    held = (
        (each.gradient.part, each.gradient.local) if isinstance(each, ShardedGradient) else (each,)
        for each in tensors
    )
    return [value for values in held for value in values if value is not None]


def _indices(tensors: Sequence[Tensor]) -> Iterable[tuple[Ledger, list[int]]]:
    return [(at, [g.index for g in each.values()]) for at, each in _by_ledger(tensors).items()]


def _norm(
    _: Any, target: Any, order: Any = 2, dim: Any = None, keepdim: bool = False, **more: Any
) -> Any:
    one = isinstance(target, Tensor)
    tensors, dtype = [target] if one else target, more.get("dtype", None if one else dim)
    found = [
        devices.move(norm.to((dtype or tensor.dtype).to_real()), tensor.device)
        for norm, tensor in zip(
            norms_of(tensors, 2 if order is None else order), tensors, strict=True
        )
    ]
    return found[0].reshape([1] * target.ndim * keepdim) if one else found


def _any(_: Any, target: ShardedGradient, *dim: Any) -> Tensor:
    if dim:
        target._refuse("and any needs it whole")
    (ledger,), local = _by_ledger([target]), target.gradient.local
    found = ledger.norms([target.gradient], 2)[0] != 0
    return found if local is None else found | local.any()


def _change(
    factor_of: Callable[..., Any], operator: Any, target: Any, *args: Any, **kwargs: Any
) -> Any:
    one = isinstance(target, Tensor)
    tensors = [target] if one else target
    for ledger, indices in _indices(tensors):
        if factor_of is _zeroed:
            ledger.note_zeroed(indices)
        else:
            ledger.note_change(indices, factor_of(*args, **kwargs))
    if values := _values(tensors):
        for each in values if one else [values]:
            operator(each, *args, **kwargs)
    return target if one else None


def _unscale(operator: Any, tensors: Sequence[Tensor], found_inf: Tensor, inverse: Tensor) -> None:
    # The norms are the same on all ranks. A rank's own parts may all be finite.
    spoiled = ~torch.stack([norm.to(found_inf.device) for norm in norms_of(tensors)]).isfinite()
    found_inf.masked_fill_(spoiled.any(), 1)
    for ledger, indices in _indices(tensors):
        ledger.note_change(indices, inverse)
    if values := _values(tensors):
        operator(values, torch.zeros_like(found_inf), inverse)


def _times(factor: Any) -> Any:
    return abs(factor)


def _over(divisor: Any, rounding_mode: str | None = None) -> Any:
    return (
        None
        if rounding_mode
        else torch.as_tensor(
            abs(divisor), dtype=torch.float64, device=getattr(divisor, "device", devices.HOST)
        ).reciprocal()
    )


def _zeroed() -> None:
    """A marker, for which the ledger has a method."""


def _otherwise(*_: Any, **__: Any) -> None:
    """The change is no scaling."""


_ANSWERS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(operators.ATEN_NORMS, _norm),
    **dict.fromkeys(operators.ATEN_MULTIPLYING, partial(_change, _times)),
    **dict.fromkeys(operators.ATEN_DIVIDING, partial(_change, _over)),
    **dict.fromkeys(operators.ATEN_ZEROING, partial(_change, _zeroed)),
    **dict.fromkeys(operators.ATEN_ELEMENTWISE, partial(_change, _otherwise)),
    operators.ATEN_UNSCALE: _unscale,
    "any": _any,
}

"""What `.grad` is once its gradient has gone to the owners: a stand-in with this rank's part.

It can be scaled, clamped and zeroed in place, since every rank does that to its own part.
Its norm comes from the `ledger`. Anything that needs the whole gradient raises.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor

from gradwire import compat, devices
from gradwire.compat import operators, patches
from gradwire.engine import norms
from gradwire.errors import UsageError
from gradwire.shards.ledger import CURE, GradientShard, NormLedger


class ShardedGradient(Tensor):
    """It has the gradient's shape, and no memory."""

    gradient: GradientShard
    __torch_function__ = compat.NO_TORCH_FUNCTION

    @staticmethod
    def of(gradient: GradientShard) -> "ShardedGradient":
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
        raise UsageError(f"This rank holds only a part of the gradient of {name}, {why}.\n{CURE}")

    def _unreadable(self, *_: object, **__: object) -> NoReturn:
        self._refuse("so it cannot be read or copied")

    numpy = tolist = data_ptr = __dlpack__ = __array__ = _unreadable
    __deepcopy__ = __reduce_ex__ = _unreadable

    def __repr__(self) -> str:  # type: ignore[override]
        return f"ShardedGradient(of {self.gradient.name}, size={tuple(self.shape)})"


#: With it, torch clips all stand-ins in one call.
PATCH = patches.Patch(partial(patches.foreach_for, [ShardedGradient]))


def gradient_of(param: Tensor) -> GradientShard | None:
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


def _by_ledger(tensors: Sequence[Any]) -> dict[NormLedger, dict[int, GradientShard]]:
    found: dict[NormLedger, dict[int, GradientShard]] = {}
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


def _indices(tensors: Sequence[Tensor]) -> Iterable[tuple[NormLedger, list[int]]]:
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

"""What a script can do to gradients in flight without waiting for them.

Clipping and GradScaler need one number for each tensor, and then scale it in place. The guard
answers the first from the published norms, and queues the second on the bucket. It acts on the
operators that they call, so it also serves a script's own clipping, and references to torch's
functions that were taken earlier. Any other call waits for the gradient.
"""

from collections.abc import Callable, Sequence
from itertools import compress
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from gradwire import compat, devices
from gradwire.compat import operators
from gradwire.engine import guard, norms
from gradwire.engine.bucket import Bucket, BucketPhase, Operation
from gradwire.engine.table import Record

if TYPE_CHECKING:
    from gradwire.engine.round import Round


class GradientKeeper:
    """The keeper of the guard on a gradient."""

    def __init__(self, round: "Round", bucket: Bucket, record: Record) -> None:
        self.round, self.bucket, self.record = round, bucket, record

    def touched(self, use: guard.Use) -> None:
        if self.bucket.phase is BucketPhase.PENDING:
            self.round.note_read()
        self.round.settle([self.bucket])


def _keepers(tensors: Sequence[Any]) -> dict[int, GradientKeeper]:
    """Those of the guarded gradients among `tensors`, by place."""
    found = enumerate(map(guard.keeper_of, tensors))
    return {place: keeper for place, keeper in found if isinstance(keeper, GradientKeeper)}


def _squares(tensors: Sequence[Any]) -> list[tuple[list[int], Tensor]]:
    """For each round: some places, and their sums of squares, which are the same on every rank."""
    by_round: dict[Round, dict[int, Record]] = {}
    for place, keeper in _keepers(tensors).items():
        keeper.round.norms_asked = True
        if keeper.record.index in keeper.round.watched and not tensors[place].requires_grad:
            by_round.setdefault(keeper.round, {})[place] = keeper.record
    found = []
    for round, records in by_round.items():
        grads = {record: tensors[place] for place, record in records.items()}
        squares = round.squares(grads)
        if len(grads) < len(records):
            # The list names a gradient twice.
            squares = norms.pick(squares, list(map(list(grads).index, records.values())))
        found.append((list(records), squares))
    return found


def _norms(tensors: Sequence[Tensor], dtype: torch.dtype | None) -> dict[int, Tensor]:
    found: dict[int, Tensor] = {}
    with compat.unguarded():
        for places, squares in _squares(tensors):
            forms = [((dtype or tensors[at].dtype).to_real(), tensors[at].device) for at in places]
            exact = squares.sqrt()
            cast = {form: devices.move(exact.to(form[0]), form[1]).unbind() for form in set(forms)}
            found.update({places[at]: cast[form][at] for at, form in enumerate(forms)})
    return found


def _all_norms(function: Any, tensors: Sequence[Tensor], ord: Any = 2, dtype: Any = None) -> Any:
    if ord != 2 or not (found := _norms(tensors, dtype)):
        return NotImplemented
    if rest := {place: each for place, each in enumerate(tensors) if place not in found}:
        found.update(zip(rest, function(list(rest.values()), ord, dtype=dtype), strict=True))
    return tuple(found[place] for place in range(len(tensors)))


def _one_norm(_: Any, tensor: Tensor, order: Any = 2, *more: Any, **options: Any) -> Any:
    order, dtype = options.pop("p", options.pop("ord", order)), options.pop("dtype", None)
    whole = all(each is None or each is False for each in (*more, *options.values()))
    found = _norms([tensor], dtype) if whole and order in (2, "fro") else {}
    return found.get(0, NotImplemented)


def _enqueue(
    tensors: Sequence[Tensor], run: Callable[[list[Tensor]], object], factor: Any = None
) -> list[Tensor]:
    """Queue a change for the gradients that are in flight, and return the other tensors."""
    keepers, operation = _keepers(tensors), Operation(lambda _, grads: run(grads))
    for keeper in keepers.values():
        keeper.round.note_change([keeper.record], factor)
    with guard.lock:
        pending = {
            at: each for at, each in keepers.items() if each.bucket.phase is BucketPhase.PENDING
        }
        for keeper in pending.values():
            keeper.bucket.enqueue(operation, keeper.record)
    return [tensor for place, tensor in enumerate(tensors) if place not in pending]


def _later(
    tensors: Sequence[Tensor], run: Callable[[list[Tensor]], object], factor: Any = None
) -> None:
    """Change tensors in place: when they have landed, or else now."""
    # A rank that skipped backward has nothing to change yet. Its peers notice only real changes.
    rounds = {keeper.round for keeper in _keepers(tensors).values()}
    if not any(round.wait_for_roll_call().in_step for round in rounds):
        tensors = _enqueue(tensors, run, factor)
    if tensors:
        run(list(map(guard.opened, tensors)))


def _zero(function: Any, target: Any) -> Any:
    one = isinstance(target, Tensor)
    rest = _enqueue([target] if one else target, compat.zero_all)
    if rest:
        compat.zero_all(list(map(guard.opened, rest)))
    return target


def _change(function: Any, target: Any, *args: Any, **kwargs: Any) -> Any:
    """Scale or clamp by single numbers."""
    tensors = [target] if (one := isinstance(target, Tensor)) else target
    if not _keepers(tensors) or not all(map(_is_number, (*args, *kwargs.values()))):
        return NotImplemented
    args, kwargs = tuple(map(_frozen, args)), {name: _frozen(v) for name, v in kwargs.items()}
    factor = args[0] if function in operators.MULTIPLYING and args else None
    if function in operators.DIVIDING and args and not kwargs:
        factor = torch.as_tensor(
            args[0], dtype=torch.float64, device=getattr(args[0], "device", devices.HOST)
        ).reciprocal()
    if _is_one(factor):
        return target

    def run(grads: list[Tensor]) -> None:
        for each in grads if one else [grads]:
            function(each, *args, **kwargs)

    _later(tensors, run, factor)
    return target


def _unscale(function: Any, grads: Sequence[Tensor], found_inf: Tensor, inverse: Tensor) -> Any:
    checked: set[int] = set()
    for places, squares in _squares(grads):
        if squares.is_cpu:
            # A square can overflow though no element has, so those are looked at.
            checked.update(compress(places, squares.isfinite().tolist()))
        else:
            found_inf.masked_fill_(~squares.isfinite().all().to(found_inf.device), 1)
            checked.update(places)
    if not checked:
        return NotImplemented
    if rest := [guard.opened(grad) for place, grad in enumerate(grads) if place not in checked]:
        function(rest, found_inf, inverse)
    if not _is_one(factor := inverse.clone()):
        unused = torch.zeros_like(found_inf)
        _later([grads[at] for at in sorted(checked)], lambda g: function(g, unused, factor), factor)
    return None


def _is_number(value: Any) -> bool:
    if type(value) is Tensor:
        return not (value.ndim or value.requires_grad or value.is_complex())
    return value is None or isinstance(value, int | float)


def _frozen(value: Any) -> Any:
    return value.clone() if isinstance(value, Tensor) else value


def _is_one(factor: Any) -> bool:
    """Reading a factor that lies on a GPU would wait for that."""
    return getattr(factor, "is_cpu", True) and bool(factor == 1)


guard.ANSWERS.update({operators.NORMS: _all_norms, operators.UNSCALE: _unscale})
guard.ANSWERS.update(dict.fromkeys(operators.NORM, _one_norm))
guard.ANSWERS.update(dict.fromkeys(operators.ZEROING, _zero))
guard.ANSWERS.update(dict.fromkeys(operators.CHANGES, _change))

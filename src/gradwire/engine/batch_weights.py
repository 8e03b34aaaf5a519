"""`set_batch_weight`: makes `.grad` the mean over samples, however unevenly they are spread.

Each rank's gradients stand for `held` samples. When a pass brings `count` more, the old gradients
and the new are each scaled by their share of the whole. For a pass that is averaged, the whole is
the mean over ranks, so that the plain average comes out right. Equal counts scale nothing.

That mean takes a message before backward. A caller that knows all ranks' counts gives a `Factor`.
"""

import math
import weakref
from collections import deque
from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from gradwire import compat, devices
from gradwire.engine.collector import Collector
from gradwire.errors import UsageError

#: A number of samples or tokens. One that lies on a GPU stays there, in float64.
Count = float | Tensor
COUNTED_LATE = (
    "set_batch_weight() came after backward(), when the gradients had left.\n"
    "Call it before backward()."
)


class Factor(float):
    """In place of a count: what to multiply gradients by, until the next factor or count."""


class BatchWeights:
    """A count holds until the next, until a step, or until the gradients are found cleared."""

    def __init__(self, params: Iterable[Tensor]) -> None:
        self.params = list(params)
        #: Counts from a GPU, which are checked once they have come down.
        self._unchecked: deque[devices.Download] = deque()
        self._given = 1.0
        self.reset()

    @property
    def factor(self) -> Count:
        """What this pass's gradients are multiplied by."""
        return self._given if self.count is None else self._counted

    @property
    def neutral(self) -> bool:
        """Whether this pass's gradients are known to need no scaling."""
        return not isinstance(self.factor, Tensor) and self.factor == 1

    def reset(self) -> None:
        self.count: Count | None = None
        #: Whether no backward pass has used the count yet.
        self.fresh = False
        #: Whether the gradients may have been zeroed since the last pass.
        self.doubtful = False
        self._held: Count | None = None
        self._counted: Count = 1.0

    def set(self, count: object) -> None:
        if isinstance(count, Factor):
            self._given = float(count)
            return
        while self._unchecked and self._unchecked[0].event.done:
            _checked(self._unchecked.popleft().wait().item())
        if isinstance(count, Tensor) and devices.has_streams(count.device) and count.numel() == 1:
            self.count = count.detach().reshape(()).to(torch.float64, copy=True)
            self._unchecked.append(devices.Download(self.count))
        else:
            self.count = _checked(count)
        self.fresh = True

    def note_zero_grad(self) -> None:
        self.doubtful = True

    def begin(self, mean_over_ranks: Callable[[Count], Count] | None = None) -> None:
        """A pass begins, which is averaged if there is a function. Nothing may be in flight."""
        if self.count is None:
            self.doubtful = False
            return
        with compat.plain_modes():
            grads = [param.grad for param in self.params if param.grad is not None]
            # After a step, a new count starts afresh either way, and a look would wait for a GPU.
            matters = self._held is not None or not self.fresh
            if self.doubtful and matters and not any(grad.any() for grad in grads):
                self._held = None
                if not self.fresh:
                    return self.reset()
            # The first count also covers any passes before it.
            held = self.count if self._held is None else self._held
            mine = held + self.count if self.fresh and self._held is not None else held
            whole = mine if mean_over_ranks is None else mean_over_ranks(mine)
            _scale(grads, _share(held, whole))
            self._counted = _share(self.count, whole)
            if isinstance(self._counted, Tensor):
                self._empty = self._counted == 0
        self._held, self.fresh = whole, False
        # GradScaler may skip the step, and model.zero_grad() tells no optimizer.
        self.doubtful = mean_over_ranks is not None

    def weigh(self, grad: Tensor | None) -> Tensor | None:
        """What to accumulate in place of `grad`, or None to leave it."""
        if grad is None or self.neutral:
            return None
        # The mean loss of an empty batch is NaN.
        factor = self.factor
        if isinstance(factor, Tensor) and _beside(grad, factor):
            return (grad * factor).to(grad.dtype).masked_fill_(self._empty, 0)
        return grad * number if (number := float(factor)) else torch.zeros_like(grad)


def _checked(count: object) -> float:
    try:
        number = float(count)  # type: ignore[arg-type]
    except (TypeError, ValueError, RuntimeError):
        number = math.nan
    if isinstance(count, str) or not 0 <= number < math.inf:
        raise UsageError(
            f"set_batch_weight takes a number of samples or tokens, 0 or more, not {count!r}."
        )
    return number


def _share(part: Count, whole: Count) -> Count:
    if isinstance(whole, Tensor):
        return torch.where(whole > 0, part / whole, 0)
    return part / whole if whole else 0.0


def _beside(grad: Tensor, factor: Tensor) -> bool:
    return grad.layout is torch.strided and grad.device == factor.device


def _scale(grads: list[Tensor], factor: Count) -> None:
    """A factor of 0 also clears a NaN."""
    if not grads:
        return
    if isinstance(factor, Tensor) and all(_beside(grad, factor) for grad in grads):
        devices.multiply(grads, factor)
        empty = factor == 0
        for grad in grads:
            grad.masked_fill_(empty, 0)
    elif not (number := float(factor)):
        compat.zero_all(grads)
    elif number != 1:
        compat.multiply_all(grads, number)


class LocalWeights:
    """The batch weights of a rank with no reducer. Optimizers that share a parameter share one."""

    def __init__(self) -> None:
        self.batch_weights = BatchWeights(())
        self._collector = Collector((), self)
        weakref.finalize(self, self._collector.remove)

    @staticmethod
    def of(params: Iterable[Tensor]) -> "LocalWeights":
        new = {id(param): param for param in params}
        sharing = (each for each in _local if any(id(p) in new for p in each._collector.params))
        found = next(sharing, None) or LocalWeights()
        _local.add(found)
        for param in found._collector.params:
            new.pop(id(param), None)
        found._collector.extend(new.values())
        found.batch_weights.params += new.values()
        return found

    def before_backward(self) -> None:
        self.batch_weights.begin(lambda mine: mine)

    def before_gradient(self, index: int, grad: Tensor | None) -> Tensor | None:
        return self.batch_weights.weigh(grad)

    def after_gradient(self, index: int) -> None:
        """Nothing travels."""

    def after_backward(self) -> None:
        """Nothing travels."""


_local: "weakref.WeakSet[LocalWeights]" = weakref.WeakSet()

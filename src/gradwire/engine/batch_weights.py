"""`set_batch_weight`: makes `.grad` the mean over samples, however unevenly they are spread.

Each rank's gradients stand for `held` samples. When a pass brings `count` more, the old gradients
and the new are each scaled by their share of the whole. For a pass that is averaged, the whole is
the mean over ranks, so that the plain average comes out right. Equal counts scale nothing.
"""

import math
import weakref
from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from gradwire import compat
from gradwire.engine.collector import Collector
from gradwire.errors import UsageError


class BatchWeights:
    """A count holds until the next, until a step, or until the gradients are found cleared."""

    def __init__(self, params: Iterable[Tensor]) -> None:
        self.params = list(params)
        self.reset()

    def reset(self) -> None:
        self.count: float | None = None
        #: Whether no backward pass has used the count yet.
        self.fresh = False
        #: Whether the gradients may have been zeroed since the last pass.
        self.doubtful = False
        self._held: float | None = None
        self.factor = 1.0

    def set(self, count: object) -> None:
        try:
            number = float(count)  # type: ignore[arg-type]
        except (TypeError, ValueError, RuntimeError):
            number = math.nan
        if isinstance(count, str) or not 0 <= number < math.inf:
            raise UsageError(
                f"set_batch_weight takes a number of samples or tokens, 0 or more, not {count!r}."
            )
        self.count, self.fresh = number, True

    def note_zero_grad(self) -> None:
        self.doubtful = True

    def begin(self, mean_over_ranks: Callable[[float], float] | None = None) -> None:
        """A pass begins, which is averaged if there is a function. Nothing may be in flight."""
        if self.count is None:
            self.doubtful = False
            return
        with compat.plain_modes():
            grads = [param.grad for param in self.params if param.grad is not None]
            if self.doubtful and not any(grad.any() for grad in grads):
                self._held = None
                if not self.fresh:
                    return self.reset()
            # The first count also covers any passes before it.
            held = self.count if self._held is None else self._held
            mine = held + self.count if self.fresh and self._held is not None else held
            whole = mine if mean_over_ranks is None else mean_over_ranks(mine)
            if grads and not held:
                compat.zero_all(grads)
            elif grads and held != whole:
                compat.multiply_all(grads, held / whole)
        self.factor = self.count / whole if whole else 0.0
        self._held, self.fresh = whole, False
        # GradScaler may skip the step, and model.zero_grad() tells no optimizer.
        self.doubtful = mean_over_ranks is not None

    def weigh(self, grad: Tensor | None) -> Tensor | None:
        """What to accumulate in place of `grad`, or None to leave it."""
        if grad is None or self.factor == 1:
            return None
        # The mean loss of an empty batch is NaN.
        return grad * self.factor if self.factor else torch.zeros_like(grad)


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

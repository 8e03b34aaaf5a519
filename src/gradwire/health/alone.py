"""The checks that need no peer, for a rank that is alone or asynchronous."""

import time
from collections.abc import Sequence

from torch import Tensor, nn

from gradwire import compat
from gradwire.health.judge import Judge
from gradwire.health.probe import GAP_EVERY, Probe


class AloneChecks:
    def __init__(self, model: nn.Module, params: Sequence[Tensor], rank: int) -> None:
        names = {id(param): name for name, param in model.named_parameters()}
        self._params = params
        self._probe = Probe(params, time.perf_counter, compares=False)
        self._probe.gap.know(model)
        self.judge = Judge(
            [(names.get(id(p), f"parameter {n}"), p) for n, p in enumerate(params)], 0, first=rank
        )

    def after_step(self, step: int, waited: float) -> None:
        with compat.unguarded():
            grads = reversed(list(enumerate(param.grad for param in self._params)))
            self._probe.sample_rest({number: grad for number, grad in grads if grad is not None})
        vitals = self._probe.take(step - 1, waited)
        self.judge.hear([vitals], vitals.round + 1, None)
        self.judge.confirm()
        if step % GAP_EVERY == 0 and not compat.compiler_is_used():
            self._probe.gap.start()

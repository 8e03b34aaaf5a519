"""One rank with no peers: the optimizer's own step, with batch weights and the live checks."""

import weakref
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from gradwire import signals
from gradwire.engine import clipping
from gradwire.engine.batch_weights import LocalWeights
from gradwire.engine.table import parameters_of
from gradwire.findings import Finding
from gradwire.health.monitor import Monitor
from gradwire.strategies.base import Closure, Stats, Strategy


class Alone(Strategy):
    def __init__(self, model: nn.Module, optimizer: Optimizer, rank: int = 0) -> None:
        super().__init__(model, optimizer)
        names = {id(param): name for name, param in model.named_parameters()}
        params = parameters_of(optimizer)
        named = [(names.get(id(p), f"parameter {at}"), p) for at, p in enumerate(params)]
        self._findings: list[Finding] = []
        modules = list(model.modules())
        self._monitor = Monitor(named, modules, (), rank, self._findings, alone=True)
        self._weights: LocalWeights | None = None
        self._untap = weakref.finalize(self, self._monitor.pause)

    def step(self, closure: Closure | None, kwargs: dict[str, Any]) -> Any:
        with nullcontext() if closure else signals.Hold():
            loss = self.optimizer.step(*([closure] if closure else []), **kwargs)
            self._count_step(0.0)
        return loss

    def note_zero_grad(self) -> None:
        if self._weights is not None:
            self._weights.batch_weights.note_zero_grad()

    def set_batch_weight(self, count: float | Tensor) -> None:
        self._weights = LocalWeights.of([*self.model.parameters(), *parameters_of(self.optimizer)])
        self._weights.batch_weights.set(count)

    def clip(self, max_norm: float) -> Tensor:
        return clipping.clip_locally(list(dict.fromkeys(parameters_of(self.optimizer))), max_norm)

    def findings(self) -> list[Finding]:
        return list(self._findings)

    def stats(self) -> Stats:
        return replace(super().stats(), breakdown=self._monitor.breakdown())

    def close(self) -> None:
        self._untap()
        self._weights = None

    def _count_step(self, waited: float) -> None:
        super()._count_step(waited)
        self._monitor.check_alone(self.steps, waited)
        if self._weights is not None:
            self._weights.batch_weights.reset()

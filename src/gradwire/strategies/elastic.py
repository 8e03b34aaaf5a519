"""In an elastic job: a new strategy for each generation of ranks, around one optimizer."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any, NoReturn, Protocol

import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import LBFGS, Optimizer

from gradwire import signals
from gradwire.errors import UsageError
from gradwire.findings import Finding
from gradwire.strategies.alone import Alone
from gradwire.strategies.base import Closure, Options, Stats, Strategy, evaluate
from gradwire.strategies.local import Local
from gradwire.strategies.replicated import Replicated


class StepJournal(Protocol):
    """What lets the job undo a step that a fault has cut short."""

    def before_pass(self) -> None: ...

    def before_step(self, strategy: "Elastic") -> None: ...

    def note_step(self, strategy: "Elastic") -> None: ...

    def after_step(self, strategy: "Elastic") -> None: ...


class Elastic(Strategy):
    """It trains only between `start` and `stop`."""

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer,
        group: dist.ProcessGroup | None,
        options: Options,
    ) -> None:
        super().__init__(model, optimizer)
        _check(optimizer, group, options)
        self.options = options
        self._running: tuple[Strategy, StepJournal] | None = None
        #: Those of the generations that have ended.
        self._stats, self._findings = super().stats(), list[Finding]()

    def start(self, group: dist.ProcessGroup, journal: StepJournal) -> None:
        """This is a collective call. The ranks hold the same weights and state."""
        inner: Strategy
        if group.size() == 1:
            inner = Alone(self.model, self.optimizer)
        else:
            kind = Local if self.options.local else Replicated
            inner = kind(self.model, self.optimizer, group, self.options)
        inner.on_pass(journal.before_pass)
        self._running = inner, journal

    def stop(self) -> list[Tensor]:
        """It waits for no rank. Returns the weights whose update was still on its way."""
        if self._running is None:
            return []
        inner = self._running[0]
        self._stats, self._findings, self._running = self.stats(), self._known(inner), None
        return inner.give_up()

    def settle(self) -> None:
        self._inner().settle()

    def step(self, closure: Closure | None, kwargs: dict[str, Any]) -> Any:
        inner, journal = self._running or self._refuse()
        loss = evaluate(closure, {})
        with signals.Hold():
            journal.before_step(self)
            before = inner.steps
            try:
                result = inner.step(None, kwargs)
            finally:
                # A fault can also strike after the update, while the buffers travel.
                if inner.steps > before:
                    journal.note_step(self)
            journal.after_step(self)
        return result if closure is None else loss

    def note_zero_grad(self) -> None:
        if self._running is not None:
            self._inner().note_zero_grad()

    def set_batch_weight(self, count: float | Tensor) -> None:
        self._inner().set_batch_weight(count)

    def clip(self, max_norm: float) -> Tensor:
        return self._inner().clip(max_norm)

    def no_sync(self) -> AbstractContextManager[None]:
        return self._inner().no_sync()

    def synchronize(self) -> None:
        if self._running is not None:
            self._inner().synchronize()

    def equalize(self) -> None:
        if self._running is not None:
            self._inner().equalize()

    def gather_state(self) -> None:
        """Residuals and other hosts' states belong to one set of ranks and are not saved."""
        self.synchronize()

    def consolidate(self) -> None:
        self.equalize()

    def add_parameters(self) -> None:
        if self._running is not None:
            raise UsageError(
                "An elastic job cannot add a parameter group while it runs: a rank that joins "
                "would lack it.\nAdd the group before job.run(), with requires_grad=False until "
                "it is to train."
            )

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if self._running is not None:
            raise UsageError(
                "An elastic job calls your function again after each change of ranks, and would "
                "load this state again.\nLoad a checkpoint before job.run()."
            )
        super().load_state_dict(state)

    def findings(self) -> list[Finding]:
        return list(self._findings) if self._running is None else self._known(self._inner())

    def stats(self) -> Stats:
        if self._running is None:
            return self._stats
        now = self._inner().stats()
        totals = ("steps", "compute_seconds", "wait_seconds", "bytes_sent")
        return replace(now, **{n: getattr(now, n) + getattr(self._stats, n) for n in totals})

    def close(self) -> None:
        self.synchronize()

    def _known(self, inner: Strategy) -> list[Finding]:
        return list({each.code: each for each in (*inner.findings(), *self._findings)}.values())

    def _inner(self) -> Strategy:
        return (self._running or self._refuse())[0]

    def _refuse(self) -> NoReturn:
        raise UsageError(
            "In an elastic job, an optimizer trains only inside job.run().\n"
            "Give it to the GlobalLoader, and that loader to job.run()."
        )


def _check(optimizer: Optimizer, group: dist.ProcessGroup | None, options: Options) -> None:
    if options.shard or options.shard_optimizer:
        raise UsageError(
            "An elastic job cannot shard: a lost rank would take its shard with it.\n"
            "Leave out shard and shard_optimizer, or restart from checkpoints instead."
        )
    if options.kvstore == "dist_async":
        raise UsageError(
            'An elastic job needs all ranks to step together.\nLeave out kvstore="dist_async".'
        )
    if group is not None:
        raise UsageError("An elastic job chooses its own ranks.\nLeave out process_group.")
    if isinstance(optimizer, LBFGS):
        raise UsageError(
            "An elastic job cannot undo half a step of LBFGS, which runs several backward passes."
            "\nUse another optimizer, or restart from checkpoints instead."
        )

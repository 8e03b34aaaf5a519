"""Every rank holds the whole model and the whole optimizer, and steps on averaged gradients."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from gradwire import compat, signals, updater
from gradwire.engine import clipping, gates, residuals, sharing
from gradwire.engine.gates import Outcome
from gradwire.engine.reducer import Reducer
from gradwire.engine.replicas import Buffers
from gradwire.engine.table import Record
from gradwire.errors import GradwireError, UsageError
from gradwire.findings import Finding
from gradwire.strategies import describing
from gradwire.strategies.base import (
    STATE_KEY,
    Closure,
    Options,
    Stats,
    Strategy,
    evaluate,
    is_spread,
)

#: Of the residuals and routes in a `state_dict()`.
_STATE_VERSION = 1


class Replicated(Strategy):
    """Making one is a collective call."""

    def __init__(
        self, model: nn.Module, optimizer: Optimizer, group: dist.ProcessGroup, options: Options
    ) -> None:
        super().__init__(model, optimizer)
        self._options = options
        self._share = sharing.Share(model, optimizer, group, options.compression)
        self._join()
        #: The optimizer's parameters, each with the number of its group, and what that came from.
        self._groups: dict[Record, int] = {}
        self._listed: object = None
        self._has_duplicates = False
        _own_state(optimizer)
        self._hook = optimizer.register_load_state_dict_post_hook(_own_state)
        self._outcome = Outcome(0, "")
        #: The round after which `consolidate` gathered the state of compression, and that state.
        self._gathered: tuple[object, dict[str, Any]] | None = None
        self._start_clock(self._share.reducer.link.waited)

    def step(self, closure: Closure | None, kwargs: dict[str, Any]) -> Any:
        reducer = self._reducer()
        # An optimizer that may call the closure many times, such as LBFGS, must get it itself.
        if closure is not None and self._steps_itself(kwargs):
            loss = self._step_with_closure(reducer, closure, kwargs)
            with signals.Hold():
                self._after_step(reducer, Outcome(0, "the optimizer runs a closure"))
            return loss
        loss = evaluate(closure, {})
        with signals.Hold():
            reducer.ensure_round(self._share.stepped_at_round)
            outcome, result = self._update(reducer, kwargs)
            self._after_step(reducer, outcome)
        return result if closure is None else loss

    def add_parameters(self) -> None:
        self._reducer()

    def note_zero_grad(self) -> None:
        self._share.reducer.batch_weights.note_zero_grad()

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        reducer = self._share.reducer
        before, reducer.syncing = reducer.syncing, False
        try:
            yield
        finally:
            reducer.syncing = before

    def set_batch_weight(self, count: float | Tensor) -> None:
        self._reducer().batch_weights.set(count)

    def clip(self, max_norm: float) -> Tensor:
        reducer = self._reducer()
        with signals.Hold():
            round, records = reducer.ensure_round(self._share.stepped_at_round), list(self._groups)
            reducer.clipped = True
            if reducer.inline:
                return clipping.clip_locally([record.param for record in records], max_norm)
            return clipping.clip(round, reducer.link, records, max_norm, reducer.step_number + 1)

    def synchronize(self) -> None:
        self._share.reducer.synchronize()

    def consolidate(self) -> None:
        reducer = self._reducer()
        reducer.synchronize()
        if self._options.compression:
            with signals.Hold(), compat.plain_modes():
                reducer.conclude()
                owed = residuals.gather(reducer.link, list(self._groups))
            state = {"version": _STATE_VERSION, "residuals": owed, "routes": reducer.router.state()}
            self._gathered = reducer.round, state

    def state_dict(self) -> dict[str, Any]:
        state, round = self._inner_state_dict(), self._share.reducer.round
        if self._gathered is not None and self._gathered[0] is round:
            return {**state, STATE_KEY: self._gathered[1]}
        if self._options.compression and (round is not None or self.steps):
            warnings.warn(
                "This state_dict() lacks the residuals of compression, so a run that resumes from "
                "it will differ slightly. Call optimizer.consolidate_state_dict() on all ranks "
                "first.",
                stacklevel=3,
            )
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self._gathered, reducer, own = None, self._reducer(), state.get(STATE_KEY)
        if not self._options.compression:
            return
        if own is not None and own["version"] > _STATE_VERSION:
            raise UsageError("This optimizer state is from a later gradwire. Upgrade gradwire.")
        saved = own["residuals"] if own else {}
        reducer.forget_plans()
        with compat.plain_modes():
            residuals.load(reducer.link, list(self._groups), saved)
        # With other ranks, payloads have other sizes and limits.
        if own and all(len(ranks) == reducer.link.size for ranks in saved.values()):
            reducer.router.load(own["routes"])
        reducer.listen()

    def findings(self) -> list[Finding]:
        reducer = self._share.reducer
        # After a peer's failure, what was found before it matters most.
        with suppress(GradwireError):
            reducer.monitor.review()
        return list(reducer.table.findings)

    def stats(self) -> Stats:
        reducer = self._share.reducer
        return replace(
            super().stats(),
            wait_seconds=reducer.link.waited - self._waited_before,
            bytes_sent=reducer.link.data.bytes_sent - self._share.bytes_before,
            deferred_parameters=self._outcome.deferred,
            routes=describing.routes(reducer),
            plan=describing.plan(reducer),
            reason=describing.reason(reducer, self._outcome),
        )

    def close(self) -> None:
        self._hook.remove()
        self._share.leave()

    def _steps_itself(self, kwargs: dict[str, Any]) -> bool:
        return bool(kwargs or updater.why_whole(self.optimizer))

    def _update(self, reducer: Reducer, kwargs: dict[str, Any]) -> tuple[Outcome, Any]:
        """Update the weights, or put that off. Also returns what the optimizer's step returned."""
        reason = self._why_whole(reducer) or ("step() was given arguments" if kwargs else None)
        if reason is None:
            return reducer.gates.step(self.optimizer, self._groups), None
        reducer.gates.prepare_whole_step(self._groups)
        with reducer.clock.working():
            result = self.optimizer.step(**kwargs)
        return Outcome(0, reason), result

    def _why_whole(self, reducer: Reducer) -> str | None:
        """Why the whole update must happen inside `step()`, if it must."""
        if not self._options.priority:
            return "priority=False"
        if reducer.table.compiled:
            return "the model is compiled, and a guard would break its graphs"
        if (reason := updater.why_whole(self.optimizer)) is not None:
            return reason
        if self._has_duplicates:
            return "the optimizer lists a parameter twice"
        if reducer.inline:
            return "the plan is inline"
        return "something holds optimizer.state" if gates.state_is_kept(self.optimizer) else None

    def _step_with_closure(self, reducer: Reducer, closure: Closure, kwargs: dict[str, Any]) -> Any:
        weights = reducer.batch_weights
        count = weights.count if weights.fresh else None

        def averaged() -> Any:
            if count is not None:
                weights.set(count)
            loss = closure()
            with signals.Hold():
                reducer.ensure_round(self._share.stepped_at_round)
                self._share.stepped_at_round = reducer.rounds
                reducer.gates.prepare_whole_step(self._groups)
            return loss

        reducer.gates.prepare_whole_step(self._groups)
        return self.optimizer.step(averaged, **kwargs)

    def _after_step(self, reducer: Reducer, outcome: Outcome) -> None:
        self._outcome, self._gathered = outcome, None
        self._share.stepped_at_round = reducer.rounds
        self._count_step(reducer.link.waited)
        reducer.count_step(self.steps)
        self._buffers.follow_first(reducer.link, self.steps)

    def _inner_state_dict(self) -> dict[str, Any]:
        return self.optimizer.state_dict()

    def _reducer(self) -> Reducer:
        """The reducer, after taking in any change to the optimizer's lists of parameters."""
        lists = [list(map(id, group["params"])) for group in self.optimizer.param_groups]
        if self._listed != (lists, self._share.reducer.link.name):
            if any(key not in self._share.reducer.table.by_id for keys in lists for key in keys):
                self._join()
            records = self._share.reducer.table.by_id
            self._groups = {records[key]: at for at, keys in enumerate(lists) for key in keys}
            self._listed = lists, self._share.reducer.link.name
            self._has_duplicates = len(self._groups) < sum(map(len, lists))
        return self._share.reducer

    def _join(self) -> None:
        options, optimizer = self._options, self.optimizer
        # Once the state is in shards, ranks hold that of different parameters.
        with_state = 0 if is_spread(optimizer) else sum(map(bool, optimizer.state.values()))
        settings = {
            "shard_optimizer": options.shard_optimizer,
            "The optimizer's class": type(optimizer).__name__,
            "The number of parameters with optimizer state": with_state,
        }
        self._share.join(options.kvstore, options.priority, options.timeout, settings)
        self._buffers = Buffers(self.model)


def _own_state(optimizer: Optimizer) -> None:
    """Copy any state that was loaded without a copy.

    Otherwise a checkpoint left in a variable would count as kept state for the rest of the run.
    """
    if updater.grain(optimizer) in (updater.Grain.ELEMENT, updater.Grain.TENSOR):
        for param, state in optimizer.state.items():
            if isinstance(param, Tensor):
                state.update({name: updater.copied(value) for name, value in state.items()})

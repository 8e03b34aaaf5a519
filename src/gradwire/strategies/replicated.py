"""Every rank holds the whole model and the whole optimizer, and steps on averaged gradients."""

import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from gradwire import compat, grains, signals, updater
from gradwire.engine import causes, clipping, residuals, sharing
from gradwire.engine.causes import Cause
from gradwire.engine.gates import Deferral
from gradwire.engine.reducer import Reducer
from gradwire.engine.table import Record, named_parameters
from gradwire.engine.trial import UpdateTrial
from gradwire.errors import UsageError
from gradwire.findings import Finding
from gradwire.strategies import describing
from gradwire.strategies.base import (
    STATE_KEY,
    Closure,
    Options,
    Stats,
    Strategy,
    evaluate,
)

#: Of the residuals and routes in a `state_dict()`.
_STATE_VERSION = 1
_CLOSURE = Cause("the optimizer runs a closure")


class Replicated(Strategy):
    """Making one is a collective call."""

    def __init__(
        self, model: nn.Module, optimizer: Optimizer, group: dist.ProcessGroup, options: Options
    ) -> None:
        super().__init__(model, optimizer)
        self._options = options
        self._share = sharing.Share(model, group, options.compression)
        self._join()
        #: The optimizer's parameters, each with the number of its group, and what that came from.
        self._groups: dict[Record, int] = {}
        self._listed: object = None
        self._undo = ExitStack()
        if grains.is_per_tensor(updater.plain_class(optimizer)):
            _own_state(optimizer)
            self._undo.enter_context(optimizer.register_load_state_dict_post_hook(_own_state))
        self._outcome = Deferral(0, "")
        #: The round after which `consolidate` gathered the state of compression, and that state.
        self._gathered: tuple[object, dict[str, Any]] | None = None
        self._start_clock(self._share.reducer.link.waited)

    def step(self, closure: Closure | None, kwargs: dict[str, Any]) -> Any:
        reducer = self._reducer()
        # An optimizer that may call the closure many times, such as LBFGS, must get it itself.
        if closure is not None and self._needs_closure(kwargs):
            reducer.monitor.note_optimizer(self.optimizer)
            loss = self._step_with_closure(reducer, closure, kwargs)
            with signals.Hold():
                self._after_step(reducer, Deferral(0, _CLOSURE.what), by_closure=True)
            return loss
        loss = evaluate(closure, {})
        with signals.Hold():
            reducer.ensure_round(self._share.stepped_at_round)
            reducer.monitor.check_weights()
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
            reducer.clips += 1
            if reducer.inline:
                return clipping.clip_locally([record.param for record in records], max_norm)
            return clipping.clip(round, records, max_norm)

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
        state, round = self.optimizer.state_dict(), self._share.reducer.round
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
        own = None if own is None or "local" in own else own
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
        return describing.findings(self._share.reducer.monitor, self._share.reducer.table)

    def stats(self) -> Stats:
        waited = self._share.reducer.link.waited - self._waited_before
        return describing.stats(super().stats(), self._share, self._outcome, waited)

    def close(self) -> None:
        self._undo.close()
        self._share.leave()

    def on_pass(self, callback: Callable[[], None]) -> None:
        self._share.reducer.before_pass = callback

    def settle(self) -> None:
        self._share.reducer.settle_all()

    def give_up(self) -> list[Tensor]:
        self._undo.close()
        return [record.param for record in self._share.give_up()]

    def _needs_closure(self, kwargs: dict[str, Any]) -> bool:
        optimizer = self.optimizer
        return bool(kwargs or causes.of_optimizer(optimizer) or compat.has_step_hooks(optimizer))

    def _update(self, reducer: Reducer, kwargs: dict[str, Any]) -> tuple[Deferral, Any]:
        """Update the weights, or put that off. Also returns what the optimizer's step returned."""
        cause = reducer.why_whole(self.optimizer) or (causes.ARGUMENTS if kwargs else None)
        if cause is None and not compat.has_step_hooks(self.optimizer):
            return reducer.gates.step(self.optimizer, self._groups), None
        outcome = reducer.gates.prepare_whole_step(self._groups, cause or causes.HOOKS)
        trial = UpdateTrial(self.optimizer, speaks=reducer.notices.speaks)
        if self._options.priority:
            trial.begin()
        with reducer.clock.working():
            result = self.optimizer.step(**kwargs)
        trial.end()
        return outcome, result

    def _step_with_closure(self, reducer: Reducer, closure: Closure, kwargs: dict[str, Any]) -> Any:
        weights = reducer.batch_weights
        trial = UpdateTrial(self.optimizer, speaks=reducer.notices.speaks)
        count = weights.count if weights.fresh else None
        cause = causes.of_optimizer(self.optimizer) or _CLOSURE

        def averaged() -> Any:
            if count is not None:
                weights.set(count)
            loss = closure()
            with signals.Hold():
                reducer.ensure_round(self._share.stepped_at_round)
                self._share.stepped_at_round = reducer.rounds
                reducer.gates.prepare_whole_step(self._groups, cause)
                trial.begin()
            return loss

        reducer.gates.prepare_whole_step(self._groups, _CLOSURE)
        loss = self.optimizer.step(averaged, **kwargs)
        trial.end()
        return loss

    def _after_step(self, reducer: Reducer, outcome: Deferral, *, by_closure: bool = False) -> None:
        self._outcome, self._gathered = outcome, None
        self._share.stepped_at_round = reducer.rounds
        self._count_step(reducer.link.waited)
        reducer.steps += 1
        reducer.count_step(self.steps, by_closure=by_closure)
        # DDP's class sends the buffers itself, before forward.
        if self._buffers and not reducer.wrapper_shares:
            buffers = (buffer for table in self._buffers for _, buffer in table.items())
            reducer.follow_first(buffers, f"called step() for step {self.steps}")

    def _reducer(self) -> Reducer:
        """The reducer, after taking in any change to the optimizer's lists of parameters."""
        lists = [list(map(id, group["params"])) for group in self.optimizer.param_groups]
        if self._listed != (lists, self._share.reducer.link.name):
            if any(key not in self._share.reducer.table.by_id for keys in lists for key in keys):
                self._join()
            self._groups = self._share.reducer.table.groups_in(self.optimizer)
            self._listed = lists, self._share.reducer.link.name
        return self._share.reducer

    def _join(self) -> None:
        options, optimizer = self._options, self.optimizer
        states = getattr(optimizer, "state", {})
        # Once the state is in shards, ranks hold that of different parameters.
        with_state = 0 if updater.is_spread(optimizer) else sum(map(bool, states.values()))
        settings = {
            "shard_optimizer": options.shard_optimizer,
            "The optimizer's class": type(optimizer).__name__,
            "The number of parameters with optimizer state": with_state,
        }
        named = named_parameters(self.model, optimizer)
        self._share.join(named, options.kvstore, options.priority, options.timeout, settings)
        self._buffers = compat.buffer_tables(self.model)


def _own_state(optimizer: Optimizer) -> None:
    """Copy any state that was loaded without a copy.

    Otherwise a checkpoint left in a variable would count as kept state for the rest of the run.
    """
    for param, state in optimizer.state.items():
        if isinstance(param, Tensor):
            state.update({name: updater.copied(value) for name, value in state.items()})

"""The strategies in which each rank updates only the parts that it owns, by `gradwire.shards`."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from gradwire import compat, signals, updater
from gradwire.engine import clipping
from gradwire.engine.gates import Deferral
from gradwire.engine.reducer import Reducer
from gradwire.engine.table import named_parameters, parameters_of
from gradwire.errors import UsageError
from gradwire.findings import Finding
from gradwire.shards import gradients, member, meta
from gradwire.shards.model import Shards, ShardSettings
from gradwire.shards.stepping import WHOLE_GRADIENTS, Stepper
from gradwire.strategies import describing
from gradwire.strategies.base import Closure, Options, Stats, Strategy, evaluate
from gradwire.strategies.replicated import Replicated

OPTION = "shard_optimizer=True"


def _settings(options: Options) -> ShardSettings:
    return ShardSettings(
        level=options.shard or "optimizer",
        compression=options.compression if options.shard else None,
        weight_memory=member.weight_bytes(options.weight_memory),
        kvstore=options.kvstore,
        priority=options.priority,
        timeout=options.timeout,
    )


class Sharded(Strategy):
    """`shard="gradients"` or `"weights"`. Making one is a collective call."""

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer,
        group: dist.ProcessGroup,
        options: Options,
        blank: meta.Blank | None,
    ) -> None:
        super().__init__(model, optimizer)
        named = named_parameters(model, optimizer)
        self._member = member.Member(model, named, optimizer, group, _settings(options), blank)
        self._reducer, self._shards = self._member.reducer, self._member.shards
        self._shards.states_of(optimizer)
        self._buffers = compat.buffer_tables(model)
        self._outcome = Deferral(0, "")
        self._start_clock(self._shards.link.waited)

    def step(self, closure: Closure | None, kwargs: dict[str, Any]) -> Any:
        member.require_per_tensor(self.optimizer)
        if compat.has_step_hooks(self.optimizer):
            raise UsageError("shard cannot run step hooks.\nDo that work beside optimizer.step().")
        loss, reducer, number = evaluate(closure, kwargs), self._reducer, self.steps + 1
        with signals.Hold():
            self.add_parameters()
            reducer.ensure_round(self._member.stepped_at_round)
            # On a GPU's stream, buffers that came after the gathers would hold up forward.
            if self._buffers and not reducer.wrappers:
                buffers = [buffer for table in self._buffers for _, buffer in table.items()]
                reducer.follow_first(buffers, f"called step() for step {number}")
            self._outcome = Stepper(self._shards).step(self.optimizer, number)
            self._member.stepped_at_round = reducer.rounds
            self._count_step(self._shards.link.waited)
            reducer.steps += 1
            reducer.count_step(number)
        return loss

    def add_parameters(self) -> None:
        if _has_new(self._shards, self.optimizer):
            self._member.add(named_parameters(self.model, self.optimizer))
        self._shards.states_of(self.optimizer)

    def note_zero_grad(self) -> None:
        self._reducer.batch_weights.note_zero_grad()

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        before, self._reducer.syncing = self._reducer.syncing, False
        try:
            yield
        finally:
            self._reducer.syncing = before

    def set_batch_weight(self, count: float | Tensor) -> None:
        self._reducer.batch_weights.set(count)

    def clip(self, max_norm: float) -> Tensor:
        with signals.Hold():
            self._reducer.ensure_round(self._member.stepped_at_round)
            self._reducer.clips += 1
            params = list(dict.fromkeys(parameters_of(self.optimizer)))
            return clipping.clip_locally(params, max_norm, gradients.squares_of)

    def synchronize(self) -> None:
        self._shards.synchronize()

    def consolidate(self) -> None:
        self._shards.consolidate(self.optimizer)

    def findings(self) -> list[Finding]:
        return describing.findings(self._reducer.monitor, self._shards.table)

    def stats(self) -> Stats:
        return describing.sharded_stats(super().stats(), self._member, self._outcome)

    def close(self) -> None:
        self._member.leave()


class ShardedState(Replicated):
    """`shard_optimizer=True`. Gradients are averaged in full, so `.grad` can be read as always."""

    def __init__(
        self, model: nn.Module, optimizer: Optimizer, group: dist.ProcessGroup, options: Options
    ) -> None:
        super().__init__(model, optimizer, group, options)
        self._shards = Shards(group, _settings(options), named_parameters(model, optimizer))
        self.add_parameters()
        link = self._shards.link
        self._link_before = link.data.bytes_sent, link.waited

    def step(self, closure: Closure | None, kwargs: dict[str, Any]) -> Any:
        updater.require_elementwise(self.optimizer, OPTION)
        loss = evaluate(closure, kwargs)
        super().step(None, {})
        return loss

    def add_parameters(self) -> None:
        super().add_parameters()
        if _has_new(self._shards, self.optimizer):
            own = set(map(id, parameters_of(self.optimizer)))
            named = [each for each in self._share.reducer.table.named if id(each[1]) in own]
            self._shards.add(named, None, self.optimizer, {})
        self._shards.states_of(self.optimizer)

    def consolidate(self) -> None:
        super().consolidate()
        self._shards.consolidate(self.optimizer)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.add_parameters()
        super().load_state_dict(state)

    def stats(self) -> Stats:
        stats, link = super().stats(), self._shards.link
        sent = link.data.bytes_sent - self._link_before[0]
        waited = link.waited - self._link_before[1]
        return replace(
            stats,
            bytes_sent=stats.bytes_sent + sent,
            wait_seconds=stats.wait_seconds + waited,
            compute_seconds=max(0.0, stats.compute_seconds - waited),
        )

    def close(self) -> None:
        try:
            super().close()
        finally:
            self._shards.close()

    def _update(self, reducer: Reducer, kwargs: dict[str, Any]) -> tuple[Deferral, Any]:
        self.add_parameters()
        reducer.monitor.count_bytes_of(self._shards.link.data)
        reducer.gates.open_all()
        outcome = reducer.gates.prepare_whole_step(self._groups, WHOLE_GRADIENTS)
        with reducer.clock.working():
            Stepper(self._shards).step(self.optimizer, self.steps + 1)
        return outcome, None


def _has_new(shards: Shards, optimizer: Optimizer) -> bool:
    return any(id(param) not in shards.table.by_id for param in parameters_of(optimizer))

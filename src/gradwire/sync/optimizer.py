"""The one line that makes a training loop data-parallel."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from gradwire import compat, world
from gradwire.errors import GradwireError, UsageError
from gradwire.findings import Finding
from gradwire.health.alone import AloneChecks
from gradwire.sync import (
    arguments,
    clipping,
    guard,
    registry,
    rivals,
    saving,
    stats,
    stepping,
    update,
    weights,
)
from gradwire.sync.engine import Engine
from gradwire.sync.replicas import Buffers
from gradwire.sync.served import Served
from gradwire.sync.settler import Slot
from gradwire.sync.shards import Shards


def _forwarded(name: str) -> Any:
    return property(
        lambda self: getattr(self._inner, name),
        lambda self, value: setattr(self._inner, name, value),
    )


class DistributedOptimizer(Optimizer):
    """Wraps `optimizer` so that it steps on gradients averaged over all ranks.

    The model stays as it is, and starts from rank 0's weights. Every rank must create its
    DistributedOptimizers, and call `backward`, `clip_grad_norm_` and `step`, in the same order.

    Args:
        optimizer: Any torch optimizer.
        model: The module whose gradients are averaged. It must not be wrapped by DDP or FSDP.
        kvstore: Where sums are made: "dist_sync" in host memory, "dist_device_sync" on the
            parameters' device, and "auto" on the device where that is possible. With
            "dist_async", each rank's gradient is an update of its own, and no rank waits.
        priority: Let averages arrive during the next forward, first layers first. With False,
            `step` waits for them all.
        compression: Send "bf16", "fp16" or "2bit" in place of exact dense gradients. What that
            leaves out is added to the next step's.
        shard_optimizer: Have each rank keep and use only its share of the optimizer's state.
        max_staleness: For "dist_async": by how many steps a rank may lead the slowest.
        process_group: The ranks to average over. The default is all.
        timeout: Seconds to wait for a stalled rank before raising.
    """

    # By name only: GradScaler must not find the inner optimizer's fused-scaling attributes.
    param_groups = _forwarded("param_groups")
    defaults = _forwarded("defaults")
    state = _forwarded("state")
    register_step_pre_hook = _forwarded("register_step_pre_hook")
    register_step_post_hook = _forwarded("register_step_post_hook")
    register_state_dict_pre_hook = _forwarded("register_state_dict_pre_hook")
    register_state_dict_post_hook = _forwarded("register_state_dict_post_hook")
    register_load_state_dict_pre_hook = _forwarded("register_load_state_dict_pre_hook")
    register_load_state_dict_post_hook = _forwarded("register_load_state_dict_post_hook")

    def __init__(
        self,
        optimizer: Optimizer,
        model: nn.Module,
        *,
        kvstore: str = "auto",
        priority: bool = True,
        compression: str | None = None,
        shard_optimizer: bool = False,
        max_staleness: int | None = None,
        process_group: dist.ProcessGroup | None = None,
        timeout: float = 600.0,
    ) -> None:
        if isinstance(optimizer, DistributedOptimizer):
            raise UsageError("The optimizer is already a DistributedOptimizer. Wrap it only once.")
        shared: dict[str, Any] = {
            "compression": compression,
            "max_staleness": max_staleness,
            "timeout": timeout,
        }
        arguments.check(
            optimizer, model, kvstore=kvstore, shard_optimizer=shard_optimizer, **shared
        )
        self._inner = optimizer
        self._claim = rivals.Claim(model)
        self._member: registry.Member | None = None
        self._served: Served | None = None
        self._shards: Shards | None = None
        group = world.group_to_use(process_group)
        if group is not None and kvstore == "dist_async":
            self._served = Served(model, optimizer, group, **shared)
        elif group is not None:
            options = registry.Options(
                group=group,
                kvstore=kvstore,
                priority=bool(priority),
                compression=compression,
                sharded=bool(shard_optimizer),
                timeout=float(timeout),
            )
            self._member = registry.Member(model, optimizer, options)
            update.own_state(optimizer)
            optimizer.register_load_state_dict_post_hook(update.own_state)
            self._shards = (
                Shards(optimizer, group.rank(), group.size()) if shard_optimizer else None
            )
        self._model = model
        self._alone: weights.Alone | None = None
        self._checks = (
            None
            if self._member
            else AloneChecks(model, list(self._params()), group.rank() if group else 0)
        )
        self._buffers = Buffers(model)
        #: What `consolidate_state_dict` gathered, which holds until the next round.
        self._gathered: tuple[int, dict[str, Any] | None] = -1, None
        self._whole: dict[Tensor, dict[str, Any]] | None = None
        self._steps = 0
        self._outcome: stepping.Outcome | None = None
        self._started = self._stepped = time.perf_counter()
        self._waited_at_step = 0.0

    def step(self, closure: Callable[[], Any] | None = None, **kwargs: Any) -> Any:
        """Update the weights. Each may still be on its way, and arrives when it is first read."""
        self._claim.check()
        if self._member is None:
            assert self._checks is not None
            loss = self._step_without_engine(closure, kwargs)
            self._checks.after_step(self._steps + 1, self._waited_at_step)
            if self._alone is not None:
                self._alone.weights.reset()
        else:
            loss = self._step(self._member, closure, kwargs)
            self._waited_at_step = self._member.engine.link.waited
        self._steps += 1
        self._gathered, self._whole = (-1, None), None
        self._stepped = time.perf_counter()
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Reset the gradients, without waiting for those in flight."""
        if (holder := self._member.engine if self._member else self._alone) is not None:
            holder.weights.doubtful = True
        stock = guard.plain_class(self._inner).zero_grad is Optimizer.zero_grad
        with compat.subclasses_off() if stock and set_to_none else nullcontext():
            if set_to_none and not stock:
                self._inner.zero_grad()
            else:
                self._inner.zero_grad(set_to_none=set_to_none)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add a group. With parameters that are new to the model, all ranks must call it."""
        self._inner.add_param_group(param_group)
        if self._member is not None:
            self._engine(self._member)
        elif self._served is not None:
            self._served.add_parameters()

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """Backward passes in this block only accumulate; the next one outside averages the sum."""
        if self._member is None:
            yield
            return
        engine = self._member.engine
        before, engine.syncing = engine.syncing, False
        try:
            yield
        finally:
            engine.syncing = before

    def set_batch_weight(self, count: float | Tensor) -> None:
        """Say how many samples or tokens this rank's next mean loss covers, before `backward`.

        The gradient is then the mean over all samples of all ranks, and over all batches that
        accumulate until `step`. All ranks must call it for such a step, with 0 for an empty batch.
        """
        if self._member is not None:
            self._engine(self._member).weights.set(count)
            return
        self._alone = weights.Alone.of([*self._model.parameters(), *self._params()])
        self._alone.weights.set(count)

    def clip_grad_norm_(self, max_norm: float) -> Tensor:
        """Clip this optimizer's averaged gradients by their 2-norm, and return that norm.

        Unlike `torch.nn.utils.clip_grad_norm_`, it leaves the pulls to overlap the next forward.
        All ranks must call it.
        """
        if not float(max_norm) >= 0:
            raise UsageError(f"max_norm must be zero or more, not {max_norm}.")
        if self._member is None:
            return clipping.clip_alone(list(dict.fromkeys(self._params())), float(max_norm))
        engine = self._engine(self._member)
        engine.ensure_round(self._member.stepped_at_round)
        return clipping.clip(engine, self._slots(engine), float(max_norm))

    def synchronize(self) -> None:
        """Wait for all transfers and apply all pending updates. One rank may call it alone."""
        if self._member is not None:
            self._member.engine.check()
            self._member.engine.synchronize()
        elif self._served is not None:
            self._served.refresh()

    def consolidate_state_dict(self) -> None:
        """Gather shards and residuals for the next `state_dict`. All ranks must call it.

        With "dist_async", it also leaves every rank with the same weights and buffers.
        """
        if self._member is not None:
            engine = self._engine(self._member)
            engine.check()
            self._gathered = engine.rounds, saving.gather(engine, self._slots(engine))
            self._whole = self._shards.gather(engine.link) if self._shards else None
        elif self._served is not None:
            self._whole = self._served.gather()

    def state_dict(self) -> dict[str, Any]:
        """The inner optimizer's, with whatever was gathered. It never communicates."""
        spread, (rounds, gathered) = self._shards or self._served, self._gathered
        state = spread.whole.state_dict(self._whole) if spread else self._inner.state_dict()
        if self._member is None:
            return state
        if gathered is not None and rounds == self._member.engine.rounds:
            return {**state, saving.KEY: gathered}
        saving.warn_if_owed(self._member.engine)
        return state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load the same state on all ranks. It may come from any number of them."""
        self._inner.load_state_dict({k: v for k, v in state_dict.items() if k != saving.KEY})
        self._gathered, self._whole = (-1, None), None
        if self._member is not None and self._member.options.compression:
            engine = self._member.engine
            saving.load(engine, self._slots(engine), state_dict.get(saving.KEY))

    @property
    def findings(self) -> list[Finding]:
        """What the live checks have found so far, each kind once. One rank may read it alone."""
        if self._member is None:
            assert self._checks is not None
            return list(self._checks.judge.findings)
        # After a peer's failure, what was found before it matters most.
        with suppress(GradwireError):
            self._member.engine.review()
        return list(self._member.engine.judge.findings)

    def stats(self) -> stats.Stats:
        """Time, traffic and the plan, on this rank. It neither waits nor communicates."""
        compute = max(0.0, self._stepped - self._started - self._waited_at_step)
        if self._member is None:
            served = self._served.describe() if self._served else {}
            return stats.Stats(steps=self._steps, compute_seconds=compute, **served)
        engine = self._member.engine
        return stats.Stats(
            steps=self._steps,
            compute_seconds=compute,
            wait_seconds=engine.link.waited,
            bytes_sent=engine.link.data.bytes_sent,
            deferred_parameters=self._outcome.deferred if self._outcome else 0,
            routes=stats.describe_routes(engine),
            plan=stats.describe_plan(engine),
            reason=stats.describe_reason(engine, self._outcome),
        )

    def __repr__(self) -> str:
        return f"DistributedOptimizer({self._inner!r})"

    def __getstate__(self) -> NoReturn:
        raise UsageError(
            "A DistributedOptimizer holds connections, so it cannot be pickled or copied.\n"
            "Save optimizer.state_dict() instead."
        )

    def _params(self) -> Iterator[Tensor]:
        return (param for group in self._inner.param_groups for param in group["params"])

    def _slots(self, engine: Engine) -> list[Slot]:
        return list(dict.fromkeys(slot for _, slot in stepping.members(engine, self._inner)))

    def _engine(self, member: registry.Member) -> Engine:
        """The engine, after taking in any parameter that has been added to the optimizer."""
        known = member.engine.slot_of
        if any(id(param) not in known for param in self._params()):
            member.join()
            self._buffers = Buffers(member.model)
        return member.engine

    def _step_without_engine(
        self, closure: Callable[[], Any] | None, kwargs: dict[str, Any]
    ) -> Any:
        if self._served is None:
            return self._inner.step(*([closure] if closure else []), **kwargs)
        loss = _evaluate(closure, kwargs)
        self._served.step()
        self._waited_at_step = self._served.link.waited
        return loss

    def _step(
        self, member: registry.Member, closure: Callable[[], Any] | None, kwargs: dict[str, Any]
    ) -> Any:
        engine, inner, loss = self._engine(member), self._inner, None
        registry.watch_compiler()
        count = engine.weights.count if engine.weights.fresh else None

        def average() -> None:
            engine.ensure_round(member.stepped_at_round)
            member.stepped_at_round = engine.rounds

        def evaluate() -> Any:
            assert closure is not None
            if count is not None:
                engine.weights.set(count)
            loss = closure()
            average()
            stepping.prepare_whole_step(engine, inner)
            return loss

        if self._shards is not None:
            loss = _evaluate(closure, kwargs)
            average()
            self._outcome = stepping.Outcome(0, "each rank updates a shard, and then sends it")
            # The weights share a lane with the round's payloads, which must come first everywhere.
            engine.settler.settle_all()
            stepping.prepare_whole_step(engine, inner)
            with engine.settler.timed():
                self._shards.step(engine.link, self._steps + 1)
        # An optimizer that may call the closure many times, such as LBFGS, must get it itself.
        elif closure is not None and (kwargs or update.why_whole(inner)):
            self._outcome = stepping.Outcome(0, "the optimizer runs a closure")
            stepping.prepare_whole_step(engine, inner)
            loss = inner.step(evaluate, **kwargs)
        else:
            loss = _evaluate(closure, {})
            average()
            reason = stepping.why_baseline(engine, inner, member.options.priority)
            if reason is None and not kwargs:
                self._outcome = stepping.split_step(engine, inner)
            else:
                self._outcome = stepping.Outcome(0, reason or "step() was given arguments")
                stepping.prepare_whole_step(engine, inner)
                with engine.settler.timed():
                    result = inner.step(**kwargs)
                loss = result if closure is None else loss
        with compat.plain_modes():
            self._buffers.follow_first(engine.link, self._steps + 1)
        engine.count_step(self._steps + 1)
        return loss


def _evaluate(closure: Callable[[], Any] | None, kwargs: dict[str, Any]) -> Any:
    if kwargs:
        raise UsageError(f"This optimizer's step() takes no argument {next(iter(kwargs))!r}.")
    with torch.enable_grad():
        return None if closure is None else closure()

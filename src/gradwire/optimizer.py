"""The one line that makes a training loop data-parallel."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NoReturn

import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from gradwire import compat, timeline, updater, world
from gradwire.choices import COMPRESSIONS, KVSTORES
from gradwire.ddp import adoption
from gradwire.engine.claim import Claim
from gradwire.engine.table import named_parameters
from gradwire.errors import UsageError
from gradwire.findings import Finding
from gradwire.kvstore.distributed import DistributedStore
from gradwire.local.settings import checked
from gradwire.shards import member, meta
from gradwire.strategies import served, sharded
from gradwire.strategies.alone import Alone
from gradwire.strategies.base import Options, Stats, Strategy
from gradwire.strategies.elastic import Elastic
from gradwire.strategies.local import Local
from gradwire.strategies.replicated import Replicated
from gradwire.world.generation import elastic

# GradScaler would hand a fused optimizer its scale through this wrapper, where nothing reads it.
_NOT_PASSED_ON = ("_inner", "_step_supports_amp_scaling", "_opt_called")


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
        model: The module whose gradients are averaged. Neither torch's DDP nor FSDP may wrap it.
        kvstore: Where sums are made: "dist_sync" in host memory, "dist_device_sync" on the
            parameters' device, and "auto" on the device where that is possible. With
            "dist_async", each rank's gradient is an update of its own, and no rank waits.
        priority: Let averages arrive during the next forward, first layers first. With False,
            `step` waits for them all.
        compression: Send "bf16", "fp16" or "2bit" in place of exact dense gradients. What that
            leaves out is added to the next step's.
        shard_optimizer: Have each rank keep and use only its share of the optimizer's state.
        shard: With "gradients", each rank keeps only its share of the gradients and of the
            optimizer's state. With "weights", of the weights too.
        weight_memory: For shard="weights": the most whole weights to hold, as in "2GiB".
        max_staleness: For "dist_async": by how many steps a rank may lead the slowest.
        local_steps: Let each host train on its own, and average the changes every so many steps.
            The result is not DDP's.
        outer_lr: For local_steps: the rate at which the average change is applied.
        outer_momentum: For local_steps: its Nesterov momentum. By default it grows with the run.
        process_group: The ranks to average over. The default is all.
        timeout: Seconds to wait for a stalled rank before raising.
    """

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
        shard: str | None = None,
        weight_memory: int | str | None = None,
        max_staleness: int | None = None,
        local_steps: int | None = None,
        outer_lr: float | None = None,
        outer_momentum: float | None = None,
        process_group: dist.ProcessGroup | None = None,
        timeout: float = 600.0,
    ) -> None:
        if isinstance(optimizer, DistributedOptimizer):
            raise UsageError("The optimizer is already a DistributedOptimizer. Wrap it only once.")
        shards = bool(shard or shard_optimizer)
        options = Options(
            kvstore=kvstore,
            priority=bool(priority),
            compression=compression,
            shard_optimizer=bool(shard_optimizer),
            shard=shard,
            weight_memory=weight_memory,
            max_staleness=max_staleness,
            timeout=timeout,
            local=checked(local_steps, outer_lr, outer_momentum, kvstore=kvstore, shards=shards),
        )
        _check(optimizer, model, options)
        self._claim, self._inner, self.__group = Claim(model), optimizer, process_group
        # Lightning's wrapper inherits from this class, and has a `_strategy` of its own.
        self.__strategy = _choose(model, optimizer, process_group, options)

    @compat.uncompiled
    def step(self, closure: Callable[[], Any] | None = None, **kwargs: Any) -> Any:
        """Update the weights. Each may still be on its way, and arrives when it is first read."""
        strategy = self._open_strategy()
        self._claim.check()
        with timeline.during(timeline.Phase.STEP):
            return strategy.step(closure, kwargs)

    @compat.uncompiled
    def zero_grad(self, set_to_none: bool = True) -> None:
        """Reset the gradients, without waiting for those in flight."""
        self.__strategy.note_zero_grad()
        stock = updater.plain_class(self._inner).zero_grad is Optimizer.zero_grad
        with compat.subclasses_off() if stock and set_to_none else nullcontext():
            if set_to_none and not stock:
                self._inner.zero_grad()
            else:
                self._inner.zero_grad(set_to_none=set_to_none)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add a group. With parameters that are new to the model, all ranks must call it."""
        strategy = self._open_strategy()
        self._inner.add_param_group(param_group)
        strategy.add_parameters()

    def no_sync(self) -> AbstractContextManager[None]:
        """Backward passes in this block only accumulate; the next one outside averages the sum."""
        return self._open_strategy().no_sync()

    def set_batch_weight(self, count: float | Tensor) -> None:
        """Say how many samples or tokens this rank's next mean loss covers, before `backward`.

        The gradient is then the mean over all samples of all ranks, and over all batches that
        accumulate until `step`. All ranks must call it for such a step, with 0 for an empty batch.
        """
        self._open_strategy().set_batch_weight(count)

    @compat.uncompiled
    def clip_grad_norm_(self, max_norm: float) -> Tensor:
        """Clip this optimizer's averaged gradients by their 2-norm, and return that norm.

        Unlike `torch.nn.utils.clip_grad_norm_`, it leaves the pulls to overlap the next forward.
        All ranks must call it.
        """
        if not float(max_norm) >= 0:
            raise UsageError(f"max_norm must be zero or more, not {max_norm}.")
        return self._open_strategy().clip(float(max_norm))

    def synchronize(self) -> None:
        """Wait for all transfers and apply all pending updates. One rank may call it alone."""
        if not self.__strategy.closed:
            self.__strategy.synchronize()

    def consolidate_state_dict(self) -> None:
        """Gather shards and residuals for the next `state_dict`. All ranks must call it.

        With "dist_async" or local_steps, it also gives all ranks equal weights and buffers.
        """
        self._open_strategy().consolidate()

    def state_dict(self) -> dict[str, Any]:
        """The inner optimizer's, with whatever was gathered. It never communicates."""
        return self.__strategy.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load the same state on all ranks. It may come from any number of them."""
        self._open_strategy().load_state_dict(state_dict)

    @property
    def findings(self) -> list[Finding]:
        """What the live checks have found so far, each kind once. One rank may read it alone."""
        return self.__strategy.findings()

    def stats(self) -> Stats:
        """Time, traffic and the plan, on this rank. It neither waits nor communicates."""
        return self.__strategy.stats()

    def close(self) -> None:
        """Apply all pending updates, and give up the hooks, threads and connections.

        All ranks must call it. `state_dict`, `stats` and `findings` still work afterwards.
        """
        if not self.__strategy.closed:
            self.__strategy.closed = True
            self._claim.release()
            self.__strategy.close()

    def __getattr__(self, name: str) -> Any:
        """The inner optimizer's own attributes and methods, such as `train()`."""
        if name in _NOT_PASSED_ON or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self._inner, name)

    def __setattr__(self, name: str, value: Any) -> None:
        inner = vars(self).get("_inner")
        if inner is not None and name in vars(inner) and compat.is_own_attribute(name):
            setattr(inner, name, value)
        else:
            super().__setattr__(name, value)

    def __repr__(self) -> str:
        return f"DistributedOptimizer({self._inner!r})"

    def __getstate__(self) -> NoReturn:
        raise UsageError(
            "A DistributedOptimizer holds connections, so it cannot be pickled or copied.\n"
            "Save optimizer.state_dict() instead."
        )

    def _open_strategy(self) -> Strategy:
        if self.__strategy.closed:
            raise UsageError("This DistributedOptimizer has been closed. Create a new one.")
        return self.__strategy


def _check(optimizer: object, model: object, options: Options) -> None:
    """Refuse arguments that cannot work, before anything starts."""
    if not isinstance(optimizer, Optimizer) or not isinstance(model, nn.Module):
        raise UsageError(
            "DistributedOptimizer takes a torch optimizer and then its torch.nn.Module, not "
            f"{type(optimizer).__name__} and {type(model).__name__}."
        )
    kvstore, compression = options.kvstore, options.compression
    if kvstore not in KVSTORES:
        raise UsageError(f"Unknown kvstore {kvstore!r}. Choose from {', '.join(KVSTORES)}.")
    if compression not in (None, *COMPRESSIONS):
        raise UsageError(
            f"Unknown compression {compression!r}. Choose from None, {', '.join(COMPRESSIONS)}."
        )
    world.check_timeout(options.timeout)
    DistributedStore.check_staleness(options.max_staleness, kvstore)
    member.check_options(options.shard, compression, options.weight_memory)
    if options.shard and kvstore == "dist_async":
        raise UsageError('shard needs all ranks to step together.\nLeave out kvstore="dist_async".')
    if options.shard:
        member.require_per_tensor(optimizer)
    elif kvstore == "dist_async" or options.shard_optimizer:
        option = served.OPTION if kvstore == "dist_async" else sharded.OPTION
        updater.require_elementwise(optimizer, option)
    if updater.is_spread(optimizer):
        raise updater.spread_before_error()


def strategy_of(optimizer: DistributedOptimizer) -> Strategy:
    strategy: Strategy = vars(optimizer)["_DistributedOptimizer__strategy"]
    return strategy


def averages_all_ranks(optimizer: DistributedOptimizer) -> bool:
    group = vars(optimizer)["_DistributedOptimizer__group"]
    return group is None or bool(group.size() == dist.get_world_size())


def _choose(
    model: nn.Module, optimizer: Optimizer, group: dist.ProcessGroup | None, options: Options
) -> Strategy:
    if elastic.is_open:
        adoption.leave_alone(optimizer)
        return Elastic(model, optimizer, group, options)
    group, blank = world.group_to_use(group), None
    if options.shard and meta.Blank.is_in(model):
        blank = meta.Blank(model, optimizer, world.device_for(model))
    adoption.leave_alone(optimizer)
    if group is None:
        if blank is not None:
            blank.start_alone()
        return Alone(model, optimizer)
    if options.shard:
        return sharded.Sharded(model, optimizer, group, options, blank)
    member.make_whole(named_parameters(model, optimizer))
    if options.kvstore == "dist_async":
        return served.Served(model, optimizer, group, options)
    if options.local:
        return Local(model, optimizer, group, options)
    kind = sharded.ShardedState if options.shard_optimizer else Replicated
    return kind(model, optimizer, group, options)

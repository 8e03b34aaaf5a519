"""An optimizer's or a DDP wrapper's hold on the shards of a model, which they may share."""

import weakref
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from gradwire import compat, grains, updater
from gradwire.choices import SHARDS
from gradwire.engine import claim, sharing
from gradwire.engine.table import Named
from gradwire.errors import UsageError
from gradwire.memory import sizes
from gradwire.shards import meta, released
from gradwire.shards.model import Shards, ShardSettings
from gradwire.shards.reducer import ShardReducer

_members: "weakref.WeakKeyDictionary[Member, None]" = weakref.WeakKeyDictionary()


class Member:
    """Making one is a collective call. With no `optimizer`, it is that of DDP's class."""

    def __init__(
        self,
        model: nn.Module,
        named: Named,
        optimizer: Optimizer | None,
        group: dist.ProcessGroup,
        settings: ShardSettings,
        blank: meta.Blank | None = None,
    ) -> None:
        self._model, self._optimizer = model, optimizer
        if claim.lasting(lambda: sharing.is_shared(named)):
            raise _mixed()
        claim.lasting(lambda: bool(_sharing(named)))
        if reducers := {member.reducer for member in _sharing(named)}:
            self.reducer: ShardReducer = reducers.pop()
            shards = self.reducer.shards
            alike = replace(settings, timeout=shards.settings.timeout) == shards.settings
            if reducers or not alike or group is not shards.group:
                raise _mixed()
            self.add(named, blank)
        else:
            released.restore(param for _, param in named)
            shards = Shards(group, settings, named)
            shards.add(named, model if optimizer else None, optimizer, self._compared(), blank)
            self.reducer = ShardReducer(shards, model)
        self.shards, link = shards, shards.link
        #: The reducer's count of rounds at this optimizer's last step.
        self.stepped_at_round = self.reducer.rounds
        self.bytes_before, self.waited_before = link.data.bytes_sent, link.waited
        _members[self] = None
        if optimizer is None:
            self.reducer.wrappers.add(self)

    def add(self, named: Named, blank: meta.Blank | None = None) -> None:
        """Take in any new parameters. This is a collective call."""
        shards, model = self.reducer.shards, self._model if self._optimizer else None
        shards.synchronize()
        if shards.add(named, model, self._optimizer, self._compared(), blank):
            self.reducer.attach()

    def leave(self) -> None:
        """The last to leave makes the weights whole again, and closes the link."""
        _members.pop(self, None)
        self.reducer.wrappers.discard(self)
        if any(member.reducer is self.reducer for member in list(_members)):
            self.shards.synchronize()
            return
        try:
            self.reducer.retire()
        finally:
            self.shards.close()

    def _compared(self) -> Mapping[str, Any]:
        states = getattr(self._optimizer, "state", {})
        spread = self._optimizer is None or updater.is_spread(self._optimizer)
        return {
            "The optimizer's class": type(self._optimizer).__name__,
            "The number of parameters with optimizer state": 0
            if spread
            else sum(map(bool, states.values())),
        }


def make_whole(named: Named) -> None:
    """For an optimizer or wrapper that does not shard. Earlier ones that did must be gone."""
    if claim.lasting(lambda: bool(_sharing(named))):
        raise _mixed()
    released.restore(param for _, param in named)


def check_options(shard: object, compression: str | None, weight_memory: object) -> None:
    if shard not in (None, *SHARDS):
        raise UsageError(f"Unknown shard {shard!r}. Choose from None, {', '.join(SHARDS)}.")
    if shard and compression == "2bit":
        raise UsageError(
            "2bit keeps a residual as large as the whole gradient, which shard is there to free.\n"
            'Use compression="bf16", or shard_optimizer=True in place of shard.'
        )
    if weight_memory is not None and shard != "weights":
        raise UsageError('weight_memory limits released weights.\nPass shard="weights" with it.')
    weight_bytes(weight_memory)


def weight_bytes(weight_memory: object) -> int | None:
    return None if weight_memory is None else sizes.parse(weight_memory, "weight_memory")


def require_per_tensor(optimizer: Optimizer) -> None:
    """Refuse an optimizer whose update of a tensor may need what other ranks own."""
    name = type(optimizer).__name__
    if not grains.is_per_tensor(updater.plain_class(optimizer)):
        raise UsageError(
            f"shard gives each tensor's update to its owners, and {name} is not known to treat "
            f"each tensor on its own.\nIf it does, declare that by gradwire.per_tensor({name}), or "
            f"by gradwire run --per-tensor {name}. Otherwise leave shard out."
        )
    if optimizer.defaults.get("differentiable") or compat.has_step_pre_hooks(optimizer):
        raise UsageError(
            "shard cannot run hooks before a step, or an optimizer that is differentiable.\n"
            "Leave shard out, or do that work beside optimizer.step()."
        )


def _sharing(named: Named) -> list[Member]:
    keys = {id(param) for _, param in named}
    return [each for each in list(_members) if not keys.isdisjoint(each.shards.table.by_id)]


def _mixed() -> UsageError:
    return UsageError(
        "Two DistributedOptimizers or wrappers share parameters, but differ in shard or in another "
        "option.\nPass the same options to both, or close() the earlier one."
    )

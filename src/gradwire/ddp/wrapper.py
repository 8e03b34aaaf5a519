"""DDP's class, with gradwire's speed."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn

from gradwire import world
from gradwire.choices import COMPRESSIONS
from gradwire.compat import ddp
from gradwire.ddp.local import LocalReplica
from gradwire.ddp.replica import Replica, WrapperSettings
from gradwire.ddp.sharded import ShardedReplica
from gradwire.engine import claim
from gradwire.engine.notices import log
from gradwire.errors import UsageError
from gradwire.findings import Finding
from gradwire.shards import member
from gradwire.strategies.base import Stats
from gradwire.world.generation import elastic

#: A model on any other is left to torch.
DEVICE_TYPES = {"cpu", "cuda"}
#: The options of a wrapper that is given none. `gradwire run` and the adapters set them.
defaults: dict[str, Any] = {}
#: Each hears of every new wrapper.
listeners: list[Callable[[object, Replica], None]] = []


class DistributedDataParallel(ddp.Pluggable):
    """torch's DistributedDataParallel, with all its arguments and members, averaged by gradwire.

    It adopts the optimizers of its parameters, whenever they are made: their `step()` returns at
    once where it can, and each weight is updated when it is first read.

    Args:
        module: As for DDP, like the arguments that are not listed here.
        priority: Let averages arrive during the next forward. With False, `step` waits for all.
        compression: Send "bf16", "fp16" or "2bit" in place of exact dense gradients.
        kvstore: Where sums are made: "dist_sync" in host memory, "dist_device_sync" on the
            parameters' device, and "auto" on the device where that is possible.
        timeout: Seconds to wait for a stalled rank. The default is the process group's.
        shard: With "gradients", each rank keeps only its share of the gradients and of the
            optimizers' state. With "weights", of the weights too.
        weight_memory: For shard="weights": the most whole weights to hold, as in "2GiB".
        local_steps: Let each host train on its own, and average the changes every so many steps.
            `outer_lr` and `outer_momentum` are as for DistributedOptimizer.
    """

    # A pickle of torch's class, which `gradwire run` loads as this one, has neither.
    _settings, _unserved = WrapperSettings(), ""

    def __init__(self, module: nn.Module, *args: Any, **kwargs: Any) -> None:
        if elastic.is_open:
            raise UsageError(
                "DistributedDataParallel has fixed ranks, so it cannot train in an elastic job.\n"
                "Leave the model unwrapped, and use gradwire.DistributedOptimizer."
            )
        given = {
            name: kwargs.pop(name) for name in WrapperSettings.__annotations__ if name in kwargs
        }
        vars(self)["_settings"] = _checked(WrapperSettings(**defaults | given))
        super().__init__(module, *args, **kwargs)
        # A copy connects at its first training forward, since one rank may make a copy alone.
        if "_replica" in vars(self):
            self._replica.connect()

    @property
    def findings(self) -> list[Finding]:
        """What the live checks have found so far, each kind once. One rank may read it alone."""
        return self._replica.findings()

    def stats(self) -> Stats:
        """Time, traffic and the plan, on this rank. It neither waits nor communicates."""
        return self._replica.stats()

    def synchronize(self) -> None:
        """Wait for all transfers and apply all pending updates. One rank may call it alone."""
        self._replica.synchronize()

    def consolidate_state_dict(self) -> None:
        """With local_steps, give all ranks equal weights and buffers. All ranks must call it."""
        self._replica.consolidate()

    def _open_backend(self, params: Sequence[Tensor]) -> Replica | None:
        # torch's list has those that train now. Others may be unfrozen later.
        keys, ignored = set(map(id, params)), self.parameters_to_ignore
        named = [
            (name, param)
            for name, param in self.module.named_parameters()
            if id(param) in keys or not (param.requires_grad or name in ignored)
        ]
        local = LocalReplica if self._settings.local_steps else Replica
        kind = ShardedReplica if self._settings.shard else local
        self._replica: Replica = kind(self.module, named, self.process_group, settings_of(self))
        for listener in listeners:
            listener(self, self._replica)
        if reason := self._unserved or self._unserved_option() or self._unserved_place():
            self._leave_to_torch(reason)
            return None
        return self._replica

    def _compress_to(self, compression: str) -> None:
        # Under shard, compression would round the weights too, which DDP's hooks do not.
        if self._settings.compression is None and not self._settings.shard:
            self._settings = replace(self._settings, compression=compression)
            self._replica.reconnect(settings_of(self))

    def _give_up(self, reason: str) -> None:
        self._leave_to_torch(reason)
        self._use_torchs_reducer()

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = super().__getstate__()
        del state["_replica"]
        # Plain values keep the pickle of an unedited script free of gradwire.
        return state | {"_settings": vars(self._settings)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state | {"_settings": WrapperSettings(**state.get("_settings", {}))})

    def _unserved_place(self) -> str | None:
        backends = dist.get_backend_config(self.process_group)
        if self.device_type not in DEVICE_TYPES:
            return f"the model is on {self.device_type}"
        if not ("gloo" in backends or "nccl" in backends):
            return f"the process group uses {backends}"
        return None

    def _leave_to_torch(self, reason: str) -> None:
        claim.refuse_if_claimed(self.module, f"torch's DistributedDataParallel, since {reason},")
        self._replica.disconnect(reason)
        if not self._unserved and self.process_group.rank() == 0:
            name = type(self.module).__name__
            log.warning("gradwire: %s runs on torch's own DDP, because %s.", name, reason)
        self._unserved = reason


def _signature() -> inspect.Signature:
    """Frameworks inspect DDP's signature to learn which arguments this torch has."""
    torchs = inspect.signature(ddp.TorchsClass.__init__).parameters.values()
    ours = inspect.signature(WrapperSettings).parameters.values()
    return inspect.Signature([*torchs, *ours])


vars(DistributedDataParallel.__init__)["__signature__"] = _signature()


def settings_of(wrapper: DistributedDataParallel) -> WrapperSettings:
    """Its options, with the process group's timeout unless it has one of its own."""
    settings, device = wrapper._settings, next(wrapper.module.parameters()).device
    timeout = settings.timeout or ddp.group_timeout(wrapper.process_group, device)
    return replace(settings, timeout=timeout)


def _checked(settings: WrapperSettings) -> WrapperSettings:
    if settings.compression not in (None, *COMPRESSIONS):
        raise UsageError(
            f"Unknown compression {settings.compression!r}. Choose from None, "
            f"{', '.join(COMPRESSIONS)}."
        )
    if settings.kvstore not in ("auto", "dist_sync", "dist_device_sync"):
        raise UsageError(
            f"DistributedDataParallel has no kvstore {settings.kvstore!r}. Choose from auto, "
            "dist_sync, dist_device_sync."
        )
    member.check_options(settings.shard, settings.compression, settings.weight_memory)
    settings.local()
    if settings.timeout is not None:
        world.check_timeout(settings.timeout)
    return replace(settings, priority=bool(settings.priority))

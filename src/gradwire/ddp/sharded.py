"""What a DDP wrapper holds of gradwire under `shard`."""

import time
from collections.abc import Sequence

from torch import Tensor
from torch.optim import Optimizer

from gradwire.ddp.replica import Replica
from gradwire.engine.gates import Deferral
from gradwire.errors import UsageError
from gradwire.findings import Finding
from gradwire.shards import member, model
from gradwire.shards.stepping import Stepper
from gradwire.strategies import describing
from gradwire.strategies.base import Stats


class ShardedReplica(Replica):
    """It has no member on one rank, until it connects, and after torch's DDP has taken over."""

    _member: member.Member | None = None

    @property
    def in_backward(self) -> bool:
        if self._member is not None and self._member.reducer.in_backward:
            raise UsageError("shard cannot step an optimizer during backward.\nLeave shard out.")
        return False

    @property
    def shards(self) -> bool:
        return self._member is not None

    def connect(self) -> None:
        if self._member is not None or self._unserved or self._group.size() == 1:
            return
        names = ("priority", "compression", "kvstore", "timeout", "shard")
        given = {name: getattr(self._settings, name) for name in names}
        given["weight_memory"] = member.weight_bytes(self._settings.weight_memory)
        settings = model.ShardSettings(level=given.pop("shard"), **given)
        self._member = member.Member(self._module, self._named, None, self._group, settings)
        self._started = time.perf_counter()

    def disconnect(self, reason: str) -> None:
        held, self._member, self._unserved = self._member, None, reason
        if held is not None:
            held.leave()

    def arm(self, factor: float) -> None:
        self.connect()
        if self._member is not None:
            self._member.reducer.armed = True

    def join_round(self) -> None:
        if self._member is not None:
            self._member.shards.link.raise_everywhere(
                UsageError(
                    "A rank that has run out of batches under join() no longer updates its "
                    "shards.\nGive all ranks as many batches, or leave shard out."
                )
            )

    def follow_first(self, buffers: Sequence[Tensor]) -> bool:
        if self._member is not None:
            reducer = self._member.reducer
            reducer.follow_first(
                list(buffers), f"begun a forward for step {reducer.step_number + 1}"
            )
        return self._member is not None

    def step_shards(self, optimizer: Optimizer) -> Deferral:
        assert self._member is not None
        member.require_per_tensor(optimizer)
        reducer = self._member.reducer
        reducer.link.check()
        reducer.end_failed_pass()
        reducer.refuse_unaveraged()
        return Stepper(self._member.shards).step(
            optimizer, self._stepped.get(optimizer, (0,))[0] + 1
        )

    def synchronize(self) -> None:
        if self._member is not None:
            self._member.shards.synchronize()

    def findings(self) -> list[Finding]:
        if (held := self._member) is None:
            return super().findings()
        return describing.findings(held.reducer.monitor, held.shards.table)

    def stats(self) -> Stats:
        stats = super().stats()
        return (
            describing.sharded_stats(stats, self._member, self._outcome) if self._member else stats
        )

    def _tell_reducer(self, steps: int, *, by_closure: bool) -> None:
        if self._member is not None:
            self._member.reducer.count_step(steps)

    def _waited(self) -> float:
        held = self._member
        return held.shards.link.waited - held.waited_before if held else 0.0

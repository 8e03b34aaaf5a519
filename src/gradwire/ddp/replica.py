"""What a DDP wrapper holds of gradwire: a share of a reducer, and its statistics."""

import time
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from gradwire.ddp import adoption
from gradwire.engine.gates import Deferral
from gradwire.engine.reducer import Reducer
from gradwire.engine.sharing import Share
from gradwire.engine.table import Named
from gradwire.findings import Finding
from gradwire.health.monitor import Monitor
from gradwire.local import settings as local_settings
from gradwire.shards import member
from gradwire.strategies import describing
from gradwire.strategies.base import Stats


@dataclass(frozen=True, kw_only=True)
class WrapperSettings:
    priority: bool = True
    compression: str | None = None
    kvstore: str = "auto"
    timeout: float | None = None
    shard: str | None = None
    weight_memory: int | str | None = None
    local_steps: int | None = None
    outer_lr: float | None = None
    outer_momentum: float | None = None

    def local(self) -> local_settings.LocalSettings | None:
        given = self.local_steps, self.outer_lr, self.outer_momentum
        return local_settings.checked(*given, kvstore=self.kvstore, shards=bool(self.shard))


class Replica:
    """It has no reducer on one rank, until it connects, and after torch's DDP has taken over."""

    def __init__(
        self, module: nn.Module, named: Named, group: dist.ProcessGroup, settings: WrapperSettings
    ) -> None:
        self._module, self._named, self._group, self._settings = module, named, group, settings
        self.keys = {id(param) for _, param in named}
        self._share: Share | None = None
        self._unserved = ""
        #: For each adopted optimizer: its count of steps, and how the last one went.
        self._stepped = weakref.WeakKeyDictionary[Optimizer, tuple[int, Deferral]]()
        self._steps, self._outcome = 0, Deferral(0, "")
        self._started, self._compute_seconds = time.perf_counter(), 0.0
        self._waited_before = 0.0
        #: The live checks of a job of one rank, and what they have found.
        self._lone: Monitor | None = None
        self._lone_findings: list[Finding] = []
        if group.size() == 1:
            self._watch_alone(0)
        adoption.adopt_optimizers_of(self)

    @property
    def reducer(self) -> Reducer | None:
        return None if self._share is None else self._share.reducer

    @property
    def in_backward(self) -> bool:
        return self.reducer is not None and self.reducer.in_backward

    @property
    def shards(self) -> bool:
        return False

    def step_shards(self, optimizer: Optimizer) -> Deferral:
        raise NotImplementedError

    def connect(self) -> None:
        """This is a collective call."""
        if self._share is not None or self._unserved or self._group.size() == 1:
            return
        self._join(self._group, self._settings.compression)

    def reconnect(self, settings: WrapperSettings) -> None:
        self.disconnect("")
        self._settings = settings
        self.connect()

    def disconnect(self, reason: str) -> None:
        share, self._share, self._unserved = self._share, None, reason
        if share is not None:
            share.leave()

    def arm(self, factor: float) -> None:
        self.connect()
        if (reducer := self.reducer) is not None:
            reducer.armed, reducer.factor = True, factor

    def join_round(self) -> None:
        self.connect()
        if (reducer := self.reducer) is not None:
            reducer.join_round()

    def follow_first(self, buffers: Sequence[Tensor]) -> bool:
        if (reducer := self.reducer) is not None:
            what = f"begun a forward for step {reducer.step_number + 1}"
            reducer.follow_first(buffers, what)
        return reducer is not None

    def count_step(self, optimizer: Optimizer, outcome: Deferral, *, by_closure: bool) -> None:
        steps = self._stepped.get(optimizer, (0,))[0] + 1
        if self._lone is not None and steps > self._steps and not self._unserved:
            self._lone.check_alone(steps, 0.0)
        self._stepped[optimizer], self._steps = (steps, outcome), max(self._steps, steps)
        outcomes = [each for _, each in self._stepped.values()]
        reasons = dict.fromkeys(each.reason for each in outcomes if each.reason)
        self._outcome = Deferral(sum(each.deferred for each in outcomes), "; ".join(reasons))
        self._compute_seconds = max(0.0, time.perf_counter() - self._started - self._waited())
        self._tell_reducer(steps, by_closure=by_closure)

    def synchronize(self) -> None:
        if (reducer := self.reducer) is not None:
            reducer.synchronize()

    def consolidate(self) -> None:
        self.synchronize()

    def findings(self) -> list[Finding]:
        if self.reducer is None:
            return list(self._lone_findings)
        return describing.findings(self.reducer.monitor, self.reducer.table)

    def stats(self) -> Stats:
        breakdown = None if self._lone is None else self._lone.breakdown()
        stats = Stats(steps=self._steps, compute_seconds=self._compute_seconds, breakdown=breakdown)
        if self._unserved:
            reason = f"It runs on torch's own DDP, because {self._unserved}."
            return replace(stats, plan="torch's DistributedDataParallel", reason=reason)
        if self._share is None:
            return stats
        return describing.stats(stats, self._share, self._outcome, self._waited())

    def _watch_alone(self, rank: int) -> None:
        modules = list(self._module.modules())
        self._lone = Monitor(self._named, modules, (), rank, self._lone_findings, alone=True)
        weakref.finalize(self, self._lone.pause)

    def _join(self, group: dist.ProcessGroup, compression: str | None) -> None:
        settings = self._settings
        assert settings.timeout is not None
        member.make_whole(self._named)
        share = Share(self._module, group, compression, wrapper=True)
        share.join(self._named, settings.kvstore, settings.priority, settings.timeout, {})
        self._share, self._started = share, time.perf_counter()
        self._waited_before = share.reducer.link.waited

    def _tell_reducer(self, steps: int, *, by_closure: bool) -> None:
        if (reducer := self.reducer) is not None:
            reducer.count_step(steps, by_closure=by_closure)

    def _waited(self) -> float:
        return 0.0 if self.reducer is None else self.reducer.link.waited - self._waited_before

"""What every strategy does, the options that choose one, and the statistics that it gives."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from gradwire import updater
from gradwire.errors import UsageError
from gradwire.findings import Finding
from gradwire.health.breakdown import Breakdown
from gradwire.local.settings import LocalSettings
from gradwire.updater import State

Closure = Callable[[], Any]
#: The key of gradwire's own part of an optimizer's `state_dict()`.
STATE_KEY = "gradwire"


@dataclass(frozen=True, kw_only=True)
class Options:
    kvstore: str
    priority: bool
    compression: str | None
    shard_optimizer: bool
    shard: str | None
    weight_memory: int | str | None
    max_staleness: int | None
    timeout: float
    local: LocalSettings | None


@dataclass(frozen=True, kw_only=True)
class Stats:
    """Totals for this rank since the optimizer was wrapped, and the present plan."""

    #: Calls of `step()`.
    steps: int
    #: Time up to the last step that was not spent waiting for other ranks.
    compute_seconds: float
    #: Time for which the training thread was blocked on other ranks or on the network.
    wait_seconds: float = 0.0
    #: Gradient bytes handed to the transport, without the network's headers.
    bytes_sent: int = 0
    #: How many parameters the last step left to be updated during the next forward.
    deferred_parameters: int = 0
    #: By name, how each gradient last travelled: "dense", "rows", "factors", or the compression.
    routes: dict[str, str] = field(default_factory=dict)
    #: How gradients travel.
    plan: str = "no transfers"
    #: Why, and why any update was not put off.
    reason: str = "There is one rank."
    #: Where the time of the latest steps went, on each rank. None until a step has been timed.
    breakdown: Breakdown | None = None


class Strategy(ABC):
    """Its methods are those of `DistributedOptimizer`, which documents them."""

    def __init__(self, model: nn.Module, optimizer: Optimizer) -> None:
        self.model, self.optimizer, self.steps = model, optimizer, 0
        self.closed = False
        self._started, self._waited_before = time.perf_counter(), 0.0
        self._compute_seconds = 0.0

    @abstractmethod
    def step(self, closure: Closure | None, kwargs: dict[str, Any]) -> Any: ...

    @abstractmethod
    def note_zero_grad(self) -> None: ...

    @abstractmethod
    def set_batch_weight(self, count: float | Tensor) -> None: ...

    @abstractmethod
    def clip(self, max_norm: float) -> Tensor: ...

    @abstractmethod
    def findings(self) -> list[Finding]: ...

    @abstractmethod
    def close(self) -> None: ...

    def add_parameters(self) -> None:  # noqa: B027
        """Take in any parameters that are new to the optimizer."""

    def no_sync(self) -> AbstractContextManager[None]:
        return nullcontext()

    def synchronize(self) -> None:  # noqa: B027
        """Nothing is pending, unless a strategy says so."""

    def consolidate(self) -> None:  # noqa: B027
        """Each rank has the whole state, unless a strategy says so."""

    def equalize(self) -> None:
        """The first half of `consolidate`: leave all ranks with the same weights."""
        self.synchronize()

    def gather_state(self) -> None:
        """Get `state_dict` ready. Unlike `consolidate`, it never ends a round of local steps."""
        self.consolidate()

    def on_pass(self, callback: Callable[[], None]) -> None:  # noqa: B027
        """If a fault can strike in a backward pass, have `callback` called as each begins."""

    def settle(self) -> None:  # noqa: B027
        """Apply pending updates, and unlike `synchronize`, go on watching for their reads."""

    def give_up(self) -> list[Tensor]:
        """Close without waiting for any rank. Returns the weights whose update was dropped."""
        self.close()
        return []

    def state_dict(self) -> dict[str, Any]:
        return self.optimizer.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.optimizer.load_state_dict({k: v for k, v in state.items() if k != STATE_KEY})

    def stats(self) -> Stats:
        return Stats(steps=self.steps, compute_seconds=self._compute_seconds)

    def _start_clock(self, waited: float) -> None:
        """Count from now. `waited` is the link's total, here and in `_count_step`."""
        self._started, self._waited_before = time.perf_counter(), waited

    def _count_step(self, waited: float) -> None:
        self.steps += 1
        elapsed = time.perf_counter() - self._started
        self._compute_seconds = max(0.0, elapsed - (waited - self._waited_before))


def evaluate(closure: Closure | None, kwargs: dict[str, Any]) -> Any:
    """Run the closure of a step that gradwire makes itself, and that so takes no other argument."""
    if kwargs:
        raise UsageError(f"This optimizer's step() takes no argument {next(iter(kwargs))!r}.")
    if closure is None:
        return None
    with torch.enable_grad():
        return closure()


class SpreadState:
    """Lets `state_dict()` work only on the whole state, since a rank's part would pass for it."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        updater.mark_spread(optimizer)
        self._refusal = optimizer.register_state_dict_pre_hook(_refuse)
        #: Every parameter's whole state, from the last consolidation until the next step.
        self.whole: Mapping[Tensor, State] | None = None

    def state_dict(self) -> dict[str, Any]:
        if self.whole is None:
            _refuse()
        self._refusal.remove()
        own, self._optimizer.state = self._optimizer.state, self.whole  # type: ignore[assignment]
        try:
            return self._optimizer.state_dict()
        finally:
            self._optimizer.state = own
            self._refusal = self._optimizer.register_state_dict_pre_hook(_refuse)


def _refuse(*_: object) -> NoReturn:
    raise updater.spread_state_error()

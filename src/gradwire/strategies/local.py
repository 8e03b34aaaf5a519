"""`local_steps=H`: each host steps on its own gradients, and the hosts average their changes."""

import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from gradwire import compat
from gradwire.comm import joining
from gradwire.engine import replicas
from gradwire.engine.table import named_parameters, parameters_of
from gradwire.errors import UsageError
from gradwire.findings import Finding
from gradwire.local.rounds import Rounds
from gradwire.strategies import describing
from gradwire.strategies.alone import Alone
from gradwire.strategies.base import STATE_KEY, Closure, Options, Stats, Strategy
from gradwire.strategies.replicated import Replicated


class Local(Strategy):
    """Making one is a collective call. The host's own steps are those of another strategy."""

    def __init__(
        self, model: nn.Module, optimizer: Optimizer, group: dist.ProcessGroup, options: Options
    ) -> None:
        super().__init__(model, optimizer)
        assert options.local is not None
        link, named = joining.open_link(group, options.timeout, owner=self), self._all_named()
        settings = {"local_steps": repr(options.local), "compression": options.compression}
        with compat.plain_modes():
            replicas.check(link, named, settings | {"kvstore": options.kvstore})
            if not link.recoverable:
                replicas.start_from_first(link, named, model)
        self._rounds = rounds = Rounds(
            link,
            group,
            self._trained(),
            lambda: list(model.buffers()),
            options.local,
            options.kvstore,
            options.compression,
        )
        self._inner: Strategy
        if rounds.host_group is None:
            self._inner = Alone(model, optimizer, link.rank)
        else:
            exact = replace(options, compression=None)
            self._inner = Replicated(model, optimizer, rounds.host_group, exact)
        #: All hosts' state, from the last consolidation until the next step.
        self._gathered: dict[str, Any] | None = None

    def step(self, closure: Closure | None, kwargs: dict[str, Any]) -> Any:
        self._rounds.before_step()
        try:
            result = self._inner.step(closure, kwargs)
        finally:
            self.steps, self._gathered = self._inner.steps, None
        self._rounds.count_step()
        return result

    def add_parameters(self) -> None:
        if len(trained := self._trained()) > len(self._rounds.named):
            known = {id(param) for _, param in self._rounds.named}
            name = next(name for name, param in trained if id(param) not in known)
            self._rounds.link.raise_everywhere(
                UsageError(
                    f"With local_steps, {name} cannot join the optimizer later.\nGive it to the "
                    "optimizer at the start, with requires_grad=False until it is to train."
                )
            )

    def note_zero_grad(self) -> None:
        self._inner.note_zero_grad()

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        before, self._rounds.syncing = self._rounds.syncing, False
        try:
            with self._inner.no_sync():
                yield
        finally:
            self._rounds.syncing = before

    def set_batch_weight(self, count: float | Tensor) -> None:
        self._inner.set_batch_weight(count)

    def clip(self, max_norm: float) -> Tensor:
        return self._inner.clip(max_norm)

    def synchronize(self) -> None:
        """A fragment is applied at its own step, so that no result depends on this call."""
        self._inner.synchronize()

    def equalize(self) -> None:
        self._inner.synchronize()
        self._rounds.end_round()
        self._gathered = None

    def gather_state(self) -> None:
        self._inner.synchronize()
        self._gathered = self._rounds.gather_state(self.optimizer.state_dict()["state"])

    def consolidate(self) -> None:
        self.equalize()
        self.gather_state()

    def state_dict(self) -> dict[str, Any]:
        if self._gathered is None and self.steps:
            warnings.warn(
                "With local_steps, this state_dict() is only this host's, so a run that resumes "
                "from it will differ. Call optimizer.consolidate_state_dict() on all ranks first.",
                stacklevel=3,
            )
        own = {STATE_KEY: {"local": self._gathered}} if self._gathered else {}
        return self.optimizer.state_dict() | own

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._inner.synchronize()
        own = self._rounds.load_state(state.get(STATE_KEY, {}).get("local"))
        self._inner.load_state_dict({**state, **({} if own is None else {"state": own})})
        self._gathered = None

    def findings(self) -> list[Finding]:
        return describing.local_findings(self._rounds, self._inner.findings())

    def stats(self) -> Stats:
        return describing.local_stats(self._inner.stats(), self._rounds)

    def on_pass(self, callback: Callable[[], None]) -> None:
        self._inner.on_pass(callback)

    def settle(self) -> None:
        self._inner.settle()

    def give_up(self) -> list[Tensor]:
        self._rounds.close(wait=False)
        return self._inner.give_up()

    def close(self) -> None:
        self._inner.close()
        self._rounds.close(wait=True)

    def _all_named(self) -> list[tuple[str, Tensor]]:
        return list(named_parameters(self.model, self.optimizer))

    def _trained(self) -> list[tuple[str, Tensor]]:
        keys = set(map(id, parameters_of(self.optimizer)))
        return [(name, param) for name, param in self._all_named() if id(param) in keys]

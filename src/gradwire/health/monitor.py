"""The live checks of one model, as an observer of its gradients and steps."""

from collections.abc import Callable, Sequence
from typing import Protocol

from torch import Tensor, nn

from gradwire import compat
from gradwire.findings import Finding
from gradwire.health.gap import Gap
from gradwire.health.judge import Judge, NetworkCheck
from gradwire.health.probe import Probe
from gradwire.health.vitals import Vitals

#: Steps between two measurements of the time before forward.
_GAP_EVERY = 4


class Indexed(Protocol):
    @property
    def index(self) -> int: ...


class Monitor:
    """It adds to `findings`. Rank 0 logs them, and so does a rank that is `alone`.

    It `compares` the ranks' weights, unless each part of them has one owner anyway.
    """

    def __init__(
        self,
        named: Sequence[tuple[str, Tensor]],
        modules: Sequence[nn.Module],
        clock: Callable[[], float],
        rank: int,
        findings: list[Finding],
        *,
        alone: bool = False,
        compares: bool = True,
    ) -> None:
        self._params = [param for _, param in named]
        self._probe = Probe(self._params, compares=compares and not alone)
        self._gap = Gap(modules, clock, self._probe.device)
        self._judge = Judge(named, findings, logs=alone or rank == 0, first=rank if alone else 0)
        self._round = 0
        self._expected: tuple[Callable[[], Sequence[Vitals]], int, NetworkCheck | None] | None = (
            None
        )

    def sample(
        self, params: Sequence[Indexed], grads: Sequence[Tensor], packed: Tensor | None
    ) -> None:
        """Look at this rank's own gradients, before averages overwrite them."""
        if packed is None or not self._probe.sample_packed(packed):
            for param, grad in zip(params, grads, strict=True):
                self._probe.sample(param.index, grad)

    def report(self, round: int, waited: float, order: Sequence[int]) -> Vitals:
        """This rank's vitals of a round. `order` is that in which backward made the gradients."""
        self._round = round
        return self._probe.take(round, waited, self._gap.take(), order)

    def expect(
        self, all_vitals: Callable[[], Sequence[Vitals]], step: int, network: NetworkCheck | None
    ) -> None:
        """Name where the next `review` finds all ranks' vitals of the round just reported."""
        self._expected = all_vitals, step, network

    def review(self) -> None:
        """Have the checks catch up. One rank may call it alone."""
        expected, self._expected = self._expected, None
        if expected is not None:
            all_vitals, step, network = expected
            if ranks := all_vitals():
                # A GPU reports one round late.
                self._judge.hear(ranks, step - (self._round - ranks[0].round), network)
        self._judge.confirm()

    def check_alone(self, step: int, waited: float) -> None:
        """All the checks that need no peer, after a step."""
        with compat.unguarded():
            for index, param in enumerate(self._params):
                if param.grad is not None:
                    self._probe.sample(index, param.grad)
        vitals = self.report(step - 1, waited, range(len(self._params))[::-1])
        self._judge.hear([vitals], vitals.round + 1, None)
        self._judge.confirm()
        if not compat.compiler_is_used():
            self.after_step(step)

    def after_step(self, step: int) -> None:
        if step % _GAP_EVERY == 0:
            self._gap.start()

    def pause(self) -> None:
        """Leave the model's modules as they were, until a later step."""
        self._gap.stop()

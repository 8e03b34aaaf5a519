"""The live checks of one model, as an observer of its gradients and steps."""

from collections.abc import Callable, Sequence
from typing import Protocol

from torch import Tensor, nn
from torch.optim import Optimizer

from gradwire import compat
from gradwire.findings import Finding
from gradwire.health.breakdown import Breakdown
from gradwire.health.drift import Causes
from gradwire.health.judge import Judge, NetworkCheck
from gradwire.health.probe import Probe
from gradwire.health.timer import Sender, StepTimer
from gradwire.health.timesheet import Timesheet
from gradwire.health.vitals import Vitals


class Indexed(Protocol):
    @property
    def index(self) -> int: ...


class Monitor:
    """It adds to `findings`. Rank 0 logs them, and so does a rank that is `alone`.

    It `compares` the ranks' weights, unless each part of them has one owner anyway. A step's
    bytes are those of `senders`, and if they are `compressible`, bf16 is among the remedies.
    """

    def __init__(
        self,
        named: Sequence[tuple[str, Tensor]],
        modules: Sequence[nn.Module],
        senders: Sequence[Sender],
        rank: int,
        findings: list[Finding],
        *,
        alone: bool = False,
        compares: bool = True,
        compressible: bool = False,
    ) -> None:
        self._params = [param for _, param in named]
        self._probe = Probe(self._params, compares=compares and not alone)
        self._timer, first = StepTimer(self._probe.device, senders), rank if alone else 0
        self._timesheet, self._causes = Timesheet(first, compressible=compressible), Causes(modules)
        self._judge = Judge(
            named, findings, self._timesheet, self._causes, logs=alone or rank == 0, first=first
        )
        self._round = 0
        self._expected: tuple[Callable[[], Sequence[Vitals]], int, NetworkCheck | None] | None = (
            None
        )

    def count_bytes_of(self, sender: Sender) -> None:
        self._timer.senders.add(sender)

    def note_optimizer(self, optimizer: Optimizer) -> None:
        """It is about to run a closure."""
        self._causes.note_optimizer(optimizer)

    def check_weights(self) -> None:
        """Call it before an update, and before a backward pass. No update may be pending.

        The first call after a round takes the checksums for the next. During a pass, ranks may
        rightly hold different weights, as after SAM's ascent along a rank's own gradient.
        """
        self._probe.take_checksums()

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
        return self._probe.take(round, waited, self._timer.take(), order)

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
            else:
                self._judge.excuse_weights()
        self._judge.confirm()

    def check_alone(self, step: int, waited: float) -> None:
        """All the checks that need no peer, after a step."""
        with compat.unguarded():
            for index, param in enumerate(self._params):
                if param.grad is not None:
                    self._probe.sample(index, param.grad)
        self._timer.end_step(step)
        vitals = self.report(step - 1, waited, range(len(self._params))[::-1])
        self._judge.hear([vitals], vitals.round + 1, None)
        self._judge.confirm()
        self._timer.begin_step(step + 1)

    def after_step(self, step: int) -> None:
        self._timer.end_step(step)
        self._timer.begin_step(step + 1)

    def breakdown(self) -> Breakdown | None:
        """Of the steps that have been reviewed. It never waits."""
        return self._timesheet.breakdown()

    def pause(self) -> None:
        """Leave torch as it was, until a later step."""
        self._timer.pause()

"""Measures the first steps, and has all ranks adopt the same plan at the same step.

The first rounds send nothing until backward ends. That times the link and the model each on its
own, and shows which gradients are written twice. The ranks then share their measurements and
each runs the planner on the same numbers. They do so once more after some steps under that plan.
Each set of trainable parameters is tuned on its own. No choice made here changes a result.
"""

from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import replace
from statistics import median

import torch

from gradwire.comm import collectives
from gradwire.comm.channel import Tag
from gradwire.comm.codecs import BLOCK
from gradwire.comm.reduction import Spec
from gradwire.comm.transport import Transport
from gradwire.plan import planner
from gradwire.plan.simulation import Network, Pace
from gradwire.sync.round import describe

CALIBRATION_ROUNDS = 3
_PLANNING_ROUNDS = (CALIBRATION_ROUNDS, 12)
_SAMPLES = 5
# Even with cores to spare, transfers take the GIL from training.
_LEAST_CONTENTION = 0.2
# Early steps tend to be slow, and the slowest rank's times count.
_DRIFTS = (0.75, 0.9, 0.95, 1.0, 1.05, 1.1, 1.2)


class _Samples(deque[float]):
    def __init__(self) -> None:
        super().__init__(maxlen=_SAMPLES)

    def typical(self, default: float = 0.0) -> float:
        return median(self) if self else default


class Tuner:
    """The plan for one set of trainable tensors. Times are seconds of computing."""

    def __init__(
        self, transport: Transport, specs: Sequence[Spec], numbers: Sequence[int], priority: bool
    ) -> None:
        self._transport, self._specs, self.numbers = transport, specs, numbers
        self._priority = priority
        self.rounds = 0
        self.ready = {number: _Samples() for number in numbers}
        self.needed = {number: _Samples() for number in numbers}
        self.backward, self.forward, self.update = _Samples(), _Samples(), _Samples()
        #: Seconds that the link alone took for all gradients.
        self.wire = _Samples()
        #: Processor seconds that this took.
        self.effort = _Samples()
        #: The share of this rank's cores that backward keeps busy.
        self.busy = _Samples()
        self.network: Network | None = None
        self._work = self._workload(numbers, [0.0] * len(numbers), [0.0] * len(numbers), Pace())
        self._shortcuts: Mapping[int, planner.Shortcut] | None = None

    @property
    def calibrating(self) -> bool:
        return self.rounds < CALIBRATION_ROUNDS

    @property
    def measuring(self) -> bool:
        return self.rounds < _PLANNING_ROUNDS[-1]

    @property
    def workload(self) -> planner.Workload:
        return self._work.taking(self._taken)

    def offer(self, shortcuts: Mapping[int, planner.Shortcut]) -> None:
        """Before a round: plan again if the shortcuts have changed."""
        before, self._shortcuts = self._shortcuts, shortcuts
        if shortcuts is not before and (before is None or self._chosen() != self._taken):
            self._plan()

    def count_round(self, *, clipped: bool, step: int) -> None:
        """Note the end of a backward pass. This is a collective call."""
        self.rounds += 1
        if self.rounds in _PLANNING_ROUNDS:
            self._work, self.network = self._agree(clipped, step)
            self._plan()

    def _chosen(self) -> list[planner.Shortcut]:
        shortcuts, network = self._shortcuts or {}, self.network
        return [
            shortcut
            for gradient in self._work.gradients
            if (shortcut := shortcuts.get(gradient.number))
            and (shortcut.forced or (network and planner.pays(shortcut, gradient, network)))
        ]

    def _plan(self) -> None:
        self._taken = self._chosen()
        work = self.workload
        if self.network is None:
            self.plan = planner.first_plan(work, self._transport.topology.parties)
        else:
            unsure = replace(work, pace=replace(work.pace, drifts=_DRIFTS))
            self.plan = planner.best_plan(unsure, self.network, priority=self._priority)
        #: The tensors that take a shortcut, those that forward needs first going first.
        self.routed = [gradient.number for gradient, _ in work.routed]
        self.layout = self._transport.layout(self.plan.schedule, self._specs, lossy=True)

    def _workload(
        self, numbers: Sequence[int], ready: Sequence[float], needed: Sequence[float], pace: Pace
    ) -> planner.Workload:
        specs, transport = self._specs, self._transport
        gradients = tuple(
            describe(number, specs[number], made, read, transport.ratio(specs[number].dtype))
            for number, made, read in zip(numbers, ready, needed, strict=True)
        )
        return planner.Workload(gradients, pace, block=BLOCK if transport.residuals else 0)

    def _agree(self, clipped: bool, step: int) -> tuple[planner.Workload, Network]:
        transport, numbers = self._transport, self.numbers
        backward = self.backward.typical()
        mine = [
            *(min(self.wire), transport.latency),
            *(backward, self.forward.typical(), self.update.typical(), float(clipped)),
            *(self.busy.typical(1.0), min(self.effort)),
            *(self.ready[number].typical(backward) for number in numbers),
            *(self.needed[number].typical() for number in numbers),
        ]
        row = torch.tensor(mine, dtype=torch.float64, device="cpu")
        rows = collectives.all_gather(transport.link, Tag.PROFILE, row, f"pushed for step {step}")
        least, most = rows.amin(0).tolist(), rows.amax(0).tolist()
        # The last rank to arrive waits for nothing but the link. A push needs the slowest
        # rank's gradient, and a pull is wanted by the quickest reader.
        wire, latency = least[:2]
        backward, forward, update, clips, busy, effort = most[2:8]
        ready, needed = most[8 : 8 + len(numbers)], least[8 + len(numbers) :]
        contention = min(1.0, max(_LEAST_CONTENTION, busy))
        pace = Pace(backward, forward, update, clips > 0, contention)
        work, parties = self._workload(numbers, ready, needed, pace), transport.topology.parties
        if self.network is not None:
            # Only the calibration times the link.
            return work, self.network
        timed = work.taking(self._taken)
        sent = 2 * (parties - 1) / parties * sum(g.nbytes * g.ratio for g in timed.gradients)
        sent = max(sent + sum(shortcut.sent for shortcut in self._taken), 1)
        bandwidth = sent / max(wire - 2 * latency, wire / 4)
        two_levels = transport.topology.two_levels
        return work, Network(parties, bandwidth, latency, two_levels, effort / sent)

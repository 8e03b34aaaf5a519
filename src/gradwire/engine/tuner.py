"""Measures the first steps, and has all ranks adopt the same plan at the same step.

The first rounds send nothing until backward ends. That times the link and the model each on its
own, and shows which gradients are written twice. The ranks then share their measurements and
each runs the planner on the same numbers. They do so once more after some steps under that plan.
Each set of trainable parameters is tuned on its own. No choice made here changes a result.
"""

import math
import timeit
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch

from gradwire.comm import collectives
from gradwire.comm.channel import Tag
from gradwire.comm.codecs import BLOCK
from gradwire.comm.exchange import Exchange
from gradwire.engine.layout import Layout
from gradwire.engine.profiler import Profiler, Times
from gradwire.engine.table import Record
from gradwire.findings import Finding
from gradwire.health import remedies
from gradwire.plan import planner
from gradwire.plan.simulation import Network

CALIBRATION_ROUNDS = 3
_PLANNING_ROUNDS = (CALIBRATION_ROUNDS, 12)
_SAMPLES = 5
# Early steps tend to be slow, and the slowest rank's times count.
_DRIFTS = (0.75, 0.9, 0.95, 1.0, 1.05, 1.1, 1.2)
# On one host, a link is to blame only if it takes this long while the processor mostly idles.
_SLOW_LOOPBACK_SECONDS, _IDLE = 0.05, 0.1


class Tuner:
    """The plan for the trainable tensors at `indices`. Times are seconds of computing."""

    def __init__(
        self, exchange: Exchange, table: Sequence[Record], indices: Sequence[int], priority: bool
    ) -> None:
        self._exchange, self._table, self._priority = exchange, table, priority
        self.indices, self.rounds = np.array(indices, np.intp), 0
        self.network: Network | None = None
        self._profiler = Profiler([table[index] for index in indices], _SAMPLES)
        #: The least time, and processor time, that an exchange of all gradients has taken.
        self._wire = self._effort = math.inf
        self._work = self._workload(self._profiler.medians(), clipped=False)
        self._shortcuts: Mapping[int, planner.Shortcut] | None = None

    @property
    def calibrating(self) -> bool:
        return self.rounds < CALIBRATION_ROUNDS

    @property
    def measuring(self) -> bool:
        return self.rounds < _PLANNING_ROUNDS[-1]

    @property
    def just_settled(self) -> bool:
        return self.rounds == _PLANNING_ROUNDS[-1]

    def time_forward(self, forward: float, update: float, needed: Mapping[int, float]) -> None:
        """`needed` has the time of each weight's first read, where that was seen."""
        self._profiler.time_forward(forward, update, None if self.plan.inline else needed)

    def time_backward(self, backward: float, processor: float, ready: Mapping[int, float]) -> None:
        """`ready` has the time of each gradient that could leave before backward ended."""
        busy = processor / torch.get_num_threads() / max(backward, 1e-6)
        self._profiler.time_backward(backward, ready, busy if self.calibrating else None)

    def time_link(self, seconds: float, processor: float) -> None:
        """What the exchange of all gradients took, with nothing beside it."""
        self._wire, self._effort = min(self._wire, seconds), min(self._effort, processor)

    def offer(self, shortcuts: Mapping[int, planner.Shortcut]) -> None:
        """Before a round: plan again if the shortcuts have changed."""
        before, self._shortcuts = self._shortcuts, shortcuts
        if shortcuts is not before and (before is None or self._chosen() != self._taken):
            self._plan()

    def count_round(self, *, clipped: bool, step: int) -> None:
        """Note the end of a backward pass. This is a collective call."""
        self.rounds += 1
        if self.rounds in _PLANNING_ROUNDS:
            self._agree(clipped, step)
            self._plan()

    def predicted_gain(self) -> float:
        """Over whole, exact gradients that all arrive before the update, as they do under DDP."""
        assert self.network is not None
        dense = tuple(replace(each, ratio=1.0) for each in self._work.gradients)
        work = _unsure(replace(self._work, gradients=dense, block=0))
        plan = planner.best_plan(work, self.network, priority=False)
        return plan.seconds / self.plan.seconds if self.plan.seconds else 1.0

    def network_bound(self, seconds: float, waited: float) -> Finding | None:
        """The finding for a step of `seconds`, in which all ranks have `waited` for the link."""
        if (network := self.network) is None:
            return None
        if self._exchange.one_host and not (
            self._wire > _SLOW_LOOPBACK_SECONDS and self._effort < _IDLE * self._wire
        ):
            return None
        compression = self._exchange.codec.name if self._exchange.codec else None
        work = self._work.taking(self._taken)
        return remedies.network_bound(work, network, compression, seconds, waited)

    def _chosen(self) -> list[planner.Shortcut]:
        shortcuts, network = self._shortcuts or {}, self.network
        return [
            shortcut
            for gradient in self._work.gradients
            if (shortcut := shortcuts.get(gradient.index))
            and (shortcut.forced or (network and planner.pays(shortcut, gradient, network)))
        ]

    def _plan(self) -> None:
        self._taken = self._chosen()
        work = self._work.taking(self._taken)
        if self.network is None:
            self.plan = planner.first_plan(work, self._exchange.topology.parties)
        else:
            self.plan = planner.best_plan(_unsure(work), self.network, priority=self._priority)
        #: The tensors that take a shortcut, those that forward needs first going first.
        self.routed = [gradient.index for gradient, _ in work.routed]
        self.layout = Layout(self.plan.schedule, self._table, self._exchange, lossy=True)

    def _workload(self, times: Times, *, clipped: bool) -> planner.Workload:
        work, exchange = self._profiler.workload(times, clipped=clipped), self._exchange
        gradients = tuple(
            replace(each, ratio=exchange.ratio(self._table[each.index].spec.dtype))
            for each in work.gradients
        )
        return replace(work, gradients=gradients, block=BLOCK if exchange.codec else 0)

    def _slowest(self, step: int, **mine: Sequence[float]) -> dict[str, list[float]]:
        """The highest of each number over all ranks."""
        row = torch.tensor(
            [x for each in mine.values() for x in each], dtype=torch.float64, device="cpu"
        )
        rows = collectives.all_gather(
            self._exchange.link, Tag.PROFILE, row, f"pushed for step {step}"
        )
        parts = rows.amax(0).split([len(each) for each in mine.values()])
        return {name: part.tolist() for name, part in zip(mine, parts, strict=True)}

    def _agree(self, clipped: bool, step: int) -> None:
        exchange = self._exchange
        # The last rank to arrive waits for nothing but the link, so there the least counts.
        most = self._slowest(
            step,
            **self._profiler.medians(),
            minus_link=[-self._wire, -exchange.latency],
            rest=[float(clipped), self._effort, _time_a_call()],
        )
        clips, effort, call = most["rest"]
        self._work = self._workload(most, clipped=clips > 0)
        # Only the calibration times the link.
        if self.network is None:
            wire, latency = (-each for each in most["minus_link"])
            parties, two_levels = exchange.topology.parties, exchange.topology.two_levels
            dense = sum(g.nbytes * g.ratio for g in self._work.taking(self._taken).gradients)
            sent = 2 * (parties - 1) / parties * dense + sum(each.sent for each in self._taken)
            bandwidth = max(sent, 1) / max(wire - 2 * latency, wire / 4)
            self.network = Network(
                parties, bandwidth, latency, two_levels, effort / max(sent, 1), call
            )


def _unsure(work: planner.Workload) -> planner.Workload:
    return replace(work, pace=replace(work.pace, drifts=_DRIFTS))


def _time_a_call() -> float:
    """The seconds of a small torch call, by which the planner scales the costs of bookkeeping."""
    small = torch.empty(8, device="cpu")
    return min(timeit.repeat(lambda: small.view(2, 4), repeat=5, number=100)) / 100

"""Tunes each way, trains it with several seeds, and finds its time to a loss. All is collective.

Results do not depend on the link. So the runs use a fast one, and the time to reach a loss is the
steps that it takes, times the measured step on the slow link.
"""

import logging
import math
from collections.abc import Callable
from contextlib import closing
from functools import partial
from statistics import fmean
from typing import NamedTuple

import torch

from gradwire.bench import report, torchft
from gradwire.bench.case import format_rate
from gradwire.bench.contenders import Contender, Way
from gradwire.bench.group import RankGroup
from gradwire.bench.learning import decay
from gradwire.bench.local import STEPS, speed
from gradwire.bench.local.contenders import CASE, Ours, PostLocal, TorchftDiloco
from gradwire.bench.local.tasks import ImageTask, TextTask
from gradwire.bench.scenarios import Measurement, Settings

log = logging.getLogger(__name__)

RUN_STEPS, SEEDS, MARGIN = 600, 3, 1.03
_WARM_UP, _MOST_DOUBLINGS = 0.05, 3
#: The lengths of run that are tried for the time to a loss, as shares of the usual one.
_LENGTHS = (0.5, 0.7, 1.0, 1.4, 2.0)
_SYNC = "every step"


class Tuned(NamedTuple):
    make: Way
    rate: float
    #: With seed 0.
    loss: float


def _variants() -> dict[str, list[Way]]:
    """Each way, with the settings to try beside the learning rate."""
    ways: dict[str, list[Way]] = {
        _SYNC: [Ours],
        f"local_steps={STEPS}": [partial(Ours, local_steps=STEPS)],
        f"local_steps={STEPS}, 2bit": [partial(Ours, local_steps=STEPS, compression="2bit")],
        "the same, outer_momentum=0": [
            partial(Ours, local_steps=STEPS, compression="2bit", outer_momentum=0)
        ],
        "2bit": [partial(Ours, compression="2bit")],
        f"accumulating {STEPS}": [partial(Ours, passes=STEPS)],
        "post-local SGD": [partial(PostLocal, steps=STEPS)],
    }
    if torchft.is_installed():
        outers = ((1.0, 0.3), (1.0, 0.6), (0.7, 0.9))
        settings = [(outer, streams) for outer in outers for streams in (False, True)]
        ways["torchft's DiLoCo"] = [
            partial(TorchftDiloco, steps=STEPS, outer=outer, streams=streams)
            for outer, streams in settings[:5]
        ]
    return ways


def text(group: RankGroup, settings: Settings) -> Measurement:
    return compare(group, TextTask(settings.data), RUN_STEPS)


def images(group: RankGroup, settings: Settings) -> Measurement:
    assert settings.data is not None
    return compare(group, ImageTask(settings.data), RUN_STEPS)


def train(
    group: RankGroup, task: TextTask | ImageTask, make: Way, rate: float, seed: int, steps: int
) -> float:
    """The held-out loss. The rate warms up, holds for half the run, and falls to 0."""
    task.seed = seed
    with closing(make(CASE, task, group.rank)) as contender:
        for step in range(steps):
            contender.set_rate(rate * min((step + 1) / (_WARM_UP * steps), decay(step, steps)))
            contender.step()
        contender.drain()
    with torch.no_grad():
        loss = group.mean(task.held_out(contender.model, group.rank, group.size))
    return loss if math.isfinite(loss) else math.inf


def _tune(run: Callable[..., float], variants: list[Way], start: float, steps: int) -> Tuned:
    """The rate doubles or halves while that helps. The other settings are tried at the best."""
    best = Tuned(variants[0], start, run(variants[0], start, 0, steps))
    for factor in (2.0, 0.5):
        for _ in range(_MOST_DOUBLINGS):
            if (loss := run(best.make, best.rate * factor, 0, steps)) >= best.loss:
                break
            best = Tuned(best.make, best.rate * factor, loss)
        if best.rate != start:
            break
    others = [Tuned(make, best.rate, run(make, best.rate, 0, steps)) for make in variants[1:]]
    return min([best, *others], key=lambda each: each.loss)


def _steps_to(goal: float, run: Callable[..., float], way: Tuned, steps: int) -> float:
    """With seed 0, between the two lengths of run around the goal. Infinite past the longest."""
    at, loss = _LENGTHS.index(1.0), way.loss
    move = -1 if loss <= goal else 1
    while 0 <= at + move < len(_LENGTHS):
        length = STEPS * round(_LENGTHS[at + move] * steps / STEPS)
        if ((other := run(way.make, way.rate, 0, length)) <= goal) != (loss <= goal):
            share = (goal - loss) / (other - loss) if math.isfinite(other + loss) else move > 0
            return steps * _LENGTHS[at] * math.pow(_LENGTHS[at + move] / _LENGTHS[at], share)
        at, loss = at + move, other
    return steps * _LENGTHS[at] if loss <= goal else math.inf


def compare(group: RankGroup, task: TextTask | ImageTask, steps: int) -> Measurement:
    run, tuned, losses, needed = partial(train, group, task), dict[str, Tuned](), {}, {}
    for name, variants in _variants().items():
        way = tuned[name] = _tune(run, variants, task.rate, steps)
        losses[name] = [way.loss, *(run(way.make, way.rate, s, steps) for s in range(1, SEEDS))]
        needed[name] = _steps_to(MARGIN * tuned[_SYNC].loss, run, way, steps)
        settings = getattr(way.make, "keywords", {}) | {"lr": way.rate}
        log.info("%s: %s with %s", name, ", ".join(f"{x:.4f}" for x in losses[name]), settings)

    def step_seconds(make: Way, count: int) -> float:
        return group.mean(speed.steady(make, task, group.rank, STEPS, count)[0])

    compute = step_seconds(Contender, 10 * STEPS)
    rate = speed.slow_down(group, task, compute)
    cells = [["", "loss", "over every step's (range)", "steps to the goal", "ms a step", "seconds"]]
    for name, way in tuned.items():
        ratios = [a / b for a, b in zip(losses[name], losses[_SYNC], strict=True)]
        step = step_seconds(way.make, STEPS if name == _SYNC else 10 * STEPS)
        count = min(needed[name], _LENGTHS[-1] * steps)
        over = "over " if count < needed[name] else ""
        ratio = f"{fmean(ratios):.3f} ({min(ratios):.3f}-{max(ratios):.3f})"
        times = [f"{over}{count:,.0f}", f"{1e3 * step:.1f}", f"{over}{count * step:.1f}"]
        cells.append([name, f"{fmean(losses[name]):.4f}", ratio, *times])
    text = (
        f"{task.title}: {steps} steps on {group.size} hosts, {SEEDS} seeds. A step computes for "
        f"{1e3 * compute:.1f} ms, and the link has {format_rate(rate)}.\nThe goal is "
        f"{MARGIN:g} times the loss of averaging at every step.\n\n{report.table(cells)}"
    )
    return Measurement(figures={"losses": losses}, text=text)

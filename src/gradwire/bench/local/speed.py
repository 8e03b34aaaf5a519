"""The time and the bytes of a step on a slow link. Every function is collective."""

from contextlib import closing
from functools import partial

from gradwire.bench.case import Case, format_rate, least_bytes
from gradwire.bench.contenders import Contender, Way
from gradwire.bench.group import RankGroup
from gradwire.bench.local import STEPS, WIRE_RATIO
from gradwire.bench.local.contenders import CASE, Ours
from gradwire.bench.network import sent_bytes
from gradwire.bench.rounds import PairedTimes, timed
from gradwire.bench.scenarios import Measurement, Settings
from gradwire.bench.workloads import TrainingWorkload, gradient_bytes, workload

_MIB, _SECONDS, _LONG = 16.0, 0.1, 50


def slow_down(group: RankGroup, work: TrainingWorkload, compute_seconds: float) -> float:
    """Shape the link so that a step's gradients take `WIRE_RATIO` steps. Returns its rate."""
    bits = 8 * least_bytes(gradient_bytes(work.model()), group.size)
    group.shape(rate := bits / (WIRE_RATIO * compute_seconds))
    return rate


def steady(
    way: Way, work: TrainingWorkload, rank: int, warm: int, steps: int
) -> tuple[float, float]:
    """The seconds and the bytes of a step, once `warm` steps have filled the link."""
    with closing(way(CASE, work, rank)) as contender:
        timed(contender.step, warm)
        before = sum(sent_bytes().values())
        seconds = timed(contender.step, steps)
        sent = sum(sent_bytes().values()) - before
        contender.drain()
    return seconds, sent / steps


def paced(group: RankGroup, settings: Settings) -> Measurement:
    work = workload(Case(paced_mib=_MIB, paced_step=_SECONDS))
    rate = slow_down(group, work, _SECONDS)
    ways: dict[str, tuple[Way, int]] = {
        "no exchange": (Contender, STEPS),
        f"H={STEPS}": (partial(Ours, local_steps=STEPS), STEPS),
        f"H={STEPS}, 2bit": (partial(Ours, local_steps=STEPS, compression="2bit"), STEPS),
        f"H={_LONG}": (partial(Ours, local_steps=_LONG), _LONG),
    }
    ours, sent = list(ways)[1:], dict[str, float]()

    def turn(name: str) -> float:
        way, steps = ways[name]
        seconds, sent[name] = steady(way, work, group.rank, steps, steps)
        return seconds

    comparison = PairedTimes(
        title=f"A step of a paced ResNet-50 ({_MIB:g} MiB, {_SECONDS:g} s) at {format_rate(rate)}",
        seconds=group.race({name: partial(turn, name) for name in ways}, settings.seconds),
        ratios=[("no exchange", name) for name in ours],
    )
    least = least_bytes(gradient_bytes(work.model()), group.size)
    fewer = {name: least / group.mean(sent[name]) for name in ours}
    lines = ["Bytes on the wire, with headers, are fewer than the gradients that DDP sends by:"]
    lines += [f"{name}: {times:.1f}" for name, times in fewer.items()]
    return Measurement([comparison], {"fewer_bytes": fewer}, "\n".join(lines))

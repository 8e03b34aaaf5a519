"""What each row measures. Every turn of a contender is a job of its own."""

import random
import signal
import time
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from statistics import fmean, median
from typing import Any

from gradwire.bench import torchft
from gradwire.bench.case import MIB
from gradwire.bench.elastic.jobs import RunningJob, StepEnd
from gradwire.bench.rounds import LEAST_ROUNDS, PairedTimes, Turn, interleave
from gradwire.bench.scenarios import Measurement, Settings
from gradwire.choices import SILENCE

#: The plan has settled by then. Balancing has until the second.
_SETTLED, _BALANCED, _MEASURED = 15, 30, 15
#: For so many steps after a change of ranks, the speed is not the usual one.
_UNSETTLED = 13
_MINUTE, _SHORT_SILENCE = 60.0, 2.0
#: With even shares, a step sleeps for `seconds`. `rate` is in bits a second.
_SMALL: dict[str, Any] = {"model": "resnet50", "mib": 8.0, "seconds": 0.1, "rate": 1e9}
_FULL: dict[str, Any] = {"model": "resnet50", "mib": 96.0, "seconds": 0.25, "rate": 5e9}
_REAL: dict[str, Any] = {"model": "transformer", "mib": None, "seconds": None, "rate": 1e9}
#: torchft's heartbeat timeout in milliseconds: its default, and five of its heartbeats.
_TORCHFT = {"torchft": 5000, "torchft, tuned": 250}


def stall(steps: list[StepEnd], fault: float) -> float:
    """What the fault has added to the time of the steps around it. The plan begins anew there."""
    first = next(at for at, step in enumerate(steps) if step.size < steps[0].size)
    start = min(first - 1, sum(step.at <= fault for step in steps) - 1)
    before, after = median(_gaps(steps[: start + 1])[-10:]), median(_gaps(steps[first + 1 :]))
    expected = before * (first - 1 - start) + 2 * after
    return max(1e-3, steps[first + 1].at - steps[start].at - expected)


def _gaps(steps: list[StepEnd]) -> list[float]:
    return [later.at - earlier.at for earlier, later in pairwise(steps)]


def _strike(
    orders: dict[str, Any], fault: Callable[[RunningJob], object], *, one_host: bool
) -> float:
    """Rank 0 is struck at a random moment of a step."""
    with RunningJob(3, _SMALL | orders, one_host=one_host) as job:
        job.begin()
        if orders["way"] == "torchft":
            job.start("lighthouse")
        job.wait(1, lambda steps: sum(step.size == 3 for step in steps) >= _SETTLED)
        time.sleep(random.uniform(0, 2 * _SMALL["seconds"]))
        fault(job)
        struck = time.monotonic()
        steps = job.wait(1, lambda steps: sum(s.size == 2 and s.at > struck for s in steps) >= 8)
    return stall([step for step in steps if step.size == 3 or step.at > struck], struck)


def kill(settings: Settings) -> Measurement:
    ways: dict[str, dict[str, Any]] = {"gradwire": {"way": "elastic", "silence": SILENCE}}
    if torchft.is_installed():
        ways |= {name: {"way": "torchft", "timeout": each} for name, each in _TORCHFT.items()}

    turns: dict[str, Turn] = {
        name: partial(_strike, orders, lambda job: job.processes[0].kill(), one_host=True)
        for name, orders in ways.items()
    }
    times = interleave(turns | {"1 s": lambda: 1.0}, settings.seconds)
    comparison = PairedTimes(
        title="The stall after kill -9 of rank 0 of 3, on loopback; paced ResNet-50 (8 MiB, 0.1 s)",
        seconds=times,
        ratios=[("gradwire", "1 s"), *((name, "gradwire") for name in ways if name != "gradwire")],
    )
    return Measurement([comparison])


def freeze(settings: Settings) -> Measurement:
    return _silent(lambda job: job.processes[0].send_signal(signal.SIGSTOP), settings.seconds)


def cut(settings: Settings) -> Measurement:
    return _silent(lambda job: job.network.plug(0, connected=False), settings.seconds)


def _silent(fault: Callable[[RunningJob], object], seconds: float) -> Measurement:
    turns: dict[str, Turn] = {}
    for silence in (SILENCE, _SHORT_SILENCE):
        orders = {"way": "elastic", "silence": silence}
        turns[f"silence={silence:g}"] = partial(_strike, orders, fault, one_host=False)
        turns[f"{silence + 1:g} s"] = partial(float, silence + 1)
    names = list(turns)
    comparison = PairedTimes(
        title="The stall if rank 0 of 3 falls silent, at 1 Gbit/s; paced ResNet-50 (8 MiB, 0.1 s)",
        seconds=interleave(turns, seconds),
        ratios=list(zip(names[::2], names[1::2], strict=True)),
    )
    return Measurement([comparison])


def _steady(size: int, orders: dict[str, Any], first: int, peaks: list[int]) -> float:
    with RunningJob(size, orders) as job:
        job.begin()
        steps = job.wait(0, lambda steps: len(steps) > first + _MEASURED)
    peaks.append(steps[-1].peak_bytes)
    return fmean(_gaps(steps[first:]))


def real_cost(settings: Settings) -> Measurement:
    return cost(settings, _REAL)


def cost(settings: Settings, model: dict[str, Any] = _FULL) -> Measurement:
    peaks: dict[str, list[int]] = {"fixed": [], "elastic": []}
    turns: dict[str, Turn] = {
        way: partial(_steady, 2, model | {"way": way, "silence": SILENCE}, _SETTLED, own)
        for way, own in peaks.items()
    }
    times = interleave(turns, settings.seconds)
    memory = " and ".join(f"{median(own) / MIB:,.0f} MiB {way}" for way, own in peaks.items())
    what = f"paced ResNet-50 ({model['mib']:g} MiB)" if model["mib"] else "a real Transformer"
    comparison = PairedTimes(
        title=f"A step of {what} on 2 hosts at {model['rate'] / 1e9:g} Gbit/s. Peak: {memory}",
        seconds=times,
        ratios=[("elastic", "fixed")],
    )
    return Measurement([comparison])


def balance(settings: Settings) -> Measurement:
    ways = {"DDP": ("ddp", 5), "balanced": ("balanced", _BALANCED)}
    orders = _SMALL | {"mib": 2.0, "seconds": 0.3, "slowness": [1, 3]}
    turns: dict[str, Turn] = {
        name: partial(_steady, 2, orders | {"way": way}, first, [])
        for name, (way, first) in ways.items()
    }
    comparison = PairedTimes(
        title="A step with one of 2 hosts 3 times slower; paced ResNet-50 (2 MiB, 0.3 s)",
        seconds=interleave(turns, settings.seconds),
        ratios=[("DDP", "balanced")],
    )
    return Measurement([comparison])


def throughput(settings: Settings) -> Measurement:
    """Rank 2 stays, and times the steps. A rank that is killed comes back after 20 s."""
    orders = _FULL | {"way": "elastic", "silence": SILENCE, "seconds": 0.4, "rate": 2e9}
    with RunningJob(3, orders) as job:
        job.begin()
        job.wait(2, lambda steps: len(steps) > _SETTLED)
        marks = [time.monotonic()]
        for minute in range(max(LEAST_ROUNDS, round(settings.seconds / _MINUTE))):
            time.sleep(random.uniform(1, 2))
            job.processes[minute % 2].kill()
            time.sleep(20)
            job.start(minute % 2)
            marks.append(marks[-1] + _MINUTE)
            time.sleep(marks[-1] - time.monotonic())
        steps = job.wait(2, lambda steps: steps[-1].at > marks[-1])
    gaps = list(zip(steps[1:], _gaps(steps), strict=True))
    steady = [
        (step, gap)
        for at, (step, gap) in enumerate(gaps[_UNSETTLED:])
        if all(earlier.size == step.size for earlier in steps[at : at + _UNSETTLED + 1])
    ]
    usual = {size: fmean(gap for step, gap in steady if step.size == size) for size in (2, 3)}
    rounds = [[each for each in gaps if a < each[0].at <= b] for a, b in pairwise(marks)]
    comparison = PairedTimes(
        title="A minute's steps on 3 hosts at 2 Gbit/s; paced ResNet-50 (96 MiB, 0.4 s)",
        seconds={
            "with the faults": [sum(gap for _, gap in each) for each in rounds],
            "at the usual speed": [sum(usual[step.size] for step, _ in each) for each in rounds],
        },
        ratios=[("at the usual speed", "with the faults")],
    )
    return Measurement([comparison])

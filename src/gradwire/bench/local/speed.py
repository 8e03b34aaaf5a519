"""The time and the bytes of a step on a slow link. Every function is collective."""

import time
from collections.abc import Callable, Iterator
from functools import partial

from torch import nn

from gradwire.bench import network
from gradwire.bench.case import Case, format_rate, least_bytes
from gradwire.bench.crew import Crew
from gradwire.bench.heats import Heat
from gradwire.bench.local import STEPS, WIRE_RATIO
from gradwire.bench.local.ways import Gradwire, Loss, Way
from gradwire.bench.store.transfers import race
from gradwire.bench.workloads import gradient_bytes, workload

_MIB, _SECONDS, _LONG = 16.0, 0.1, 50


def slow_down(crew: Crew, switch: int, model: nn.Module, compute_seconds: float) -> float:
    """Shape the link so that a step's gradients take `WIRE_RATIO` steps. Returns its rate."""
    rate = 8 * least_bytes(gradient_bytes(model), crew.size) / (WIRE_RATIO * compute_seconds)
    network.shape(crew.rank, switch, rate)
    crew.barrier()
    return rate


def steady(way: Way, loss: Loss, warm: int, steps: int) -> tuple[float, float]:
    """The seconds and the bytes of a step, once `warm` steps have filled the link."""
    for _ in range(warm):
        way.step(loss)
    started, before = time.perf_counter(), sum(network.sent_bytes().values())
    for _ in range(steps):
        way.step(loss)
    seconds, sent = time.perf_counter() - started, sum(network.sent_bytes().values()) - before
    way.finish()
    return seconds / steps, sent / steps


def paced(crew: Crew, switch: int, seconds: float) -> Iterator[str]:
    work = workload(Case(paced_mib=_MIB, paced_step=_SECONDS))
    batches = work.batches(crew.rank)
    rate = slow_down(crew, switch, work.model(), _SECONDS)
    rounds: dict[str, tuple[Callable[..., Way], int]] = {
        "no exchange": (Way, STEPS),
        f"H={STEPS}": (partial(Gradwire, local_steps=STEPS), STEPS),
        f"H={STEPS}, 2bit": (partial(Gradwire, local_steps=STEPS, compression="2bit"), STEPS),
        f"H={_LONG}": (partial(Gradwire, local_steps=_LONG), _LONG),
    }
    sent: dict[str, float] = {}

    def turn(name: str) -> float:
        (make, steps), model = rounds[name], work.model()
        with make(model, work.optimizer(model)) as way:
            taken, sent[name] = steady(way, lambda net: work.loss(net, next(batches)), steps, steps)
        return taken

    yield Heat(
        title=f"A step of a paced ResNet-50 ({_MIB:g} MiB, {_SECONDS:g} s) at {format_rate(rate)}",
        seconds=race(crew, {name: partial(turn, name) for name in rounds}, seconds),
        ratios=[("no exchange", name) for name in list(rounds)[1:]],
    ).describe()
    least = least_bytes(gradient_bytes(work.model()), crew.size)
    yield "Bytes on the wire, with headers, are fewer than the gradients that DDP sends by:"
    for name in list(rounds)[1:]:
        yield f"{name}: {least / crew.mean(sent[name]):.1f}"

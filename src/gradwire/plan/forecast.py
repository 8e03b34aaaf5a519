"""The planner's prediction for a step that has not been tried: another codec, link or batch."""

import math
import time
from dataclasses import replace
from functools import cache

import torch

from gradwire.comm.codecs import BLOCK, CODECS
from gradwire.plan import planner
from gradwire.plan.planner import Workload
from gradwire.plan.simulation import Network

# torch gives the smaller size to one thread. On a busy machine, several mostly wait for each other.
_TRIAL_ELEMENTS = (1 << 15, 1 << 18)
#: With local steps: the share of the link to plan for; and a round's work, in inner updates.
_LINK_LOAD, _OUTER_UPDATES = 0.8, 2
_HOPS_IN_LATENCIES = 4


def step_seconds(work: Workload, network: Network, compression: str | None) -> float:
    """The step time under the best plan, with the dense gradients sent as `compression`."""
    if network.parties == 1:
        return work.pace.forward + work.pace.backward + work.pace.update
    codec = CODECS[compression] if compression else None
    gradients = tuple(
        replace(g, ratio=min(1.0, codec.block_bytes / (BLOCK * g.itemsize)) if codec else 1.0)
        for g in work.gradients
    )
    work = replace(work, gradients=gradients, block=BLOCK if codec else 0)
    if compression and (coded := sum(g.nbytes * g.ratio for g in gradients)):
        sent = coded * 2 * (1 - 1 / network.parties)
        coding = _coding_seconds(compression) * sum(g.elements for g in gradients) / sent
        # One thread codes and sends, so a codec that is slower than the link sets the pace.
        bandwidth = min(network.bandwidth, 1 / coding)
        network = replace(network, bandwidth=bandwidth, effort=network.effort + coding)
    return planner.best_plan(work, network, priority=True).seconds


def local_steps(work: Workload, network: Network, compression: str | None) -> tuple[int, float]:
    """The least H at which no host waits for the link, and the step's time with it."""
    compute = work.pace.forward + work.pace.backward + work.pace.update
    codec = CODECS[compression] if compression else None
    gradients = [*work.gradients, *(gradient for gradient, _ in work.routed)]
    elements, nbytes = sum(g.elements for g in gradients), sum(g.nbytes for g in gradients)
    sent = (
        (min(nbytes, codec.nbytes(elements)) if codec else nbytes) * 2 * (1 - 1 / network.parties)
    )
    coding = _coding_seconds(compression) * elements if compression else 0.0
    wire = max(sent / network.bandwidth, coding)
    # A fragment has a quarter of a round for an eighth of the bytes, and for two hops with their
    # handshakes.
    round_seconds = max(wire / _LINK_LOAD, wire / 2 + 4 * _HOPS_IN_LATENCIES * network.latency)
    steps = max(2, math.ceil(round_seconds / max(compute, 1e-6)))
    beside = work.pace.contention * (network.effort * sent + coding)
    return steps, compute + (beside + _OUTER_UPDATES * work.pace.update) / steps


def scaled(work: Workload, factor: float) -> Workload:
    """The same model with a batch that takes `factor` times as long."""

    def later(gradient: planner.Gradient) -> planner.Gradient:
        return replace(gradient, ready=factor * gradient.ready, needed=factor * gradient.needed)

    pace = replace(work.pace, forward=factor * work.pace.forward)
    routed = tuple(
        (later(g), replace(way, sent=round(factor * way.sent), seconds=factor * way.seconds))
        for g, way in work.routed
    )
    return replace(
        work,
        gradients=tuple(map(later, work.gradients)),
        pace=replace(pace, backward=factor * pace.backward),
        routed=routed,
    )


@cache
def _coding_seconds(compression: str) -> float:
    """A rank's work for one element of a gradient: it codes that once, and decodes it twice."""
    return min(_trial(compression, elements) for elements in _TRIAL_ELEMENTS)


def _trial(compression: str, elements: int) -> float:
    codec, times = CODECS[compression], []
    gradient = torch.linspace(-1, 1, elements, dtype=torch.float32, device="cpu")
    residual, out = torch.zeros_like(gradient), torch.zeros_like(gradient)
    for _ in range(5):
        started = time.perf_counter()
        message = codec.encode(residual.add_(gradient))
        codec.add_to(message, out)
        codec.decode(message, out)
        times.append(time.perf_counter() - started)
    return min(times) / elements

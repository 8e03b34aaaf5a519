"""From one worker's step to that of many, by the model that plans gradwire's transfers."""

import math
from dataclasses import dataclass, replace

from gradwire.choices import COMPRESSIONS
from gradwire.comm.codecs import BLOCK, CODECS
from gradwire.plan import forecast, planner
from gradwire.plan.planner import Shortcut
from gradwire.plan.simulation import Network
from gradwire.predict.profile import Profile

#: The share of a link's rate that is left after the headers of Ethernet, IP and TCP.
_PAYLOAD_SHARE = 0.95
# As measured by `gradwire bench` on a 2-core machine: the bytes a second that a rank can move,
# the processor time to send one byte and receive another, and that of a step's roll call and hooks.
_RANK_BANDWIDTH, _EFFORT, _SECONDS_A_STEP = 2.5e9, 2e-9, 2e-3


@dataclass(frozen=True)
class Cluster:
    workers: int
    per_host: int
    #: Bits a second on each host's link, and seconds for a tiny message.
    rate: float
    latency: float


@dataclass(frozen=True)
class Prediction:
    workers: int
    compression: str | None
    step_seconds: float
    #: Samples a second against one worker, when each keeps its batch.
    speedup: float
    #: The H of local steps that suits the link, if this prediction is for those.
    local_steps: int | None = None

    @property
    def efficiency(self) -> float:
        return self.speedup / self.workers


def predict(profile: Profile, cluster: Cluster) -> list[Prediction]:
    """Exact gradients first, and then each compression."""
    found = []
    for compression in (None, *COMPRESSIONS):
        seconds = step_seconds(profile, cluster, compression)
        speedup = cluster.workers * profile.seconds / seconds
        found.append(Prediction(cluster.workers, compression, seconds, speedup))
    return found


def predict_local(profile: Profile, cluster: Cluster) -> list[Prediction]:
    """With local steps, plain and with 2bit. Ranks of one host still average at every step."""
    network, found = network_of(cluster), []
    per_host = min(cluster.per_host, cluster.workers) if network.two_levels else 1
    within_host = step_seconds(profile, replace(cluster, workers=per_host), None) - profile.seconds
    for compression in (None, "2bit") if cluster.workers > 1 else ():
        steps, seconds = forecast.local_steps(profile.work, network, compression)
        speedup = cluster.workers * profile.seconds / (seconds + within_host)
        found.append(
            Prediction(cluster.workers, compression, seconds + within_host, speedup, steps)
        )
    return found


def network_of(cluster: Cluster) -> Network:
    per_host = min(cluster.per_host, cluster.workers)
    hosts = -(-cluster.workers // per_host)
    two_levels = 1 < hosts < cluster.workers
    bandwidth = cluster.rate / 8 * _PAYLOAD_SHARE if hosts > 1 else _RANK_BANDWIDTH
    # One thread moves a rank's bytes, and cannot fill a link that is faster than it.
    bandwidth = min(bandwidth, per_host * _RANK_BANDWIDTH)
    parties = hosts if two_levels else cluster.workers
    return Network(parties, bandwidth, cluster.latency, two_levels, _EFFORT)


def step_seconds(profile: Profile, cluster: Cluster, compression: str | None) -> float:
    per_host, network = min(cluster.per_host, cluster.workers), network_of(cluster)
    parties, two_levels = network.parties, network.two_levels
    if parties == 1:
        return profile.seconds
    copies = per_host * (cluster.workers - per_host) if two_levels else parties - 1
    ratio = CODECS[compression].block_bytes / (4 * BLOCK) if compression else 1.0
    shortcuts = []
    for gradient in profile.work.gradients:
        if payload := profile.payloads.get(gradient.index):
            way = Shortcut(
                gradient.index, payload.nbytes * copies, payload.seconds * cluster.workers
            )
            if planner.pays(
                way, replace(gradient, elements=int(gradient.elements * ratio)), network
            ):
                shortcuts.append(way)
    # A step waits for the slowest worker, and the largest of N normal values is about this far out.
    slowest = 1 + profile.jitter * math.sqrt(2 * math.log(cluster.workers))
    work = forecast.scaled(profile.work, slowest).taking(shortcuts)
    seconds = forecast.step_seconds(work, network, compression)
    seconds += profile.work.pace.contention * _SECONDS_A_STEP
    within_host = 2 * (1 - 1 / per_host) * profile.nbytes / _RANK_BANDWIDTH if two_levels else 0.0
    return max(seconds + profile.work.pace.contention * within_host, within_host)


def stretched(profile: Profile, seconds: float) -> Profile:
    """The same model on a machine where its step takes `seconds`."""
    factor = seconds / profile.seconds
    work = forecast.scaled(profile.work, factor)
    payloads = {n: replace(p, seconds=factor * p.seconds) for n, p in profile.payloads.items()}
    work = replace(work, pace=replace(work.pace, update=factor * work.pace.update))
    return replace(profile, work=work, payloads=payloads)


def verdict(
    profile: Profile, cluster: Cluster, found: list[Prediction], local: list[Prediction]
) -> str:
    """The answer for the most workers that were asked about."""
    exact, best = found[0], max(found, key=lambda prediction: prediction.speedup)
    if cluster.workers == 1:
        return "One worker sends nothing. Ask about more with --workers."
    who = f"{cluster.workers:,} workers would be {exact.speedup:.2f} times as fast as 1"
    if exact.speedup - 1 >= 0.7 * (cluster.workers - 1):
        return f"Yes: {who}, an efficiency of {exact.efficiency:.0%}."
    little = exact.speedup - 1 < 0.35 * (cluster.workers - 1)
    answer = "No" if exact.speedup < 1.1 else "Hardly" if little else "Yes, in part"
    said = f"{answer}: {who}. "
    if little and not _faster_link_helps(profile, cluster, exact.speedup):
        said += _host_is_the_limit(profile)
    else:
        said += "The network takes longer than the arithmetic"
        if little:
            said += f", as the step is too short for {cluster.workers:,} workers on this link"
        if best.speedup > 1.1 * exact.speedup:
            said += f'. With compression="{best.compression}": {best.speedup:.2f} times.'
        else:
            said += ". Give each worker a larger batch, or use a faster link."
    if local[0].speedup > 1.1 * best.speedup:
        said += (
            f" With local_steps={local[0].local_steps}, whose result is not DDP's: "
            f"{local[0].speedup:.2f} times."
        )
    return said


def _faster_link_helps(profile: Profile, cluster: Cluster, speedup: float) -> bool:
    """Whether an unlimited link would scale well, or at least double `speedup`."""
    seconds = step_seconds(profile, replace(cluster, rate=1e15), None)
    ideal = cluster.workers * profile.seconds / seconds
    return ideal - 1 >= 0.6 * (cluster.workers - 1) or ideal >= max(1.1, 2 * speedup)


def _host_is_the_limit(profile: Profile) -> str:
    step = f"its step of {1e3 * profile.seconds:,.4g} ms"
    if profile.nbytes / _RANK_BANDWIDTH > _SECONDS_A_STEP:
        return (
            "A faster link would not help: moving the gradients through the host outweighs "
            f"{step}. Give each worker a larger batch."
        )
    return (
        "The model is too small to gain: even on a perfect link, the messages outweigh "
        f"{step}. Give each worker a larger batch, or stay with one."
    )

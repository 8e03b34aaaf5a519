"""A worker's memory and step at each level of sharding, and the least level that fits."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from gradwire.choices import SHARDS
from gradwire.memory.sizes import describe
from gradwire.predict import scaling
from gradwire.predict.profile import Profile
from gradwire.predict.scaling import Cluster
from gradwire.shards.cache import default_limit
from gradwire.shards.ownership import SMALL_BYTES
from gradwire.shards.round import backlog_limit

#: From the least sharding to the most, each with the option that asks for it.
LEVELS = {"none": "no sharding", "optimizer": "shard_optimizer=True"}
LEVELS |= {level: f'shard="{level}"' for level in SHARDS}


@dataclass(frozen=True)
class Level:
    level: str
    memory_bytes: int
    step_seconds: float


def predict(profile: Profile, cluster: Cluster) -> list[Level]:
    return [
        Level(level, _memory(profile, cluster.workers, level), _seconds(profile, cluster, level))
        for level in LEVELS
    ]


def verdict(levels: Sequence[Level], workers: int, memory: int) -> str:
    if (found := least_that_fits(levels, memory)) is not None:
        return (
            f"The least sharding that fits {describe(memory)} on {workers:,} workers is "
            f"{LEVELS[found.level]}, at {describe(found.memory_bytes)}."
        )
    least = min(level.memory_bytes for level in levels)
    return (
        f"No sharding fits {describe(memory)} on {workers:,} workers: the least is "
        f"{describe(least)}. Add workers, or shrink the activations by a smaller batch or "
        "gradwire.mirror."
    )


def least_that_fits(levels: Sequence[Level], memory: int) -> Level | None:
    return next((level for level in levels if level.memory_bytes <= memory), None)


def _released(profile: Profile) -> list[int]:
    sizes = (*(gradient.nbytes for gradient in profile.work.gradients), *profile.frozen)
    return [size for size in sizes if size >= SMALL_BYTES]


def _memory(profile: Profile, workers: int, level: str) -> int:
    sizes = [gradient.nbytes for gradient in profile.work.gradients]
    weights, gradients, state = profile.nbytes + sum(profile.frozen), profile.nbytes, profile.state
    if workers > 1 and level != "none":
        state //= workers
    if workers > 1 and level in SHARDS:
        gradients = min(gradients, gradients // workers + backlog_limit(sizes) + max(sizes))
    if workers > 1 and level == "weights":
        whole = sum(released := _released(profile))
        weights += whole // workers + min(whole, default_limit(released)) - whole
    return weights + gradients + state + (profile.activations or 0)


def _seconds(profile: Profile, cluster: Cluster, level: str) -> float:
    network, pace = scaling.network_of(cluster), profile.work.pace
    if level == "none" or network.parties == 1:
        return scaling.step_seconds(profile, cluster, None)
    share = 1 - 1 / network.parties
    wire, gradients = share / network.bandwidth, profile.work.gradients
    update = pace.update / cluster.workers + 2 * network.latency
    if level == "optimizer":
        # The update waits for all averages, and forward for all weights.
        averaged = _last_arrival(((g.ready, 2 * g.nbytes) for g in gradients), wire)
        seconds = pace.forward + max(pace.backward, averaged) + update + wire * profile.nbytes
        return seconds + pace.contention * network.effort * share * 2 * profile.nbytes
    frozen = sum(profile.frozen) * (level == "weights")
    # Forward waits for each weight in turn, and backward for its last gradient to leave.
    forward = _last_arrival(((pace.forward - g.needed, g.nbytes) for g in gradients), wire)
    reduced = _last_arrival(((g.ready, g.nbytes) for g in gradients), wire)
    again = 0
    if level == "weights":
        again = max(0, sum(released := _released(profile)) - default_limit(released))
        # Backward makes a gradient only once its weight is here, and then the link must take that.
        both = 1 + again / profile.nbytes
        reduced = max(
            reduced,
            _last_arrival(((pace.backward - g.ready, g.nbytes) for g in gradients), both * wire),
        )
    moved = 2 * profile.nbytes + frozen + again
    seconds = max(pace.forward, forward, wire * (profile.nbytes + frozen)) + max(
        pace.backward, reduced
    )
    return seconds + update + pace.contention * network.effort * share * moved


def _last_arrival(transfers: Iterable[tuple[float, int]], seconds_a_byte: float) -> float:
    """When a link has carried transfers that may each begin at some time, with some bytes.

    With time reversed, it is also how long a pass takes that waits for each of them.
    """
    now = 0.0
    for earliest, nbytes in sorted(transfers):
        now = max(now, earliest) + nbytes * seconds_a_byte
    return now

"""What each remedy would gain: by the planner's simulation, or else from a step's breakdown."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import median_low

from gradwire.choices import COMPRESSIONS
from gradwire.findings import Finding, listed
from gradwire.health.breakdown import RankStep, Remedy
from gradwire.plan import forecast
from gradwire.plan.planner import Workload
from gradwire.plan.simulation import Network

_DOUBLE = "Double each rank's batch, or accumulate two under no_sync()"
_FASTER = "Use a link that is 10 times as fast"
#: A smaller gain is within the noise of the times.
_LEAST_GAIN = 1.05


@dataclass(frozen=True)
class NetworkBound(Finding):
    """The finding, with the gains that its advice gives in words."""

    remedies: tuple[Remedy, ...] = ()


def predict(
    ranks: Sequence[RankStep], transfer: float, planned: Sequence[Remedy], *, compressible: bool
) -> tuple[Remedy, ...]:
    """A step lasts for the busiest rank's work and the wait for the link, or for all `transfer`.

    The planner's remedies for the link take the place of that rule's, if any are `planned`.
    """
    link = ranks[0].link_wait_seconds
    work = [each.seconds - link - each.rank_wait_seconds for each in ranks]

    def seconds(busiest: float, link_share: float = 1.0) -> float:
        return max(busiest + link * link_share, transfer * link_share, 1e-6)

    now, pairs = seconds(max(work)), list(zip(work, ranks, strict=True))
    loaded = max(own - (each.input_seconds or 0.0) for own, each in pairs)
    gains = {
        "Load batches in the background, with more DataLoader workers": now / seconds(loaded),
        f"Make rank {ranks[work.index(max(work))].rank} as fast as the others": (
            now / seconds(median_low(work))
        ),
    }
    if planned:
        gains |= {remedy.action: remedy.gain for remedy in planned}
    else:
        gains[_DOUBLE] = 2 * now / seconds(max(2 * own - e.update_seconds for own, e in pairs))
        gains[_FASTER] = now / seconds(max(work), 0.1)
        if compressible:
            gains[_compress("bf16")] = now / seconds(max(work), 0.5)
    return tuple(remedy for remedy in _ranked(gains) if remedy.gain >= _LEAST_GAIN)


def network_bound(
    work: Workload, network: Network, own: str | None, seconds: float, waited: float
) -> Finding:
    """`own` is the run's compression. Of a step's `seconds`, every rank has `waited`."""
    now = forecast.step_seconds(work, network, own)

    def gain(samples: float, changed: float) -> float:
        return samples * now / changed

    options = {
        _compress(name): gain(1, forecast.step_seconds(work, network, name))
        for name in COMPRESSIONS
        if name != own
    }
    steps, local = forecast.local_steps(work, network, own)
    options[f"Pass local_steps={steps}, whose result is not DDP's"] = gain(1, local)
    doubled = forecast.step_seconds(forecast.scaled(work, 2), network, own)
    options[_DOUBLE] = gain(2, doubled)
    faster = replace(network, bandwidth=10 * network.bandwidth)
    options[_FASTER] = gain(1, forecast.step_seconds(work, faster, own))
    best = _ranked(options)
    evidence = (
        f"Every rank waits {1e3 * waited:,.0f} ms of a step's {1e3 * seconds:,.0f} ms for "
        f"the network, which was measured at {network.bandwidth * 8e-6:,.0f} Mbit/s."
    )
    advice = listed(
        *(f"{each.action}: {each.gain:.2f} times the speed, by prediction." for each in best)
    )
    return NetworkBound("network_bound", "warning", evidence, advice, remedies=best)


def _compress(name: str) -> str:
    return f'Pass compression="{name}"' + (", which is lossy" if name == "2bit" else "")


def _ranked(gains: dict[str, float]) -> tuple[Remedy, ...]:
    ordered = sorted(gains.items(), key=lambda option: -option[1])
    return tuple(Remedy(action, round(gain, 2)) for action, gain in ordered)

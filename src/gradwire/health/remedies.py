"""What each remedy would gain for a run that waits for its network."""

from dataclasses import replace

from gradwire.choices import COMPRESSIONS
from gradwire.findings import Finding, listed
from gradwire.plan import forecast
from gradwire.plan.planner import Workload
from gradwire.plan.simulation import Network


def network_bound(
    work: Workload, network: Network, own: str | None, seconds: float, waited: float
) -> Finding:
    """`own` is the run's compression. Of a step's `seconds`, every rank has `waited`."""
    now = forecast.step_seconds(work, network, own)

    def gain(samples: float, changed: float) -> float:
        return samples * now / changed

    options = {
        f'Pass compression="{name}"{", which is lossy" * (name == "2bit")}': gain(
            1, forecast.step_seconds(work, network, name)
        )
        for name in COMPRESSIONS
        if name != own
    }
    doubled = forecast.step_seconds(forecast.scaled(work, 2), network, own)
    options["Double each rank's batch, or accumulate two under no_sync()"] = gain(2, doubled)
    faster = replace(network, bandwidth=10 * network.bandwidth)
    options["Use a link that is 10 times as fast"] = gain(
        1, forecast.step_seconds(work, faster, own)
    )
    best = sorted(options.items(), key=lambda option: -option[1])
    evidence = (
        f"Every rank waits {1e3 * waited:,.0f} ms of a step's {1e3 * seconds:,.0f} ms for "
        f"the network, which was measured at {network.bandwidth * 8e-6:,.0f} Mbit/s."
    )
    advice = listed(
        *(f"{what}: {ratio:.2f} times the speed, by prediction." for what, ratio in best)
    )
    return Finding("network_bound", "warning", evidence, advice)

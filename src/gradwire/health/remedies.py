"""What each remedy would gain for a run that waits for its network."""

from dataclasses import replace

from gradwire.choices import COMPRESSIONS
from gradwire.comm.transport import Transport
from gradwire.findings import Finding, listed
from gradwire.plan import forecast
from gradwire.sync.tuner import Tuner

# On one host, a link is to blame only if it takes this long while the processor mostly idles.
_SLOW_LOOPBACK_SECONDS, _IDLE = 0.05, 0.1


def network_bound(
    tuner: Tuner | None, transport: Transport, seconds: float, waited: float
) -> Finding | None:
    if tuner is None or (network := tuner.network) is None:
        return None
    throttled = min(tuner.wire) > _SLOW_LOOPBACK_SECONDS
    throttled = throttled and min(tuner.effort) < _IDLE * min(tuner.wire)
    if transport.one_host and not throttled:
        return None
    work, own = tuner.workload, transport.compression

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

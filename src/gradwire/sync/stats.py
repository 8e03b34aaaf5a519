"""What `DistributedOptimizer.stats()` returns."""

from dataclasses import dataclass, field

from gradwire.sync.engine import Engine
from gradwire.sync.stepping import Outcome

_NAMED = 4


@dataclass(frozen=True, kw_only=True)
class Stats:
    """Totals for this rank since the optimizer was wrapped, and the present plan."""

    #: Calls of `step()`.
    steps: int
    #: Time up to the last step that was not spent waiting for other ranks.
    compute_seconds: float
    #: Time for which the training thread was blocked on other ranks or on the network.
    wait_seconds: float = 0.0
    #: Gradient bytes handed to the transport, without the network's headers.
    bytes_sent: int = 0
    #: How many parameters the last step left to be updated during the next forward.
    deferred_parameters: int = 0
    #: By name, how each gradient last travelled: "dense", "rows", "factors", or the compression.
    routes: dict[str, str] = field(default_factory=dict)
    #: How gradients travel.
    plan: str = "no transfers"
    #: Why, and why any update was not put off.
    reason: str = "There is one rank."


def describe_routes(engine: Engine) -> dict[str, str]:
    round, transport = engine.settler.round, engine.transport
    if round is None:
        return {}
    routes = {
        number: transport.compression if slices[0] in round.layout.coded else None
        for number, slices in round.layout.slices_of.items()
    }
    for number, route in round.routes.items():
        fits = round.roll is None or round.roll.fits(number, route)
        routes[number] = route.name.lower() if fits else None
    return {engine.slots[number].name: routes[number] or "dense" for number in sorted(routes)}


def describe_plan(engine: Engine) -> str:
    tuner, transport = engine.tuner, engine.transport
    if tuner is None or tuner.calibrating:
        shape = "calibrating: everything is sent after backward"
    elif tuner.plan.inline:
        shape = "inline: one all-reduce after backward"
    else:
        count, kib = len(tuner.plan.schedule.slices), tuner.plan.slice_bytes // 1024
        shape = f"sliced: {count} slices of up to {kib} KiB, pushed during backward"
    route = "collectives on the device" if transport.collective else "summed in host memory"
    hosts = len(transport.topology.hosts)
    levels = f", within each of {hosts} hosts first" if transport.topology.two_levels else ""
    parts = [shape, route + levels]
    if transport.compression:
        parts.append(f"compressed to {transport.compression}")
    routes = describe_routes(engine)
    for kind in ("rows", "factors"):
        if names := [name for name, its in routes.items() if its == kind]:
            more = f" and {len(names) - _NAMED} more" if len(names) > _NAMED else ""
            parts.append(f"as {kind}: {', '.join(names[:_NAMED])}{more}")
    return "; ".join(parts)


def describe_reason(engine: Engine, outcome: Outcome | None) -> str:
    tuner = engine.tuner
    if tuner is None or tuner.network is None:
        sentences = ["The model and the link are being timed."]
    else:
        sentences = [
            f"At the measured {tuner.network.bandwidth * 8e-6:,.0f} Mbit/s, this plan did best "
            f"in simulation, with a step of {tuner.plan.seconds * 1e3:,.1f} ms."
        ]
    if engine.router.remark:
        sentences.append(f"Linear layers travel dense because {engine.router.remark}.")
    if outcome is not None and outcome.deferred:
        sentences.append(f"Pulls and updates of {outcome.deferred} parameters overlap forward.")
    if outcome is not None and outcome.reason:
        sentences.append(f"step() waits because {outcome.reason}.")
    return " ".join(sentences)

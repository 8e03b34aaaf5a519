"""What a reducer reports: its findings, and its routes and plan in words, for `stats()`."""

from contextlib import suppress
from dataclasses import replace

from gradwire.engine.gates import Outcome
from gradwire.engine.reducer import Reducer
from gradwire.engine.sharing import Share
from gradwire.errors import GradwireError
from gradwire.findings import Finding
from gradwire.strategies.base import Stats

_NAMED = 4


def findings(reducer: Reducer) -> list[Finding]:
    # After a peer's failure, what was found before it matters most.
    with suppress(GradwireError):
        reducer.monitor.review()
    return list(reducer.table.findings)


def stats(counts: Stats, share: Share, outcome: Outcome, waited: float) -> Stats:
    reducer = share.reducer
    return replace(
        counts,
        wait_seconds=waited,
        bytes_sent=reducer.link.data.bytes_sent - share.bytes_before,
        deferred_parameters=outcome.deferred,
        routes=routes(reducer),
        plan=plan(reducer),
        reason=reason(reducer, outcome),
    )


def routes(reducer: Reducer) -> dict[str, str]:
    round, codec = reducer.round, reducer.exchange.codec
    if round is None:
        return {}
    found = {
        record.index: codec.name if codec and bucket.layout.coded else "dense"
        for bucket in round.dense
        for record in bucket.records
    }
    for index, routed in round.routed.items():
        fits = round.roll_call is None or routed.route.fits(round.roll_call, index)
        found[index] = routed.route.name if fits else "dense"
    return {reducer.table.records[index].name: found[index] for index in sorted(found)}


def plan(reducer: Reducer) -> str:
    tuner, exchange = reducer.tuner, reducer.exchange
    if tuner is None or tuner.calibrating:
        shape = "calibrating: everything is sent after backward"
    elif tuner.plan.inline:
        shape = "inline: one all-reduce after backward"
    else:
        count, kib = len(tuner.plan.schedule.slices), tuner.plan.slice_bytes // 1024
        shape = f"sliced: {count} slices of up to {kib} KiB, pushed during backward"
    where = "collectives on the device" if exchange.on_stream else "summed in host memory"
    hosts = len(exchange.topology.hosts)
    levels = f", within each of {hosts} hosts first" if exchange.topology.two_levels else ""
    parts = [shape, where + levels]
    if exchange.codec:
        parts.append(f"compressed to {exchange.codec.name}")
    taken = routes(reducer)
    for kind in ("rows", "factors"):
        if names := [name for name, route in taken.items() if route == kind]:
            more = f" and {len(names) - _NAMED} more" if len(names) > _NAMED else ""
            parts.append(f"as {kind}: {', '.join(names[:_NAMED])}{more}")
    return "; ".join(parts)


def reason(reducer: Reducer, outcome: Outcome) -> str:
    tuner = reducer.tuner
    if tuner is None or tuner.network is None:
        sentences = ["The model and the link are being timed."]
    else:
        sentences = [
            f"At the measured {tuner.network.bandwidth * 8e-6:,.0f} Mbit/s, this plan did best "
            f"in simulation, with a step of {tuner.plan.seconds * 1e3:,.1f} ms."
        ]
    if reducer.router.remark:
        sentences.append(f"Linear layers travel dense because {reducer.router.remark}.")
    if outcome.deferred:
        sentences.append(f"Pulls and updates of {outcome.deferred} parameters overlap forward.")
    if outcome.reason:
        sentences.append(f"step() waits because {outcome.reason}.")
    return " ".join(sentences)

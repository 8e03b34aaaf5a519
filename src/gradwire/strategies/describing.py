"""What a reducer reports: its findings, and its routes and plan in words, for `stats()`."""

from contextlib import suppress
from dataclasses import replace

from gradwire.comm.exchange import Exchange
from gradwire.engine.gates import Deferral
from gradwire.engine.reducer import Reducer
from gradwire.engine.sharing import Share
from gradwire.engine.table import ParameterTable
from gradwire.errors import GradwireError
from gradwire.findings import Finding
from gradwire.health.monitor import Monitor
from gradwire.local.rounds import Rounds
from gradwire.shards.member import Member
from gradwire.shards.ownership import wire_dtype
from gradwire.strategies.base import Stats

_NAMED = 4


def findings(monitor: Monitor, table: ParameterTable) -> list[Finding]:
    # After a peer's failure, what was found before it matters most.
    with suppress(GradwireError):
        monitor.review()
    return list(table.findings)


def stats(counts: Stats, share: Share, outcome: Deferral, waited: float) -> Stats:
    reducer = share.reducer
    return replace(
        counts,
        wait_seconds=waited,
        bytes_sent=reducer.link.data.bytes_sent - share.bytes_before,
        deferred_parameters=outcome.deferred,
        routes=routes(reducer),
        plan=plan(reducer),
        reason=reason(reducer, outcome),
        breakdown=reducer.monitor.breakdown(),
    )


def sharded_stats(counts: Stats, member: Member, outcome: Deferral) -> Stats:
    shards, link, settings = member.shards, member.shards.link, member.shards.settings
    parts = [
        f"sharded {settings.level}: owners update, and send weights back",
        _where(shards.exchange),
    ]
    if weights := shards.cache.weights:
        limit = shards.cache.limit / 2**20
        parts.append(f"{len(weights)} weights are released, with {limit:,.1f} MiB for those in use")
    sentences = ["Gradients leave during backward."]
    if outcome.deferred:
        sentences.append(f"Pulls of {outcome.deferred} parameters overlap forward.")
    if outcome.reason:
        sentences.append(f"step() waits because {outcome.reason}.")
    sent = [r for r in shards.table.records if member.reducer.rounds and r.param.requires_grad]
    exact = {r for r in sent if wire_dtype(r.spec.dtype, settings.narrow) == r.spec.dtype}
    return replace(
        counts,
        wait_seconds=link.waited - member.waited_before,
        bytes_sent=link.data.bytes_sent - member.bytes_before,
        deferred_parameters=outcome.deferred,
        routes={r.name: "dense" if r in exact else str(settings.compression) for r in sent},
        plan="; ".join(parts),
        reason=" ".join(sentences),
        breakdown=member.reducer.monitor.breakdown(),
    )


def local_findings(rounds: Rounds, hosts_own: list[Finding]) -> list[Finding]:
    return list({each.code: each for each in (*rounds.checks.findings, *hosts_own)}.values())


def local_stats(hosts_own: Stats, rounds: Rounds) -> Stats:
    link, settings, codec = rounds.link, rounds.settings, rounds.exchange.codec
    waited = link.waited - rounds.before[1]
    parts = [f"local steps: {len(rounds.hosts)} replicas average every {settings.steps} steps"]
    parts += [f"compressed to {codec.name}"] if codec else []
    parts += [f"within this host, {hosts_own.plan}"] if rounds.host_group else []
    return replace(
        hosts_own,
        compute_seconds=max(0.0, hosts_own.compute_seconds - waited),
        wait_seconds=hosts_own.wait_seconds + waited,
        bytes_sent=hosts_own.bytes_sent + link.data.bytes_sent - rounds.before[0],
        plan="; ".join(parts),
        reason=f"Each of {settings.fragments} fragments has {settings.delay} steps to travel."
        + f" {hosts_own.reason}" * bool(rounds.host_group),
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
    parts = [shape, _where(exchange)]
    if exchange.codec:
        parts.append(f"compressed to {exchange.codec.name}")
    taken = routes(reducer)
    for kind in ("rows", "factors"):
        if names := [name for name, route in taken.items() if route == kind]:
            more = f" and {len(names) - _NAMED} more" if len(names) > _NAMED else ""
            parts.append(f"as {kind}: {', '.join(names[:_NAMED])}{more}")
    return "; ".join(parts)


def _where(exchange: Exchange) -> str:
    where = "collectives on the device" if exchange.on_stream else "summed in host memory"
    hosts = len(exchange.topology.hosts)
    return f"{where}, within each of {hosts} hosts first" if exchange.topology.two_levels else where


def reason(reducer: Reducer, outcome: Deferral) -> str:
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

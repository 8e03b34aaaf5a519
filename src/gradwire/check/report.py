"""A check's results and findings, as text or JSON."""

import json
from collections.abc import Sequence
from dataclasses import asdict

from gradwire.bench.case import format_rate
from gradwire.bench.report import table
from gradwire.check.results import VERSION, Rank, Results
from gradwire.check.verdict import CheckFinding, interface_in_use
from gradwire.errors import escaped_lines


def as_json(results: Results, findings: Sequence[CheckFinding]) -> str:
    ok = not any(finding.is_problem for finding in findings)
    judged = {"ok": ok, "findings": [finding._asdict() for finding in findings]}
    return json.dumps({"version": VERSION, **judged, **asdict(results)}, indent=1)


def as_text(results: Results, findings: Sequence[CheckFinding]) -> str:
    listed = [
        f"{'Problem' if each.is_problem else 'Note'}: {each.cause}\n  {each.fix}".rstrip()
        for each in findings
    ]
    parts = [_ranks(results), _links(results), _training(results), *listed]
    return escaped_lines("\n\n".join([*filter(None, parts), f"Verdict: {verdict(findings)}."]))


def verdict(findings: Sequence[CheckFinding]) -> str:
    count = sum(finding.is_problem for finding in findings)
    return f"{count} problem{'s' * (count > 1)} found" if count else "all is well"


def _ranks(results: Results) -> str:
    if not results.ranks:
        return ""
    rows = [
        [str(each.rank), each.host_name, each.device_name, _interface(each), _others(each)]
        for each in results.ranks
    ]
    header = ["Rank", "Host", "Device", "Interface", "Other interfaces"]
    versions = dict.fromkeys(
        ", ".join(f"{name} {number}" for name, number in each.versions.items() if number)
        for each in results.ranks
    )
    hosts = len(results.hosts)
    title = f"{len(rows)} ranks on {hosts} host{'s' * (hosts > 1)}: {'; or '.join(versions)}"
    return f"{title}\n{table([header, *rows], left=len(header))}"


def _interface(rank: Rank) -> str:
    words = [f"{rank.interface} {rank.address}"]
    if (card := interface_in_use(rank)) is not None:
        words += [f"MTU {card.mtu}"] if card.mtu else []
        words += [format_rate(card.rate)] if card.rate else []
    return ", ".join(words)


def _others(rank: Rank) -> str:
    return " ".join(each.name for each in rank.interfaces if each.name != rank.interface)


def _links(results: Results) -> str:
    if not results.links:
        return ""
    rows = [
        [
            f"rank {link.source} to rank {link.target}",
            link.interface + ("" if link.in_use else " (not in use)"),
            f"{1e3 * link.round_trip_seconds:.3f} ms" if link.round_trip_seconds else "",
            format_rate(link.rate) if link.rate else f"failed: {link.error}",
        ]
        for link in results.links
    ]
    text = table([["Link", "Interface", "Latency, round trip", "Bandwidth"], *rows], left=2)
    if timed := results.all_reduce:
        text += f"\nAll-reduce by {timed.backend}: {format_rate(timed.rate)}"
    return text


def _training(results: Results) -> str:
    lines = []
    if weights := results.weights:
        equal = "equal" if weights.same_on_all_ranks else "not equal"
        lines += [
            f"Trained {weights.model} by DDP and by gradwire, "
            f"on {weights.sequences} sequences a rank.",
            f"Weights after {weights.steps} steps: largest difference "
            f"{weights.largest_difference:.2g}; {equal} "
            f"on all ranks; {weights.deferred} of {weights.parameters} updates deferred.",
        ]
    if speed := results.speed:
        lines += [
            f"A step: {1e3 * speed.gradwire_seconds:.1f} ms by gradwire, "
            f"{1e3 * speed.ddp_seconds:.1f} ms by the best DDP ({speed.ddp}), "
            f"{1e3 * speed.compute_seconds:.1f} ms with no communication.",
            f"Speed: {speed.ratio:.2f} times DDP's (95% interval {speed.low:.2f}-{speed.high:.2f}, "
            f"{speed.rounds} rounds).",
        ]
    return "\n".join(lines)

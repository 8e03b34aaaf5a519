"""The figures of a speed row, derived from its raw blocks. Pure."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from gradwire.bench.case import least_bytes
from gradwire.bench.results import Result, Timings
from gradwire.bench.rounds import Ratio, paired_ratio


@dataclass(frozen=True, kw_only=True)
class Standing:
    record: Timings
    step_seconds: float
    fastest: float
    slowest: float
    against_best_peer: Ratio
    # Bytes a step, by host.
    sent: list[float]
    # Its processor time over the best peer's, where that was measured.
    processor: Ratio | None


@dataclass(frozen=True, kw_only=True)
class Summary:
    wire_seconds: float
    limit_seconds: float
    least_bytes: float
    best_peer: Standing
    standings: list[Standing]


def summarize(result: Result) -> Summary:
    link = result.link
    least = least_bytes(link.gradient_bytes, len(result.case.hosts))
    wire_seconds = 8 * least / link.rate if link.rate else 0.0
    best = _best_peer(result.records)
    return Summary(
        wire_seconds=wire_seconds,
        limit_seconds=max(link.compute_seconds, wire_seconds),
        least_bytes=least,
        best_peer=_standing(best, best),
        standings=standings(result.records),
    )


def standings(records: Sequence[Timings]) -> list[Standing]:
    """Each contender against the best peer."""
    best = _best_peer(records)
    return [_standing(record, best) for record in records]


def _best_peer(records: Sequence[Timings]) -> Timings:
    peers = [record for record in records if record.peer]
    return min(peers, key=lambda record: statistics.geometric_mean(_step_times(record)))


def _step_times(record: Timings) -> list[float]:
    # Ranks share one period in a steady state. Their maximum would add the jitter of the
    # boundaries to it, so take their mean.
    return [statistics.fmean(block.seconds) / block.steps for block in record.blocks]


def _standing(record: Timings, best: Timings) -> Standing:
    times = _step_times(record)
    by_host = zip(*(block.sent for block in record.blocks), strict=True)
    used = [
        [statistics.fmean(block.processor) for block in each.blocks if block.processor]
        for each in (record, best)
    ]
    return Standing(
        record=record,
        step_seconds=statistics.geometric_mean(times),
        fastest=min(times),
        slowest=max(times),
        against_best_peer=paired_ratio(_step_times(best), times),
        sent=[statistics.fmean(host) for host in by_host],
        processor=paired_ratio(*used) if all(used) else None,
    )

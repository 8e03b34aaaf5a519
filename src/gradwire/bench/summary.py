"""The figures of a speed row, derived from its raw blocks. Pure."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from gradwire.bench.case import least_bytes
from gradwire.bench.results import Record, Result

# Two-sided 95% points of Student's t for 1 to 4 degrees of freedom.
_T_FEW = (12.706, 4.303, 3.182, 2.776)


@dataclass(frozen=True)
class Ratio:
    """A speed ratio with its 95% confidence interval."""

    value: float
    low: float
    high: float


@dataclass(frozen=True, kw_only=True)
class Standing:
    record: Record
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


def standings(records: Sequence[Record]) -> list[Standing]:
    """Each contender against the best peer."""
    best = _best_peer(records)
    return [_standing(record, best) for record in records]


def paired_ratio(peer: Sequence[float], ours: Sequence[float]) -> Ratio:
    """How many times faster `ours` is, from step times in the same two or more rounds.

    Pairing cancels whatever slowed a whole round, and logarithms treat 2 and 1/2 alike.
    """
    logs = [math.log(theirs / mine) for theirs, mine in zip(peer, ours, strict=True)]
    mean = statistics.fmean(logs)
    margin = _t95(len(logs) - 1) * statistics.stdev(logs) / math.sqrt(len(logs))
    return Ratio(math.exp(mean), math.exp(mean - margin), math.exp(mean + margin))


def _best_peer(records: Sequence[Record]) -> Record:
    peers = [record for record in records if record.peer]
    return min(peers, key=lambda record: statistics.geometric_mean(_step_times(record)))


def _t95(freedom: int) -> float:
    if freedom <= len(_T_FEW):
        return _T_FEW[freedom - 1]
    # The Cornish-Fisher expansion about the normal, within 0.1% from here on.
    return 1.96 + 2.372 / freedom + 2.823 / freedom**2 + 2.556 / freedom**3


def _step_times(record: Record) -> list[float]:
    # Ranks share one period in a steady state. Their maximum would add the jitter of the
    # boundaries to it, so take their mean.
    return [statistics.fmean(block.seconds) / block.steps for block in record.blocks]


def _standing(record: Record, best: Record) -> Standing:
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

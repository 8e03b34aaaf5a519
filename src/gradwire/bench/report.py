"""Results and rows as text."""

import statistics
from collections.abc import Sequence

from gradwire.bench.case import GOAL_ACCURACY, MIB, Case, format_rate
from gradwire.bench.results import Result
from gradwire.bench.summary import Standing, Summary, summarize


def describe(result: Result) -> str:
    case, link = result.case, result.link
    if link.rate is None:
        wire = "unshaped loopback"
    else:
        wire = f"{format_rate(link.rate)} ({'shaped' if case.shaped else 'measured'})"
    heading = f"{case.name}: {case.title}\nLink {wire}; gradients {_mib(link.gradient_bytes)} MiB"
    body = _memory if case.memory else _accuracy if case.data else _speed
    return "\n".join([heading, *body(result)])


def about(case: Case) -> str:
    link = "loopback" if case.wire_ratio is None else f"wire {case.wire_ratio:g} x compute"
    link = link if case.rate is None else format_rate(case.rate)
    return f"{case.title}, {link}" + (
        ", peak memory" if case.memory else ", accuracy" if case.data else ""
    )


def _speed(result: Result) -> list[str]:
    summary = summarize(result)
    blocks, peer = result.records[0].blocks, _library(summary)
    header = ["", "step ms", "spread ms", f"x best {peer}", "95% interval", "step/limit"]
    if summary.best_peer.sent:
        header += ["MiB a step, by host", "most/least"]
    sweep = ", ".join(f"{name} {_ms(seconds)}" for name, seconds in result.sweep.items())
    lines = [
        f"Compute {_ms(result.link.compute_seconds)} ms, wire {_ms(summary.wire_seconds)} ms, "
        f"limit {_ms(summary.limit_seconds)} ms; {len(blocks)} rounds of {blocks[0].steps} steps",
        "",
        table([header, *(_row(standing, summary) for standing in summary.standings)]),
        "",
        f"Sweep, ms a step: {sweep}",
    ]
    if summary.best_peer.sent:
        lines.append(
            f"Least possible, if dense: {_mib(summary.least_bytes)} MiB a step from each host"
        )
    for standing in summary.standings:
        if (used := standing.processor) and (record := standing.record).stats:
            lines.append(f"Processor time of {record.name}: {used} times best {peer}'s")
    for record in result.records:
        if record.stats:
            lines.append(f"Plan of {record.name}: {record.stats['plan']}. {record.stats['reason']}")
    if drifted := [record.name for record in result.records if not record.identical_weights]:
        lines.append(f"WRONG: ranks ended with different weights under {', '.join(drifted)}")
    else:
        lines.append("Ranks ended with identical weights under every contender")
    if result.case.paced:
        lines.append("These figures are paced: layers sleep in place of their arithmetic")
    return lines


def _library(summary: Summary) -> str:
    return "FSDP2" if summary.best_peer.record.name.startswith("FSDP2") else "DDP"


def _row(standing: Standing, summary: Summary) -> list[str]:
    ratio = standing.against_best_peer
    best = standing.record is summary.best_peer.record
    cells = [
        standing.record.name,
        _ms(standing.step_seconds),
        f"{_ms(standing.fastest)}-{_ms(standing.slowest)}",
        f"{ratio.value:.3f}",
        f"best {_library(summary)}" if best else f"{ratio.low:.3f}-{ratio.high:.3f}",
        f"{standing.step_seconds / summary.limit_seconds:.3f}",
    ]
    if standing.sent:
        cells.append(" ".join(map(_mib, standing.sent)))
        cells.append(f"{max(standing.sent) / summary.least_bytes:.3f}")
    return cells


def _memory(result: Result) -> list[str]:
    peer, peer_peaks = next(iter(result.peak_bytes.items()))
    rows = [["", "peak RSS MiB, by rank", f"largest, against {peer}"]]
    for name, peaks in result.peak_bytes.items():
        extra = (max(peaks) - max(peer_peaks)) / MIB
        against = (
            f"{max(peaks) / max(peer_peaks):.3f} x" if result.case.shard else f"{extra:+.1f} MiB"
        )
        rows.append([name, " ".join(map(_mib, peaks)), against])
    return ["", table(rows)]


def _accuracy(result: Result) -> list[str]:
    rows = [["", "accuracy %, by seed", "mean", f"s to {GOAL_ACCURACY:.0%}", "s in all"]]
    for name in dict.fromkeys(each.name for each in result.trainings):
        runs = [each for each in result.trainings if each.name == name]
        reached = (each.seconds_to_goal for each in runs)
        rows.append(
            [
                name,
                " ".join(f"{100 * each.accuracy:.2f}" for each in runs),
                f"{100 * statistics.fmean(each.accuracy for each in runs):.2f}",
                " ".join("never" if seconds is None else f"{seconds:.1f}" for seconds in reached),
                " ".join(f"{each.seconds:.1f}" for each in runs),
            ]
        )
    wrong = [] if result.consistent else ["WRONG: ranks ended with different weights"]
    return [f"{result.case.epochs} epochs on {result.case.data}", "", table(rows), *wrong]


def table(rows: Sequence[Sequence[str]], left: int = 1) -> str:
    """Columns padded to one width, the first `left` of them flush left."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join(
            cell.ljust(width) if index < left else cell.rjust(width)
            for index, (cell, width) in enumerate(zip(row, widths, strict=True))
        ).rstrip()
        for row in rows
    )


def _ms(seconds: float) -> str:
    return f"{1e3 * seconds:.1f}"


def _mib(count: float) -> str:
    return f"{count / MIB:.{1 if count >= 10 * MIB else 2}f}"

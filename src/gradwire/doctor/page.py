"""Reports as one HTML page, which loads nothing and runs no script."""

import html
import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from gradwire.doctor import terminal
from gradwire.doctor.comparison import Comparison
from gradwire.doctor.diagnosis import Diagnosis, facts
from gradwire.doctor.run import Floats, Series
from gradwire.findings import Finding
from gradwire.health.breakdown import PARTS, Breakdown, RankStep

_MOST_RANKS = 32
_NO_REMEDY = "<p>No remedy is predicted to gain much: the step is spent computing.</p>"

_STYLE = """
:root { color-scheme: light dark; --ink: #1c2128; --dim: #5b6572; --line: #dde1e6; --paper: #fff;
  --error: #c22e2e; --warning: #a86200; --good: #1a7f45; --c0: #2367c7; --c1: #d9730d }
@media (prefers-color-scheme: dark) { :root { --ink: #e4e8ee; --dim: #9aa5b3; --line: #343b45;
  --paper: #14171c; --error: #ff7b72; --warning: #e3b341; --good: #56d364; --c0: #6cb0ff } }
body { font: 15px/1.5 system-ui, sans-serif; color: var(--ink); background: var(--paper);
  max-width: 1080px; margin: 0 auto; padding: 8px 24px 32px; overflow-wrap: anywhere }
h1 { font-size: 24px; margin: 20px 0 2px } h2 { font-size: 16px; margin: 0 } p, ol { margin: 4px 0 }
section + section { border-top: 2px solid var(--line); margin-top: 28px }
.dim, .note h2, summary { color: var(--dim) }
.faulty, .unreadable, .error h2 { color: var(--error) }
.unclear, .warning h2 { color: var(--warning) } .healthy { color: var(--good) }
article { border-left: 4px solid var(--line); padding: 2px 14px; margin: 14px 0 }
article.error { border-color: var(--error) } article.warning { border-color: var(--warning) }
.charts { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(420px, 100%), 1fr));
  gap: 16px; margin: 18px 0 } figure { margin: 0 }
figcaption i { font-style: normal; font-size: 13px; margin-left: 14px; color: var(--c) }
.c0 { --c: var(--c0) } .c1 { --c: var(--c1) } .c2 { --c: var(--good) } circle { fill: var(--c) }
.line { fill: none; stroke: var(--c); stroke-width: 1.5; stroke-linejoin: round }
.grid { stroke: var(--line) } text { font-size: 12px; fill: var(--dim) }
.mark { stroke: var(--dim); stroke-dasharray: 4 3; stroke-width: 1.5 }
.mark.error { stroke: var(--error) } .mark.warning { stroke: var(--warning) }
text.error { fill: var(--error); font-weight: 600 }
text.warning { fill: var(--warning); font-weight: 600 }
table { border-collapse: collapse; margin: 12px 0 }
td, th { text-align: left; padding: 3px 24px 3px 0; border-bottom: 1px solid var(--line) }
.step { margin: 24px 0 }
.numbers { overflow-x: auto; white-space: nowrap; font-size: 13px; margin-bottom: 8px }
.numbers :is(td, th) { text-align: right; padding: 3px 0 3px 18px }
.numbers :is(td, th):first-child { text-align: left; padding: 3px 0 }
.gains td:last-child { white-space: nowrap; font-weight: 600 }
.gains :is(td, th):last-child { padding-right: 0; text-align: right; overflow-wrap: normal }
@media (max-width: 480px) { body { padding: 4px 14px 24px } }
"""
_WIDTH, _HEIGHT, _LEFT, _RIGHT, _TOP, _BOTTOM = 520, 250, 58, 14, 22, 38
_HUGE = 1e30
_BARS_STYLE = """
.p0 { --c: #e69f00 } .p1 { --c: #8ccbf0 } .p2 { --c: #1f78b4 } .p3 { --c: #2aa87f }
.p4 { --c: #d1495b } .p5 { --c: #a3a9b3 }
.key { display: flex; flex-wrap: wrap; gap: 2px 16px; margin: 10px 0; font-size: 13px }
.key span::before { content: ""; display: inline-block; width: 11px; height: 11px;
  margin-right: 5px; border-radius: 2px; background: var(--c) }
.bars { display: grid; grid-template-columns: max-content 1fr max-content; gap: 6px 10px;
  align-items: center; font-size: 13px; font-variant-numeric: tabular-nums }
.bar { display: flex; height: 24px; print-color-adjust: exact }
.bar span { background: var(--c); box-shadow: inset -1px 0 var(--paper) }
.bars > :nth-child(3n) { text-align: right }
"""


def report(diagnoses: Sequence[Diagnosis]) -> str:
    return _page("gradwire doctor", "".join(map(_section, diagnoses)))


def live_report(
    origin: str, findings: Sequence[Finding], breakdown: Breakdown | None, remarks: Sequence[str]
) -> str:
    """The page of `gradwire run`. The script's losses are unknown, so it never says healthy."""
    faults = ", ".join(f.code.replace("_", " ") for f in findings if f.severity != "note")
    heading = '<h1 class="faulty">Not healthy: ' + _escaped(faults) + ".</h1>"
    if not faults:
        said = "The live checks found no fault." if breakdown else "No step was timed."
        heading = f"<h1>{said}</h1>"
    body = (
        f'<section>{heading}<p class="dim">{_escaped(origin)}</p>{_findings(findings)}'
        + _breakdown(breakdown)
        + "".join(f'<p class="dim">{_escaped(remark)}</p>' for remark in remarks)
    )
    return _page("gradwire run", f"{body}</section>")


def comparison(compared: Comparison) -> str:
    a, b = compared.a, compared.b
    ours, theirs = terminal.panels(a), terminal.panels(b)
    names = [{s.name for group in panels.values() for s in group} for panels in (ours, theirs)]
    charts = [
        _chart(
            title, a.run.unit, [_PlotLine(f"A: {s.title}", s), _PlotLine("B", b.run.series[s.name])]
        )
        for title, group in ours.items()
        for s in group
        if s.name in names[1] and a.run.unit == b.run.unit and len(s.curve)
    ]
    body = (
        f"<section><h1>{_escaped(terminal.headline(compared))}</h1>"
        f'<p class="dim">A: {_escaped(terminal.origin(a.run))}<br>'
        f"B: {_escaped(terminal.origin(b.run))}</p>"
        f"{_findings(compared.findings)}{_table(terminal.comparison_table(compared))}"
        + "".join(f'<p class="dim">{_escaped(remark)}</p>' for remark in compared.remarks)
        + f'<div class="charts">{"".join(charts)}</div></section>'
    )
    return _page("gradwire compare", body + _section(a, "A. ") + _section(b, "B. "))


def _escaped(text: str) -> str:
    return html.escape(terminal.printable(text))


def _page(title: str, body: str) -> str:
    return (
        '<!doctype html><html lang="en"><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        '<meta http-equiv="Content-Security-Policy" '
        "content=\"default-src 'none'; style-src 'unsafe-inline'\">"
        f"<title>{title}</title><style>{_STYLE}{_BARS_STYLE}</style><body>{body}</body></html>\n"
    )


def _section(diagnosis: Diagnosis, prefix: str = "") -> str:
    heading = (
        f'<h1 class="{diagnosis.verdict}">{prefix}{_escaped(terminal.verdict(diagnosis))}</h1>'
    )
    if diagnosis.verdict == "unreadable":
        return f"<section>{heading}</section>"
    run, findings = diagnosis.run, diagnosis.findings
    charts = []
    for title, group in terminal.panels(diagnosis).items():
        marks = [
            _PlotMark(f.x, f.code.replace("_", " "), f.severity)
            for f in findings
            if f.x is not None
            and np.isfinite(f.x)
            and f.series in [series.name for series in group]
        ]
        charts.append(_chart(title, run.unit, [_PlotLine(s.title, s) for s in group], marks))
    rows = [
        (name.replace("_", " "), value if isinstance(value, str) else f"{value:,.7g}")
        for name, value in facts(run).items()
    ]
    return (
        f'<section>{heading}<p class="dim">{_escaped(terminal.origin(run))}</p>'
        f"{_findings(f for f in findings if f.severity != 'note')}"
        f'<div class="charts">{"".join(charts)}</div>{_breakdown(run.breakdown)}'
        f"{_findings(f for f in findings if f.severity == 'note')}"
        f"<details><summary>Facts</summary>{_table([('Fact', 'Value'), *rows])}</details></section>"
    )


def _breakdown(breakdown: Breakdown | None) -> str:
    if breakdown is None:
        return ""
    ranks, count = breakdown.ranks, breakdown.timed_steps
    steps = f"The mean of {count} timed steps, up to" if count > 1 else "The times of"
    said = f"{steps} step {breakdown.last_step:,}."
    if len(ranks) > _MOST_RANKS:
        said += f" Of {len(ranks):,} ranks, these wait least and most for the others."
        ordered = sorted(ranks, key=lambda each: each.rank_wait_seconds)
        ends = ordered[: _MOST_RANKS // 2] + ordered[-_MOST_RANKS // 2 :]
        ranks = tuple(sorted(ends, key=lambda each: each.rank))
    if any(each.input_seconds is None for each in ranks):
        said += " Forward includes the input, since the model's call was not seen."
    names = ("Rank", *(name.capitalize() for name in PARTS.values()), "MB sent", "Overlap")
    # With a column for each rank, a small job's table fits a phone.
    numbers = _table(list(zip(names, *map(_column, ranks), strict=True)))
    gains = [(remedy.action, f"{remedy.gain:.2f} x") for remedy in breakdown.remedies]
    return (
        f'<div class="step"><h2>Where did the step go?</h2><p class="dim">{said}</p>'
        f'{_bars(ranks)}<div class="numbers">{numbers}</div>'
        '<p class="dim">Times are in ms. Overlap is the share of the transfers\' time in which '
        'the rank did not wait.</p><div class="gains">'
        + (_table([("Remedy", "Predicted speed"), *gains]) if gains else _NO_REMEDY)
        + "</div></div>"
    )


def _column(step: RankStep) -> list[str]:
    times = (getattr(step, part) for part in PARTS)
    return [
        str(step.rank),
        *("-" if seconds is None else milliseconds(seconds) for seconds in times),
        f"{step.bytes_sent / 1e6:,.2f}",
        "-" if step.overlap is None else f"{step.overlap:.0%}",
    ]


def _findings(findings: Iterable[Finding]) -> str:
    articles = []
    for finding in findings:
        causes = finding.advice.splitlines()
        items = "".join(f"<li>{_escaped(cause.partition(' ')[2])}</li>" for cause in causes)
        advice = f"<ol>{items}</ol>" if len(causes) > 1 else f"<p>{_escaped(finding.advice)}</p>"
        articles.append(
            f'<article class="{finding.severity}"><h2>{finding.severity.capitalize()}: '
            f"{finding.code}</h2><p>{_escaped(finding.evidence)}</p>{advice}</article>"
        )
    return "".join(articles)


def _table(rows: Sequence[Sequence[str]]) -> str:
    def row(cells: Sequence[str], tag: str) -> str:
        return "<tr>" + "".join(f"<{tag}>{_escaped(cell)}</{tag}>" for cell in cells) + "</tr>"

    return f"<table>{row(rows[0], 'th')}{''.join(row(cells, 'td') for cells in rows[1:])}</table>"


class _PlotLine(NamedTuple):
    label: str
    series: Series


class _PlotMark(NamedTuple):
    x: float
    label: str
    severity: str


def _chart(
    title: str, unit: str, lines: Sequence[_PlotLine], marks: Sequence[_PlotMark] = ()
) -> str:
    """A line chart as inline SVG."""
    curves = [line.series.curve for line in lines]
    values = np.concatenate([curve.value for curve in curves]).clip(-_HUGE, _HUGE)
    xs = np.nan_to_num(np.concatenate([line.series.x for line in lines])).clip(-_HUGE, _HUGE)
    low, high = float(values.min()), float(values.max())
    logarithmic = title in ("loss", "perplexity", "learning rate") and 0 < 30 * low < high
    if title == "accuracy":
        low, high = 0.0, min(1.0, max(high * 1.1, 0.01))
    elif not logarithmic:
        pad = max(0.05 * (high - low), 0.02 * abs(high), 1e-12)
        low, high = (0.0 if title == "speed" else low - pad), high + pad
    x_range = float(xs.min()), max(float(xs.max()), float(xs.min()) * (1 + 1e-9) + 1e-9)
    across = _scale(*x_range, _LEFT, _WIDTH - _RIGHT, logarithmic=False)
    up = _scale(low, high, _HEIGHT - _BOTTOM, _TOP, logarithmic=logarithmic)
    floor, parts = _HEIGHT - _BOTTOM, []
    for tick in _powers(low, high) if logarithmic else _ticks(low, high):
        y = float(up(np.array(tick)))
        parts.append(f'<path class="grid" d="M{_LEFT} {y:.1f}H{_WIDTH - _RIGHT}"/>')
        parts.append(_svg_text(_LEFT - 6, y + 4, lines[0].series.show(tick), "end"))
    for tick in _ticks(*x_range):
        parts.append(
            _svg_text(float(across(np.array(tick))), floor + 16, f"{tick:,.10g}", "middle")
        )
    parts.append(_svg_text((_LEFT + _WIDTH) / 2, _HEIGHT - 4, unit, "middle"))
    for number, curve in enumerate(curves):
        points = list(zip(across(curve.x), up(curve.value), strict=True))
        path = " ".join(f"{x:.1f},{y:.1f}" for x, y in points)
        parts.append(f'<polyline class="line c{number}" points="{path}"/>')
        if len(points) <= 60:
            parts += [
                f'<circle class="c{number}" cx="{x:.1f}" cy="{y:.1f}" r="2"/>' for x, y in points
            ]
    for number, mark in enumerate(marks):
        x = float(across(np.array(mark.x)))
        left = x > _WIDTH / 2
        parts.append(f'<path class="mark {mark.severity}" d="M{x:.1f} {_TOP - 14}V{floor}"/>')
        anchor, y = "end" if left else "start", _TOP - 5 + 14 * number
        parts.append(_svg_text(x + (-5 if left else 5), y, mark.label, anchor, mark.severity))
    key = "".join(f'<i class="c{n}">{html.escape(line.label)}</i>' for n, line in enumerate(lines))
    return (
        f"<figure><figcaption><b>{html.escape(title.capitalize())}</b>{key}</figcaption>"
        f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" '
        f'aria-label="{html.escape(title)} by {unit}">'
        f"{''.join(parts)}</svg></figure>"
    )


def _scale(
    low: float, high: float, start: float, end: float, *, logarithmic: bool
) -> Callable[[Floats], Floats]:
    warp: Callable[..., Floats] = np.log if logarithmic else np.asarray
    ends = [float(warp(low)), float(warp(high))]
    return lambda value: np.asarray(np.interp(warp(value), ends, [start, end]))


def _ticks(low: float, high: float) -> list[float]:
    rough = (high - low) / 6
    power = 10.0 ** math.floor(math.log10(rough))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough * 0.999)
    return [step * n for n in range(math.ceil(low / step), math.floor(high / step) + 1)]


def _powers(low: float, high: float) -> list[float]:
    exponents = range(math.ceil(math.log10(low)), math.floor(math.log10(high)) + 1)
    return [10.0**exponent for exponent in exponents[:: 1 + len(exponents) // 6]]


def _svg_text(x: float, y: float, text: str, anchor: str, kind: str = "") -> str:
    attributes = f'class="{kind}" x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}"'
    return f"<text {attributes}>{html.escape(text)}</text>"


def _bars(ranks: Sequence[RankStep]) -> str:
    """Each rank's step as a stacked bar, in plain HTML so that it stays legible on a phone."""
    longest = max(each.seconds for each in ranks) or 1.0
    key = "".join(f'<span class="p{n}">{name}</span>' for n, name in enumerate(PARTS.values()))
    rows = []
    for each in ranks:
        parts = [
            (number, f"{name}: {milliseconds(seconds)} ms", seconds / longest)
            for number, (part, name) in enumerate(PARTS.items())
            if (seconds := getattr(each, part))
        ]
        spans = "".join(
            f'<span class="p{number}" style="width:{share:.2%}" title="{said}"></span>'
            for number, said, share in parts
        )
        label = ", ".join(said for _, said, _ in parts)
        rows.append(
            f'<div>Rank {each.rank}</div><div class="bar" role="img" aria-label="{label}">{spans}'
            f"</div><div>{milliseconds(each.seconds)} ms</div>"
        )
    return f'<div class="key">{key}</div><div class="bars">{"".join(rows)}</div>'


def milliseconds(seconds: float) -> str:
    return f"{1e3 * seconds:,.{0 if seconds >= 0.1 else 1}f}"

"""Reports as one HTML page that loads nothing and runs nothing."""

import html
from collections.abc import Iterable, Sequence

import numpy as np

from gradwire.doctor import bars, wording
from gradwire.doctor.chart import Line, Mark, chart
from gradwire.doctor.comparison import Comparison
from gradwire.doctor.diagnosis import Diagnosis
from gradwire.doctor.facts import facts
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


def report(diagnoses: Sequence[Diagnosis]) -> str:
    return _page("gradwire doctor", "".join(map(_section, diagnoses)))


def live_report(
    origin: str, findings: Sequence[Finding], breakdown: Breakdown | None, remarks: Sequence[str]
) -> str:
    """For a script that has just run. Its losses are unknown, so it is never called healthy."""
    faults = ", ".join(f.code.replace("_", " ") for f in findings if f.severity != "note")
    heading = '<h1 class="faulty">Not healthy: ' + _text(faults) + ".</h1>"
    if not faults:
        said = "The live checks found no fault." if breakdown else "No step was timed."
        heading = f"<h1>{said}</h1>"
    body = (
        f'<section>{heading}<p class="dim">{_text(origin)}</p>{_findings(findings)}'
        + _breakdown(breakdown)
        + "".join(f'<p class="dim">{_text(remark)}</p>' for remark in remarks)
    )
    return _page("gradwire run", f"{body}</section>")


def comparison(compared: Comparison) -> str:
    a, b = compared.a, compared.b
    ours, theirs = wording.panels(a), wording.panels(b)
    names = [{s.name for group in panels.values() for s in group} for panels in (ours, theirs)]
    charts = [
        chart(title, a.run.unit, [Line(f"A: {s.title}", s), Line("B", b.run.series[s.name])])
        for title, group in ours.items()
        for s in group
        if s.name in names[1] and a.run.unit == b.run.unit and len(s.curve)
    ]
    body = (
        f"<section><h1>{_text(wording.headline(compared))}</h1>"
        f'<p class="dim">A: {_text(wording.origin(a.run))}<br>B: {_text(wording.origin(b.run))}</p>'
        f"{_findings(compared.findings)}{_table(wording.table(compared))}"
        + "".join(f'<p class="dim">{_text(remark)}</p>' for remark in compared.remarks)
        + f'<div class="charts">{"".join(charts)}</div></section>'
    )
    return _page("gradwire compare", body + _section(a, "A. ") + _section(b, "B. "))


def _text(text: str) -> str:
    return html.escape(wording.printable(text))


def _page(title: str, body: str) -> str:
    return (
        '<!doctype html><html lang="en"><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        '<meta http-equiv="Content-Security-Policy" '
        "content=\"default-src 'none'; style-src 'unsafe-inline'\">"
        f"<title>{title}</title><style>{_STYLE}{bars.STYLE}</style><body>{body}</body></html>\n"
    )


def _section(diagnosis: Diagnosis, prefix: str = "") -> str:
    heading = f'<h1 class="{diagnosis.verdict}">{prefix}{_text(wording.verdict(diagnosis))}</h1>'
    if diagnosis.verdict == "unreadable":
        return f"<section>{heading}</section>"
    run, findings = diagnosis.run, diagnosis.findings
    charts = []
    for title, group in wording.panels(diagnosis).items():
        marks = [
            Mark(f.x, f.code.replace("_", " "), f.severity)
            for f in findings
            if f.x is not None
            and np.isfinite(f.x)
            and f.series in [series.name for series in group]
        ]
        charts.append(chart(title, run.unit, [Line(s.title, s) for s in group], marks))
    rows = [
        (name.replace("_", " "), value if isinstance(value, str) else f"{value:,.7g}")
        for name, value in facts(run).items()
    ]
    return (
        f'<section>{heading}<p class="dim">{_text(wording.origin(run))}</p>'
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
        f'{bars.bars(ranks)}<div class="numbers">{numbers}</div>'
        '<p class="dim">Times are in ms. Overlap is the share of the transfers\' time in which '
        'the rank did not wait.</p><div class="gains">'
        + (_table([("Remedy", "Predicted speed"), *gains]) if gains else _NO_REMEDY)
        + "</div></div>"
    )


def _column(step: RankStep) -> list[str]:
    times = (getattr(step, part) for part in PARTS)
    return [
        str(step.rank),
        *("-" if seconds is None else bars.milliseconds(seconds) for seconds in times),
        f"{step.bytes_sent / 1e6:,.2f}",
        "-" if step.overlap is None else f"{step.overlap:.0%}",
    ]


def _findings(findings: Iterable[Finding]) -> str:
    articles = []
    for finding in findings:
        causes = finding.advice.splitlines()
        items = "".join(f"<li>{_text(cause.partition(' ')[2])}</li>" for cause in causes)
        advice = f"<ol>{items}</ol>" if len(causes) > 1 else f"<p>{_text(finding.advice)}</p>"
        articles.append(
            f'<article class="{finding.severity}"><h2>{finding.severity.capitalize()}: '
            f"{finding.code}</h2><p>{_text(finding.evidence)}</p>{advice}</article>"
        )
    return "".join(articles)


def _table(rows: Sequence[Sequence[str]]) -> str:
    def row(cells: Sequence[str], tag: str) -> str:
        return "<tr>" + "".join(f"<{tag}>{_text(cell)}</{tag}>" for cell in cells) + "</tr>"

    return f"<table>{row(rows[0], 'th')}{''.join(row(cells, 'td') for cells in rows[1:])}</table>"

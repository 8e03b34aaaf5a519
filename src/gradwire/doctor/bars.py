"""A step's breakdown as stacked bars in plain HTML, whose text keeps its size on a phone."""

from collections.abc import Sequence

from gradwire.health.breakdown import PARTS, RankStep

STYLE = """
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


def bars(ranks: Sequence[RankStep]) -> str:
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

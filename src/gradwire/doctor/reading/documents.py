"""Rewrites JSON whose layout hides its records as one record a line."""

import io
import re
from array import array

_HISTORY = re.compile(rb'"log_history"\s*:\s*\[')
_NAMED_VALUE = re.compile(rb'"(?:tag|name|metric|key)": ?("[^"]{1,80}"),(.{0,200}?)"value"')
_COLUMN = re.compile(rb"""["']([^"']{1,200})["']:\s*\[([^\[\]{}]*)\]""")
# A comment or a code fence may stand before the document.
_START = re.compile(rb"(?:\s*(?:```|#|//).*\n){0,9}\s*(?=[{\[])")
_FIRST_COLUMN = re.compile(rb"""\{\s*["'][^"']+["']:\s*\[\s*["']?[-\dNnI]""")
_CELL = re.compile(rb"(?i)[-+]?(?:\d[\d.]*(?:e[-+]?\d+)?|nan|inf)|null|none|n/a")
_BLOCK = 1 << 20
_MOST_CELLS = 500_000


def as_lines(text: bytes) -> bytes:
    """`text` itself, unless it is such JSON."""
    if not (start := _START.match(text[:4096])):
        return text
    if history := _HISTORY.search(text):
        # The rest of a trainer_state.json describes the end of the run, and comes first.
        end = re.compile(rb"\}\s*\]").search(text, history.end())
        body = memoryview(text)[history.end() : end.end() if end else len(text)]
        return b"".join([b"\n" * text.count(b"\n", 0, history.end()), body])
    if b'"value"' in text[:4096]:
        return _with_names(text)
    if _FIRST_COLUMN.match(text, start.end()):
        return _from_columns(text)
    return text


def _with_names(text: bytes) -> bytes:
    """Each "value" under the name that its object gives it."""
    result, start = io.BytesIO(), 0
    while start < len(text):
        end = text.find(b"}", start + _BLOCK) + 1 or len(text)
        result.write(_NAMED_VALUE.sub(rb"\2\1", text[start:end]))
        start = end
    return result.getvalue()


def _from_columns(text: bytes) -> bytes:
    """A list of values for each name, as in the history that Keras returns."""
    # Only where each cell starts is kept: as objects, the values would take ten times the text.
    columns = {
        column[1]: starts
        for column in _COLUMN.finditer(text)
        if (starts := array("I", (c.start() for c in _CELL.finditer(text, *column.span(2)))))
    }
    if not columns:
        return text
    longest, result = max(map(len, columns.values())), io.BytesIO()
    counted = columns.keys() & {b"epoch", b"step"}
    # With their names, all the cells of a huge file would take several times its size.
    stride = -(-sum(map(len, columns.values())) // _MOST_CELLS)
    rows = {*range(1, longest + 1, stride), longest}
    for count in {len(starts) for starts in columns.values()} - {longest}:
        rows.update(place * longest // count for place in (*range(1, count, stride), count))
    for row in sorted(rows):
        cells = [] if counted else [b"epoch=%d" % row]
        for name, starts in columns.items():
            # A shorter list, such as validation's, is spread evenly over the run.
            place = -(-row * len(starts) // longest)
            if place * longest // len(starts) == row and (
                cell := _CELL.match(text, starts[place - 1])
            ):
                cells.append(name + b"=" + cell[0])
        result.write(b", ".join(cells) + b"\r")
    return result.getvalue()

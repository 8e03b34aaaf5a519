"""Reads a whole text at the speed of array operations.

A log has millions of lines but few shapes: lines that differ only in their digits. The first line
of each shape goes through the general reader, which gives a plan: which runs of digits make which
quantity. NumPy applies the plans to all other lines.
"""

import math
import re
from collections import defaultdict
from itertools import count

import numpy as np
from numpy.typing import NDArray

from gradwire.doctor.reading import cleaning, formats, lines, messages
from gradwire.doctor.reading.columns import Column, Form, Readings
from gradwire.doctor.reading.names import COUNTERS, QUALITY, RATES
from gradwire.doctor.reading.tables import Tables
from gradwire.doctor.run import Floats, Ints

#: How much text in lines of new shapes is parsed. Past that, only one in `_SAMPLED` is.
SHAPE_BYTES = 2 << 20
_SAMPLED = 512
_CROWDED = 3000
_WIDEST = 30
#: Past this many shapes, or bytes of them, those without a plan are forgotten.
_MOST_SHAPES, _MOST_SHAPE_BYTES = 100_000, 16 << 20
# Errors are searched for in this many of a chunk's first and last lines of each shape.
_SEARCHED_ALIKE = 32
# The bytes that are searched in the whole text, and the least that each chunk gets.
_SEARCHED_BYTES, _SEARCHED_LEAST = 4 << 20, 1 << 14
_LETTER = np.array([chr(code).isalpha() and code < 128 for code in range(256)])
_BINDS = _LETTER | np.isin(np.arange(256), list(b"@_"))
_THOUSANDS = re.compile(rb"[1-9]\d{0,2}(,\d{3})+(\.\d+)?")
# In these quantities, a comma separates thousands.
_COUNTED = {*COUNTERS, *RATES, "memory", "energy", "perplexity"}
_COUNTED |= {"classes", "leader", "loss_scale", "warmup_steps"}
_NO_PLAN = np.empty((0, 9))
_PLAIN, _COMMA, _GROUPED, _WHOLE, _CONSTANT = range(5)
#: The logs of one command may keep this many numbers, and one more for each so many bytes of text.
MOST_NUMBERS, _BYTES_A_NUMBER = 1_500_000, 128
_LEAST_SHARE = 1 / 300
_STRETCHES = 8


def scan(text: bytes, title: str = "", share: float = 1.0) -> Readings:
    """Read all numbers and errors. `share` is the part of the memory that this text may use."""
    scanner = _Scanner(title, len(text), _allowance(len(text), share))
    for chunk in cleaning.chunks(text):
        scanner.add(chunk)
    return scanner.result()


class _Plans:
    """For each shape: a row for each field, and the tool that prints it."""

    def __init__(self, title: str) -> None:
        self.forms: dict[Form, int] = defaultdict(count().__next__)
        self.formats: dict[str, int] = defaultdict(count().__next__)
        self.rows: dict[int, Floats] = {}
        self._tables = Tables(title)
        self._spent = self._asked = 0

    def make(self, shape: int, raw: bytes) -> bool:
        """Plan a shape from its first line. False if there was no time for it."""
        self._asked += 1
        if self._spent > SHAPE_BYTES and self._asked % _SAMPLED:
            return False
        line = lines.without_blobs(raw.decode("latin-1"))
        hinted = any(map(line.lower().__contains__, formats.HINTS))
        self._spent += len(line) + 40 + 2 * line.count(" ") if hinted else len(line) // 32 + 4
        if not hinted and not self._tables:
            return True
        if row := self._tables.row(line):
            records, tool = [row], "table"
        elif not hinted or self._tables.learn(line):
            return True
        else:
            records, tool = lines.read(line), ""
        if records:
            runs = {digits.start(): i for i, digits in enumerate(re.finditer(b"[0-9]+", raw))}
            format = self.formats[tool or formats.format_of(line)]
            self.rows[shape] = np.array(
                [
                    (number, format, self.forms[_form(field, record)], *_place(line, field, runs))
                    for number, record in enumerate(records)
                    for field in record.fields
                ]
            )
        return True


def _form(field: lines.Field, record: lines.LineRecord) -> Form:
    name = field.name
    if name.quantity not in QUALITY and not name.quantity.endswith(("_sec", "time")):
        return Form(name.quantity, style="prose" if record.style == "prose" else "")
    present = {other.name.quantity for other in record.fields}
    counter = next((counter for counter in (*COUNTERS, "leader") if counter in present), "")
    subject = record.subject if name.quantity in (*QUALITY, "time") else ""
    phase = name.phase or ("val" if name.quantity == "map" else "train")
    return Form(name.quantity, phase, name.label, name.minor, counter, record.style, subject)


def _place(line: str, field: lines.Field, runs: dict[int, int]) -> tuple[float, ...]:
    """A field's columns in a plan.

    They are: how to parse it, its first and last run of digits, whether a point leads it, its
    factor, and whether the next field divides it.
    """
    text = line[field.start : field.end]
    digits = [runs[at] for at in range(field.start, field.end) if at in runs]
    if not digits:
        constant = float(text) if text and text[-1].isalpha() else 1.0
        return _CONSTANT, 0, 0, 0, constant, 0
    grouped = field.name.quantity in _COUNTED or "." in text
    plain = text.count(".") < 2 and "," not in text and " " not in text
    kind = _PLAIN if plain else _GROUPED if grouped else _COMMA
    if field.name.quantity in ("step", "batch") and not text.isdigit():
        kind = _WHOLE
    scale = -field.name.scale if text[0] == "-" else field.name.scale
    return kind, digits[0], digits[-1], text.lstrip("+-")[0] in ".,", scale, field.divided


class _Scanner:
    """Collects a text's columns, chunk by chunk. A piece is a line, or a part of a long one."""

    def __init__(self, title: str, size: int, allowance: float) -> None:
        self._plans, self._size, self._allowance = _Plans(title), size, allowance
        self._messages = messages.ErrorCollector()
        self._numbers = count()
        self._shapes: dict[bytes, int] = defaultdict(self._numbers.__next__)
        self._parts: dict[int, list[Column]] = defaultdict(list)
        self._lines: list[Ints] = []
        self._formats: list[Ints] = []
        self._line, self._records, self._skipped_from, self._shape_bytes = 1, 0, 0, 0
        # Numbers that were read, that were kept, and that may still be kept.
        self._read, self._kept, self._room = 0, 0, 0
        self._crowded = False

    def add(self, chunk: bytes) -> None:
        if self._crowded:
            chunk = cleaning.without_identifiers(chunk)
        text = np.frombuffer(chunk + bytes(_WIDEST + 1), np.uint8)
        body = text[: len(chunk)]
        digit = body - 48 < 10
        edges = np.flatnonzero(np.diff(digit, prepend=False))
        starts, ends = edges[::2], edges[1::2]
        shapes = _shapes(body, digit, starts, ends)
        if not self._crowded and len(set(shapes)) > _CROWDED:
            self._crowded = True
            return self.add(chunk)
        known = next(self._numbers)
        shape = np.fromiter(map(self._shapes.__getitem__, shapes), np.int64, len(shapes))
        stops = np.flatnonzero((body == 10) | (body == 13))
        begins = np.concatenate([[0], stops[:-1] + 1])
        counted = np.flatnonzero((body == 10) | (body == 11))
        line = (self._line + np.searchsorted(counted, begins)).astype(np.int32)
        self._line += len(counted)
        present, firsts, local = np.unique(shape, return_index=True, return_inverse=True)
        examples = [chunk[a:b] for a, b in zip(begins[firsts], stops[firsts], strict=True)]
        for place in np.flatnonzero(present > known).tolist():
            self._shape_bytes += len(examples[place])
            if not self._plans.make(int(present[place]), examples[place]):
                self._skipped_from = self._skipped_from or int(line[firsts[place]])
        self._forget_shapes()
        share, records = len(chunk) / self._size, self._records
        self._room += math.ceil(share * self._allowance)
        plans = [self._plans.rows.get(number, _NO_PLAN) for number in present.tolist()]
        pieces = self._take(text, (starts, ends), plans, local, np.searchsorted(starts, begins))
        self._lines.append(line[pieces])
        budget = max(_SEARCHED_LEAST, share * _SEARCHED_BYTES)
        for piece in _searched(local, messages.with_cues(examples), stops - begins, budget):
            record = records + int(np.searchsorted(pieces, piece, "right"))
            message = chunk[begins[piece] : stops[piece]].decode(errors="replace")
            self._messages.add(message, int(line[piece]), record)
        return None

    def _forget_shapes(self) -> None:
        planned = self._plans.rows
        if len(self._shapes) - len(planned) > _MOST_SHAPES or self._shape_bytes > _MOST_SHAPE_BYTES:
            kept = {shape: number for shape, number in self._shapes.items() if number in planned}
            self._shapes, self._shape_bytes = defaultdict(self._numbers.__next__, kept), 0

    def _take(
        self, text: Ints, runs: tuple[Ints, Ints], plans: list[Floats], local: Ints, first_run: Ints
    ) -> Ints:
        """Read a chunk's numbers, and give the piece of each new record.

        `runs` are where its runs of digits start and end. For each piece, `local` is its plan and
        `first_run` its first run.
        """
        sizes = np.array([len(plan) for plan in plans])
        if not sizes.any():
            return np.empty(0, int)
        # One entry for each field of each piece.
        table, fields = np.concatenate(plans).T, sizes[local]
        piece = np.repeat(np.arange(len(local)), fields)
        first_row = (np.cumsum(sizes) - sizes)[local] - (np.cumsum(fields) - fields)
        row = first_row[piece] + np.arange(len(piece))
        number, format, form, kind, first, last, point = table[:7].astype(np.int32)
        value, kinds = table[7][row], kind[row]
        read = np.flatnonzero(kinds != _CONSTANT)
        run, plan = first_run[piece[read]], row[read]
        spans = runs[0][run + first[plan]] - point[plan], runs[1][run + last[plan]]
        with np.errstate(all="ignore"):
            value[read] *= _parse(text, *spans, kinds[read])
            divided = np.flatnonzero(table[8][row])
            value[divided] /= value[divided + 1]
        opens = (np.diff(piece, prepend=-1) != 0) | (np.diff(number[row], prepend=-1) != 0)
        self._read += len(value)
        if len(value) > self._room:
            kept = _thin(form[row], np.cumsum(opens) - 1, value, max(self._room, 0))
            piece, row, value, opens = piece[kept], row[kept], value[kept], opens[kept]
            self._room = len(value)
        self._kept, self._room = self._kept + len(value), self._room - len(value)
        record = (self._records - 1 + np.cumsum(opens)).astype(np.int32)
        self._records = int(record[-1]) + 1
        self._formats.append(format[row[opens]].astype(np.int8))
        self._file(form[row], record, value)
        return np.asarray(piece[opens])

    def _file(self, form: Ints, record: Ints, value: Floats) -> None:
        """Append each number to the column of its form."""
        order = np.argsort(form.astype(np.min_scalar_type(form.max())), kind="stable")
        for part in np.split(order, np.flatnonzero(np.diff(form[order])) + 1):
            self._parts[int(form[part[0]])].append(Column(record[part], value[part]))

    def result(self) -> Readings:
        columns = {
            form: Column(*map(np.concatenate, zip(*self._parts.pop(number), strict=True)))
            for form, number in self._plans.forms.items()
            if number in self._parts
        }
        line, format = (
            np.concatenate(p or [np.empty(0, int)]) for p in (self._lines, self._formats)
        )
        return Readings(
            columns=columns,
            line=line,
            format=format,
            formats=list(self._plans.formats),
            last_line=self._line,
            events=self._messages.events,
            findings=self._messages.findings,
            skipped_from=self._skipped_from,
            kept=self._kept / self._read if self._read else 1.0,
        )


def _searched(local: Ints, cued: Ints, lengths: Ints, budget: float) -> list[int]:
    """The pieces to search for failures: of the shapes that are `cued`, the first and the last."""
    pieces = np.flatnonzero(np.isin(local, cued))
    order = pieces[np.argsort(local[pieces], kind="stable")]
    shapes = local[order]
    places = np.arange(len(order))
    from_first = places - np.searchsorted(shapes, shapes)
    from_last = np.searchsorted(shapes, shapes, "right") - 1 - places
    depth = np.minimum(from_first, from_last)
    order, depth = order[depth < _SEARCHED_ALIKE], depth[depth < _SEARCHED_ALIKE]
    # Every shape's outermost lines go first, and among those the ones nearest to the chunk's end.
    order = order[np.lexsort((-order, depth))]
    chosen = order[np.cumsum(lengths[order]) - lengths[order] < budget]
    return sorted(chosen.tolist())


def _shapes(body: Ints, digit: np.ndarray, starts: Ints, ends: Ints) -> list[bytes]:
    """Each piece of the text with its numbers as zeros. The 5 of `top-5` is part of a name."""
    before = body[starts - 1]
    bound = _BINDS[before] | ((before == 45) & _LETTER[body[np.maximum(starts - 2, 0)]])
    named = bound & (ends - starts <= 2)
    key, keep = body.copy(), ~digit
    key[starts[~named]] = 48
    keep[starts] = keep[ends[named] - 1] = True
    space = body == 32
    keep[2:] &= ~(space[2:] & space[1:-1] & space[:-2])
    return bytes(key[keep].data).replace(b"\r", b"\n").split(b"\n")[:-1]


def _parse(text: Ints, starts: Ints, ends: Ints, kinds: Ints) -> Floats:
    widths = ends - starts
    values = np.empty(len(starts))
    odd = (kinds != _PLAIN) | (widths > _WIDEST)
    # Numbers of one width make a matrix of characters, which converts in one call.
    widths[odd] = 0
    for width in (np.flatnonzero(np.bincount(widths)[1:]) + 1).tolist():
        chosen = np.flatnonzero(widths == width)
        characters = np.lib.stride_tricks.sliding_window_view(text, width)[starts[chosen]]
        values[chosen] = _convert(characters)
    if odd.any():
        raw = text.tobytes()
        spans = zip(starts[odd].tolist(), ends[odd].tolist(), kinds[odd].tolist(), strict=True)
        values[odd] = [_with_commas(raw[start:end], kind) for start, end, kind in spans]
    return values


def _convert(characters: Ints) -> Floats:
    width = characters.shape[1]
    points = characters == 46
    if width > 15 or (characters > 57).any():
        return characters.view(f"S{width}")[:, 0].astype(float)
    # Up to 15 digits and their power of ten are exact, so the quotient is rounded as by float().
    whole = np.zeros(len(characters))
    for column, point in zip(characters.T, points.T, strict=True):
        whole = np.where(point, whole, whole * 10 + (column - 48.0))
    places = np.where(points.any(axis=1), width - 1 - points.argmax(axis=1), 0)
    quotient: Floats = whole / np.array([float(10**n) for n in range(width)])[places]
    return quotient


def _with_commas(text: bytes, kind: int) -> float:
    """`7,034` is thousands where it counts something. Otherwise the comma is a decimal point."""
    text = text.replace(b" ", b"")
    if kind == _WHOLE and _THOUSANDS.fullmatch(text.replace(b".", b",")):
        text = text.replace(b".", b",")
    if kind != _COMMA and _THOUSANDS.fullmatch(text):
        return float(text.replace(b",", b""))
    if text.rfind(b",") > text.rfind(b"."):
        text = text.replace(b".", b"").replace(b",", b".")
    number = re.match(rb"\d*\.?\d+(?:[eE][-+]?\d+)?", text)
    return float(number[0]) if number else math.nan


def _allowance(size: int, share: float) -> float:
    """How many numbers are kept of a text of `size` bytes, which is that `share` of all logs."""
    return MOST_NUMBERS * max(share, _LEAST_SHARE) + size / _BYTES_A_NUMBER


def _thin(form: Ints, record: Ints, value: Floats, room: int) -> NDArray[np.bool_]:
    """Which of a chunk's numbers to keep: about `room`, in whole records, which count from 0.

    Most are stretches of consecutive records, the first and the last among them, so that a step's
    workers stay together. The others are each form's extremes and rare events.
    """
    count = int(record[-1]) + 1
    width = max(1, count * room // len(value) // (2 * _STRETCHES))
    keep = np.zeros(count, bool)
    for start in np.linspace(0, count - width, _STRETCHES).astype(int).tolist():
        keep[start : start + width] = True
    order = np.argsort(form, kind="stable")
    parts = np.split(order, np.flatnonzero(np.diff(form[order])) + 1)
    rare = max(2, room // 8 // len(parts))
    for part in parts:
        values, records = value[part], record[part]
        finite = np.isfinite(values)
        # A counter that starts again, and a value that stops or starts being finite.
        breaks = np.flatnonzero((values[1:] < 0.5 * values[:-1]) | (finite[1:] != finite[:-1]))
        if len(part) <= rare:
            keep[records] = True
        elif len(breaks) <= rare:
            keep[records[breaks]] = keep[records[breaks + 1]] = True
        low, high = np.where(finite, values, np.inf), np.where(finite, values, -np.inf)
        keep[records[np.array([0, -1, low.argmin(), high.argmax(), finite.argmin()])]] = True
    return keep[record]

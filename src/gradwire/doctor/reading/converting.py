"""Rewrites JSON documents and TensorBoard's event files as text with one record a line."""

import io
import re
import struct
import tempfile
from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cache
from itertools import compress, groupby
from operator import itemgetter
from typing import Any

import numpy as np

from gradwire.doctor.reading import names
from gradwire.errors import need

_HISTORY = re.compile(rb'"log_history"\s*:\s*\[')
_NAMED_VALUE = re.compile(rb'"(?:tag|name|metric|key)": ?("[^"]{1,80}"),(.{0,200}?)"value"')
_COLUMN = re.compile(rb"""["']([^"']{1,200})["']:\s*\[([^\[\]{}]*)\]""")
# A comment or a code fence may stand before the document.
_START = re.compile(rb"(?:\s*(?:```|#|//).*\n){0,9}\s*(?=[{\[])")
_FIRST_COLUMN = re.compile(rb"""\{\s*["'][^"']+["']:\s*\[\s*["']?[-\dNnI]""")
_CELL = re.compile(rb"(?i)[-+]?(?:\d[\d.]*(?:e[-+]?\d+)?|nan|inf)|null|none|n/a")
_BLOCK = 1 << 20
_MOST_CELLS = 500_000
# A record's length and its two checksums.
_FRAME_BYTES = 16
_FLOAT, _DOUBLE = 1, 2


def json_as_lines(text: bytes) -> bytes:
    """A document whose records are not lines, rewritten. Any other text is returned as it is."""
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


def is_events(content: bytes) -> bool:
    return b"brain.Event:" in content[12:64]


class _Scalars:
    """One folder's scalars, in the order written. A tag is a number into a shared list."""

    def __init__(self) -> None:
        self.steps, self.tags, self.values = array("q"), array("i"), array("d")

    def purge(self, step: int) -> None:
        """Drop the scalars from `step` on, which a resumed run will log again."""
        kept = (np.array(self.steps) < step).tobytes()
        self.steps, self.tags = (
            array(a.typecode, compress(a, kept)) for a in (self.steps, self.tags)
        )
        self.values = array("d", compress(self.values, kept))


def events_as_lines(files: Iterable[tuple[str, Iterable[bytes]]]) -> tuple[bytes, tuple[str, ...]]:
    """The text, and what could not be read.

    `files` are in order of time, each with the name of its folder, which may be a phase.
    """
    folders: dict[str, _Scalars] = defaultdict(_Scalars)
    tags: dict[str, int] = {}
    gaps: list[str] = []
    plain = cache(_known_name)
    for folder, blocks in files:
        phase, scalars = names.phase_of(folder.replace("_", " ")), folders[folder]
        for event in _events(blocks, gaps):
            if event.session_log.status == event.session_log.START:
                scalars.purge(event.step)
            for entry in event.summary.value:
                tag = f"{phase}/{entry.tag}" if phase else entry.tag
                if plain(tag) and (value := _scalar(entry)) is not None:
                    scalars.steps.append(event.step)
                    scalars.tags.append(tags.setdefault(tag, len(tags)))
                    scalars.values.append(value)
    # Keras counts epochs in the step of these tags, and batches in that of the others.
    counter = "epoch" if any("/epoch_loss" in tag for tag in tags) else "step"
    titles, text = list(map(plain, tags)), io.BytesIO()
    for step, entries in groupby(_by_step(folders), itemgetter(0)):
        latest = {tag: value for _, tag, value in entries}
        fields = "".join(f", {titles[tag]}={value:.7g}" for tag, value in latest.items())
        text.write(f"{counter}={step}{fields}\n".encode())
    return text.getvalue(), tuple(gaps)


def _by_step(folders: dict[str, _Scalars]) -> Iterator[tuple[int, int, float]]:
    """All scalars in order of step. It empties `folders`, so that they are in memory only once."""
    parts = [(each.steps, each.tags, each.values) for each in folders.values()]
    columns = [np.concatenate(column) for column in zip(*parts, strict=True)]
    folders.clear()
    parts.clear()
    order = np.argsort(columns[0], kind="stable") if columns else np.empty(0, int)
    for start in range(0, len(order), 1 << 16):
        some = order[start : start + (1 << 16)]
        yield from zip(*(column[some].tolist() for column in columns), strict=True)


def _known_name(tag: str) -> str:
    """The tag as a name that the reader knows, or nothing. Its first part may be only a group."""
    for candidate in ("_".join(tag.split()), tag.rpartition("/")[2]):
        name = names.name_of(candidate)
        if name and name.quantity not in ("step", "batch", "score"):
            return candidate.removeprefix("steps/")
        if tag.startswith("steps/"):
            continue
        if names.phase_of(tag.replace("/", " ")) not in ("", "train"):
            break
    return ""


def _events(blocks: Iterable[bytes], gaps: list[str]) -> Iterator[Any]:
    """A file's events. TensorBoard's reader needs a plain file, and stops silently at damage."""
    module = "tensorboard.backend.event_processing.event_file_loader"
    loader = need(module, "tensorboard", "An event file").LegacyEventFileLoader
    with tempfile.NamedTemporaryFile() as file:
        file.writelines(blocks)
        file.flush()
        read = longest = 0
        for event in loader(file.name).Load():
            size = event.ByteSize() + _FRAME_BYTES
            read, longest = read + size, max(longest, size)
            yield event
        # The last record may still be being written.
        if file.tell() - read > 2 * longest + read // 20:
            gaps.append(f"An event file is damaged near byte {read:,}, so the rest is not read.")


def _scalar(entry: Any) -> float | None:
    if entry.HasField("simple_value"):
        return float(entry.simple_value)
    tensor = entry.tensor
    if tensor.dtype not in (_FLOAT, _DOUBLE) or tensor.tensor_shape.dim:
        return None
    layout = "<f" if tensor.dtype == _FLOAT else "<d"
    if len(tensor.tensor_content) == struct.calcsize(layout):
        return float(struct.unpack(layout, tensor.tensor_content)[0])
    return next(map(float, (*tensor.float_val, *tensor.double_val)), None)

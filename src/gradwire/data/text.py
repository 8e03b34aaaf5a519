"""Parallel text: two files whose lines are translations, or one with a tab between them."""

import codecs
import re
from array import array
from collections import deque
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import accumulate
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from torch.utils.data import Dataset

from gradwire import inputs
from gradwire.data.source import BLOCK, ByteSource, head, stream
from gradwire.errors import UsageError

SOURCE_WORDS, TARGET_WORDS = ("src", "source", "input"), ("tgt", "trg", "target", "output")

Spans = NDArray[np.int64]


class TextSet(Dataset[tuple[str, str]]):
    """Pairs of a sentence and its translation."""

    origin: str

    def __len__(self) -> int:
        raise NotImplementedError


class TextPairs(TextSet):
    """Pairs in files, read on demand. A pair with an empty side is left out."""

    def __init__(self, origin: str, sides: Iterable[tuple[ByteSource, Spans]]) -> None:
        self.origin = origin
        (source, left), (target, right) = sides
        kept = (left[:, 0] < abs(left[:, 1])) & (right[:, 0] < abs(right[:, 1]))
        self._sides = (source, left[kept]), (target, right[kept])
        if not kept.any():
            raise UsageError(
                f"{origin} holds no pair of sentences. "
                "Write a sentence, a tab and its translation on each line, or use two files."
            )

    def __len__(self) -> int:
        return len(self._sides[0][1])

    def __getitem__(self, index: int) -> tuple[str, str]:
        source, target = (_sentence(file, *spans[index].tolist()) for file, spans in self._sides)
        return source, target


def read_two(source: Path, target: Path) -> TextPairs:
    sides, filled = [], []
    for file in map(_open, (source, target)):
        spans = _table(_trimmed(*line) for line in _lines(file))
        sides.append((file, spans))
        filled.append(int(np.flatnonzero(spans[:, 0] < spans[:, 1]).max(initial=-1)) + 1)
    # Blank lines at the end of a file mean nothing, but a line that has no partner does.
    count, paired = max(filled), len(sides[0][1]) == len(sides[1][1])
    for (file, _), lines, other in zip(sides, filled, (target, source), strict=True):
        if lines < count and not paired:
            problem = f"the file ends after {lines} lines, but {other.name} has {count}"
            raise file.damaged(file.size, problem)
    return TextPairs(f"{source} with {target.name}", [(f, spans[:count]) for f, spans in sides])


def read_tabbed(path: Path) -> TextPairs:
    """The columns that a header calls source and target, or else the first two."""
    file = _open(path)

    def pairs() -> Iterator[tuple[int, ...]]:
        columns, width, quoted = None, 0, False
        for number, (offset, line) in enumerate(_lines(file), 1):
            cells = line.split(b"\t")
            if columns is None:
                # A title has one cell.
                if sum(bool(cell.strip()) for cell in cells) < 2:
                    continue
                quoted = all(_is_quoted(cell) for cell in cells)
                if columns := _named_columns(cells):
                    width = len(cells)
                    continue
                columns = 0, 1
            if not line.strip():
                continue
            if len(cells) <= max(columns) or 0 < width < len(line.rstrip().split(b"\t")):
                raise UsageError(
                    f"{path}, offset {offset}: line {number} has {len(cells) - 1} tabs. "
                    "Write each pair on one line, with no tab inside a sentence."
                )
            starts = [*accumulate((len(cell) + 1 for cell in cells), initial=offset)]
            yield tuple(n for at in columns for n in _cell(starts[at], cells[at], quoted))

    spans = _table(pairs()).reshape(-1, 2, 2)
    return TextPairs(str(path), [(file, spans[:, 0]), (file, spans[:, 1])])


def _named_columns(cells: list[bytes]) -> tuple[int, int] | None:
    words = [_text(cell).strip().strip('"').lower() for cell in cells]
    source, target = (
        [at for at, w in enumerate(words) if w in ws] for ws in (SOURCE_WORDS, TARGET_WORDS)
    )
    return (source[0], target[0]) if source and target else None


def _is_quoted(cell: bytes) -> bool:
    return re.fullmatch(rb'"([^"]|"")*"', cell.removeprefix(codecs.BOM_UTF8).strip()) is not None


def _cell(offset: int, cell: bytes, always_quoted: bool) -> tuple[int, int]:
    """A cell's span. One that a spreadsheet has quoted is marked by a negative end.

    Corpora have sentences in quotes too, so only doubled quotes or a quoted first row count.
    """
    start, stop = _trimmed(offset, cell)
    if (always_quoted or b'""' in cell) and _is_quoted(cell):
        return start + 1, -(stop - 1)
    return start, stop


def _sentence(file: ByteSource, start: int, stop: int) -> str:
    text = _text(file.read(start, abs(stop) - start))
    return text.replace('""', '"') if stop < 0 else text


def _text(part: bytes) -> str:
    """A part of a file that `_open` has given."""
    return part.decode("utf-8-sig", "replace")


def _table(rows: Iterable[tuple[int, ...]]) -> Spans:
    numbers = array("q")
    for row in rows:
        numbers.extend(row)
    return np.asarray(numbers).reshape(-1, 2)


def _trimmed(offset: int, text: bytes) -> tuple[int, int]:
    # Files that were joined have a byte order mark at the start of each.
    start = offset + len(text) - len(rest := text.removeprefix(codecs.BOM_UTF8).lstrip())
    return start, start + len(rest.rstrip())


def _open(path: Path) -> ByteSource:
    """The file in UTF-8. One that is UTF-8 already is checked, and then read in place."""
    if not inputs.encoding_of(head(path, 4)).startswith("utf-8"):
        return ByteSource(path, partial(_as_utf8, path))
    file = ByteSource.of(path)
    deque(_as_utf8(path), maxlen=0)
    return file


def _as_utf8(path: Path) -> Iterator[bytes]:
    consumed = 0

    def blocks() -> Iterator[bytes]:
        nonlocal consumed
        for block in stream(path):
            consumed += len(block)
            yield block

    try:
        yield from map(str.encode, inputs.decode(blocks()))
    except UnicodeDecodeError as error:
        offset = consumed - len(error.object) + error.start
        raise UsageError(
            f"{path}, offset {offset}: the byte {error.object[error.start]:#04x} is not "
            f"{error.encoding.upper()}.\n"
            "Save the file as UTF-8, or download it again if it is damaged."
        ) from error


def _lines(file: ByteSource) -> Iterator[tuple[int, bytes]]:
    """Each line with its offset. A lone CR ends a line only in a file that has no LF."""
    start = file.read(0, min(file.size, BLOCK))
    ending = b"\r" if b"\r" in start and b"\n" not in start else b"\n"
    offset, rest = 0, b""
    for block in file.blocks():
        *lines, rest = (rest + block).split(ending)
        for line in lines:
            yield offset, _checked(file, offset, line)
            offset += len(line) + 1
        if len(rest) > BLOCK:
            raise file.damaged(offset, f"a line is over {BLOCK} bytes long, so it is no sentence")
    if rest:
        yield offset, _checked(file, offset, rest)


def _checked(file: ByteSource, offset: int, line: bytes) -> bytes:
    if (zero := line.find(0)) >= 0:
        raise UsageError(
            f"{file.path}, offset {offset + zero}: a sentence holds a zero byte.\n"
            "Save the file as UTF-8, or download it again if it is damaged."
        )
    return line

"""Parallel text: two files whose lines are translations, or one with a tab between them."""

import codecs
from array import array
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from torch.utils.data import Dataset

from gradwire.data.source import BLOCK, Source, damaged, head, stream
from gradwire.errors import UsageError

SOURCE_WORDS, TARGET_WORDS = ("src", "source", "input"), ("tgt", "trg", "target", "output")
# UTF-32's mark starts with UTF-16's, so it goes first.
_MARKS = {
    "utf-32": (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE),
    "utf-16": (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE),
}

Spans = NDArray[np.int64]


class TextSet(Dataset[tuple[str, str]]):
    """Pairs of a sentence and its translation."""

    origin: str

    def __len__(self) -> int:
        raise NotImplementedError


class TextPairs(TextSet):
    """Pairs in files, read on demand. A pair with an empty side is left out."""

    def __init__(self, origin: str, sides: Iterable[tuple[Source, Spans]]) -> None:
        self.origin = origin
        (source, left), (target, right) = sides
        kept = (left[:, 0] < left[:, 1]) & (right[:, 0] < right[:, 1])
        self._sides = (source, left[kept]), (target, right[kept])
        if not kept.any():
            raise UsageError(f"{origin} holds no pair of sentences. Write one pair a line.")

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
    """Further columns are ignored, and so are a title and a header above the first pair."""
    file = _open(path)

    def pairs() -> Iterator[tuple[int, ...]]:
        begun = False
        for number, (offset, line) in enumerate(_lines(file), 1):
            source, target, *_ = *line.split(b"\t"), b""
            words = [side.decode().strip(' "').lower() for side in (source, target)]
            if not begun and (not all(words) or _is_header(*words)):
                continue
            if b"\t" not in line and line.strip():
                raise UsageError(
                    f"{path}, offset {offset}: line {number} has no tab. "
                    "Write a sentence, a tab and its translation on each line."
                )
            begun = True
            yield *_trimmed(offset, source), *_trimmed(offset + len(source) + 1, target)

    spans = _table(pairs()).reshape(-1, 2, 2)
    return TextPairs(str(path), [(file, spans[:, 0]), (file, spans[:, 1])])


def _is_header(source: str, target: str) -> bool:
    return source in SOURCE_WORDS and target in TARGET_WORDS


def _sentence(file: Source, start: int, stop: int) -> str:
    return file.read(start, stop - start).decode(errors="replace")


def _table(rows: Iterable[tuple[int, ...]]) -> Spans:
    numbers = array("q")
    for row in rows:
        numbers.extend(row)
    return np.asarray(numbers).reshape(-1, 2)


def _trimmed(offset: int, text: bytes) -> tuple[int, int]:
    # Files that were joined have a byte order mark at the start of each.
    start = offset + len(text) - len(rest := text.removeprefix(codecs.BOM_UTF8).lstrip())
    return start, start + len(rest.rstrip())


def _open(path: Path) -> Source:
    start = head(path, 1 << 16)
    encoding = next((name for name, marks in _MARKS.items() if start.startswith(marks)), None)
    return Source(path, partial(_as_utf8, path, encoding)) if encoding else Source.of(path)


def _as_utf8(path: Path, encoding: str) -> Iterator[bytes]:
    decoder, offset = codecs.getincrementaldecoder(encoding)(), 0
    try:
        for block in stream(path):
            yield decoder.decode(block).encode()
            offset += len(block)
        decoder.decode(b"", final=True)
    except UnicodeDecodeError as error:
        raise damaged(path, offset + error.start, f"this is not {encoding.upper()}") from error


def _lines(file: Source) -> Iterator[tuple[int, bytes]]:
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


def _checked(file: Source, offset: int, line: bytes) -> bytes:
    try:
        line.decode()
        wrong = line.find(0)
    except UnicodeDecodeError as error:
        wrong = error.start
    if wrong >= 0:
        raise UsageError(
            f"{file.path}, offset {offset + wrong}: the byte {line[wrong]:#04x} is not UTF-8.\n"
            "Save the file as UTF-8, or download it again if it is damaged."
        )
    return line

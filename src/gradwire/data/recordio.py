"""MXNet's RecordIO: a file of raw records, and the images that im2rec packs into them.

A record has one part or more. A part is a magic word, a word with a flag in its top 3 bits and a
length in the rest, the data, and zeros up to a multiple of 4. The writer cuts a record wherever
the magic word is aligned in it, and drops that word. All numbers are little-endian.
"""

import os
import re
import struct
from array import array
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import overload

import numpy as np

from gradwire.data.decoding import decode
from gradwire.data.images import Image, ImageSet
from gradwire.data.source import ByteSource, reading
from gradwire.errors import UsageError

MAGIC = struct.pack("<I", 0xCED7230A)
_PART = struct.Struct("<4sI")
_WHOLE, _FIRST, _MIDDLE, _LAST = range(4)
#: The number of labels that follow, or 0; the label if that is 0; two ids.
_HEADER = struct.Struct("<IfQQ")


class RecordIO(Sequence[bytes]):
    """The raw records of a `.rec` file, gzipped or not, in file order and read on demand.

    Opening checks the file's structure from end to end, and any `.idx` beside it against that.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._source = source = ByteSource.of(Path(os.path.expanduser(path)))
        self._offsets = array("q")
        offset = 0
        while offset < source.size:
            self._offsets.append(offset)
            *_, (start, length) = self._parts(offset)
            offset = start + length + -length % 4
        self._check_index()

    def __len__(self) -> int:
        return len(self._offsets)

    @overload
    def __getitem__(self, index: int) -> bytes: ...

    @overload
    def __getitem__(self, index: slice) -> list[bytes]: ...

    def __getitem__(self, index: int | slice) -> bytes | list[bytes]:
        if isinstance(index, slice):
            return [self[each] for each in range(len(self))[index]]
        return MAGIC.join(self._source.read(*part) for part in self._parts(self._offsets[index]))

    def _head(self, index: int, count: int) -> bytes:
        start, length = next(self._parts(self._offsets[index]))
        return self._source.read(start, count) if count <= length else self[index][:count]

    def _damaged(self, index: int, problem: str) -> UsageError:
        return self._source.damaged(self._offsets[index], f"in record {index}, {problem}")

    def _parts(self, offset: int) -> Iterator[tuple[int, int]]:
        """The start and length of the data in each part of the record at `offset`."""
        source, allowed = self._source, (_WHOLE, _FIRST)
        while True:
            if offset + _PART.size > source.size:
                raise source.damaged(offset, "the file ends within a record")
            magic, word = _PART.unpack(source.read(offset, _PART.size))
            flag, length, start = word >> 29, word & (2**29 - 1), offset + _PART.size
            if magic != MAGIC:
                raise source.damaged(offset, f"{magic.hex(' ')} is not RecordIO's magic word")
            if flag not in allowed:
                raise source.damaged(offset, f"a part of a record has the wrong flag, {flag}")
            if (end := start + length + -length % 4) > source.size:
                problem = f"a record claims {length} bytes, but the file ends at {source.size}"
                raise source.damaged(offset, problem)
            yield start, length
            if flag in (_WHOLE, _LAST):
                return
            offset, allowed = end, (_MIDDLE, _LAST)

    def _check_index(self) -> None:
        """Only the index can show that a file was cut between two records."""
        path = self._source.path
        stem = Path(re.sub(r"(?i)\.gz$", "", path.name)).stem
        indexes = [path.with_name(stem + suffix) for suffix in (".idx", ".IDX")]
        if (index := next((file for file in indexes if file.is_file()), None)) is None:
            return
        listed = array("q")
        with reading(index), index.open(encoding="utf-8-sig", errors="replace") as lines:
            for line in lines:
                if match := re.search(r"\s(\d{1,18})\s*$", line):
                    listed.append(int(match[1]))
        offsets = np.asarray(listed)
        for offset in offsets[~np.isin(offsets, np.asarray(self._offsets))][:1].tolist():
            if offset >= self._source.size:
                problem = f"the file ends, but {index.name} lists a record at offset {offset}"
                raise self._source.damaged(self._source.size, problem)
            raise UsageError(
                f"{index} lists offset {offset}, where no record of {path.name} starts.\n"
                "The index belongs to another file. Remove it: gradwire does not need one."
            )


class _RecordPixels:
    def __init__(self, records: RecordIO) -> None:
        self._records = records

    def __len__(self) -> int:
        return len(self._records)

    def __getitem__(self, index: int) -> Image:
        record = self._records[index]
        payload = record[_HEADER.size + 4 * _HEADER.unpack_from(record)[0] :]
        name = f"{self._records._source.path}, record {index}"
        return decode(payload, name, lambda _, problem: self._records._damaged(index, problem))


def read(path: Path) -> ImageSet:
    records = RecordIO(path)
    if not records:
        raise records._source.damaged(0, "the file is empty")
    values, counts = array("f"), array("q")
    for index in range(len(records)):
        if len(header := records._head(index, _HEADER.size)) < _HEADER.size:
            raise records._damaged(index, "there is no room for the header of an image")
        count, label, _, _ = _HEADER.unpack(header)
        if count:
            vector = records._head(index, _HEADER.size + 4 * count)[_HEADER.size :]
            if len(vector) < 4 * count:
                raise records._damaged(index, f"the header claims {count} labels, too many to fit")
            values.extend(struct.unpack(f"<{count}f", vector))
        else:
            values.append(label)
        counts.append(count or 1)
    labels = np.asarray(values)
    if (width := max(counts)) > 1:
        labels = np.full((len(records), width), np.nan, np.float32)
        labels[np.arange(width) < np.asarray(counts)[:, None]] = values
    return ImageSet(origin=str(path), pixels=_RecordPixels(records), labels=labels)

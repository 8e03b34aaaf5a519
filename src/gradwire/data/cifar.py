"""The binary batches of CIFAR-10 and CIFAR-100.

A file has no header. Each record is a label byte (in CIFAR-100 a coarse one, then the fine one
that is used here) and 32 x 32 pixels of red, of green and of blue.
"""

import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np

from gradwire.data import arrays, images, names
from gradwire.data.source import ByteSource
from gradwire.errors import UsageError

_SHAPE, _PIXELS = (3, 32, 32), 3072
#: How many values each of a record's label bytes has.
_TEN, _HUNDRED = (10,), (20, 100)
_BATCH = re.compile(r"data_batch_\d+|test_batch")


class _CifarPixels:
    def __init__(self, records: arrays.Stored) -> None:
        self._records = records

    def __len__(self) -> int:
        return self._records.shape[0]

    def __getitem__(self, index: int) -> images.Image:
        return self._records.rows(index, index + 1)[0, -_PIXELS:].reshape(_SHAPE)


def find(files: Sequence[Path]) -> names.Found[images.ImageSet] | None:
    splits: dict[str, list[Path]] = {}
    for file in files:
        name = names.plain(file)
        rest, split = names.parse(name.stem)
        if name.suffix == ".bin" and (_BATCH.fullmatch(name.stem) or (split and not rest)):
            splits.setdefault(split or "train", []).append(file)
    if len(folders := {file.parent for found in splits.values() for file in found}) > 1:
        raise names.ambiguous(sorted(folders))
    if splits:
        return names.Found({split: partial(_read_all, found) for split, found in splits.items()})
    for file in files:
        refuse_pickled(file)
    return None


def refuse_pickled(path: Path) -> None:
    if _BATCH.fullmatch(path.name):
        raise UsageError(
            f"{path} is of CIFAR's Python version, whose pickles can run code. "
            "Use the binary version, cifar-10-binary.tar.gz."
        )


def read(path: Path) -> images.ImageSet:
    source = ByteSource.of(path)
    ten = bool(_BATCH.fullmatch(names.plain(path).stem))
    if not ten and source.size % (_PIXELS + 2):
        ten = source.size % (_PIXELS + 1) == 0
    limits = _TEN if ten else _HUNDRED
    length = len(limits) + _PIXELS
    count, rest = divmod(source.size, length)
    if rest or not count:
        problem = f"the file ends {rest} bytes into a CIFAR record of {length}"
        raise source.damaged(count * length, problem)
    records = arrays.Stored(source, 0, (count, length), np.dtype(np.uint8))
    labels = np.concatenate([block[:, : len(limits)].copy() for block in arrays.blocks(records)])
    # One above the last class is allowed, for labels that count from 1.
    for row, column in np.argwhere(labels > limits)[:1].tolist():
        problem = f"{labels[row, column]} is not a label of CIFAR-{limits[-1]}"
        raise source.damaged(row * length + column, problem)
    return images.ImageSet(origin=str(path), pixels=_CifarPixels(records), labels=labels[:, -1])


def _read_all(files: Sequence[Path]) -> images.ImageSet:
    return images.join([read(file) for file in names.without_copies(files)])

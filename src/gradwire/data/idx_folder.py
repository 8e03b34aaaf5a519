"""A data set of IDX files: which files belong together."""

import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from gradwire.data import arrays, names
from gradwire.data.idx import open_idx
from gradwire.data.images import ImageSet
from gradwire.errors import UsageError

# train-images-idx3-ubyte.gz, T10K-LABELS.IDX1-UBYTE, emnist-digits-test-images-idx3-ubyte, ...
_NAME = re.compile(
    r"(?P<stem>.*?)(?P<role>image|label)s?(?P<tail>[-_. ](?:train|test|val))?"
    r"(?:[-_. ]idx\d?)?(?:[-_. ]u?byte)?"
)
_EXAMPLE = "train-images-idx3-ubyte and train-labels-idx1-ubyte, gzipped or not"


class _IdxName(NamedTuple):
    family: str
    split: str
    role: str


def is_idx(path: Path) -> bool:
    """Whether the name says IDX, or at least a split: a bare `labels` is often a text file."""
    marked = re.search("idx|byte|train|t10k|test|val", path.name.lower())
    return marked is not None and _parse(path) is not None


def find(files: Sequence[Path], named: Path | None = None) -> names.Found[ImageSet] | None:
    """The one set among `files`, or the set of the `named` file."""
    found: dict[_IdxName, list[Path]] = {}
    for file in filter(is_idx, files):
        if name := _parse(file):
            found.setdefault(name, []).append(file)
    for same in found.values():
        if len({file.parent for file in same}) > 1:
            raise names.ambiguous(same)
    # An archive and its unpacked copy often lie together. Only the archive has a checksum.
    chosen = {name: max(fs, key=lambda f: f.suffix.lower() == ".gz") for name, fs in found.items()}
    images = {name: file for name, file in chosen.items() if name.role == "image"}
    if named is not None and (given := _parse(named)):
        chosen[given] = named
    elif not images:
        return None
    elif len({name.family for name in images}) > 1:
        raise names.ambiguous(images.values())
    else:
        given = next(iter(images))
    pairs: dict[str, dict[str, Path]] = {}
    for name, file in chosen.items():
        if name.family == given.family:
            pairs.setdefault(name.split, {})[name.role] = file
    openers = {split: partial(_read, pair) for split, pair in pairs.items()}
    return names.Found(openers, given.split if named else None)


def _parse(path: Path) -> _IdxName | None:
    if not (match := _NAME.fullmatch(names.plain(path).name)):
        return None
    words, split = names.parse(match["stem"] + (match["tail"] or ""))
    return _IdxName("-".join(words), split, match["role"])


def _read(pair: dict[str, Path]) -> ImageSet:
    for role in {"image", "label"} - pair.keys():
        (other,) = pair.values()
        raise UsageError(f"{other} has no file of {role}s beside it. A pair is {_EXAMPLE}.")
    labels = open_idx(pair["label"])
    pixels = arrays.ArrayPixels(open_idx(pair["image"]), pair["image"])

    def place(index: int) -> str:
        return f"{pair['label']}, offset {labels.offset + index * labels.dtype.itemsize}"

    origin = f"{pair['image']} with {pair['label'].name}"
    return arrays.image_set(origin, pixels, arrays.whole(labels), place)

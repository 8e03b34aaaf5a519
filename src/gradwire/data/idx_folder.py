"""A data set of IDX files: which files belong together, and what their arrays mean."""

import re
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from gradwire.data.idx import read_idx
from gradwire.data.images import ImageSet, Splits
from gradwire.errors import UsageError

# train-images-idx3-ubyte.gz, T10K-LABELS.IDX1-UBYTE, emnist-digits-test-images-idx3-ubyte, ...
_NAME = re.compile(
    r"(?!\.)(?P<stem>.*?)(?P<role>image|label)s?(?P<tail>[-_. ](?:train|test|val))?"
    r"(?:[-_. ]idx\d?)?(?:[-_. ]u?byte)?(?:\.gz)?"
)
# In order of preference: given the choice, a test set stays unseen.
_VALIDATION = ("val", "valid", "validation", "t10k", "test", "testing")
_TRAINING = ("train", "training", "")
_CHANNELS = (1, 3, 4)
_MAX_CLASSES = 1 << 16
_EXAMPLE = "train-images-idx3-ubyte and train-labels-idx1-ubyte, gzipped or not"


class _Name(NamedTuple):
    family: str
    split: str
    role: str


def open_set(path: Path) -> ImageSet:
    """A folder's training set, or the set that one file belongs to."""
    family = _Family(path)
    splits = (family.named, family.training, family.validation)
    return family.read(next(split for split in splits if split is not None))


def open_splits(path: Path) -> Splits:
    """The training and validation sets in a folder, or beside one of their files."""
    family = _Family(path)
    if family.training is None:
        raise UsageError(f"{path} has a test set but no training set. Add {_EXAMPLE}.")
    train = family.read(family.training)
    if family.validation is None:
        return Splits(train, None)
    validation = family.read(family.validation)
    if validation.shape != train.shape:
        raise UsageError(
            f"The images of {family.file(family.validation, 'image')} have shape "
            f"{validation.shape}, but the training images {train.shape}. Use files of one data set."
        )
    return Splits(train, validation)


class _Family:
    """The files of one data set, by split and role."""

    def __init__(self, path: Path) -> None:
        given = None if path.is_dir() else _parse(path)
        if given is None and not path.is_dir():
            raise UsageError(f"{path} is not named like an IDX file. Name a folder of {_EXAMPLE}.")
        found = _search(path, depth=2) if given is None else _search(path.parent, depth=0)
        families = sorted({name.family for name in found if name.role == "image"})
        if given is not None:
            found[given] = path
        elif not families:
            raise UsageError(f"{path} holds no IDX images. Name a folder of {_EXAMPLE}.")
        elif len(families) > 1:
            raise _ambiguous([file for name, file in found.items() if name.role == "image"])
        self._name = given.family if given else families[0]
        self._found = {name: file for name, file in found.items() if name.family == self._name}
        splits = {name.split for name in self._found}
        self.named = given.split if given else None
        self.training = next((split for split in _TRAINING if split in splits), None)
        self.validation = next((split for split in _VALIDATION if split in splits), None)

    def file(self, split: str, role: str) -> Path:
        if (found := self._found.get(_Name(self._name, split, role))) is None:
            other = next(file for name, file in self._found.items() if name.split == split)
            raise UsageError(f"{other} has no file of {role}s beside it. A pair is {_EXAMPLE}.")
        return found

    def read(self, split: str) -> ImageSet:
        labels = _labels(self.file(split, "label"))
        images = _images(self.file(split, "image"))
        if len(images) != len(labels):
            raise UsageError(
                f"{self.file(split, 'image')} has {len(images)} images, but "
                f"{self.file(split, 'label')} has {len(labels)} labels. Use files of one data set."
            )
        # All splits decide the numbering together: a small one may lack the first or last class.
        every = np.concatenate(
            [_labels(file) for name, file in self._found.items() if name.role == "label"]
        )
        first = 1 if every.min() == 1 else 0
        return ImageSet(
            images=torch.from_numpy(images),
            labels=torch.from_numpy(labels - first),
            classes=int(every.max()) + 1 - first,
            first_label=first,
        )


def _parse(path: Path) -> _Name | None:
    if not (match := _NAME.fullmatch(path.name.lower())):
        return None
    words = re.findall(r"[^\W_]+", match["stem"] + (match["tail"] or ""))
    split = next((word for word in reversed(words) if word in _TRAINING + _VALIDATION), "")
    family = "-".join(word for word in words if word != split)
    return _Name(family, split, match["role"])


def _search(folder: Path, depth: int) -> dict[_Name, Path]:
    """IDX files at the shallowest level that has any: torchvision keeps them in `MNIST/raw`."""
    found: dict[_Name, list[Path]] = {}
    for level in range(depth + 1):
        for file in sorted(folder.glob("*/" * level + "*")):
            if (name := _parse(file)) and file.is_file() and _is_marked(file):
                found.setdefault(name, []).append(file)
        if found:
            break
    for files in found.values():
        if len({file.parent for file in files}) > 1:
            raise _ambiguous(files)
    # An archive and its unpacked copy often lie together. Only the archive has a checksum.
    return {name: max(fs, key=lambda f: f.suffix.lower() == ".gz") for name, fs in found.items()}


def _is_marked(file: Path) -> bool:
    """Whether the name says IDX, or at least a split: a bare `labels` is often a text file."""
    return re.search("idx|byte|train|t10k|test|val", file.name.lower()) is not None


def _ambiguous(files: list[Path]) -> UsageError:
    listing = "".join(f"\n  {file}" for file in files)
    return UsageError(f"There are several data sets here. Name one of these files:{listing}")


def _images(path: Path) -> NDArray[np.uint8]:
    array = read_idx(path)
    if array.dtype == np.uint8:
        if array.ndim == 3:
            return array[:, None]
        if array.ndim == 4 and array.shape[3] in _CHANNELS:
            return np.ascontiguousarray(array.transpose(0, 3, 1, 2))
        if array.ndim == 4 and array.shape[1] in _CHANNELS:
            return array
    raise UsageError(
        f"{path} holds {_describe(array)}, not images. "
        "Write uint8 of shape (N, H, W), or (N, H, W, C) or (N, C, H, W) with 1, 3 or 4 channels."
    )


def _labels(path: Path) -> NDArray[np.int64]:
    array = read_idx(path)
    if array.size != len(array) or array.dtype.kind not in "iu":
        raise UsageError(
            f"{path} holds {_describe(array)}, not labels. Write one integer an image."
        )
    labels = array.reshape(-1).astype(np.int64)
    if (wrong := np.flatnonzero((labels < 0) | (labels >= _MAX_CLASSES))).size:
        offset = 4 + 4 * array.ndim + wrong[0] * array.itemsize
        raise UsageError(
            f"{path}, offset {offset}: the label {labels[wrong[0]]} is not a class. "
            f"Number the classes from 0 or 1, below {_MAX_CLASSES}."
        )
    return labels


def _describe(array: NDArray[Any]) -> str:
    return f"{array.dtype} of shape {array.shape}"

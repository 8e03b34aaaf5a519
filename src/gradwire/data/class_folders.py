"""A folder that has a folder of image files for each class."""

import os
from array import array
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

from gradwire.data import names
from gradwire.data.decoding import SUFFIXES, decode
from gradwire.data.images import Image, ImageSet
from gradwire.data.source import damaged, reading, refuse_stand_in
from gradwire.errors import UsageError

_PROBED = 64


class _FolderPixels:
    """Paths lie in one run of bytes: a list of strings would be copied into every loader."""

    def __init__(self, root: Path) -> None:
        self._root = root.absolute()
        self._paths, self._ends = bytearray(), array("q", [0])
        self.colour = False

    def add(self, relative: str) -> None:
        self._paths += os.fsencode(relative)
        self._ends.append(len(self._paths))

    def __len__(self) -> int:
        return len(self._ends) - 1

    def __getitem__(self, index: int) -> Image:
        relative = bytes(self._paths[self._ends[index] : self._ends[index + 1]])
        path = self._root / os.fsdecode(relative)
        with reading(path):
            data = path.read_bytes()
        refuse_stand_in(path, data)
        image = decode(data, path, partial(damaged, path))
        return image.repeat(3, 0) if self.colour and len(image) == 1 else image


def find(folder: Path, least: int = 2) -> names.Found[ImageSet] | None:
    """The splits under `folder`, or else its own classes if it has at least `least`."""
    holders = _with_images(folder)
    splits = {names.parse(path.name)[1]: path for path in holders}
    # Among many folders, one called "train" is a class.
    mostly = 2 * sum(bool(names.parse(path.name)[1]) for path in holders) >= len(holders)
    if mostly and any(_with_images(path) for split, path in splits.items() if split):
        # A test folder of loose images has no labels.
        labelled = {split: path for split, path in splits.items() if split and _with_images(path)}
        return names.Found({split: partial(_read, path) for split, path in labelled.items()})
    if len(holders) > 1 and all(names.parse(path.name)[1] for path in holders):
        raise UsageError(
            f"{holders[0]} holds loose images, which have no labels. "
            "Put each class's images in a folder of its own there."
        )
    if len(holders) == 1 and _with_images(holders[0]):
        return None
    return names.Found({"": partial(_read, folder)}) if len(holders) >= least else None


def _with_images(folder: Path) -> list[Path]:
    return [path for path in names.listing(folder) if path.is_dir() and any(_images_in(path))]


def _images_in(folder: Path, above: frozenset[Path] = frozenset()) -> Iterator[Path]:
    # A link may lead back to a folder above.
    if (real := folder.resolve()) in above:
        return
    for path in names.listing(folder):
        if path.suffix.lower() in SUFFIXES and not path.is_dir():
            yield path
        elif path.is_dir():
            yield from _images_in(path, above | {real})


def _read(folder: Path) -> ImageSet:
    classes = [path.name for path in _with_images(folder)]
    if all(name.isdecimal() for name in classes):
        classes.sort(key=int)
    pixels, counts = _FolderPixels(folder), []
    for name in classes:
        before = len(pixels)
        for path in _images_in(folder / name):
            pixels.add(str(path.relative_to(folder)))
        counts.append(len(pixels) - before)
    probed = np.unique(np.linspace(0, len(pixels) - 1, _PROBED, dtype=int))
    pixels.colour = any(len(pixels[index]) == 3 for index in probed.tolist())
    labels = np.arange(len(classes)).repeat(counts)
    return ImageSet(origin=str(folder), pixels=pixels, labels=labels, names=tuple(classes))

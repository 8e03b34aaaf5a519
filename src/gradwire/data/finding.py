"""Recognises a data set from its path: a file by its first bytes, a folder by what it holds."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

from gradwire.data import (
    cifar,
    class_folders,
    hdf5,
    idx_folder,
    images,
    names,
    npz,
    recordio,
    text_folder,
)
from gradwire.data.images import ImageSet
from gradwire.data.source import head, is_gzip, reading, refuse_stand_in
from gradwire.data.text import TextPairs
from gradwire.errors import UsageError, escaped

Found = names.Found[ImageSet | TextPairs]
Openers = dict[str, Callable[[], ImageSet]]

_FORMATS = (
    "Name IDX files, CIFAR's binary batches, RecordIO, HDF5, .npz, a folder of class folders, "
    "or parallel text. Text in one language, as for a language model, is not supported."
)
# torchvision keeps its files in `MNIST/raw`.
_DEPTH = 2


def _records(path: Path) -> Openers:
    return {"": partial(recordio.read, path)}


#: The formats that hold a whole set in one file: their first bytes, and their suffixes.
_SINGLE: dict[Callable[[Path], Openers], tuple[bytes, tuple[str, ...]]] = {
    _records: (recordio.MAGIC, (".rec",)),
    hdf5.find: (hdf5.MAGIC, (".h5", ".hdf5", ".hdf", ".he5")),
    npz.find: (npz.MAGIC, (".npz",)),
}


def find(
    path: str | os.PathLike[str], *, least_classes: int = 2, languages: str | None = None
) -> Found:
    """The splits at `path`, not yet opened. `languages`, such as "de-en", choose parallel text."""
    where = Path(os.path.expanduser(path))
    try:
        where.stat()
    except OSError as error:
        raise UsageError(f"Cannot open {escaped(where)}: {error.strerror}. {_FORMATS}") from error
    with reading(where):
        if pair := text_folder.parse_languages(languages):
            return _language_pair(where, pair)
        found = _in_folder(where, 2) if where.is_dir() else _in_file(where)
        # One folder of images is more often a stray than a class.
        if found is None and least_classes < 2 and where.is_dir():
            found = _in_folder(where, least_classes)
    if found is None:
        raise UsageError(f"{escaped(where)} holds no data set that gradwire knows. {_FORMATS}")
    return found


def _language_pair(path: Path, languages: tuple[str, str]) -> Found:
    named = None if path.is_dir() else path
    for _, files in _levels(path.parent, 0) if named else _levels(path, _DEPTH):
        if found := text_folder.find(files, named, languages):
            return found
    source, target = languages
    raise UsageError(
        f"{escaped(path)} has no parallel text in {source} and {target}, such as train.{source} "
        f"with train.{target}. Name the languages as the files' names do."
    )


def _levels(folder: Path, depth: int) -> Iterator[tuple[list[Path], list[Path]]]:
    """The folders at each depth from 0 on, and the files in them."""
    level = [folder]
    for _ in range(depth + 1):
        entries = [entry for each in level for entry in names.listing(each)]
        yield level, [entry for entry in entries if entry.is_file()]
        level = [entry for entry in entries if entry.is_dir()]


def _in_file(path: Path) -> Found | None:
    if not path.is_file():
        raise UsageError(f"{path} is a pipe or a device. Save the data in a file.")
    start, name = head(path, 262), names.plain(path)
    kinds = [kind for kind, (magic, _) in _SINGLE.items() if start.startswith(magic)]
    kinds += [kind for kind, (_, suffixes) in _SINGLE.items() if name.suffix in suffixes]
    if start[257:] == b"ustar" or (kinds and kinds[0] is not _records and is_gzip(path)):
        raise UsageError(f"{path} is an archive. Unpack it, and name what it holds.")
    if kinds:
        return names.Found(kinds[0](path))
    if name.suffix == ".bin":
        return names.Found({"": partial(cifar.read, path)})
    cifar.refuse_pickled(path)
    beside = [file for file in names.listing(path.parent) if file.is_file()]
    if idx_folder.is_idx(path):
        return idx_folder.find(beside, path)
    if name.suffix in (".idx", ".lst") and (packed := path.with_suffix(".rec")).is_file():
        return _in_file(packed)
    return text_folder.find(beside, path)


def _in_folder(folder: Path, least_classes: int) -> Found | None:
    """The set at the shallowest level that has one. Formats that stray files resemble go last."""
    for level, files in _levels(folder, _DEPTH):
        found = (
            idx_folder.find(files)
            or cifar.find(files)
            or _single_files(files, _records, folder)
            or _class_folders(level, least_classes)
            or _single_files(files, hdf5.find, folder)
            or _single_files(files, npz.find, folder)
            or text_folder.find(files)
        )
        if found is not None:
            return found
    return None


def _class_folders(level: Sequence[Path], least: int) -> Found | None:
    found = {folder: each for folder in level if (each := class_folders.find(folder, least))}
    if len(found) > 1:
        raise names.ambiguous(found)
    return next(iter(found.values()), None)


def _single_files(
    files: Sequence[Path], kind: Callable[[Path], Openers], root: Path
) -> Found | None:
    """Files of one format, such as `cifar_train.rec` with `cifar_val.rec`, perhaps in shards."""
    splits: dict[str, list[Path]] = {}
    for parent in dict.fromkeys(file.parent for file in files):
        mine = [
            f for f in files if f.parent == parent and names.plain(f).suffix in _SINGLE[kind][1]
        ]
        for file in names.without_copies(mine):
            split = names.parse(str(parent.relative_to(root) / names.plain(file).stem))[1]
            splits.setdefault(split, []).append(file)
    if not splits:
        return None
    if splits.keys() == {""} and len(splits[""]) == 1:
        return _in_file(splits[""][0])
    return names.Found({split: partial(_shards, found, kind) for split, found in splits.items()})


def _shards(files: list[Path], kind: Callable[[Path], Openers]) -> ImageSet:
    """Files are shards of one set if their names differ only by counting from 0 or 1."""
    files = sorted(files, key=lambda file: [int(n) for n in re.findall(r"\d+", str(file))])
    pieces = [re.split(r"(\d+)", str(file)) for file in files]
    varying = [column for column in zip(*pieces, strict=False) if len(set(column)) > 1]
    counts = [[int(n) for n in column if n.isdecimal()] for column in varying]
    if len(files) > 1 and counts not in ([[*range(at, at + len(files))]] for at in (0, 1)):
        raise names.ambiguous(files)
    for file in files:
        refuse_stand_in(file)
    sets = [next(iter(kind(file).values()))() for file in files]
    if len({each.names for each in sets}) > 1:
        raise UsageError(f"The shards beside {files[0]} name different classes. Use numbers.")
    return images.join(sets)

"""Opens the splits at a path together, so that a label and a pixel mean the same in each."""

import os
from collections.abc import Sequence

from gradwire.data import arrays, labels, names
from gradwire.data.finding import find
from gradwire.data.images import ImageSet
from gradwire.data.text import TextSet
from gradwire.errors import UsageError

AnySet = ImageSet | TextSet
Location = str | os.PathLike[str]


def open_dataset(path: Location, *, languages: str | None = None) -> AnySet:
    """Open the map-style data set at `path`, whose format is recognised from its files.

    Images come as `(uint8 CHW tensor, label)` and parallel text as two strings. Classes count
    from 0. A folder gives its training set, and a file the set that it belongs to.
    `languages`, such as "de-en", choose the source and the target in a folder of several.
    """
    found = find(path, least_classes=1, languages=languages)
    chosen = [found.first(names.TRAINING), found.first(names.VALIDATION)]
    splits = [split for split in dict.fromkeys([*chosen, found.named]) if split is not None]
    opened = align([found.openers[split]() for split in splits])
    return opened[0 if found.named is None else splits.index(found.named)]


def open_splits(
    path: Location, *, validation: bool = True, languages: str | None = None
) -> list[AnySet]:
    """The training set at `path`, and any validation set there if that is wanted."""
    found = find(path, languages=languages)
    if (training := found.first(names.TRAINING)) is None:
        # A file that the user names is meant, whatever it is called.
        lone = next(iter(found.openers)) if len(found.openers) == 1 else found.named
        if lone is not None and os.path.isfile(os.path.expanduser(path)):
            return [found.openers[lone]()]
        raise UsageError(
            f"{path} has a test set but no training set. Add one, named `train`; or, to train on "
            "a test set, name its file."
        )
    other = found.first(names.VALIDATION if validation else ())
    return [found.openers[split]() for split in (training, other) if split is not None]


def open_validation(path: Location, *, languages: str | None = None) -> AnySet:
    """The validation set at `path`, or its only set."""
    found = find(path, least_classes=1, languages=languages)
    split = found.first(names.VALIDATION + names.TRAINING) if found.named is None else found.named
    assert split is not None
    return found.openers[split]()


def align(sets: Sequence[AnySet]) -> Sequence[AnySet]:
    """Number the labels of newly opened splits, and make them agree with the first."""
    pictures = [each for each in sets if isinstance(each, ImageSet)]
    if not pictures:
        return sets
    if len(pictures) < len(sets):
        raise UsageError(
            f"Of {sets[0].origin} and {sets[1].origin}, one holds images and the other text. "
            "Name two sets of one kind."
        )
    arrays.share_span(pictures)
    return labels.number(pictures)

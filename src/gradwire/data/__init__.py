"""Data sets, recognised from their path. Each format has a file of its own."""

import os
from pathlib import Path

from gradwire.data import idx_folder
from gradwire.data.images import ImageSet, Splits
from gradwire.errors import UsageError

__all__ = ["open_dataset"]

SAMPLE = Path(__file__).parent / "fashion_mnist_sample"


def open_dataset(path: str | os.PathLike[str]) -> ImageSet:
    """Open a map-style data set of `(uint8 CHW tensor, label)` pairs, with labels from 0.

    `path` is a folder of IDX files, which gives its training set, or one IDX file, which gives
    the set that the file belongs to.
    """
    return idx_folder.open_set(_existing(path))


def open_splits(path: str | os.PathLike[str]) -> Splits:
    """Open the training set at `path`, and the validation set that lies with it, if any."""
    return idx_folder.open_splits(_existing(path))


def _existing(path: str | os.PathLike[str]) -> Path:
    found = Path(os.path.expanduser(path))
    try:
        found.stat()
    except OSError as error:
        raise UsageError(
            f"Cannot open {found}: {error.strerror}. Name a folder of IDX files."
        ) from error
    return found

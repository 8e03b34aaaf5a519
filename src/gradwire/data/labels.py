"""From the labels in files to classes that count from 0, the same in every split."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gradwire.data.images import ImageSet
from gradwire.errors import UsageError

# A higher label is believed only of a set that has as many images.
_MAX_CLASSES = 1 << 16


def from_array(
    array: NDArray[Any], origin: object, place: Callable[[int], str] | None = None
) -> tuple[NDArray[Any], tuple[str, ...] | None]:
    """The labels in a stored array, and the classes' names if it holds text."""
    if array.ndim == 2 and 1 in array.shape:
        array = array.reshape(-1)
    if array.ndim == 1 and array.dtype.kind in "SU":
        texts = np.char.decode(array, errors="replace") if array.dtype.kind == "S" else array
        names, numbers = np.unique(texts, return_inverse=True)
        return numbers, tuple(names.tolist())
    if array.ndim not in (1, 2) or array.dtype.kind not in "biuf":
        raise UsageError(
            f"{origin} holds {array.dtype} of shape {array.shape}, not labels. "
            "Write one integer an image."
        )
    if array.ndim == 2:
        return array.astype(np.float32), None
    return require_classes(array, place or (lambda at: f"{origin}, label number {at}")), None


def require_classes(labels: NDArray[Any], place: Callable[[int], str]) -> NDArray[np.int64]:
    """`labels` as integers, or an error that says where one is no class."""
    if (wrong := np.flatnonzero(~_are_classes(labels))).size:
        raise UsageError(
            f"{place(int(wrong[0]))}: the label {labels[wrong[0]].item():g} is not a class. "
            "Number the classes with whole numbers from 0 or 1."
        )
    return labels.astype(np.int64)


def are_tags(labels: NDArray[Any]) -> bool:
    """Whether each row says, with 0 or 1 for every class, which ones an image has."""
    return labels.ndim == 2 and bool(((labels == 0) | (labels == 1)).all())


def number(sets: Sequence[ImageSet]) -> list[ImageSet]:
    """Number the classes of some splits together: a small one may lack a class.

    Labels that are not classes, such as fractions or several for an image, stay as they are.
    """
    if all(each.names is not None for each in sets):
        return [_rename(each, sets[0]) for each in sets]
    sets = [_without_names(each) for each in sets]
    if all(are_tags(each.labels) and (each.labels.sum(1) == 1).all() for each in sets):
        width = max(each.labels.shape[1] for each in sets)
        return [replace(each, labels=each.labels.argmax(1), classes=width) for each in sets]
    if not all(each.labels.ndim == 1 and _are_classes(each.labels).all() for each in sets):
        return sets
    present = np.unique(np.concatenate([each.labels for each in sets]))
    first = int(present[0] == 1 and present[-1] == len(present) > 1)
    classes = int(present[-1]) + 1 - first
    return [
        replace(
            each, labels=each.labels.astype(np.int64) - first, classes=classes, first_label=first
        )
        for each in sets
    ]


def _are_classes(labels: NDArray[Any]) -> NDArray[np.bool_]:
    values = labels.astype(np.float64)
    whole: NDArray[np.bool_] = values == values.round()
    return whole & (values >= 0) & (values <= max(_MAX_CLASSES, len(values)))


def _rename(images: ImageSet, training: ImageSet) -> ImageSet:
    assert images.names is not None and training.names is not None
    numbers = {name: number for number, name in enumerate(training.names)}
    if unknown := [name for name in images.names if name not in numbers]:
        raise UsageError(
            f"{images.origin} has the class {unknown[0]!r}, but {training.origin} does not. "
            "Give both the same classes."
        )
    table = np.array([numbers[name] for name in images.names])
    return replace(images, labels=table[images.labels], classes=len(numbers), names=training.names)


def _without_names(images: ImageSet) -> ImageSet:
    """A set with named classes, beside one with numbers. Names count in order, as im2rec's do."""
    if images.names is not None and all(name.isdecimal() for name in images.names):
        table = np.array([float(name) for name in images.names])
        return replace(images, labels=table[images.labels], names=None)
    return replace(images, names=None)

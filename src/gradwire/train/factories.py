"""The user's own models and data, named as `pkg.module:factory` or `file.py:factory`."""

import inspect
import os
import sys
import sysconfig
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import reduce
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import PIL.Image
import torch
from numpy.typing import NDArray
from torch.utils.data import IterableDataset, TensorDataset

import gradwire
from gradwire.data import decoding, labels, names
from gradwire.data.images import ImageSet
from gradwire.data.text import TextSet
from gradwire.errors import GradwireError, UsageError
from gradwire.train.task import SUPPORTED

#: The names under which a model's factory may ask for each fact.
_ALIASES = {
    "classes": ("num_classes", "n_classes"),
    "shape": ("input_shape",),
    "channels": ("in_channels", "in_chans"),
}


@contextmanager
def users_code(what: str) -> Iterator[None]:
    """Report an error in one message, with the place in the user's own files."""
    try:
        yield
    except GradwireError:
        raise
    except Exception as error:
        libraries = (*sysconfig.get_paths().values(), os.path.dirname(gradwire.__file__), "<")
        frames = traceback.extract_tb(error.__traceback__)
        own = [frame for frame in frames if not frame.filename.startswith(libraries)]
        where = f" ({own[-1].filename}, line {own[-1].lineno})" if own else ""
        raise UsageError(f"{what}: {type(error).__name__}: {error}{where}") from error


def call(flag: str, name: str, facts: Mapping[str, Any]) -> Any:
    """Call a factory with those of `facts` that it has parameters for."""
    factory = _find(flag, name)
    known = {alias: facts[fact] for fact in facts for alias in (fact, *_ALIASES.get(fact, ()))}
    try:
        parameters = list(inspect.signature(factory).parameters.values())
    except ValueError:
        parameters = []
    named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    if unknown := [p.name for p in named if p.default is p.empty and p.name not in known]:
        offer = f"It may take any of: {', '.join(facts)}." if facts else "It must need none."
        raise UsageError(f"{flag} {name} needs the argument {unknown[0]!r}. {offer}")
    arguments = {p.name: known[p.name] for p in named if p.name in known}
    # Libraries of models take the number of classes through **kwargs.
    if "classes" in facts and not arguments and any(p.kind is p.VAR_KEYWORD for p in parameters):
        arguments = {"num_classes": facts["classes"]}
    with users_code(f"{flag} {name} failed"):
        return factory(**arguments)


def _find(flag: str, name: str) -> Any:
    module, _, attribute = name.rpartition(":")
    folder = Path.cwd()
    if module.endswith(".py") and Path(module).is_file():
        folder, module = Path(module).absolute().parent, Path(module).stem
    # Last, so that the user's files shadow nothing that is installed.
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
    with users_code(f"{flag} {name} cannot be imported from {folder} or the installed packages"):
        found = import_module(module)
    try:
        factory = reduce(getattr, attribute.split("."), found)
    except AttributeError as error:
        origin = getattr(found, "__file__", None) or module
        raise UsageError(f"{flag} {name}: {origin} has no {attribute!r}.") from error
    if not callable(factory):
        raise UsageError(
            f"{flag} {name} is a {type(factory).__name__}. Name a function or a class."
        )
    return factory


class _Pairs:
    """The user's data set, with its errors explained."""

    def __init__(self, dataset: Any, origin: str) -> None:
        self._dataset, self.origin = dataset, origin

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitem__(self, index: int) -> tuple[Any, Any]:
        with users_code(f"{self.origin} failed at sample {index}"):
            sample = self._dataset[index]
        if isinstance(sample, Mapping):
            sample = tuple(sample.values())
        if not isinstance(sample, tuple | list) or len(sample) != 2:
            raise UsageError(
                f"Sample {index} of {self.origin} is not a pair. "
                f"Yield (input, label), or two sentences.\n{SUPPORTED}"
            )
        return sample[0], sample[1]


class _Text(_Pairs, TextSet):
    """The user's pairs of sentences."""


class _Inputs:
    """The inputs of the user's data set. Only uint8 arrays and PIL images count as images."""

    def __init__(self, pairs: _Pairs) -> None:
        self._pairs = pairs

    def __len__(self) -> int:
        return len(self._pairs)

    def __getitem__(self, index: int) -> NDArray[Any]:
        value = self._pairs[index][0]
        if isinstance(value, PIL.Image.Image):
            return decoding.pixels_of(value)
        array = _numbers(value, f"The input of sample {index} of {self._pairs.origin}")
        if array.dtype != np.uint8:
            return array.astype(np.float32 if array.dtype.kind in "fb" else np.int64, copy=False)
        if array.ndim == 3 and array.shape[0] not in (1, 3, 4):
            array = array.transpose(2, 0, 1)
        if array.ndim == 2 or (array.ndim == 3 and len(array) in (1, 3, 4)):
            return array.reshape(-1, *array.shape[-2:])[:3]
        return array.astype(np.float32)


def load_data(flag: str, name: str) -> list[ImageSet | TextSet]:
    """The training set that a factory returns, and the validation set if it gives one."""
    made = call(flag, name, {})
    if isinstance(made, Mapping) and all(isinstance(key, str) for key in made):
        splits = {names.parse(key)[1]: value for key, value in made.items()}
        kinds = (names.TRAINING, names.VALIDATION)
        made = tuple(next((splits[s] for s in kind if s in splits), None) for kind in kinds)
    sets = list(made) if _is_two_sets(made) else [made]
    if sets[-1] is None and len(sets) == 2:
        del sets[-1]
    return [_adopt(each, f"{flag} {name}") for each in sets]


def _is_two_sets(made: Any) -> bool:
    # A list of two samples holds tuples, where a data set does not.
    return isinstance(made, tuple | list) and len(made) == 2 and not isinstance(made[0], tuple)


def _adopt(dataset: Any, origin: str) -> ImageSet | TextSet:
    """The user's data set as one of gradwire's own."""
    if isinstance(dataset, ImageSet | TextSet):
        return dataset
    indexed = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
    if not indexed or isinstance(dataset, IterableDataset | str) or not len(dataset):
        raise UsageError(
            f"{origin} gave {'an empty ' if indexed and not len(dataset) else ''}"
            f"{type(dataset).__name__}. Return a data set that has a length and an index, or a "
            "pair of them for training and validation."
        )
    pairs = _Pairs(dataset, origin)
    if all(isinstance(side, str) for side in pairs[0]):
        return _Text(dataset, origin)
    found, classes = labels.from_array(_labels(dataset, pairs), origin)
    return ImageSet(origin=origin, pixels=_Inputs(pairs), labels=found, names=classes)


def _labels(dataset: Any, pairs: _Pairs) -> NDArray[Any]:
    what = f"The labels of {pairs.origin}"
    if type(dataset) is TensorDataset:
        return _numbers(dataset.tensors[1], what)
    # torchvision's sets list their labels, which spares decoding every image.
    listed = getattr(dataset, "targets", None)
    if (
        hasattr(dataset, "target_transform")
        and dataset.target_transform is None
        and listed is not None
    ):
        found = _numbers(listed, what)
        probes = np.linspace(0, len(pairs) - 1, 16, dtype=int).tolist()
        if len(found) == len(pairs) and all(np.array_equal(found[i], pairs[i][1]) for i in probes):
            return found
    each = (pairs[index][1] for index in range(len(pairs)))
    values = [label.tolist() if hasattr(label, "tolist") else label for label in each]
    return np.array(values) if isinstance(values[0], str) else _numbers(values, what)


def _numbers(value: Any, what: str) -> NDArray[Any]:
    if isinstance(value, torch.Tensor):
        value = value.detach().cpu()
        value = (value.float() if value.is_floating_point() else value).numpy()
    with users_code(f"{what} cannot be made an array"):
        array = np.asarray(value)
    if array.dtype.kind not in "biuf":
        raise UsageError(f"{what} must be numbers, not {type(value).__name__}.")
    return array

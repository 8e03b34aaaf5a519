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

import gradwire
from gradwire.errors import GradwireError, UsageError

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

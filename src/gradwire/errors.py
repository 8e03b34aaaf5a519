"""The errors that gradwire raises on purpose. Each message names the cause and the fix."""

import re
from contextlib import suppress
from importlib import import_module
from importlib.util import find_spec
from typing import Any

# Control characters, marks that reorder or break a line, and bytes of a name that are not text.
_CONTROLS = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


class GradwireError(RuntimeError):
    """Something that the user can put right. The command line prints it without a traceback."""


class UsageError(GradwireError, ValueError):
    """An argument, a file or a model that gradwire cannot work with."""

    def __str__(self) -> str:
        # The message quotes paths and contents, which a terminal must not obey.
        return escaped_lines(super().__str__())


class PeerError(GradwireError):
    """Another rank died, stalled or fell out of step."""


def escaped(name: object) -> str:
    """A path or other text of the user's on one line, with control characters as escapes."""
    return _CONTROLS.sub(lambda control: ascii(control[0])[1:-1], str(name))


def escaped_lines(text: str) -> str:
    """As `escaped`, but line breaks stay."""
    return "\n".join(map(escaped, text.split("\n")))


def advice(extra: str, purpose: str) -> str:
    """How to install an extra, with gradwire's folder at hand or without it."""
    from importlib.metadata import PackageNotFoundError, requires

    text = f"{purpose} needs an extra. In gradwire's folder, run: pip install '.[{extra}]'"
    with suppress(PackageNotFoundError):
        lines = [line.replace('"', "'").partition(";") for line in requires("gradwire") or ()]
        if names := [f"'{name}'" for name, _, marker in lines if f"extra == '{extra}'" in marker]:
            text += f"\nAnywhere else, run: pip install {' '.join(names)}"
    return text


def check_extra(package: str, extra: str, purpose: str) -> None:
    """Raise unless a package of an extra is installed, without the time that importing takes."""
    if find_spec(package) is None:
        raise UsageError(advice(extra, purpose))


def need(module: str, extra: str, purpose: str) -> Any:
    """Import a module that one of gradwire's extras installs."""
    try:
        return import_module(module)
    except ImportError as error:
        raise UsageError(advice(extra, purpose)) from error

"""The errors that gradwire raises on purpose. Each message names the cause and the fix."""

from importlib import import_module
from typing import Any


class GradwireError(RuntimeError):
    """Something that the user can put right. The command line prints it without a traceback."""


class UsageError(GradwireError, ValueError):
    """An argument, a file or a model that gradwire cannot work with."""


class PeerError(GradwireError):
    """Another rank died, stalled or fell out of step."""


def need(module: str, extra: str, purpose: str) -> Any:
    """Import a module that one of gradwire's extras installs."""
    try:
        return import_module(module)
    except ImportError as error:
        raise UsageError(
            f"{purpose} needs an extra. In gradwire's folder, run: pip install '.[{extra}]'"
        ) from error

"""The versioned JSON files in which every kind of row keeps its results."""

import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from gradwire.errors import UsageError
from gradwire.files import writing

_T = TypeVar("_T")
ADVICE = " Choose another path."


def save(path: Path, document: Mapping[str, Any]) -> None:
    with writing(path, ADVICE, UsageError):
        path.write_text(json.dumps(document, indent=1, default=str) + "\n")


def load(path: Path, version: int, key: str, parse: Callable[[Any], _T], command: str) -> list[_T]:
    """The rows under `key`, in a file that `command` wrote."""
    try:
        document = json.loads(path.read_text())
        if (found := document["version"]) == version:
            return list(map(parse, document[key]))
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    except (ValueError, KeyError, TypeError):
        raise UsageError(
            f"{path} does not hold these benchmark results. Give a file from {command} --json."
        ) from None
    raise UsageError(
        f"{path} has format version {found}, and this gradwire reads version {version}. "
        "Read it with the gradwire that wrote it, or run the rows again."
    )

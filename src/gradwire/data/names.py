"""What the names of files, folders and arrays say: which data set, and which split of it."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

from gradwire.data.source import reading
from gradwire.errors import UsageError, escaped

TRAINING = ("train", "training", "trn", "")
#: In order of preference: given the choice, a test set stays unseen.
VALIDATION = ("val", "valid", "validation", "dev", "eval", "t10k", "test", "testing", "tst")
_SPLIT = re.compile(rf"(?:news)?({'|'.join(filter(None, TRAINING + VALIDATION))})(?:set)?\d*")

Set_co = TypeVar("Set_co", covariant=True)


@dataclass(frozen=True)
class Found(Generic[Set_co]):
    """How to open each split at a path. `named` is the split of a file that the user named."""

    openers: Mapping[str, Callable[[], Set_co]]
    named: str | None = None

    def first(self, splits: Iterable[str]) -> str | None:
        return next((split for split in splits if split in self.openers), None)


def words(name: str) -> list[str]:
    return re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())


def parse(name: str) -> tuple[list[str], str]:
    """The words of `name` other than its split, and that split, which may be ""."""
    found = words(name)
    for at in reversed(range(len(found))):
        if match := _SPLIT.fullmatch(found[at]):
            return found[:at] + found[at + 1 :], match[1]
    return found, ""


def plain(path: Path) -> Path:
    """The name of a file, in lower case and without `.gz`."""
    return Path(path.name.lower().removesuffix(".gz"))


def listing(folder: Path) -> list[Path]:
    """What a folder holds, less what is hidden or left by an archiver."""
    with reading(folder):
        return sorted(p for p in folder.iterdir() if not p.name.startswith((".", "__", "@")))


def without_copies(files: Iterable[Path]) -> list[Path]:
    """An archive and its unpacked copy often lie together. The copy is quicker to read."""
    chosen = {f.parent / plain(f): f for f in sorted(files, key=lambda f: -len(f.name))}
    return sorted(chosen.values())


def ambiguous(paths: Iterable[Path]) -> UsageError:
    choices = "".join(f"\n  {escaped(path)}" for path in paths)
    return UsageError(f"There are several data sets here. Name one of these:{choices}")

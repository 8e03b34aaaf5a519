"""A data set of parallel text: which files belong together, and which side is the source."""

import re
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from gradwire.data import names, text
from gradwire.errors import UsageError

# Suffixes that are as short as a language's code, and are not one.
_OTHERS = (
    *("bak", "bin", "bmp", "bz2", "cfg", "csv", "doc", "gif", "h5", "idx", "ini", "jpg", "js"),
    *("log", "lst", "md", "npy", "npz", "old", "out", "pdf", "pkl", "png", "pth", "py", "rec"),
    *("rst", "sh", "swp", "tar", "tgz", "tif", "tmp", "tsv", "txt", "xml", "xz", "yml", "zip"),
)
_ROLES = text.SOURCE_WORDS + text.TARGET_WORDS

Opener = Callable[[], text.TextPairs]
#: A source and a target, if the user has chosen them.
Languages = tuple[str, str] | None


class _TextName(NamedTuple):
    stem: str
    split: str
    #: A language, a word such as "source", or "" for a file with both sides.
    side: str


def parse_languages(languages: str | None) -> Languages:
    """The source and the target in a text such as `de-en`."""
    if languages is None:
        return None
    pair = names.words(languages.lower())
    if len(pair) != 2 or pair[0] == pair[1]:
        raise UsageError(
            f"{languages!r} is no pair of languages. Give the source and the target, as in de-en."
        )
    return pair[0], pair[1]


def find(
    files: Sequence[Path], named: Path | None = None, languages: Languages = None
) -> names.Found[text.TextPairs] | None:
    """The set among `files`. A `named` file gives its own set, with that file as the source.

    `languages` choose a source and a target among the files, whichever is named.
    """
    given = _parse(named) if named else None
    if named is not None and given is None:
        return None
    groups: dict[tuple[Path, str, str], dict[str, Path]] = {}
    for file in names.without_copies(files) + ([named] if named else []):
        if (name := _parse(file)) and (not languages or name.side in languages):
            groups.setdefault((file.parent, name.stem, name.split), {})[name.side] = file
    if named is not None and given is not None:
        sides = groups.get((named.parent, given.stem, given.split), {})
        if (given.side or languages) and len(sides.keys() - {""}) < 2:
            return None
        source = languages[0] if languages else given.side
        return names.Found({"": _opener(given.stem, sides, source)}, "")

    splits: dict[str, list[tuple[str, dict[str, Path]]]] = {}
    for (_, stem, split), sides in groups.items():
        tabbed = "" in sides and (split or names.plain(sides[""]).suffix == ".tsv")
        if "vocab" not in stem and (tabbed or len(sides.keys() - {""}) > 1):
            splits.setdefault(split, []).append((stem, sides))
    if not splits:
        return None
    for split, found in splits.items() if languages else ():
        # A folder may hold each direction by itself, as train.de-en.* and train.en-de.*.
        splits[split] = [s for s in found if tuple(_direction(*s)) == languages] or found
    training = next((splits[split] for split in names.TRAINING if split in splits), [])
    if len(training) > 1:
        error = names.ambiguous(min(sides.values()) for _, sides in training)
        pairs = dict.fromkeys("-".join(_direction(*each)[:2]) for each in training)
        if len(pairs) > 1 and all(pairs):
            raise UsageError(f"{error}\nOr add --languages with one of: {', '.join(pairs)}")
        raise error
    # The training set decides the direction for all splits.
    first = (languages or (_direction(*training[0]) if training else [None]))[0]
    return names.Found({split: _opener(*found[0], first) for split, found in splits.items()})


def _parse(path: Path) -> _TextName | None:
    name = names.plain(path)
    both = name.suffix in (".tsv", ".txt")
    words, split = names.parse(name.stem if both else name.name)
    side = next((word for word in words if word in _ROLES), "")
    if not side and words and name.suffix != ".tsv":
        last = (Path(name.stem) if both else name).suffix[1:] or (words[-1] if split else "")
        side = last if re.fullmatch("[a-z]{2,3}", last) and last not in _OTHERS else ""
        side = side if side == words[-1] else ""
    if not side:
        return _TextName("-".join(words), split, "") if both else None
    if not both and name.suffix[1:] in _OTHERS:
        return None
    del words[len(words) - 1 - words[::-1].index(side)]
    return _TextName("-".join(words), split, side)


def _direction(stem: str, sides: dict[str, Path]) -> list[str]:
    """Source first: by its name, by the order in a stem such as `de-en`, or alphabetically."""
    order = [*text.SOURCE_WORDS, *stem.split("-"), *sorted(sides.keys() - {*text.TARGET_WORDS})]
    both = sorted(sides.keys() - {""}, key=lambda s: order.index(s) if s in order else len(order))
    return both if len(both) > 1 else [""]


def _opener(stem: str, sides: dict[str, Path], source: str | None) -> Opener:
    def refuse() -> text.TextPairs:
        listed = ", ".join(str(path) for path in sides.values())
        raise UsageError(
            f"{listed} are over two languages. Choose the source and the target, as in: "
            f"--languages {order[0]}-{order[1]}"
        )

    order = _direction(stem, sides)
    if order == [""] or (source == "" and "" in sides):
        return partial(text.read_tabbed, sides[""])
    if len(order) > 2:
        return refuse
    if source == order[1] and source not in text.TARGET_WORDS:
        order.reverse()
    return partial(text.read_two, *(sides[side] for side in order))

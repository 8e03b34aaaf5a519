"""`gradwire bench --from`, for each kind of row that can be read back."""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from gradwire.errors import UsageError

_T = TypeVar("_T")


def show(
    args: argparse.Namespace,
    load: Callable[[Path], list[_T]],
    describe: Callable[[_T], str],
    save: Callable[[Path, list[_T]], None],
    *,
    asks_for_more: bool,
) -> list[_T]:
    """Print the saved results, and merge them into `--json`."""
    if asks_for_more:
        raise UsageError("--from runs nothing, so it takes only --plot and --json. Drop the rest.")
    done = [result for path in args.saved for result in load(path)]
    print("\n\n".join(map(describe, done)))
    if args.json:
        save(args.json, done)
    return done

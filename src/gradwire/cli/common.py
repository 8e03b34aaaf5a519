"""What several subcommands share: the form of their help, and flags that set a config's fields."""

import argparse
import os
import re
import sys
import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gradwire.train.config import CHOICES, CLASSIFIERS, TRANSLATORS, flag

if TYPE_CHECKING:
    Subparsers = argparse._SubParsersAction[argparse.ArgumentParser]
else:
    Subparsers = Any

_WIDTH = 79
#: For `run` and `train`: each flag's name, type and help.
LOCAL_FLAGS = (
    ("local_steps", int, "hosts train apart, and average every N steps; the result is not DDP's"),
    ("outer_lr", float, "with --local-steps: the rate at which that average is applied"),
    ("outer_momentum", float, "with --local-steps: its momentum (default: grows with the run)"),
)


def help_text(about: str, examples: Sequence[tuple[str, str]], note: str = "") -> dict[str, Any]:
    """A parser's options for help that ends in `examples`, each a purpose and its command."""
    lines = [f"  # {purpose}\n  {command}" for purpose, command in examples]
    parts = ["examples:\n" + "\n".join(lines), textwrap.fill(note, _WIDTH)]
    return {
        "description": textwrap.fill(about, _WIDTH),
        "epilog": "\n\n".join(filter(None, parts)),
        "formatter_class": argparse.RawDescriptionHelpFormatter,
    }


class Fields:
    """A subcommand whose flags are the fields of a config, with these `defaults`."""

    def __init__(
        self, subparsers: Subparsers, name: str, defaults: Mapping[str, Any], **options: Any
    ) -> None:
        self.parser = subparsers.add_parser(
            name,
            # An abbreviation that works today would break when a later flag shares its start.
            allow_abbrev=False,
            # A resumed run must tell the flags that were given from those that were not.
            argument_default=argparse.SUPPRESS,
            **options,
        )
        self._defaults = defaults

    def group(self, title: str) -> None:
        self._group = self.parser.add_argument_group(title)

    def add(self, name: str, text: str, *aliases: str, **options: Any) -> None:
        default = self._defaults[name]
        if (choices := CHOICES.get(name.removeprefix("direct_"))) is not None:
            options |= {"choices": choices, "type": str.lower}
        elif default is False:
            options["action"] = "store_true"
        elif options.get("type") in (int, float):
            options.setdefault("metavar", "N" if options["type"] is int else "X")
        shown = "" if default is None or default is False else f" (default: {default})"
        self._group.add_argument(flag(name), *aliases, help=text + shown, **options)


def worker_command(args: argparse.Namespace) -> list[str]:
    # -P keeps the user's files in the current folder from shadowing the workers' imports.
    return [sys.executable, "-P", "-m", "gradwire", *args.argv]


def model_name(text: str) -> str:
    """ResNet-34 is resnet34."""
    name = re.sub("[-_ ]", "", text.lower())
    return name if name in CLASSIFIERS + TRANSLATORS else text


def location(text: str) -> str:
    # An unset shell variable gives an empty string, which Path would take as the current folder.
    if not text:
        raise argparse.ArgumentTypeError("the path is empty")
    return os.path.expanduser(text)


def folder(text: str) -> Path:
    return Path(location(text))

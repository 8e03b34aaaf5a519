"""The `gradwire` command: argument parsing and printing only.

Each subcommand is a module with `add_parser(subparsers)`, which sets `run(args) -> int` as a
default. They import torch inside `run`, so that `--help` answers at once.
"""

import argparse
import sys
from collections.abc import Sequence
from importlib.metadata import PackageNotFoundError, version

from gradwire.cli import bench, train
from gradwire.launch import exit_status

_SUBCOMMANDS = (train, bench)


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line and return its exit status."""
    parser = argparse.ArgumentParser(
        prog="gradwire", description="Data-parallel PyTorch training for ordinary networks."
    )
    parser.add_argument("--version", action="version", version=f"gradwire {_version()}")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for subcommand in _SUBCOMMANDS:
        subcommand.add_parser(subparsers)
    words = list(sys.argv[1:] if argv is None else argv)
    args = parser.parse_args(words or ["--help"])
    # A subcommand that starts workers gives them the same command line.
    args.argv = words
    return exit_status(lambda: args.run(args))


def _version() -> str:
    try:
        return version("gradwire")
    except PackageNotFoundError:
        return "(not installed)"

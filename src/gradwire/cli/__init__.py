"""The `gradwire` command: argument parsing and printing only.

Each subcommand is a module with `add_parser(subparsers)`, which sets `run(args) -> int` as a
default. They import torch inside `run`, so that `--help` answers at once.
"""

import argparse
import sys
from collections.abc import Sequence

from gradwire.bench.results import own_version
from gradwire.cli import bench, check, doctor, intrinsic_dim, predict, run, train
from gradwire.cli.common import help_text
from gradwire.launch import exit_status

_SUBCOMMANDS = (run, check, train, doctor, predict, bench, intrinsic_dim)
_ABOUT = (
    "Data-parallel PyTorch training for ordinary networks. It runs DDP scripts unedited. In a new "
    "script, write: optimizer = gradwire.DistributedOptimizer(optimizer, model)"
)
_EXAMPLES = (
    ("Speed up my DDP script", "torchrun --nproc-per-node 2 -m gradwire run train.py"),
    ("Is my cluster sound? Start this as you start training", "gradwire check"),
    ("See it work, on two workers and with no download", "gradwire train"),
    ("My run does not learn", "gradwire doctor train.log"),
    ("Would more workers be faster?", "gradwire predict --model resnet50 --rate 1gbit"),
)


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line and return its exit status."""
    words = list(sys.argv[1:] if argv is None else argv)
    # `torch.distributed.launch` and DeepSpeed put this before all else, for the script.
    for_script = words[1:2] == ["run"] and words[0].startswith(("--local-rank=", "--local_rank="))
    args = _parser().parse_args(words[for_script:] or ["--help"])
    if for_script:
        args.local_rank = words[:1]
    # A subcommand that starts workers gives them the same command line.
    args.argv = words
    return exit_status(lambda: args.run(args))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="gradwire", **help_text(_ABOUT, _EXAMPLES, "Each command has its own --help.")
    )
    parser.add_argument("--version", action=_Version, nargs=0, help="show the version and exit")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for subcommand in _SUBCOMMANDS:
        subcommand.add_parser(subparsers)
    return parser


class _Version(argparse.Action):
    """Looks the version up only when it is asked for, since that takes a while."""

    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        print(f"gradwire {own_version() or '(not installed)'}")
        parser.exit()

"""`gradwire check`."""

import argparse
import math

from gradwire.cli.common import Subparsers, help_text, worker_command
from gradwire.errors import UsageError
from gradwire.train.config import CHOICES

_MOST_SECONDS = 300.0
_ABOUT = (
    "Test a cluster in about a minute. It lists the hosts, measures their links, and trains a "
    "small model by DDP and by gradwire to compare weights and times. Start it as you start "
    "training. With no launcher, it tests this machine."
)
_EXAMPLES = (
    ("This machine: one worker for each GPU, and at least two", "gradwire check"),
    (
        "Two hosts: run this on each, with its own --node-rank",
        "torchrun --nnodes 2 --node-rank 0 --master-addr HOST -m gradwire check",
    ),
    ("Under Slurm, for a program to read", "srun -N 2 gradwire check --json"),
)


def add_parser(subparsers: Subparsers) -> None:
    parser = subparsers.add_parser(
        "check",
        help="test this cluster's links and devices, and gradwire against DDP",
        allow_abbrev=False,
        **help_text(_ABOUT, _EXAMPLES, "The exit status is 0 if all is well, and 1 if not."),
    )
    parser.set_defaults(run=run)
    add = parser.add_argument
    devices = CHOICES["device"]
    add("--device", choices=devices, type=str.lower, default="auto", help="auto takes any GPU")
    add("--seconds", type=float, default=20.0, metavar="S", help="for timing the training (20)")
    add("--timeout", type=float, default=20.0, metavar="S", help="for all ranks to arrive (20)")
    add("--json", action="store_true", help="print JSON")


def run(args: argparse.Namespace) -> int:
    if not 0 < args.seconds <= _MOST_SECONDS:
        raise UsageError(
            f"--seconds is {args.seconds:g}. Give above 0, and {_MOST_SECONDS:g} at most."
        )
    if not 0 < args.timeout < math.inf:
        raise UsageError(f"--timeout is {args.timeout:g}. Give a finite number above 0.")
    from gradwire.check.run import CheckOptions, start

    request = CheckOptions(
        device=args.device, seconds=args.seconds, timeout=args.timeout, json=args.json
    )
    start(request, worker_command(args))
    return 0

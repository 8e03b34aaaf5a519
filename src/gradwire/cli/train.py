"""`gradwire train`."""

import argparse
import os
import sys
from dataclasses import fields
from pathlib import Path
from typing import Any

from gradwire.choices import KVSTORES
from gradwire.train.config import DEVICES, Config


def add_parser(subparsers: "argparse._SubParsersAction[Any]") -> None:
    parser = subparsers.add_parser(
        "train",
        help="train an image classifier on several workers",
        description="Train an image classifier. With no flags: LeNet, on two workers, on the "
        "sample of Fashion-MNIST that ships with gradwire. Under torchrun, mpirun or srun, "
        "the launcher's processes are the workers.",
        # An abbreviation that works today would break when a later flag shares its start.
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--model", metavar="NAME", help="the network (default: %(default)s)")
    add("--data", type=_path, metavar="FOLDER", help="a folder of IDX files (default: the sample)")
    add("--workers", type=int, metavar="N", help="local processes (default: 2, or one a GPU)")
    add("--device", choices=DEVICES, help="where to compute (default: cuda if there is a GPU)")
    add(
        "--batch-size",
        type=int,
        metavar="N",
        help="samples a step, over all workers together (default: %(default)s)",
    )
    add("--lr", type=float, help="the first step's rate, which decays to 0 (default: %(default)s)")
    add("--epochs", type=int, metavar="N", help="passes over the data (default: %(default)s)")
    add("--seed", type=int, metavar="N", help="for weights and order (default: %(default)s)")
    add("--kvstore", choices=KVSTORES, help="where gradients are summed (default: %(default)s)")
    add(
        "--out", type=_path, metavar="DIR", help="a folder for the results (default: write nothing)"
    )
    parser.set_defaults(run=run, **{field.name: field.default for field in fields(Config)})


def run(args: argparse.Namespace) -> int:
    config = Config(**{field.name: getattr(args, field.name) for field in fields(Config)})
    from gradwire.train.run import start

    # -P keeps the user's files in the current folder from shadowing the workers' imports.
    start(config, [sys.executable, "-P", "-m", "gradwire", *args.argv])
    return 0


def _path(text: str) -> Path:
    # An unset shell variable gives an empty string, which Path would take as the current folder.
    if not text:
        raise argparse.ArgumentTypeError("the path is empty")
    return Path(os.path.expanduser(text))

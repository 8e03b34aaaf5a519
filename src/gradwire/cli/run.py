"""`gradwire run`."""

import argparse
import os
import re
import sys
from pathlib import Path

from gradwire.choices import COMPRESSIONS, SHARDS
from gradwire.cli.common import LOCAL_FLAGS, Subparsers, help_text, location
from gradwire.ddp.boot import RunOptions
from gradwire.errors import UsageError
from gradwire.local.settings import checked

_ABOUT = (
    "Run an unedited DistributedDataParallel script on gradwire, under any launcher. Workers that "
    "the script starts use gradwire too. Everything after the script's name goes to the script."
)
_EXAMPLES = (
    ("In place of: torchrun ... train.py", "torchrun --nproc-per-node 2 -m gradwire run train.py"),
    ("A script that starts its own workers", "gradwire run train.py --epochs 3"),
    ("A module, with gradients in 16 bits", "gradwire run --compression bf16 -m package.train"),
    ("Where does the time go?", "gradwire run --report page.html train.py"),
)


def add_parser(subparsers: Subparsers) -> None:
    parser = subparsers.add_parser(
        "run",
        help="run an unedited DDP script on gradwire",
        usage="gradwire run [OPTIONS] (SCRIPT | -m MODULE) [ARGS ...]",
        allow_abbrev=False,
        **help_text(_ABOUT, _EXAMPLES),
    )
    parser.add_argument(
        "-m", "--module", action="store_true", help="run a module, as python -m does"
    )
    parser.add_argument(
        "--compression",
        choices=COMPRESSIONS,
        type=str.lower,
        help="send compressed gradients; the weights then differ from DDP's",
    )
    parser.add_argument(
        "--shard",
        choices=SHARDS,
        type=str.lower,
        help="keep on each rank only its share of the optimizer's state and the gradients, or of "
        "the weights too",
    )
    for flag, kind, about in LOCAL_FLAGS:
        parser.add_argument(f"--{flag.replace('_', '-')}", type=kind, metavar="N", help=about)
    parser.add_argument(
        "--per-tensor",
        action="append",
        default=[],
        metavar="CLASS",
        help="declare that this optimizer class, such as Lion or package.optim.Lion, treats each "
        "tensor on its own (may be repeated)",
    )
    parser.add_argument(
        "--stats",
        type=location,
        metavar="FILE",
        help="write rank 0's statistics as JSON when the script ends",
    )
    parser.add_argument(
        "--report",
        type=location,
        metavar="FILE",
        help="write an HTML page when the script ends: where the time of a step goes on each rank, "
        "and what would make it faster",
    )
    parser.add_argument("words", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    parser.set_defaults(run=run, local_rank=[])


def run(args: argparse.Namespace) -> int:
    """The script takes this process's place, so its exit status and its signals are its own."""
    words = args.words[1:] if args.words[:1] == ["--"] else args.words
    if not words:
        raise UsageError("Name the script to run, as in: gradwire run train.py")
    if not (args.module or os.path.exists(words[0])):
        raise UsageError(
            f"There is no script {words[0]!r}. Give the path of a Python file, or -m and a module."
        )
    if sys.flags.ignore_environment or sys.flags.no_site:
        raise UsageError("gradwire run needs PYTHONPATH and site. Leave out Python's -E, -I or -S.")
    if args.shard and args.compression == "2bit":
        raise UsageError("--shard cannot use 2bit. Use --compression bf16, or leave one out.")
    local = {flag: getattr(args, flag) for flag, _, _ in LOCAL_FLAGS}
    checked(*local.values(), kvstore="auto", shards=bool(args.shard))
    options = RunOptions(
        local=local,
        compression=args.compression,
        shard=args.shard,
        per_tensor=[_class_name(name) for names in args.per_tensor for name in names.split(",")],
        stats=args.stats and _writable("--stats", args.stats),
        report=args.report and _page(args.report),
        script=words[0],
        pid=os.getpid(),
    )
    if options.stats and options.stats == options.report:
        raise UsageError("--stats and --report name the same file. Give each its own.")
    target = ["-m" if args.module else "--", words[0], *args.local_rank, *words[1:]]
    command = [sys.executable, *_interpreter_flags(), *target]
    os.execve(sys.executable, command, os.environ | options.environment())


def _class_name(text: str) -> str:
    name = text.strip().replace(":", ".")
    if not all(part.isidentifier() for part in name.split(".")):
        raise UsageError(f"--per-tensor takes the name of a class, such as Lion, not {text!r}.")
    return name


def _writable(flag: str, given: str) -> str:
    path = Path(given).absolute()
    if os.path.isdir(path):
        raise UsageError(f"{flag} names the folder {str(path)!r}. Name a file.")
    nearest = next(folder for folder in path.parents if os.path.exists(folder))
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        raise UsageError(f"{flag} cannot write into {str(nearest)!r}. Name another file.")
    return str(path)


def _page(given: str) -> str:
    # `--report train.py config.py`, with the page's name forgotten, must not cost the script.
    path = _writable("--report", given)
    if os.path.isfile(path) and not path.lower().endswith((".html", ".htm")):
        raise UsageError(f"--report would overwrite {path!r}. Name a file that ends in .html.")
    return path


def _interpreter_flags() -> list[str]:
    """Those that came before `-m gradwire`, such as torchrun's `-u`."""
    flags = sys.orig_argv[1 : -len(sys.argv)]
    if flags and (last := re.fullmatch("(-[bBdiOPqsuvx]*)[cm]", flags[-1])):
        flags[-1] = last[1]
    return [flag for flag in flags if flag != "-"]

"""`gradwire bench`: time gradwire against DDP at its best."""

import argparse
import os
from collections.abc import Callable
from dataclasses import fields
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

from gradwire.bench import plot, report, results, rows, runner
from gradwire.bench.case import CLIPS, DEVICES, FRAMEWORKS, MODELS, Case, parse_rate
from gradwire.choices import COMPRESSIONS, SHARDS
from gradwire.cli import (
    bench_elastic,
    bench_local,
    bench_memory,
    bench_projections,
    bench_saved,
    bench_store,
)
from gradwire.cli.common import Subparsers, help_text
from gradwire.errors import UsageError, check_extra

_T = TypeVar("_T")
#: Rows of other kinds than a race against DDP. Each module has `ABOUT`, `FLAGS` and `run`.
_FAMILIES = (bench_store, bench_elastic, bench_local, bench_projections, bench_memory)
_ABOUT = (
    "Time gradwire against DDP at its best, over shaped links on this machine or over the real "
    "network under torchrun. Flags change the rows that are named."
)
_EXAMPLES = (
    ("A real ResNet-50 on two hosts, in about three minutes", "gradwire bench resnet50"),
    (
        "How the gain depends on the link",
        "gradwire bench resnet50 --rate 200mbit,1gbit --plot a.png",
    ),
    (
        "Your own network: run this on each host, with its own --node-rank",
        "torchrun --nnodes 2 --node-rank 0 --master-addr HOST -m gradwire bench resnet50",
    ),
)


def add_parser(subparsers: Subparsers) -> None:
    parser = subparsers.add_parser(
        "bench",
        help="time gradwire against DDP at its best",
        **help_text(_ABOUT, _EXAMPLES, bench_memory.HELP),
    )
    parser.set_defaults(run=run)
    add = parser.add_argument
    add("rows", nargs="*", metavar="ROW", help=f"rows to run (default: {rows.DEFAULT_ROW})")
    switch: dict[str, Any] = {"action": "store_true", "default": None}
    add("--list", **switch, help="list the rows")

    add = parser.add_argument_group("training step").add_argument
    add("--model", metavar="NAME", help=", ".join(MODELS))
    add("--paced", **switch, help="layers sleep in place of their arithmetic")
    add("--real", dest="paced", action="store_false", default=None, help="do the arithmetic")
    add("--device", choices=DEVICES, type=str.lower, help="where a real model computes (cpu)")
    add("--batch", type=int, metavar="N", help="samples a rank, for a real model")
    add("--paced-mib", type=float, metavar="MIB", help=f"its weights ({Case.paced_mib:g})")
    add("--paced-step", type=float, metavar="S", help=f"its sleep a step ({Case.paced_step:g})")
    add("--clip", choices=CLIPS, help="gradient clipping; DDP uses stock clipping for both")
    add("--grad-scaler", **switch, help="step through torch.amp.GradScaler")
    add("--compile", **switch, help="compile the model with torch.compile")
    add("--ddp-class", **switch, help="time the class that gradwire run puts in DDP's place")
    add("--declared", **switch, help="use an optimizer that is not torch's, with per_tensor")
    add("--compression", choices=COMPRESSIONS, help="for gradwire; DDP gets its 16-bit hooks")
    add("--shard", choices=SHARDS, help="also races FSDP2, and DeepSpeed if that is installed")
    add("--keep-weights", **switch, help="sharded weights stay whole from forward to backward")
    add("--inside", dest="framework", choices=FRAMEWORKS, help="its DDP against our adapter")

    add = parser.add_argument_group("the accuracy row").add_argument
    add("--data", metavar="PATH", help="images to train LeNet on (Debian's Fashion-MNIST)")
    add("--epochs", type=int, metavar="N", help=f"for each training ({Case.epochs})")
    add("--seeds", type=int, metavar="N", help=f"trainings for each contender ({Case.seeds})")

    add = parser.add_argument_group("network").add_argument
    add("--hosts", metavar="N,N", help="ranks on each host, as in 1,1,1,1 or 2,2")
    add("--rate", metavar="R[,R]", help="link rates, as in 1gbit or 200mbit,1gbit")
    add("--wire-ratio", metavar="K[,K]", help="set the rate so that wire time is K x compute time")
    add("--delay", type=float, metavar="MS", help="add this to each round trip between hosts")
    add("--loopback", **switch, help="put all ranks on one host, with no shaping")

    add = parser.add_argument_group("measuring").add_argument
    add("--seconds", type=float, metavar="S", help=f"time budget a row (usually {Case.seconds:g})")
    add("--buckets", metavar="MIB[,MIB]", help="DDP bucket sizes to sweep, beside its default")
    add(
        "--no-baseline",
        dest="baseline",
        action="store_false",
        default=None,
        help="leave out gradwire with priority=False, or unsharded",
    )
    add("--memory", **switch, help="compare peak memory with default DDP's, not speed")

    add = parser.add_argument_group("output").add_argument
    add("--json", type=Path, metavar="FILE", help="save the results, after each row")
    add("--plot", type=Path, metavar="FILE", help="plot throughput against bandwidth")
    add(
        "--from",
        dest="saved",
        type=Path,
        nargs="+",
        metavar="JSON",
        help="show or plot saved results, and run nothing",
    )


def run(args: argparse.Namespace) -> int:
    family = next((each for each in _FAMILIES if each.ABOUT.keys() & args.rows), None)
    if args.list and (family is None or "list" not in family.FLAGS):
        print(report.describe_rows(rows.ROWS.values()))
        width = max(map(len, rows.ROWS))
        for name, about in (row for each in _FAMILIES for row in each.ABOUT.items()):
            print(f"{name:<{width}}  {about}")
        return 0
    if family is not None:
        _check_flags(args, family)
        _check_outputs(args)
        status: int = family.run(args)
        return status
    done = _show_saved(args) if args.saved else _measure(args)
    return 0 if all(result.consistent for result in done) else 1


def _check_flags(args: argparse.Namespace, family: ModuleType) -> None:
    given = {name for name, value in vars(args).items() if value is not None}
    taken = {"saved" if flag == "from" else flag for flag in family.FLAGS}
    names = ", ".join(family.ABOUT)
    # The words after `activations` name rows of its own.
    own = args.rows[:1] if family is bench_memory else args.rows
    if not family.ABOUT.keys() >= set(own):
        raise UsageError(f"Other rows cannot run with {names}. Give them a command of their own.")
    if given - taken - {"rows", "run", "argv"}:
        flags = ", ".join(f"--{flag}" for flag in family.FLAGS)
        raise UsageError(f"The only flags for {names} are {flags}. Drop the rest.")


def _show_saved(args: argparse.Namespace) -> list[results.Result]:
    _check_outputs(args)
    more = bool(args.rows or args.loopback or _changes(args) or args.rate or args.wire_ratio)
    done = bench_saved.show(args, results.load, report.describe, results.save, asks_for_more=more)
    if args.plot:
        plot.plot(done, args.plot)
    return done


def _measure(args: argparse.Namespace) -> list[results.Result]:
    cases = rows.select(
        args.rows,
        _changes(args),
        rates=_split("--rate", args.rate, parse_rate),
        wire_ratios=_split("--wire-ratio", args.wire_ratio, float),
        loopback=bool(args.loopback),
    )
    for extra in {case.framework for case in cases if case.framework}:
        check_extra(FRAMEWORKS[extra], extra, f"A row in {extra}")
    # This imports torch, which the checks above do without.
    from gradwire.world import init, launched, require_gpu

    if args.device == "cuda":
        require_gpu()
    if launched():
        if args.hosts or args.rate or args.wire_ratio or args.delay or args.loopback:
            raise UsageError(
                "Under a launcher, the hosts and the link are the job's own. "
                "Drop --hosts, --rate, --wire-ratio, --delay and --loopback."
            )
        if any(case.memory for case in cases):
            raise UsageError("Peak memory needs fresh processes. Run that row without a launcher.")
        if init().rank > 0:
            return [runner.run_launched(case) for case in cases]
    elif args.plot and not any(case.shaped and not (case.memory or case.data) for case in cases):
        raise UsageError(plot.NOTHING_TO_PLOT)
    _check_outputs(args)

    done = []
    for number, case in enumerate(cases, start=1):
        print(f"Running {case.name} ({number} of {len(cases)})", flush=True)
        done.append(runner.run_launched(case) if launched() else runner.run_local(case))
        if args.json:
            results.save(args.json, done)
        print(f"\n{report.describe(done[-1])}\n", flush=True)
    if args.plot:
        plot.plot(done, args.plot)
    return done


def _changes(args: argparse.Namespace) -> dict[str, Any]:
    """The fields of `Case` that flags set, apart from the link's rate."""
    given = {field.name: getattr(args, field.name, None) for field in fields(Case)}
    given["hosts"] = _split("--hosts", args.hosts, int) or None
    given["buckets"] = _split("--buckets", args.buckets, float) or None
    del given["rate"], given["wire_ratio"]
    return {name: value for name, value in given.items() if value is not None}


def _split(flag: str, text: str | None, parse: Callable[[str], _T]) -> tuple[_T, ...]:
    try:
        return () if text is None else tuple(map(parse, text.split(",")))
    except UsageError:
        raise
    except ValueError:
        raise UsageError(f"{flag} cannot be {text!r}. Give numbers, as in {flag} 1,2.") from None


def _check_outputs(args: argparse.Namespace) -> None:
    if args.plot:
        plot.check(args.plot)
    for path in filter(None, (args.json, args.plot)):
        if path.is_dir() or not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
            raise UsageError(f"Cannot write {path}. Name a file in a folder that you can write to.")

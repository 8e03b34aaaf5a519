"""`gradwire bench`: time gradwire against DDP at its best."""

import argparse
import os
from collections.abc import Callable, Collection, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any, TypeVar

from gradwire.bench import plot, report, results, rows, runner, scenarios
from gradwire.bench.activations import report as activations_report
from gradwire.bench.activations import rows as activations
from gradwire.bench.case import CLIPS, DEVICES, FRAMEWORKS, MODELS, Case, parse_rate
from gradwire.choices import COMPRESSIONS, SHARDS
from gradwire.cli.common import Subparsers, help_text
from gradwire.errors import UsageError, check_extra

_T = TypeVar("_T")
_Row = TypeVar("_Row")
_ACTIVATIONS = "activations"
_ACTIVATION_FLAGS = ("list", "batch", "seconds", "json", "plot", "from")
_NOTE = (
    "`gradwire bench activations [ROW ...]` measures activation memory and step time instead: "
    "gradwire.mirror beside stock checkpointing, in one process. It has rows of its own, and takes "
    f"{', '.join(f'--{flag}' for flag in _ACTIVATION_FLAGS)}."
)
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
        **help_text(_ABOUT, _EXAMPLES, _NOTE),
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
    add("--congestion", type=str.lower, metavar="NAME", help="TCP's, as in cubic or bbr")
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
    if _ACTIVATIONS in args.rows:
        return _run_activations(args)
    if args.list:
        about = {name: report.about(case) for name, case in rows.ROWS.items()}
        about |= {name: row.about for name, row in scenarios.ROWS.items()}
        about[_ACTIVATIONS] = "memory and time of gradwire.mirror; see its own --list"
        print(report.table(list(about.items()), left=2))
        return 0
    return _run_scenarios(args) if scenarios.ROWS.keys() & args.rows else _run_training(args)


def _run_training(args: argparse.Namespace) -> int:
    if args.saved:
        done = _show(args, args.rows, results.load, report.describe, results.save)
    else:
        cases = _cases(args)
        from gradwire.world import init, launched

        if launched() and init().rank > 0:
            return _status([runner.run_launched(case) for case in cases])
        measure = runner.run_launched if launched() else runner.run_local
        named = [(case.name, case) for case in cases]
        done = _measure(args, named, measure, report.describe, results.save)
    if args.plot:
        plot.plot(done, args.plot)
    return _status(done)


def _run_activations(args: argparse.Namespace) -> int:
    _check_flags(args, args.rows[:1], [_ACTIVATIONS], _ACTIVATION_FLAGS)
    names, describe = args.rows[1:], activations_report.describe
    if args.list:
        for row in activations.ROWS.values():
            print(f"{row.name:14}{row.title}, batch {row.batch}")
        return 0
    if args.saved:
        done = _show(args, names, activations.load, describe, activations.save)
    else:
        chosen = activations.select(names, args.batch, args.seconds)
        from gradwire.bench.activations import measuring, workloads

        for row in chosen:
            workloads.check(row)
        named = [(row.name, row) for row in chosen]
        done = _measure(args, named, measuring.measure, describe, activations.save)
    if args.plot:
        activations_report.plot(done, args.plot)
    return _status(done)


def _run_scenarios(args: argparse.Namespace) -> int:
    kind = next(scenarios.ROWS[name].kind for name in args.rows if name in scenarios.ROWS)
    names = [name for name, row in scenarios.ROWS.items() if row.kind == kind]
    _check_flags(args, args.rows, names, scenarios.FLAGS[kind])
    given = {flag: getattr(args, flag) for flag in ("seconds", "data", "epochs", "delay")}
    given["rate"] = parse_rate(args.rate) if args.rate else None
    hosts = _split("--hosts", args.hosts, int)
    named = [(name, scenarios.select(name, hosts, **given)) for name in args.rows]
    from gradwire.world import launched

    if launched() and kind != "projections":
        raise UsageError("These rows start their own processes. Run them without a launcher.")

    def save(path: Path, done: list[scenarios.Measurement]) -> None:
        scenarios.save(path, [(row, each) for (_, row), each in zip(named, done, strict=False)])

    _measure(args, named, scenarios.measure, scenarios.Measurement.describe, save)
    return 0


def _measure(
    args: argparse.Namespace,
    named: Sequence[tuple[str, _Row]],
    measure: Callable[[_Row], _T],
    describe: Callable[[_T], str],
    save: Callable[[Path, list[_T]], None],
) -> list[_T]:
    """Run each row, print its result, and save all results so far."""
    _check_outputs(args)
    done = []
    for number, (name, row) in enumerate(named, start=1):
        print(f"Running {name} ({number} of {len(named)})", flush=True)
        done.append(measure(row))
        if args.json:
            save(args.json, done)
        print(f"\n{describe(done[-1])}\n", flush=True)
    return done


def _show(
    args: argparse.Namespace,
    names: Sequence[str],
    load: Callable[[Path], list[_T]],
    describe: Callable[[_T], str],
    save: Callable[[Path, list[_T]], None],
) -> list[_T]:
    """Print saved results, and merge them into `--json`."""
    _check_outputs(args)
    if names or _given(args) - {"from", "plot", "json"}:
        raise UsageError("--from runs nothing, so it takes only --plot and --json. Drop the rest.")
    done = [result for path in args.saved for result in load(path)]
    print("\n\n".join(map(describe, done)))
    if args.json:
        save(args.json, done)
    return done


def _status(done: Sequence[results.Result | activations.RowUsage]) -> int:
    return 0 if all(result.consistent for result in done) else 1


def _given(args: argparse.Namespace) -> set[str]:
    """The flags on the command line."""
    given = {name for name, value in vars(args).items() if value is not None}
    return {"from" if name == "saved" else name for name in given - {"rows", "run", "argv"}}


def _check_flags(
    args: argparse.Namespace, named: Sequence[str], kin: Sequence[str], flags: Collection[str]
) -> None:
    """The `named` rows must all be of one kind, whose rows are `kin`, and which takes `flags`."""
    names = ", ".join(kin)
    if not set(named) <= set(kin):
        raise UsageError(f"Other rows cannot run with {names}. Give them a command of their own.")
    if _given(args).difference(flags):
        taken = ", ".join(f"--{flag}" for flag in flags)
        raise UsageError(f"The only flags for {names} are {taken}. Drop the rest.")


def _cases(args: argparse.Namespace) -> list[Case]:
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
    from gradwire.world import launched, require_gpu

    if args.device == "cuda":
        require_gpu()
    if launched():
        if _given(args) & {"hosts", "rate", "wire_ratio", "congestion", "loopback"} or args.delay:
            raise UsageError(
                "Under a launcher, the hosts and the link are the job's own. "
                "Drop --hosts, --rate, --wire-ratio, --delay, --congestion and --loopback."
            )
        if any(case.memory for case in cases):
            raise UsageError("Peak memory needs fresh processes. Run that row without a launcher.")
    elif args.plot and not any(case.shaped and not (case.memory or case.data) for case in cases):
        raise UsageError(plot.NOTHING_TO_PLOT)
    return cases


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

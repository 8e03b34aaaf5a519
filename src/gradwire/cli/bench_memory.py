"""`gradwire bench activations`: memory and step time of mirroring. It shares `bench`'s flags."""

import argparse

from gradwire.bench.activations import report, results, rows
from gradwire.cli import bench_saved
from gradwire.errors import GradwireError

WORD = "activations"
FLAGS = ("list", "batch", "seconds", "json", "plot", "from")
ABOUT = {WORD: f"memory and time of gradwire.mirror; see `gradwire bench {WORD} --list`"}
HELP = (
    f"`gradwire bench {WORD} [ROW ...]` measures activation memory and step time instead: "
    "gradwire.mirror beside stock checkpointing, in one process. It has rows of its own, and takes "
    f"{', '.join(f'--{flag}' for flag in FLAGS)}."
)


def run(args: argparse.Namespace) -> int:
    names = args.rows[1:]
    if args.list:
        for row in rows.ROWS.values():
            print(f"{row.name:14}{row.title}, batch {row.batch}")
        return 0
    if args.saved:
        more = bool(names) or args.batch is not None or args.seconds is not None
        done = bench_saved.show(
            args, results.load, report.describe, results.save, asks_for_more=more
        )
    else:
        done = _measure(rows.select(names, args.batch, args.seconds), args)
    if args.plot:
        report.plot(done, args.plot)
    return 0 if all(result.consistent for result in done) else 1


def _measure(chosen: list[rows.Row], args: argparse.Namespace) -> list[results.Result]:
    # These import torch, which the checks above do without.
    from gradwire.bench.activations import measuring, workloads

    for row in chosen:
        workloads.check(row)
    done = []
    for number, row in enumerate(chosen, start=1):
        print(f"Running {row.name} ({number} of {len(chosen)})", flush=True)
        try:
            done.append(measuring.measure(row))
        except RuntimeError as error:
            if "allocate memory" not in str(error):
                raise
            raise GradwireError(f"{row.name} does not fit in memory. Lower --batch.") from None
        if args.json:
            results.save(args.json, done)
        print(f"\n{report.describe(done[-1])}\n", flush=True)
    return done

"""The rows of `gradwire bench` for elastic training and balancing."""

import argparse
from dataclasses import asdict
from typing import Any

from gradwire.bench import results, saved
from gradwire.bench.case import MAX_BUDGET_SECONDS
from gradwire.bench.elastic import ROWS, rows
from gradwire.errors import UsageError
from gradwire.launch import threads_each

VERSION = 1
FLAGS = ("seconds", "json")
ABOUT = {name: row.about for name, row in ROWS.items()}


def run(args: argparse.Namespace) -> int:
    if args.seconds is not None and not 0 < args.seconds <= MAX_BUDGET_SECONDS:
        raise UsageError(
            f"--seconds is {args.seconds:g}. Give a number above 0 that fits in a row's 10 minutes."
        )
    # This imports torch, which the check above does without.
    from gradwire.world import launched

    if launched():
        raise UsageError("These rows start their own processes. Run them without a launcher.")
    done: list[dict[str, Any]] = []
    for name in args.rows:
        print(f"Running {name}", flush=True)
        heat = rows.measure(name, args.seconds or ROWS[name].seconds)
        print(f"\n{heat.describe()}\n", flush=True)
        done.append(
            {"row": name, "heats": [asdict(heat)], "machine": results.machine(threads_each(3))}
        )
        if args.json:
            saved.save(args.json, {"kind": "elastic", "version": VERSION, "rows": done})
    return 0

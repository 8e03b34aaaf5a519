"""The rows `hadamard` and `projection` of `gradwire bench`."""

import argparse
import math

from gradwire.bench import heats
from gradwire.bench.projections import ROWS
from gradwire.errors import UsageError

FLAGS = ("seconds", "json")
ABOUT = ROWS


def run(args: argparse.Namespace) -> int:
    if args.seconds is not None and not 0 < args.seconds < math.inf:
        raise UsageError(f"--seconds must be a positive number, not {args.seconds}.")
    from gradwire.bench.projections import step, transforms

    done = []
    for number, row in enumerate(args.rows, start=1):
        print(f"Running {row} ({number} of {len(args.rows)})", flush=True)
        for heat in transforms.run(args.seconds) if row == "hadamard" else step.run(args.seconds):
            print(f"\n{heat.describe()}\n", flush=True)
            done.append(heat)
            if args.json:
                heats.save(args.json, done)
    return 0

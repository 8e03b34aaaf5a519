"""The rows of `gradwire bench` for local steps."""

import argparse

from gradwire.bench import runner
from gradwire.bench.case import MAX_BUDGET_SECONDS, MAX_DELAY_MS
from gradwire.bench.local import ROWS
from gradwire.bench.network import Network
from gradwire.errors import UsageError
from gradwire.launch import supervise

FLAGS = ("seconds", "data", "delay")
ABOUT = ROWS
_SECONDS, _LIMIT_SECONDS = 120.0, 3600.0


def run(args: argparse.Namespace) -> int:
    seconds, delay = _SECONDS if args.seconds is None else args.seconds, args.delay or 0.0
    if not (0 < seconds <= MAX_BUDGET_SECONDS and 0 <= delay <= MAX_DELAY_MS):
        raise UsageError(
            f"Give --seconds above 0 and at most {MAX_BUDGET_SECONDS:g}, and --delay from 0 to "
            f"{MAX_DELAY_MS:g}."
        )
    # This imports torch, which the check above does without.
    from gradwire.world import launched

    if launched():
        raise UsageError("These rows start their own processes. Run them without a launcher.")
    for name in args.rows:
        print(f"Running {name}: 2 hosts, with {delay:g} ms added to a round trip", flush=True)
        with Network(2, delay) as network:
            job = {"row": name, "seconds": seconds, "data": args.data, "switch": network.switch}
            commands = runner.commands("gradwire.bench.local.worker", job, (1, 1), network)
            supervise(commands, timeout=_LIMIT_SECONDS)
    return 0

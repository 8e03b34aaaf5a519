"""The rows of `gradwire bench` for the KVStore and `dist_async`."""

import argparse
import json
import math
import tempfile
from pathlib import Path
from typing import Any

from gradwire.bench import results, rows, runner, saved
from gradwire.bench.case import (
    MAX_BUDGET_SECONDS,
    MAX_HOSTS,
    ROW_LIMIT_SECONDS,
    Case,
    format_rate,
    parse_rate,
)
from gradwire.bench.heats import Heat
from gradwire.bench.network import Network
from gradwire.bench.store import RATE, ROWS
from gradwire.errors import UsageError
from gradwire.launch import supervise, threads_each

VERSION = 1
FLAGS = ("hosts", "rate", "seconds", "data", "epochs", "json")
ABOUT = {name: row.about for name, row in ROWS.items()}


def run(args: argparse.Namespace) -> int:
    rate = parse_rate(args.rate) if args.rate else RATE
    hosts = (args.hosts or "").split(",")
    if args.hosts and not (set(hosts) == {"1"} and 2 <= len(hosts) <= MAX_HOSTS):
        raise UsageError(
            "These rows have one rank on each of several hosts, as in --hosts 1,1,1,1."
        )
    for flag, value, most in (
        ("--seconds", args.seconds, MAX_BUDGET_SECONDS),
        ("--epochs", args.epochs, math.inf),
        ("--rate", rate, math.inf),
    ):
        if value is not None and not 0 < value <= most:
            raise UsageError(
                f"{flag} is {value:g}. Give a number above 0 that fits in a row's 10 minutes."
            )
    # This imports torch, which the checks above do without.
    from gradwire.world import launched

    if launched():
        raise UsageError("These rows start their own processes. Run them without a launcher.")
    done: list[dict[str, Any]] = []
    for name in args.rows:
        count = len(hosts) if args.hosts else ROWS[name].hosts
        job = {
            "row": name,
            "hosts": count,
            "rate": rate,
            "seconds": args.seconds or ROWS[name].seconds,
        }
        job |= {"data": args.data or rows.FASHION_MNIST, "epochs": args.epochs or Case.epochs}
        print(f"Running {name}: {count} hosts at {format_rate(rate)}", flush=True)
        done.append(job | _measure(job) | {"machine": results.machine(threads_each(count))})
        for heat in done[-1].get("heats", ()):
            print(f"\n{Heat(**heat).describe()}\n", flush=True)
        for store, accuracy in done[-1].get("accuracy", {}).items():
            print(f"{store}: {accuracy:.2%} correct on the test images", flush=True)
        if args.json:
            saved.save(args.json, {"kind": "store", "version": VERSION, "rows": done})
    return 0


def _measure(job: dict[str, Any]) -> dict[str, Any]:
    with Network(job["hosts"]) as network, tempfile.TemporaryDirectory() as folder:
        output = Path(folder) / "result.json"
        orders = job | {"switch": network.switch, "output": str(output)}
        commands = runner.commands(
            "gradwire.bench.store.worker", orders, (1,) * job["hosts"], network
        )
        supervise(commands, timeout=ROW_LIMIT_SECONDS)
        result: dict[str, Any] = json.loads(output.read_text())
    return result

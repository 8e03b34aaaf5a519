"""The rows that are fixed experiments, and their results. It does not import torch.

To add one, write a function from `Settings` to `Measurement`, and list it in `ROWS`.
"""

import math
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from gradwire.bench import results, runner
from gradwire.bench.case import MAX_BUDGET_SECONDS, MAX_DELAY_MS, MAX_HOSTS, ROW_LIMIT_SECONDS, Case
from gradwire.bench.network import VirtualNetwork
from gradwire.bench.rounds import PairedTimes
from gradwire.bench.rows import FASHION_MNIST
from gradwire.errors import UsageError
from gradwire.launch import threads_each

#: The flags that each kind of scenario takes. One command runs rows of one kind.
FLAGS = {
    "store": ("hosts", "rate", "seconds", "data", "epochs", "json"),
    "elastic": ("seconds", "json"),
    "local": ("seconds", "data", "delay", "json"),
    "projections": ("seconds", "json"),
}


@dataclass(frozen=True)
class Scenario:
    """`function` is a path in this package, whose first part is the kind."""

    function: str
    about: str
    #: The usual time budget.
    seconds: float = 0.0
    #: With hosts, one rank on each calls the function, with its `RankGroup` as the first argument.
    hosts: int = 0
    data: str | None = FASHION_MNIST
    limit_seconds: float = ROW_LIMIT_SECONDS

    @property
    def kind(self) -> str:
        return self.function.partition(":")[0].partition(".")[0]


ROWS = {
    "store-pushpull": Scenario(
        "store:large", "pushpull of ResNet-50's tensors, as a share of the link", 20.0, hosts=2
    ),
    "store-small-keys": Scenario(
        "store:small", "pushpull of 1,000 small keys against one key of their size", 10.0, hosts=2
    ),
    "store-priority": Scenario(
        "store:urgent", "how soon the last of 8 keys arrives, with and without priority", 10.0, 2
    ),
    "async-straggler": Scenario(
        "store:straggler", "dist_async against dist_sync, one paced worker 4 times slower", 30.0, 3
    ),
    "async-accuracy": Scenario(
        "store:accuracy", "the same workers train LeNet, in both ways", hosts=3
    ),
    "elastic-kill": Scenario(
        "elastic.rows:kill", "the others' stall after kill -9, beside torchft if installed", 180.0
    ),
    "elastic-freeze": Scenario("elastic.rows:freeze", "their stall after SIGSTOP", 120.0),
    "elastic-cut": Scenario("elastic.rows:cut", "their stall after a link is cut", 120.0),
    "elastic-cost": Scenario(
        "elastic.rows:cost", "the time and memory that being elastic costs a paced ResNet-50", 180.0
    ),
    "elastic-cost-real": Scenario("elastic.rows:real_cost", "the same for a Transformer", 300.0),
    "elastic-throughput": Scenario(
        "elastic.rows:throughput",
        "the time lost if a rank is killed and rejoins each minute",
        180.0,
    ),
    "balance": Scenario(
        "elastic.rows:balance", "shares by speed against DDP's even ones, at speeds of 1 : 3", 180.0
    ),
    "local-steps": Scenario(
        "local.speed:paced",
        "a paced step and its bytes, where sending takes 30 times as long as computing",
        120.0,
        hosts=2,
        limit_seconds=3600.0,
    ),
    "local-steps-text": Scenario(
        "local.quality:text",
        "the loss of local steps and of tuned baselines, on a language model",
        hosts=2,
        data=None,
        limit_seconds=3600.0,
    ),
    "local-steps-images": Scenario(
        "local.quality:images", "the same for LeNet on Fashion-MNIST", hosts=2, limit_seconds=3600.0
    ),
    "hadamard": Scenario(
        "projections:transforms",
        "the Hadamard transform at 2^20 and 2^22, against butterfly loops and fht-cpu",
        20.0,
    ),
    "projection": Scenario(
        "projections:step",
        "Fastfood and its adjoint at dim 800,000, against a step of SqueezeNet",
        60.0,
    ),
}


@dataclass(frozen=True, kw_only=True)
class Settings:
    """A scenario under the command's flags."""

    row: str
    seconds: float
    hosts: int = 0
    #: Bits a second on each host's link, in the rows that take `--rate`.
    rate: float = 1e9
    data: str | None = None
    epochs: int = Case.epochs
    delay: float = 0.0


@dataclass(frozen=True)
class Measurement:
    """What a scenario found: compared times, and any other `figures` with their `text`."""

    comparisons: list[PairedTimes] = field(default_factory=list)
    figures: dict[str, Any] = field(default_factory=dict)
    text: str = ""

    def describe(self) -> str:
        return "\n\n".join(filter(None, [*map(PairedTimes.describe, self.comparisons), self.text]))


def select(name: str, hosts: Sequence[int], **given: Any) -> Settings:
    """`given` has the fields of `Settings` that flags set, or None for those that they do not."""
    row, given = ROWS[name], {flag: value for flag, value in given.items() if value is not None}
    if hosts and not (set(hosts) == {1} and 2 <= len(hosts) <= MAX_HOSTS):
        raise UsageError(
            "These rows have one rank on each of several hosts, as in --hosts 1,1,1,1."
        )
    for flag in given.keys() & {"seconds", "epochs", "rate"}:
        if not 0 < given[flag] < math.inf:
            raise UsageError(f"--{flag} is {given[flag]:g}. Give a finite number above 0.")
    if row.kind != "projections" and given.get("seconds", 0) > MAX_BUDGET_SECONDS:
        raise UsageError(
            f"A row ends within 10 minutes. Give --seconds {MAX_BUDGET_SECONDS:g} or less."
        )
    if not 0 <= given.get("delay", 0) <= MAX_DELAY_MS:
        raise UsageError(f"--delay is {given['delay']:g}. Give 0 to {MAX_DELAY_MS:g} ms.")
    usual: dict[str, Any] = {"seconds": row.seconds, "data": row.data}
    return Settings(row=name, hosts=len(hosts) or row.hosts, **(usual | given))


def measure(settings: Settings) -> Measurement:
    if not settings.hosts:
        return call(settings)
    deadline = time.monotonic() + ROWS[settings.row].limit_seconds
    with VirtualNetwork(settings.hosts, settings.delay) as network:
        job = {"task": "scenario", "settings": asdict(settings)}
        found = runner.on_ranks(job, (1,) * settings.hosts, network, deadline)
    comparisons = [PairedTimes(**each) for each in found.pop("comparisons")]
    return Measurement(comparisons, **found)


def call(settings: Settings, *group: object) -> Measurement:
    """Runs a scenario's function in this process."""
    function = resolve_name(f"gradwire.bench.{ROWS[settings.row].function}")
    found: Measurement = function(*group, settings)
    return found


def save(path: Path, done: Sequence[tuple[Settings, Measurement]]) -> None:
    rows: list[dict[str, Any]] = []
    for settings, found in done:
        machine = results.machine(threads_each(settings.hosts) if settings.hosts else None)
        heats = {"heats": list(map(asdict, found.comparisons))} if found.comparisons else {}
        rows.append({**asdict(settings), **heats, **found.figures, "machine": machine})
    kind = ROWS[done[0][0].row].kind
    if kind == "projections":
        results.write(path, kind=kind, heats=[heat for row in rows for heat in row["heats"]])
    else:
        results.write(path, kind=kind, rows=rows)

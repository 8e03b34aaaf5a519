"""`gradwire predict`: will more workers be faster?"""

import argparse
import json
import math
from dataclasses import asdict, replace
from functools import partial
from typing import TYPE_CHECKING

from gradwire.bench import report
from gradwire.bench.case import MODELS, Case, format_rate, parse_rate
from gradwire.cli.common import Subparsers, help_text
from gradwire.errors import UsageError
from gradwire.train.config import is_factory

if TYPE_CHECKING:
    from gradwire.predict.profile import Profile
    from gradwire.predict.scaling import Prediction

_MOST_WORKERS = 1024
_SUFFIXES = {"k": "e3", "m": "e6", "b": "e9", "g": "e9"}


def add_parser(subparsers: Subparsers) -> None:
    parser = subparsers.add_parser(
        "predict",
        help="say whether more workers would be faster",
        **help_text(
            "Time one worker's step here, and predict the speed of more workers on a given link, "
            "exact, for each compression and with local steps, and their memory at each level of "
            "sharding. Every worker keeps the batch.",
            [
                ("A model timed here", "gradwire predict --model resnet50 --rate 10gbit"),
                ("A step timed on your own GPU", "gradwire predict --parameters 124M --step 0.3"),
            ],
        ),
        allow_abbrev=False,
    )
    parser.set_defaults(run=run)
    add = parser.add_argument_group("the step").add_argument
    add("--model", metavar="NAME", help=f"{', '.join(MODELS)}, or pkg.module:factory")
    add("--batch", type=int, metavar="N", help="samples a worker")
    add("--input", metavar="N,N", help="a sample's shape for your own model, as in 3,224,224")
    add("--words", type=int, metavar="N", help="feed your own model token ids below N")
    add("--paced", action="store_true", help="the paced form that gradwire bench runs")
    add("--parameters", metavar="N", help="in place of --model, as in 25M; needs --step")
    add("--step", type=float, metavar="S", help="seconds a step, as measured on your own worker")
    add("--clip", action="store_true", help="the step clips the gradient's norm")
    add = parser.add_argument_group("the cluster").add_argument
    add("--workers", default="2,4,8", metavar="N[,N]", help="up to 1024 (default: 2,4,8)")
    add("--per-host", type=int, default=1, metavar="N", help="workers that share a link (1)")
    add("--rate", default="1gbit", metavar="R", help="each host's link (default: 1gbit)")
    add("--latency", type=float, default=0.2, metavar="MS", help="of a tiny message (0.2)")
    add("--memory", metavar="SIZE", help="of a worker, as in 24GiB: name the sharding that fits")
    parser.add_argument("--json", action="store_true", help="print JSON")


def run(args: argparse.Namespace) -> int:
    counts, rate = sorted(set(_numbers("--workers", args.workers))), parse_rate(args.rate)
    _check(args, counts, rate)
    from gradwire.memory import sizes
    from gradwire.predict import scaling, sharding

    memory = None if args.memory is None else sizes.parse(args.memory, "--memory")
    profile = _profile(args)
    if args.step:
        profile = scaling.stretched(profile, args.step)
    pace = replace(profile.work.pace, clipped=args.clip)
    profile = replace(profile, work=replace(profile.work, pace=pace))
    clusters = [scaling.Cluster(count, args.per_host, rate, args.latency / 1e3) for count in counts]
    rows = [scaling.predict(profile, cluster) for cluster in clusters]
    local = [scaling.predict_local(profile, cluster) for cluster in clusters]
    verdict = scaling.verdict(profile, clusters[-1], rows[-1], local[-1])
    levels = sharding.predict(profile, clusters[-1])
    fitting = sharding.least_that_fits(levels, memory) if memory else None
    if memory:
        verdict += f" {sharding.verdict(levels, counts[-1], memory)}"
    if args.json:
        document = {
            "verdict": verdict,
            "step_seconds": profile.seconds,
            "gradient_bytes": profile.nbytes,
            "rate": rate,
            "predictions": [{**asdict(p), "efficiency": p.efficiency} for row in rows for p in row],
            "local_steps": [
                {**asdict(p), "efficiency": p.efficiency} for row in local for p in row
            ],
            "sharding": [{"workers": counts[-1], **asdict(level)} for level in levels],
            "fits": fitting and fitting.level,
        }
        print(json.dumps(document, indent=2))
    else:
        print(
            f"{verdict}\n\nOne worker takes {1e3 * profile.seconds:,.4g} ms a step, and has "
            f"{profile.nbytes / 2**20:,.1f} MiB of gradients. Speed against it, and the step, at "
            f"{format_rate(rate)}:\n\n{_table(rows)}"
        )
        if local := list(filter(None, local)):
            print(f"\nWith local steps, whose result is not DDP's:\n\n{_table(local)}")
        cells = [["", "memory", "step"]] + [
            [
                sharding.LEVELS[each.level],
                sizes.describe(each.memory_bytes),
                f"{1e3 * each.step_seconds:,.1f} ms",
            ]
            for each in levels
        ]
        beside = ", without activations" if profile.activations is None else ""
        print(f"\nEach of {counts[-1]:,} workers{beside}:\n\n{report.table(cells)}")
    return 0


def _numbers(flag: str, text: str) -> list[int]:
    parts = text.replace("x", ",").split(",")
    if not all(part.strip().isdecimal() and int(part) > 0 for part in parts):
        raise UsageError(f"{flag} cannot be {text!r}. Give whole numbers from 1 up, as in 2,8.")
    return list(map(int, parts))


def _check(args: argparse.Namespace, counts: list[int], rate: float) -> None:
    if counts[-1] > _MOST_WORKERS:
        raise UsageError(f"--workers is {counts[-1]:,}. Give at most {_MOST_WORKERS:,}.")
    sizes = {"--rate": rate, "--step": args.step, "--batch": args.batch, "--words": args.words}
    for flag, value in {**sizes, "--per-host": args.per_host, "--latency": args.latency}.items():
        if value is not None and not 0 < value < math.inf:
            raise UsageError(f"{flag} is {value:g}. Give a finite number above 0.")
    if (args.model is None) == (args.parameters is None):
        raise UsageError(
            "Give either --model, as in --model resnet50, or the size and the step that you have "
            "measured, as in --parameters 25M --step 0.3."
        )
    if args.parameters is not None and args.step is None:
        raise UsageError("--parameters needs --step, the seconds of a step on one worker.")
    if is_factory(args.model) != bool(args.input) or (args.words and not args.input):
        raise UsageError("Your own --model and --input go together, as in --input 3,224,224.")
    if args.paced and args.model not in MODELS:
        raise UsageError(f"--paced needs a --model from {', '.join(MODELS)}.")


def _profile(args: argparse.Namespace) -> "Profile":
    import torch

    from gradwire.predict import profile

    if args.parameters is not None:
        return profile.assume(_count(args.parameters), args.step)
    device = torch.device("cuda" if torch.cuda.is_available() and not args.paced else "cpu")
    if is_factory(args.model):
        from gradwire.predict import own_model
        from gradwire.train import factories

        shape = _numbers("--input", args.input)
        model = factories.call("--model", args.model, {"shape": tuple(shape)})
        with factories.users_code(f"--model {args.model} failed on samples of shape {shape}"):
            return own_model.measure(model, (args.batch or 32, *shape), args.words, device)
    from gradwire.bench.workloads import workload

    work = workload(Case(model=args.model, paced=args.paced, batch=args.batch))
    model = work.model().to(device)
    batch = tuple(tensor.to(device) for tensor in next(work.batches(0)))
    return profile.measure(model, work.optimizer(model), partial(work.loss, model, batch))


def _count(text: str) -> int:
    try:
        count = int(float(text[:-1] + _SUFFIXES.get(text[-1:].lower(), text[-1:])))
    except (ValueError, OverflowError):
        count = 0
    if not 0 < count <= 10**13:
        raise UsageError(f"--parameters cannot be {text!r}. Give a count, as in 25M or 1.3B.")
    return count


def _cell(found: "Prediction") -> str:
    steps = f"H = {found.local_steps:,}: " if found.local_steps else ""
    return f"{steps}{found.speedup:,.2f} x ({1e3 * found.step_seconds:,.1f} ms)"


def _table(rows: "list[list[Prediction]]") -> str:
    cells = [["workers", *(prediction.compression or "exact" for prediction in rows[0])]]
    cells += [
        [
            f"{row[0].workers:,}",
            *(map(_cell, row)),
        ]
        for row in rows
    ]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("   ".join(map(str.rjust, line, widths)) for line in cells)

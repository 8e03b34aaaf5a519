"""What gradwire adds to plain PyTorch's step on one rank, and what `mirror` saves there.

The ways take turns, in a new order in each round. Each has a model of its own.
"""

import argparse
import random
import statistics
import time

import torch

import gradwire
from gradwire.bench.case import DEVICES, MIB, MODELS, Case
from gradwire.bench.contenders import Contender, Gradwire
from gradwire.bench.summary import paired_ratio
from gradwire.bench.workloads import workload

PLAIN = "plain PyTorch"
LEAST_ROUNDS, BLOCK_SECONDS = 3, 0.2


def ways(case: Case) -> dict[str, Contender]:
    work = workload(case)
    found = {PLAIN: Contender(case, work, 0), "DistributedOptimizer": Gradwire(case, work, 0)}
    for level in ("cheap", "deep"):
        found[f"mirror, {level}"] = way = Contender(case, work, 0)
        gradwire.mirror(way.model, level)
    return found


def step_seconds(way: Contender, steps: int, device: str) -> float:
    started = time.perf_counter()
    for _ in range(steps):
        way.step()
    way.drain()
    torch.get_device_module(device).synchronize()
    return (time.perf_counter() - started) / steps


def peak_mib(way: Contender, device: str) -> str:
    """What a step takes beyond weights, gradients and optimizer state."""
    if device != "cuda":
        return "not measured"
    torch.cuda.reset_peak_memory_stats()
    held = torch.cuda.memory_allocated()
    way.step()
    return f"{(torch.cuda.max_memory_allocated() - held) / MIB:,.0f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=MODELS, default="resnet50")
    parser.add_argument("--device", choices=DEVICES, default="cuda")
    parser.add_argument("--batch", type=int)
    parser.add_argument("--seconds", type=float, default=15)
    args = parser.parse_args()
    gradwire.init()
    case = Case(model=args.model, paced=False, device=args.device, batch=args.batch)
    all_ways = ways(case)
    for way in all_ways.values():
        step_seconds(way, Gradwire.warm_up_steps, args.device)
    steps = max(2, round(BLOCK_SECONDS / step_seconds(all_ways[PLAIN], 2, args.device)))
    times: dict[str, list[float]] = {name: [] for name in all_ways}
    end, order = time.monotonic() + args.seconds, random.Random(0)
    while len(times[PLAIN]) < LEAST_ROUNDS or time.monotonic() < end:
        for name in order.sample(list(times), len(times)):
            times[name].append(step_seconds(all_ways[name], steps, args.device))
    print(f"{args.model}, batch {case.rank_batch}: {len(times[PLAIN])} rounds of {steps} steps\n")
    print("| Way | Step, ms | Time against plain (95% interval) | Peak, MiB |\n|---|---|---|---|")
    for name, way in all_ways.items():
        ratio = paired_ratio(times[name], times[PLAIN])
        print(
            f"| {name} | {1e3 * statistics.median(times[name]):.1f} "
            f"| {ratio.value:.3f} ({ratio.low:.3f}-{ratio.high:.3f}) "
            f"| {peak_mib(way, args.device)} |"
        )


if __name__ == "__main__":
    main()

"""What gradwire adds to plain PyTorch's step on one rank, and what `mirror` saves there.

The ways take turns, in a new order in each round. Each has a model of its own.
"""

import argparse
import statistics
import time
from functools import partial

import torch

import gradwire
from gradwire.bench.case import DEVICES, MIB, MODELS, Case
from gradwire.bench.contenders import Contender, Gradwire
from gradwire.bench.rounds import interleave, paired_ratio
from gradwire.bench.workloads import workload

PLAIN = "plain PyTorch"
BLOCK_SECONDS = 0.2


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
    turns = {name: partial(step_seconds, way, steps, args.device) for name, way in all_ways.items()}
    times = interleave(turns, args.seconds)
    print(f"{args.model}, batch {case.rank_batch}: {len(times[PLAIN])} rounds of {steps} steps\n")
    print("| Way | Step, ms | Time against plain (95% interval) | Peak, MiB |\n|---|---|---|---|")
    for name, way in all_ways.items():
        ratio = paired_ratio(times[name], times[PLAIN])
        print(
            f"| {name} | {1e3 * statistics.median(times[name]):.1f} "
            f"| {ratio} "
            f"| {peak_mib(way, args.device)} |"
        )


if __name__ == "__main__":
    main()

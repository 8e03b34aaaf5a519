"""Measures every row of docs/figures.md again, and prints its table of speeds.

Each command leaves its output, and its JSON, in the folder. A command whose output is there already
is skipped, so an interrupted run can go on. All of them take about three hours on two cores.
"""

import argparse
import os
import subprocess
import sys
from pathlib import Path

from gradwire.bench import results, summary

PACED = "--seconds 60 --no-baseline"
REAL = "--seconds 120 --no-baseline --buckets"
SPEED = (
    "paced-resnet50 --seconds 60",
    *(f"paced-{name} {PACED}" for name in ("vgg19", "transformer", "deep-transformer")),
    *(f"paced-run{habit} {PACED}" for habit in ("", "-stock-clip", "-grad-scaler", "-declared")),
    *(f"paced-run-{habit} --seconds 120 --no-baseline" for habit in ("compile", "all")),
    *(f"paced-resnet50-{form} {PACED}" for form in ("2x2", "uneven")),
    *(
        f"paced-resnet50-{delay}ms --congestion {name} --seconds 180 --no-baseline"
        for delay in (1, 20)
        for name in ("cubic", "bbr")
    ),
    "paced-full-size --seconds 60 --no-baseline",
    "resnet50 --seconds 420 --no-baseline --buckets 1,4,10",
    *(f"resnet50-{form} {REAL} 4,10" for form in ("fast-link", "loopback")),
    f"transformer {REAL} 1,4,10",
    *(f"transformer-{form} {REAL} 4,10" for form in ("fast-link", "loopback")),
    "transformer-slow-link --seconds 90 --no-baseline --buckets 1,4",
    *(f"{model}-run --seconds 330 --no-baseline" for model in ("resnet50", "transformer")),
    f"resnet50-lightning {REAL} 1,4,10",
    f"transformer-huggingface {REAL} 1,4,10",
    *(f"{row} --seconds 40 --no-baseline" for row in ("lenet", "lenet-loopback")),
    "tiny-tensors --seconds 90 --no-baseline",
    "vgg19 --seconds 100",
    "translator --seconds 60 --buckets 4,25",
    f"resnet50-2bit {REAL} 1,4,10",
)
OTHERS = (
    *("resnet50-memory", "transformer-memory", "lenet-2bit-accuracy"),
    *(f"shard-{level}-memory" for level in ("gradients", "weights")),
    *(f"paced-shard-{level}" for level in ("gradients", "weights")),
    "activations lstm --seconds 150",
    *(f"activations {row} --seconds 30" for row in ("gru", "resnet34", "transformer", "gpt")),
    *(f"activations {row} --seconds 30" for row in ("lstm-16k", "distilgpt2", "hf-resnet50")),
    "activations tiny",
    *("elastic-kill --seconds 150", "elastic-freeze --seconds 80", "elastic-cut --seconds 80"),
    *("elastic-cost --seconds 240", "elastic-throughput", "balance --seconds 100"),
    "local-steps --seconds 100 --delay 20",
    *(f"local-steps-{task} --delay 1" for task in ("text", "images")),
    *("store-pushpull", "store-pushpull --hosts 1,1,1,1", "store-small-keys", "store-priority"),
    *("async-straggler", "async-accuracy", "hadamard", "projection"),
)
ONE_THREAD = ("activations", "hadamard", "projection")


def stem(command: str) -> str:
    return "_".join(word.lstrip("-") for word in command.split())


def measure(command: str, folder: Path) -> None:
    if (output := folder / f"{stem(command)}.txt").exists():
        return
    print(f"gradwire bench {command}", flush=True)
    words = [*command.split(), "--json", str(folder / f"{stem(command)}.json")]
    env = os.environ | ({"OMP_NUM_THREADS": "1"} if words[0] in ONE_THREAD else {})
    done = subprocess.run(
        [sys.executable, "-m", "gradwire", "bench", *words], env=env, capture_output=True, text=True
    )
    if done.returncode:
        print(f"  failed: {done.stderr[-2000:]}", flush=True)
    else:
        output.write_text(done.stdout)


def table_line(row: str, path: Path) -> str:
    (result,) = results.load(path)
    found = summary.summarize(result)
    ours, peer, ratio = found.standings[0], found.best_peer, found.standings[0].against_best_peer
    cells = (
        f"`{row}`",
        f"{result.link.rate / 1e6:,.0f}" if result.link.rate else "",
        *(f"{1e3 * s:,.0f}" for s in (found.limit_seconds, peer.step_seconds, ours.step_seconds)),
        f"**{ratio.value:.2f}** ({ratio.low:.2f}-{ratio.high:.2f})",
        f"{ours.step_seconds / found.limit_seconds:.2f}",
        f"{max(ours.sent) / max(peer.sent):.2f}" if ours.sent else "",
        str(len(ours.record.blocks)),
    )
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("starts", nargs="*", default=[""], help="only commands that start so")
    args = parser.parse_args()
    args.folder.mkdir(exist_ok=True)
    for command in (*SPEED, *OTHERS):
        if command.startswith(tuple(args.starts)):
            measure(command, args.folder)
    for command in SPEED:
        if (path := args.folder / f"{stem(command)}.json").exists():
            print(table_line(command.split(" --seconds")[0], path))


if __name__ == "__main__":
    main()

"""Plots the validation accuracy of some runs: plot_runs.py OUT.png LABEL=FOLDER..."""

import json
import sys
from pathlib import Path

from matplotlib.figure import Figure


def main(out: str, *runs: str) -> None:
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for run in runs:
        label, _, folder = run.rpartition("=")
        lines = map(json.loads, (Path(folder) / "metrics.jsonl").read_text().splitlines())
        percents = [100 * line["val_accuracy"] for line in lines if "val_accuracy" in line]
        axes.plot(
            range(1, len(percents) + 1), percents, "o-", label=f"{label}: {percents[-1]:.1f}%"
        )
    axes.set(xlabel="Epochs", ylabel="Validation accuracy, %", ylim=(0, 100))
    axes.grid(alpha=0.3)
    axes.legend(loc="center right")
    figure.savefig(out, dpi=110)


if __name__ == "__main__":
    main(*sys.argv[1:])

"""A run in a few numbers, each as the log printed it."""

import math

import numpy as np

from gradwire.doctor.run import Run

Facts = dict[str, float | str]
_LOWER_IS_BETTER = ("train_loss", "val_loss", "train_perplexity", "val_perplexity")
_HIGHER_IS_BETTER = ("train_accuracy", "val_accuracy", "val_map", "val_score", "reward")
_RATES = ("samples_per_sec", "tokens_per_sec", "steps_per_sec")


def facts(run: Run) -> Facts:
    found: dict[str, float] = {}
    for name in (*_LOWER_IS_BETTER, *_HIGHER_IS_BETTER, *_RATES):
        if name not in run.series:
            continue
        value = run.series[name].value
        found |= {f"first_{name}": value[0], f"last_{name}": value[-1]}
        if len(known := value[~np.isnan(value)]):
            found[f"max_{name}"] = known.max()
            if name in _RATES:
                found[f"median_{name}"] = float(np.median(known))
            else:
                found[f"best_{name}"] = known.min() if name in _LOWER_IS_BETTER else known.max()
    if memory := run.curve("memory"):
        found["max_memory_bytes"] = np.nanmax(memory.series.value)
    return {"workers": run.workers, **{name: plain(value) for name, value in found.items()}}


def plain(value: float) -> float | str:
    """JSON has no NaN or infinity. Scaling a percentage leaves noise in the last digit."""
    return float(f"{value:.15g}") if math.isfinite(value) else str(float(value))

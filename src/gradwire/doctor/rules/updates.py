"""Runs whose updates have stopped: a loss scale that collapses, skipped steps, zero gradients."""

from collections.abc import Iterator

import numpy as np

from gradwire.doctor.rules import levels
from gradwire.doctor.rules.context import Context
from gradwire.doctor.rules.learning import improvement
from gradwire.doctor.run import Run
from gradwire.findings import Finding, finding

# A healthy loss scale also halves at times. A collapse is a fall by this factor, to 1 or less.
_DEEP_FALL = 32
# No sound run of float16 needs a smaller scale.
_TINY_SCALE = 2**-7
_MANY_SKIPS = 20


def _reading_lines(run: Run) -> np.ndarray:
    loss = run.series.get("train_loss")
    return np.sort(loss.line) if loss else np.empty(0, int)


def loss_scale_collapse(context: Context) -> Iterator[Finding]:
    """The loss scale keeps falling until the log ends, and gradients still overflow."""
    run, scale = context.run, context.run.series.get("loss_scale")
    if not scale or not 0 <= (last := scale.value[-1]) <= 1:
        return
    top = len(scale.value) - 1 - levels.run_at_end(np.diff(scale.value) <= 0)
    # The fall begins where the scale last had its highest value.
    top += levels.run_at_end((scale.value[top:] == scale.value[top])[::-1]) - 1
    fell = scale.value[top] >= _DEEP_FALL * last and len(np.unique(scale.value[top:])) > 2
    skips, readings = run.marks.get("skipped", np.empty(0, int)), _reading_lines(run)
    floor_line = scale.line[-levels.run_at_end(scale.value == last)]
    overflowing = len(skips) > 0 and (readings > skips[-1]).sum() <= 2 * run.workers
    counted = run.curve("skipped_steps")
    # Overflows that are spread over many readings are the scale's usual search.
    halvings = np.log2(scale.value[top] / max(last, _TINY_SCALE))
    during = (readings > scale.line[top]) & (readings < floor_line)
    rapid = during.sum() <= halvings * run.workers
    at_floor = (skips >= floor_line).sum() >= max(5 * run.workers, (readings > floor_line).sum())
    if (
        (fell and last < _TINY_SCALE)
        or (fell and rapid and (overflowing or (counted and counted.value[-1] > 0)))
        or (overflowing and at_floor)
    ):
        evidence = f"The loss scale falls from {scale.cite(top)} to {scale.cite(-1)}"
        evidence = evidence if fell else f"The loss scale is down to {scale.cite(-1)}"
        evidence += ", and gradients still overflow, so the steps are skipped."
        yield finding("loss_scale_collapse", "error", evidence, "loss_scale", scale.x[top])


def skipped_for_good(context: Context) -> Iterator[Finding]:
    """The tool skips update after update, since the gradients are not finite."""
    run = context.run
    counted = run.curve("skipped_steps", least=4)
    if counted and run.unit == "step":
        steps, skipped = np.diff(counted.x)[-3:], counted.value[-3:]
        if (steps > 0).all() and (skipped == steps).all() and skipped.sum() >= _MANY_SKIPS:
            evidence = f"Every update is skipped: the count is {counted.cite(-1)}."
            yield finding("nan", "error", evidence)
    skips, readings = run.marks.get("skipped"), _reading_lines(run)
    # Where the scale is printed, `loss_scale_collapse` can judge the skips better.
    if skips is None or "loss_scale" in run.series:
        return
    # The skips between each two readings, and after the last.
    counts = np.bincount(np.searchsorted(readings, skips), minlength=len(readings) + 1)
    least = _MANY_SKIPS * run.workers
    lasting = levels.run_at_end(counts[:-1] > 0)
    streak = int(counts[len(readings) - lasting :].sum())
    loss = run.series.get("train_loss")
    recent = loss.value[-lasting:] if loss and lasting else np.empty(0)
    change, error = levels.change(recent) if len(recent) > 2 else (0.0, 0.0)
    learns = len(recent) > 2 and change < -max(2 * error, 0.02 * abs(recent[0]))
    if counts[-1] >= least or (lasting >= 3 and streak >= least and not learns):
        evidence = (
            f"{streak:,} lines, from line {skips[-streak]:,} to line {skips[-1]:,}, say that an "
            "update is skipped since it is not finite, and the run does not learn meanwhile."
        )
        yield finding("nan", "error", evidence)


def zero_gradient(context: Context) -> Iterator[Finding]:
    """The gradient's norm stays exactly 0. A tool that prints 0 while the run learns is ignored."""
    norm, loss = context.run.curve("grad_norm", least=2), context.loss
    if not norm or not loss:
        return
    zeros = levels.run_at_end(norm.value == 0)
    if zeros == len(norm):
        lasting = not loss.value.any() or (context.long_enough() and not improvement(context))
    else:
        # A norm that converges gets small first.
        lasting = zeros >= 10 and norm.value[-zeros - 1] > 0.01
    if lasting:
        evidence = f"The gradient's norm is exactly 0 from {norm.where(-zeros)} to the end."
        yield finding("zero_gradient", "warning", evidence, "grad_norm", norm.x[-zeros])

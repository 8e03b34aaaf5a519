"""Runs the rules on runs, and reaches a verdict on each."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, Literal

import numpy as np

from gradwire import inputs
from gradwire.doctor import jobs
from gradwire.doctor.failures import FAILURES
from gradwire.doctor.reading import assembly, sources
from gradwire.doctor.reading.names import RATES
from gradwire.doctor.rules import errors, job, learning, stability, updates
from gradwire.doctor.rules.context import Classes, Context
from gradwire.doctor.run import Run
from gradwire.errors import UsageError, escaped
from gradwire.findings import Finding, finding

Verdict = Literal["healthy", "faulty", "unclear", "unreadable"]

_RULES = (
    stability.nan,
    updates.skipped_for_good,
    updates.loss_scale_collapse,
    errors.failed,
    stability.zero_loss,
    updates.zero_gradient,
    stability.diverged,
    stability.collapse,
    learning.zero_validation,
    learning.stuck_at_chance,
    learning.one_answer,
    learning.majority_class,
    learning.flat_loss,
    learning.late_start,
    stability.overfitting,
    stability.regressed,
    job.duplicate_data,
    job.workers_disagree,
    job.straggler,
    job.slowdown,
    learning.high_initial_loss,
    job.input_bound,
)
_NO_UPDATE = ("loss_scale_collapse", "zero_gradient")
# A finding is left out when one of these faults already explains it.
_EXPLAINED_BY = {
    "flat_loss": {"stuck_at_chance", "nan", "zero_loss", "diverged", "collapse", *_NO_UPDATE},
    "zero_loss": {"nan"},
    "zero_gradient": {"nan", "zero_loss", "loss_scale_collapse"},
    "zero_validation": {"nan"},
    "regressed": {"diverged", "nan", "collapse", "overfitting", "stuck_at_chance"},
    "stuck_at_chance": {"zero_validation", "collapse"},
    "overfitting": {"diverged", "nan", "collapse", "zero_loss", "workers_disagree"},
    "spike": {"nan", "stuck_at_chance", "collapse"},
    "cannot_judge": {"nan", "collapse"},
    "high_initial_loss": {"collapse"},
    "crash": {"nan"},
}
_SEVERITIES = ("error", "warning", "note")
# With one of these, even as a note, a run is not called healthy.
_DOUBTS = {"cannot_judge", "partly_read", *(failure.code for failure in FAILURES)}
Facts = dict[str, float | str]
_LOWER_IS_BETTER = ("train_loss", "val_loss", "train_perplexity", "val_perplexity")
_HIGHER_IS_BETTER = ("train_accuracy", "val_accuracy", "val_map", "val_score", "reward")


@dataclass(frozen=True)
class Diagnosis:
    """The verdict on one run, and the findings behind it."""

    run: Run
    verdict: Verdict
    #: The verdict's reason, in a sentence.
    summary: str
    findings: tuple[Finding, ...]
    classes: Classes | None = None


def examine(
    paths: Sequence[str],
    classes: int | None = None,
    *,
    majority_share: float | None = None,
    one_job: bool = False,
) -> list[Diagnosis]:
    """A diagnosis for each run in `paths`, and for each path that cannot be read."""
    if classes is not None and classes < 2:
        raise UsageError(f"--classes must be 2 or more, not {classes}.")
    if majority_share is not None and not 0 < majority_share < 1:
        raise UsageError(f"--majority-share must be a fraction, as in 0.9, not {majority_share}.")
    logs = _read_paths(paths)
    runs = {log: own for log, own in logs.items() if isinstance(own, list)}
    found = {}
    for files in jobs.group({log: runs.get(log, []) for log in logs}, one_job=one_job):
        # A rank may print nothing, and a sound job's standard error holds nothing to read.
        read = {log: rank for log, rank in files.items() if log in runs}
        if read:
            joined = jobs.join(read, runs)
            found[next(iter(read))] = [diagnose(run, classes, majority_share) for run in joined]
        for log in files:
            error = logs[log]
            if isinstance(error, UsageError) and not (read and isinstance(error, _NothingToRead)):
                found[log] = [_unreadable(log, error)]
    return [diagnosis for log in logs for diagnosis in found.get(log, [])]


class _NothingToRead(UsageError):
    """A log that opens, but holds neither a reading nor a failure."""


def _read_paths(paths: Sequence[str]) -> dict[str, list[Run] | UsageError]:
    expanded: dict[str, list[str] | UsageError] = {}
    for path in paths:
        try:
            expanded[path] = sources.expand(path)
        except UsageError as error:
            expanded[path] = error
    sizes = {
        log: sources.size(log) for own in expanded.values() if isinstance(own, list) for log in own
    }
    total, logs = sum(sizes.values()), dict[str, list[Run] | UsageError]()
    for path, own in expanded.items():
        if isinstance(own, UsageError):
            logs[path] = own
            continue
        here = {log: _read_log(log, sizes[log] / total if sizes[log] else 1.0) for log in own}
        # A folder holds other files beside its logs.
        logs |= {log: runs for log, runs in here.items() if isinstance(runs, list)} or here
    return logs


def _read_log(path: str, share: float) -> list[Run] | UsageError:
    try:
        source = sources.load(path)
    except UsageError as error:
        # Its traceback would keep what was read in memory.
        return UsageError(*error.args)
    if runs := assembly.read(source, share):
        return runs
    if problem := inputs.stand_in(source.text) or "".join(source.gaps[:1]):
        return UsageError(f"{escaped(source.name)}{':' * bool(source.gaps)} {problem}")
    return _NothingToRead(
        f"{escaped(source.name)} holds no loss, accuracy, speed or error that gradwire can read. "
        "Print each reading with its name, as in: step 10 loss=2.3 accuracy=0.1"
    )


def _unreadable(path: str, error: UsageError) -> Diagnosis:
    cause, _, fix = str(error).partition(". ")
    found = Finding("unreadable", "error", str(error), fix or f"Check the path: {cause}")
    return Diagnosis(Run(path, "unknown", {}), "unreadable", str(error), (found,))


def diagnose(
    run: Run, classes: int | None = None, majority_share: float | None = None
) -> Diagnosis:
    """Apply all rules to a run."""
    with np.errstate(all="ignore"):
        context = Context(run, classes, majority_share)
        # Where several find the same fault, a fault outranks a note, and then the first counts.
        firsts: dict[str, Finding] = {}
        results = [*(result for rule in _RULES for result in rule(context)), *run.reported]
        for result in sorted(results, key=lambda result: result.severity == "note"):
            firsts.setdefault(result.code, result)
        found = list(firsts.values())
        better = learning.proof_of_learning(context)
    faults = {result.code for result in found if result.severity != "note"}
    found = [result for result in found if not faults & _EXPLAINED_BY.get(result.code, set())]
    found += [finding("partly_read", "note", gap) for gap in run.gaps]
    if run.kept < 1:
        evidence = (
            f"The log is very long, so {run.kept:.0%} of its readings were kept: even stretches, "
            "and the first, last, lowest and highest values. Medians and counts are of those."
        )
        found.append(finding("thinned", "note", evidence))
    if not faults and not better and "cannot_judge" not in firsts:
        found.append(finding("cannot_judge", "note", _why_not(context)))
    found = sorted([*found, *_assumptions(context)], key=lambda f: _SEVERITIES.index(f.severity))
    found = [replace(f, x=None if f.x is None else float(f.x)) for f in found]
    doubts = [f for f in found if f.code in _DOUBTS]
    verdict: Verdict = "faulty" if faults else "unclear" if doubts else "healthy"
    if faults:
        summary = ", ".join(f.code.replace("_", " ") for f in found if f.severity != "note")
    elif any(f.code == "cancelled" for f in doubts):
        summary = "no fault shows, but the job was ended from outside"
    elif doubts or not better:
        summary = "no fault shows, but the log does not prove that the run is sound"
    else:
        shown = (better.series.show(better.series.value[i]) for i in better.index[[0, -1]])
        summary = "the {} goes from {} to {}".format(better.series.title, *shown)
    return Diagnosis(run, verdict, summary, tuple(found), context.classes)


def _why_not(context: Context) -> str:
    """Why the log does not prove that the run learns."""
    curve = (
        context.loss
        or context.accuracy
        or context.val_loss
        or context.run.curve("val_accuracy", "val_map")
    )
    if reward := context.run.curve("reward"):
        return f"The reward goes from {reward.cite(0)} to {reward.cite(-1)}: no clear gain."
    if not curve:
        return "The log has no loss or accuracy, so it does not show whether the run learns."
    if not context.descends:
        return "In a GAN or in reinforcement learning, the trend of a loss says little."
    if len(curve) == 1:
        return f"There is only one reading of the {curve.series.title}: {curve.cite(0)}."
    reason = "That is no clear gain, and the log is too short or too noisy to call it a fault."
    if context.warming_up:
        reason = "The learning rate is still warming up."
    elif not context.run.from_start:
        reason = "The log does not show the run's start, so this may be a plateau after learning."
    return f"The {curve.series.title} goes from {curve.cite(0)} to {curve.cite(-1)}. {reason}"


def _assumptions(context: Context) -> Iterator[Finding]:
    if (classes := context.classes) and classes.inferred:
        evidence = f"There seem to be {classes.count:,} classes, {classes.reason}."
        yield finding("classes_inferred", "note", evidence)


def exit_status(diagnoses: Sequence[Diagnosis]) -> int:
    verdicts = {diagnosis.verdict for diagnosis in diagnoses}
    return 2 if verdicts <= {"unreadable"} else int(bool(verdicts & {"faulty", "unreadable"}))


def as_json(diagnosis: Diagnosis) -> dict[str, Any]:
    run, classes = diagnosis.run, diagnosis.classes
    known = {**facts(run), **({"classes": classes.count} if classes else {})}
    known = known if run.series or run.events else {}
    return {
        "source": run.source,
        **({"files": list(run.files)} if run.files else {}),
        "format": run.format,
        "lines": list(run.lines),
        "verdict": diagnosis.verdict,
        "facts": known,
        "findings": [finding_as_json(result) for result in diagnosis.findings],
        **({"breakdown": asdict(run.breakdown)} if run.breakdown else {}),
    }


def finding_as_json(result: Finding) -> dict[str, str]:
    return {name: getattr(result, name) for name in ("code", "severity", "evidence", "advice")}


def facts(run: Run) -> Facts:
    """A run in a few numbers, each as the log printed it."""
    found: dict[str, float] = {}
    for name in (*_LOWER_IS_BETTER, *_HIGHER_IS_BETTER, *RATES):
        if name not in run.series:
            continue
        value = run.series[name].value
        found |= {f"first_{name}": value[0], f"last_{name}": value[-1]}
        if len(known := value[~np.isnan(value)]):
            found[f"max_{name}"] = known.max()
            if name in RATES:
                found[f"median_{name}"] = float(np.median(known))
            else:
                found[f"best_{name}"] = known.min() if name in _LOWER_IS_BETTER else known.max()
    if memory := run.curve("memory"):
        found["max_memory_bytes"] = np.nanmax(memory.series.value)
    return {"workers": run.workers, **{name: json_number(value) for name, value in found.items()}}


def json_number(value: float) -> float | str:
    """NaN and infinity as text. Rounding removes the noise that scaling a percentage leaves."""
    return float(f"{value:.15g}") if math.isfinite(value) else str(float(value))

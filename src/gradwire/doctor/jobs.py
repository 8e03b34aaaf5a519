"""Joins the files of one job: one for each rank, or its standard output and standard error."""

import os
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from gradwire.doctor.run import Run, Series

# rank3.log, log.txt.rank3, workerlog.3, node-3/train.log, and torchrun's attempt_0/3/stdout.log
_RANK = re.compile(
    r"[-_.]?(?<![a-z])(?<!lora.)(rank|worker(?:log)?|node|proc(?:ess)?)[-_.]?(\d{1,6})(?!\d)"
    r"|(attempt_\d+/)(\d{1,6})(?=/)",
    re.I,
)
_STREAM = re.compile(r"std(?:out|err)|(?<=[._-])(?:out|err)(?=(?:\.log|\.txt)?(?:\.gz)?$)")
_ARRAYS = ("value", "line", "x", "epoch", "step", "worker")

#: Each file of a job, with its rank if that is known.
Job = dict[str, int | None]


def group(runs: Mapping[str, Sequence[Run]], *, one_job: bool = False) -> list[Job]:
    """The jobs among some files, each of which has given `runs`."""
    candidates: dict[str, Job] = defaultdict(dict)
    for path, own in runs.items():
        name, rank = _identity(path, own)
        candidates["" if one_job else name][path] = rank
    jobs: list[Job] = []
    for files in candidates.values():
        if one_job:
            jobs.append(_numbered(files))
            continue
        ranks = {rank for rank in files.values() if rank is not None}
        # The first rank's file may have no number. Runs with LoRA ranks 8 and 16 are not one job.
        first = 0 in ranks or None in files.values()
        by_rank = all("rank" in path.lower() for path in files)
        if not ranks:
            jobs.append(files)
        elif first or (by_rank and max(ranks) - min(ranks) < len(ranks)):
            jobs.append({path: rank or 0 for path, rank in files.items()})
        else:
            jobs += [{p: r for p, r in files.items() if r == rank} for rank in sorted(ranks)]
    return jobs


def _identity(path: str, runs: Sequence[Run]) -> tuple[str, int | None]:
    """What the names of a job's files share, and this file's rank."""
    folder, file = os.path.split(os.path.abspath(path))
    above, parent = os.path.split(folder)
    above, grandparent = os.path.split(above)
    name = _STREAM.sub("out", f"{grandparent}/{parent}/{file}")
    if matches := list(_RANK.finditer(name)):
        last = matches[-1]
        shared = name[: last.start()] + (last[3] or "") + name[last.end() :]
        return f"{above}/{shared}", int(last[2] or last[4])
    labels = {rank for run in runs for rank in run.ranks}
    # Otherwise a number in the name is a rank only if the file's own lines say so.
    if len(labels) == 1 and (numbers := list(re.finditer(rf"(?<!\d)0*{min(labels)}(?!\d)", name))):
        last = numbers[-1]
        return f"{above}/{name[: last.start()]}#{name[last.end() :]}", min(labels)
    return f"{above}/{name}", None


def _numbered(files: Job) -> Job:
    """Files that give no rank count in the order in which they were named."""
    if None not in files.values():
        return files
    streams = list(dict.fromkeys(_STREAM.sub("out", path) for path in files))
    return {path: streams.index(_STREAM.sub("out", path)) for path in files}


def join(job: Job, runs: Mapping[str, Sequence[Run]]) -> list[Run]:
    """A job's runs. Where its files hold several, they are matched from the last one back."""
    joined = []
    for back in range(max(len(runs[path]) for path in job), 0, -1):
        parts = [(job[path], runs[path][-back]) for path in job if len(runs[path]) >= back]
        joined.append(parts[0][1] if len(parts) == 1 else _joined(parts))
    return joined


def _joined(parts: Sequence[tuple[int | None, Run]]) -> Run:
    sources = [run.source for _, run in parts]
    common = os.path.commonpath(list(map(os.path.abspath, sources)))
    short = {source: os.path.relpath(source, common) for source in sources}
    by_size = sorted(parts, key=lambda part: _size(part[1]))
    base = by_size[-1][1]
    # Of each rank's files that have a curve, the one with the most readings gives it.
    curves: dict[str, dict[int, Series]] = defaultdict(dict)
    for rank, run in by_size:
        for name, own in run.series.items() if run.unit == base.unit else ():
            curves[name][rank or 0] = replace(own, files={rank or 0: short[run.source]})
    ranks = {rank for rank, _ in parts if rank is not None}
    events = [
        replace(event, file=short[run.source], rank=rank if event.rank is None else event.rank)
        for rank, run in parts
        for event in run.events
    ]
    others = f" and {len(sources) - 1} more files" if len(sources) > 2 else f" and {sources[1]}"
    return replace(
        base,
        source=sources[0] + others,
        files=tuple(sources),
        series={name: _series(by_rank) for name, by_rank in curves.items()},
        workers=max(len(ranks), *(run.workers for _, run in parts)),
        marks=base.marks or next((run.marks for _, run in parts if not run.series), {}),
        events=tuple(events),
        reported=tuple(found for _, run in parts for found in run.reported),
        gaps=tuple(dict.fromkeys(gap for _, run in parts for gap in run.gaps)),
    )


def _size(run: Run) -> tuple[int, int]:
    """How many readings it has of how well the model does, and how many of any kind."""
    sizes = {name: len(series.value) for name, series in run.series.items()}
    quality = sum(size for name, size in sizes.items() if name.startswith(("train_", "val_")))
    return quality, sum(sizes.values())


def _series(by_rank: Mapping[int, Series]) -> Series:
    own = max(by_rank.values(), key=lambda series: len(series.value))
    alike = {
        rank: replace(series, worker=np.full(len(series.value), float(rank)))
        for rank, series in sorted(by_rank.items())
        if series.label == own.label
    }
    order = np.argsort(np.concatenate([series.x for series in alike.values()]), kind="stable")
    arrays: dict[str, Any] = {
        name: np.concatenate([getattr(series, name) for series in alike.values()])[order]
        for name in _ARRAYS
    }
    files = {rank: series.files[rank] for rank, series in alike.items()}
    return replace(own, shared=own.shared or len(alike) > 1, files=files, **arrays)

"""Runs `gradwire train` on forked ranks, which start in a fraction of the command's time."""

import json
import os
import signal
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from safetensors.torch import load_file

from gradwire import cli
from ranks import context

TRAIN = [sys.executable, "-m", "gradwire", "train"]


@dataclass
class Result:
    statuses: list[int]
    out: str
    errors: list[str]


def _rank(words, env, folder, prepare):
    # The shell's thread count may be more than each rank's share of this machine's cores.
    os.environ.pop("OMP_NUM_THREADS", None)
    os.environ.update(env)
    for descriptor, name in ((1, "out"), (2, "err")):
        with open(folder / f"{name}{env['RANK']}", "w") as file:
            os.dup2(file.fileno(), descriptor)
    os.chdir(Path(__file__).parent)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if prepare is not None:
        prepare()
    sys.exit(cli.main(["train", "--device", "cpu", *words]))


def run(flags, *paths, workers=2, env=None, prepare=None, by_rank=None, meanwhile=None):
    """Each `{}` in `flags` takes a path. `meanwhile` gets the processes while they run."""
    paths = iter(paths)
    words = [str(next(paths)) if word == "{}" else word for word in flags.split()]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        shared = {"WORLD_SIZE": str(workers), "GRADWIRE_STORE": f"{name}/store", **(env or {})}
        processes = [
            context().Process(
                target=_rank,
                args=(
                    words + (by_rank or {}).get(r, []),
                    shared | {"RANK": str(r)},
                    folder,
                    prepare,
                ),
            )
            for r in range(workers)
        ]
        try:
            for process in processes:
                process.start()
            if meanwhile is not None:
                meanwhile(processes)
            deadline = time.monotonic() + 100
            for process in processes:
                process.join(max(0, deadline - time.monotonic()))
            statuses = [process.exitcode for process in processes]
        finally:
            for process in processes:
                process.kill()
                process.join()
        texts = [
            [path.read_text() for path in sorted(folder.glob(f"{n}*"))] for n in ("out", "err")
        ]
    return Result(statuses, "".join(texts[0]), texts[1])


def train(flags, *paths, **options):
    """The output of a run that must succeed quietly."""
    result = run(flags, *paths, **options)
    assert not any(result.statuses) and not any(result.errors), result
    return result.out


def refusal(flags, *paths, **options):
    """Rank 0's message."""
    result = run(flags, *paths, **{"workers": 1, **options})
    assert result.statuses[0] == 2 and "Traceback" not in "".join(result.errors), result
    return result.errors[0]


def weights(folder):
    return load_file(folder / "model.safetensors")


def summary(folder):
    return json.loads((folder / "summary.json").read_text())


def records(folder, kind):
    lines = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return [line for line in lines if line["kind"] == kind]

"""Measures a row: allocations under the profiler, fresh processes' peaks, and interleaved times."""

import gc
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from itertools import accumulate
from pathlib import Path

import torch
from torch.profiler import ProfilerActivity, profile

from gradwire.bench.activations import rows
from gradwire.bench.activations.contenders import Variant
from gradwire.bench.activations.rows import Row, RowUsage, Usage
from gradwire.bench.rounds import interleave, timed
from gradwire.errors import GradwireError
from gradwire.world.gauges import peak_resident_bytes

#: A timed block has as many steps as fill this many seconds, and at least one.
_BLOCK_SECONDS = 0.02
_PROCESS_STEPS, _PROCESS_SECONDS = 2, 900


def measure(row: Row) -> RowUsage:
    try:
        return _measure(row)
    except RuntimeError as error:
        if "allocate memory" not in str(error):
            raise
        raise GradwireError(f"{row.name} does not fit in memory. Lower --batch.") from None


def _measure(row: Row) -> RowUsage:
    field = {name: Variant(row, name) for name in row.contenders}
    exact, reference = {}, None
    for name, contender in field.items():
        outcome = contender.outcome()
        # The chunked loss rounds in its own way, so the others are compared with it.
        if name in (rows.PLAIN, rows.CHUNKED):
            reference = outcome
        assert reference is not None
        exact[name] = all(map(torch.equal, outcome, reference))
    del outcome, reference
    peaks = {name: peak_bytes(contender.step) for name, contender in field.items()}
    steps = max(1, int(_BLOCK_SECONDS / min(timed(field[rows.PLAIN].step) for _ in range(2))))
    seconds = interleave(
        {name: partial(timed, each.step, steps) for name, each in field.items()}, row.seconds
    )
    del field, contender
    gc.collect()
    records = [
        Usage(name, peaks[name], _process_peak(row, name), exact[name], seconds[name])
        for name in row.contenders
    ]
    return RowUsage(row, records, torch.__version__, torch.get_num_threads())


def peak_bytes(step: Callable[[], object]) -> int:
    """The peak of the running sum of what `step` allocates and frees on the CPU."""
    # The profiler's own log would go to the terminal.
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        step()
    with tempfile.TemporaryDirectory() as folder:
        profiler.export_chrome_trace(path := os.path.join(folder, "trace.json"))
        events = json.loads(Path(path).read_text())["traceEvents"]
    changes = sorted((e for e in events if e.get("name") == "[memory]"), key=lambda e: e["ts"])
    return max(accumulate(int(event["args"]["Bytes"]) for event in changes), default=0)


def _process_peak(row: Row, name: str) -> int | None:
    """The peak resident bytes of a fresh process that takes a few steps, if the system tells it."""
    command = [sys.executable, "-P", "-m", __name__, json.dumps(asdict(row)), name]
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=_PROCESS_SECONDS)
    except subprocess.TimeoutExpired:
        raise GradwireError(f"{name} took over {_PROCESS_SECONDS} s. Lower --batch.") from None
    if done.returncode:
        last = done.stderr.strip().rpartition("\n")[2] or f"exit status {done.returncode}"
        raise GradwireError(f"{name} failed in a process of its own: {last}")
    return int(done.stdout.split()[-1]) or None


def _main() -> None:
    contender = Variant(Row(**json.loads(sys.argv[1])), sys.argv[2])
    for _ in range(_PROCESS_STEPS):
        contender.step()
    print(peak_resident_bytes() or 0)


if __name__ == "__main__":
    _main()

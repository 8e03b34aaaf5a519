"""A meter for any training loop."""

import os
import time
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, Self

from torch import Tensor

from gradwire import world
from gradwire.comm import team
from gradwire.errors import UsageError
from gradwire.health import breakdown, timesheet
from gradwire.train.metrics import MetricsWriter, RunningMeans
from gradwire.world import gauges

Reading = dict[str, Any]
_OWN = (
    *("version", "kind", "epoch", "step", "first_batch", "batch", "samples", "seconds"),
    *("samples_per_sec", "peak_memory_bytes", "peak_gpu_bytes", "energy_joules", "power_watts"),
    breakdown.KEY,
)


class Speedometer:
    """Reports the whole job's speed, metrics, peak memory and energy, every few steps.

    All ranks must call `update`, `flush`, `start_epoch` and `close` equally often.

    Args:
        out: A folder, where rank 0 appends each reading to `metrics.jsonl`.
        every: Steps between readings. Only a reading makes the ranks wait for each other.
        tensorboard: Also write to `out/tensorboard`.
        quiet: Do not print the line of MXNet's Speedometer for each reading.
        step: The steps that were done before, when resuming.
    """

    def __init__(
        self,
        out: str | os.PathLike[str] | None = None,
        *,
        every: int = 20,
        tensorboard: bool = False,
        quiet: bool = False,
        step: int = 0,
    ) -> None:
        if not isinstance(every, int) or every < 1:
            raise UsageError(f"every must be a number of steps from 1 up, not {every!r}.")
        if not isinstance(out, str | os.PathLike | None) or (tensorboard and out is None):
            raise UsageError(f"out must be the folder to write to, not {out!r}.")
        first = world.place()[0] == 0
        self._writer = MetricsWriter(Path(out), tensorboard, step) if first and out else None
        self._every, self._printing, self._step = every, first and not quiet, step
        self._epoch = self._first_batch = self._batch = 0
        self._lr: float | None = None
        self._energy, self._read_at = gauges.Energy(), time.perf_counter()
        self._restart()

    def start_epoch(self, epoch: int, batch: int = 0) -> None:
        """Report any steps that are left, and restart the clock, so that pauses do not count."""
        self.flush()
        self._epoch, self._first_batch, self._batch = epoch, batch, batch
        self._restart()

    def update(
        self,
        samples: int,
        /,
        *,
        weight: float | None = None,
        lr: float | None = None,
        **metrics: float | Tensor,
    ) -> Reading | None:
        """Count a step, and return the reading if one is due.

        `samples` is the size of this rank's batch. `metrics` are its means over those samples, or
        over `weight` tokens. `lr` is reported as last given.
        """
        if taken := metrics.keys() & _OWN:
            raise UsageError(f"The Speedometer has its own {min(taken)!r}. Rename that metric.")
        if not int(samples) >= 0 <= (weight := float(samples if weight is None else weight)):
            raise UsageError(f"samples and weight must be 0 or more, not {samples} and {weight}.")
        self._running.add(int(samples), weight, metrics)
        self._lr = self._lr if lr is None else float(lr)
        self._step += 1
        self._batch += 1
        self._ended = time.perf_counter()
        return self.flush() if self._batch % self._every == 0 else None

    def flush(self) -> Reading | None:
        """Take a reading of the steps since the last one, if there are any."""
        if self._batch == self._first_batch:
            return None
        joules = self._energy.joules()
        ranks = team.gather(
            {
                "totals": self._running.totals(),
                "seconds": self._ended - self._began,
                "peak_memory_bytes": gauges.peak_resident_bytes(),
                "peak_gpu_bytes": gauges.peak_gpu_bytes(),
                "joules": {key: value - self._joules[key] for key, value in joules.items()},
                "metered": time.perf_counter() - self._began,
            }
        )
        running = RunningMeans.of(rank["totals"] for rank in ranks)
        seconds = max(rank["seconds"] for rank in ranks)
        reading = {
            "kind": "steps",
            "epoch": self._epoch,
            "step": self._step,
            "first_batch": self._first_batch,
            "batch": self._batch,
            **({} if self._lr is None else {"lr": self._lr}),
            **running.means(),
            "samples": running.samples,
            "seconds": seconds,
            "samples_per_sec": running.samples / seconds,
            **_gauges(ranks),
        }
        if (found := timesheet.latest(self._read_at)) is not None:
            reading[breakdown.KEY] = asdict(found)
        self._read_at = time.perf_counter()
        self._first_batch = self._batch
        self._restart(self._ended)
        if self._writer is not None:
            self._writer.write(reading)
        if self._printing:
            print(line(reading, running.means()), flush=True)
        return reading

    def log(self, kind: str = "epoch", **values: Any) -> None:
        """Write values that are already the whole job's, such as validation's. It never waits."""
        plain = {k: v.tolist() if hasattr(v, "tolist") else v for k, v in values.items()}
        if self._writer is not None:
            self._writer.write({"kind": kind, "epoch": self._epoch, "step": self._step, **plain})

    def close(self) -> None:
        """Report any steps that are left, and close the files."""
        self.flush()
        if self._writer is not None:
            self._writer.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        if kind is not None:
            # The other ranks may never come to a last reading.
            self._first_batch = self._batch
        self.close()

    def _restart(self, at: float | None = None) -> None:
        self._running, self._joules = RunningMeans(), self._energy.joules()
        self._began = self._ended = time.perf_counter() if at is None else at


def line(reading: Mapping[str, Any], metrics: Mapping[str, float]) -> str:
    """A reading as MXNet's log parsers expect it."""
    return (
        f"Epoch[{reading['epoch']}] Batch [{reading['first_batch']}-{reading['batch']}]"
        f"\tSpeed: {reading['samples_per_sec']:.2f} samples/sec"
    ) + "".join(f"\t{name}={value:f}" for name, value in metrics.items())


def _gauges(ranks: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """What every rank could measure. A sum over only some would pass for the whole."""
    found: dict[str, Any] = {}
    for name in ("peak_memory_bytes", "peak_gpu_bytes"):
        if None not in (peaks := [rank[name] for rank in ranks]):
            found[name] = max(peaks)
    kinds = set.intersection(*({key.split()[0] for key in rank["joules"]} for rank in ranks))
    meters = {
        key: (joules, rank["metered"])
        for rank in ranks
        for key, joules in rank["joules"].items()
        if key.split()[0] in kinds
    }
    if meters:
        found["energy_joules"] = sum(joules for joules, _ in meters.values())
        found["power_watts"] = sum(joules / seconds for joules, seconds in meters.values())
        found["energy_of"] = sorted(kinds)
    return found

"""Times contenders against each other, on every rank at once.

A contender's turn is a block of steps. gradwire leaves part of a step for the next forward, so a
block times only whole periods: from the end of an untimed lead-in step to the end of a later step.
"""

import gc
import logging
import statistics
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any

import torch

from gradwire.bench.case import MAX_BUDGET_SECONDS, Case, format_rate, least_bytes
from gradwire.bench.contenders import Contender, Ddp, Gradwire, PowerSgd, Way, ddp_settings
from gradwire.bench.frameworks.hosted import HostedDdp, HostedGradwire
from gradwire.bench.group import RankGroup
from gradwire.bench.network import sent_bytes
from gradwire.bench.results import Block, LinkLoad, Timings
from gradwire.bench.rounds import interleave
from gradwire.bench.workloads import TrainingWorkload, gradient_bytes

log = logging.getLogger(__name__)

# Shares of the time budget. Warm-up takes what it needs, and the rounds get the rest.
_COMPUTE_SHARE, _SWEEP_SHARE = 0.04, 0.15
_WANTED_ROUNDS = 10
_MAX_BLOCK_SECONDS, _MIN_BLOCK_STEPS = 3.0, 2
# A step this long evens out noise by itself, and two of them would not fit the row.
_LONG_STEP_SECONDS = 8.0


class _Stopwatch:
    """Times steps. On a GPU it records events, since a wait would stall the next launches."""

    def __init__(self, device: str) -> None:
        self._on_gpu = device == "cuda"
        self._times: list[float] = []
        self._events: list[torch.cuda.Event] = []
        self.lap()

    def lap(self) -> None:
        if self._on_gpu:
            self._events.append(torch.cuda.Event(enable_timing=True))
            self._events[-1].record()
        else:
            self._times.append(time.perf_counter())

    def read(self) -> list[float]:
        """Seconds from the start to each lap, once the device is idle."""
        if not self._on_gpu:
            return [at - self._times[0] for at in self._times[1:]]
        torch.cuda.synchronize()
        return [self._events[0].elapsed_time(event) / 1e3 for event in self._events[1:]]


class Race:
    """The phases of one row. Every method is collective, and gives all ranks the same answer."""

    def __init__(self, case: Case, work: TrainingWorkload, group: RankGroup) -> None:
        self._case, self._work, self._group = case, work, group
        self._start = time.monotonic()

    def measure_compute(self) -> tuple[float, int]:
        """Seconds a step with all ranks busy and none communicating, and the gradients' bytes."""
        log.info("timing compute")
        alone = Contender(self._case, self._work, self._group.rank)
        seconds = self._typical_step(alone, _COMPUTE_SHARE * self._case.seconds, min_steps=5)
        return seconds, gradient_bytes(alone.model)

    def set_up_link(self) -> LinkLoad:
        """Times compute, and then shapes the link, or measures it if it is a real one."""
        case, (compute_seconds, nbytes) = self._case, self.measure_compute()
        rate = case.rate
        if case.wire_ratio is not None:
            rate = 8 * least_bytes(nbytes, len(case.hosts)) / (case.wire_ratio * compute_seconds)
        if rate is not None:
            self._group.shape(rate)
        elif len(self._group.hosts) > 1:
            rate = self._group.link_rate()
        wire = format_rate(rate) if rate else "loopback"
        log.info("compute %.1f ms a step, link %s", 1e3 * compute_seconds, wire)
        return LinkLoad(rate=rate, compute_seconds=compute_seconds, gradient_bytes=nbytes)

    def sweep(self, gradient_bytes: int) -> tuple[dict[str, float], list[Contender]]:
        """Seconds a step of every setting of other libraries, and the fastest, ready to run."""
        case = self._case
        ddp: Any = HostedDdp if case.framework else Ddp
        sizes = ddp_settings(case, gradient_bytes / self._work.scale)
        libraries: list[Sequence[Way]] = [[partial(ddp, bucket_mib=size) for size in sizes]]
        if case.shard:
            # Importing FSDP2 takes seconds.
            from gradwire.bench import sharding

            fsdp, deepspeed = sharding.fsdp_settings(case), sharding.deepspeed_settings(case)
            libraries = [fsdp] if case.shard == "weights" else [*libraries, fsdp[1::2]]
            libraries.append(deepspeed)
        share = _SWEEP_SHARE * case.seconds / sum(map(len, libraries))
        times: dict[str, float] = {}
        finalists: list[Contender] = []
        for ways in libraries:
            best: list[Contender] = []
            for way in ways:
                best.append(way(case, self._work, self._group.rank))
                name = best[-1].name
                times[name] = self._typical_step(best[-1], share, min_steps=_MIN_BLOCK_STEPS)
                log.info("%s: %.1f ms a step", name, 1e3 * times[name])
                # Losers go at once, since a copy of a large model for every setting may not fit.
                best.sort(key=lambda contender: times[contender.name])
                if len(best) > (case.finalists if best[0].peer else 1):
                    best.pop().close()
                gc.collect()
            finalists += best
        return times, finalists

    def ours(self) -> list[Contender]:
        """The contenders that are not swept, with their tuning done."""
        kind = HostedGradwire if self._case.framework else Gradwire
        ways: list[Way] = [kind]
        if self._case.baseline and self._case.shard:
            unsharded = replace(self._case, shard=None, keep_weights=False)
            ways.append(lambda _, work, rank: Gradwire(unsharded, work, rank))
        elif self._case.baseline:
            ways.append(partial(kind, priority=False))
        ways += [PowerSgd] if self._case.compression == "2bit" else []
        contenders = []
        for way in ways:
            contender = way(self._case, self._work, self._group.rank)
            log.info("warming up %s", contender.name)
            self._run(contender, contender.warm_up_steps)
            contenders.append(contender)
        return contenders

    def rounds(self, contenders: Sequence[Contender], step_seconds: float) -> list[Timings]:
        """Runs rounds until the budget is spent. `step_seconds` is a guess that sizes blocks."""
        elapsed = self._group.mean(time.monotonic() - self._start)
        share = (self._case.seconds - elapsed) / _WANTED_ROUNDS / len(contenders)
        least = 1 if step_seconds > _LONG_STEP_SECONDS else _MIN_BLOCK_STEPS
        steps = max(least, round(min(share, _MAX_BLOCK_SECONDS) / step_seconds))
        log.info("timing rounds of %d steps a contender", steps)

        blocks = interleave(
            {contender.name: partial(self.block, contender, steps) for contender in contenders},
            self._case.seconds - elapsed,
            limit=MAX_BUDGET_SECONDS - elapsed,
            agree=self._group.mean,
        )
        records = [
            Timings(
                name=contender.name,
                peer=contender.peer,
                blocks=blocks[contender.name],
                identical_weights=self._group.agree(contender.digest()),
                stats=contender.stats(),
            )
            for contender in contenders
        ]
        for contender in contenders:
            contender.close()
        return records

    def block(self, contender: Contender, steps: int) -> Block:
        """A lead-in step, `steps` timed steps and a drain."""
        before, started = sent_bytes(), time.process_time()
        ends = self._run(contender, 1 + steps)
        processor = (time.process_time() - started) / (1 + steps)
        # Bytes do not stop at a step's end, so they are counted from one idle link to the next.
        # The busiest interface is the one that carries the job.
        moved = [total - before.get(name, total) for name, total in sent_bytes().items()]
        ranks = self._group.gather(
            [ends[-1] - ends[0], max(moved, default=0) / (1 + steps), processor]
        )
        sent = [ranks[leader][1] for leader in self._group.leaders]
        return Block(
            steps=steps,
            seconds=[rank[0] for rank in ranks],
            processor=[rank[2] for rank in ranks],
            sent=sent if len(sent) > 1 and all(sent) else [],
        )

    def _run(self, contender: Contender, steps: int) -> list[float]:
        """Seconds until the end of each step. All ranks are idle before and after."""
        self._group.barrier()
        stopwatch = _Stopwatch(self._case.device)
        for _ in range(steps):
            contender.step()
            stopwatch.lap()
        contender.drain()
        ends = stopwatch.read()
        self._group.barrier()
        return ends

    def _typical_step(self, contender: Contender, seconds: float, min_steps: int) -> float:
        """The median step of a new contender that defers nothing, over about `seconds`."""
        # The step after the warm-up still touches new memory, so it only serves as a guess.
        ends = self._run(contender, contender.warm_up_steps + 1)
        guess = self._group.mean(ends[-1] - ends[-2])
        if guess > _LONG_STEP_SECONDS and contender.peer:
            return guess
        ends = [0.0, *self._run(contender, max(min_steps, round(seconds / guess)))]
        return self._group.mean(statistics.median(end - start for start, end in pairwise(ends)))

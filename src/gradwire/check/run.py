"""One rank's part in a check: its phases in order, each with a deadline."""

import logging
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import torch

from gradwire import heap, world
from gradwire.check import inventory, links, report, verdict
from gradwire.check.results import Results
from gradwire.check.trial import DdpTrial
from gradwire.comm import team
from gradwire.errors import GradwireError, PeerError, UsageError
from gradwire.launch import WorkerError, launch, watchdog

_PHASE_SECONDS = 180.0
_FIRST_COLLECTIVE_SECONDS = 60.0
#: Bits a second that size the model if no link could be measured.
_UNKNOWN_RATE = 1e8
_SEE_OTHERS = "See the other ranks' output. A rank may have stopped, or a link may lose packets."
_NCCL_FIX = (
    "On GPUs, set NCCL_SOCKET_IFNAME on each host to the interface that reaches the others; "
    "NCCL_DEBUG=INFO shows more. Otherwise give all cards and switches one MTU."
)


@dataclass(frozen=True, kw_only=True)
class CheckOptions:
    #: "auto", "cpu" or "cuda".
    device: str
    seconds: float
    timeout: float
    json: bool


def start(request: CheckOptions, worker_argv: Sequence[str]) -> None:
    """Check the launcher's job, or else this machine. It raises if there is a problem."""
    if request.device == "cuda":
        world.require_gpu()
    if not world.launched():
        return launch(worker_argv, max(2, torch.cuda.device_count()))
    if world.place()[1] < 2:
        raise UsageError("This job has one rank, so nothing travels. Start two or more.")
    return _Check(request).run()


class _Check:
    def __init__(self, request: CheckOptions) -> None:
        self._request, self._results, self._rank = request, Results(), world.place()[0]

    def run(self) -> None:
        try:
            self._measure()
        except GradwireError as error:
            self._results.failure = str(error)
        findings = self._print()
        if self._results.failure is None:
            # A launcher ends all ranks as soon as one fails, so rank 0 must have printed.
            with suppress(PeerError):
                team.barrier()
        if any(finding.is_problem for finding in findings):
            raise WorkerError(f"gradwire: check: {report.verdict(findings)}", 1)

    def _measure(self) -> None:
        request, results = self._request, self._results
        # The trial may be network-bound, which the live checks would remark on.
        logging.getLogger("gradwire").addHandler(logging.NullHandler())
        device = world.init(timeout=request.timeout).device
        with self._phase("listing the hosts"):
            team.require_same({"--device": request.device, "--seconds": request.seconds})
            team.share_cores()
            results.ranks = inventory.take(
                torch.device("cpu") if request.device == "cpu" else device
            )
        with self._phase("measuring the links"):
            results.links = links.measure(results.ranks, self._rank)
        # gradwire would do this later, and DDP gains from it too.
        heap.keep_warm()
        kind = "cuda" if all(each.device == "cuda" for each in results.ranks) else "cpu"
        with self._phase("timing an all-reduce", _FIRST_COLLECTIVE_SECONDS, _NCCL_FIX):
            trial = DdpTrial(kind, min(results.rates, default=_UNKNOWN_RATE), request.seconds)
            results.all_reduce = trial.time_all_reduce()
        with self._phase("comparing weights with DDP's"):
            results.weights = trial.compare_weights()
        with self._phase("timing gradwire and DDP", _PHASE_SECONDS + request.seconds):
            results.speed = trial.compare_speed()

    @contextmanager
    def _phase(
        self, doing: str, seconds: float = _PHASE_SECONDS, fix: str = _SEE_OTHERS
    ) -> Iterator[None]:
        def explain() -> None:
            self._results.failure = (
                f"Rank {self._rank} was still {doing} after {seconds:g} s.\n{fix}"
            )
            self._print()

        if self._rank == 0 and not self._request.json:
            print(f"{doing[0].upper()}{doing[1:]}", flush=True)
        try:
            with watchdog(seconds, explain):
                yield
        except GradwireError:
            raise
        except RuntimeError as error:
            cause = str(error).strip().partition("\n")[0]
            raise GradwireError(f"Rank {self._rank} failed {doing}: {cause}\n{fix}") from error

    def _print(self) -> list[verdict.CheckFinding]:
        """Rank 0 reports. The others tell only of a failure, which rank 0 may never hear of."""
        results = self._results
        findings = verdict.judge(results)
        if self._rank == 0 and self._request.json:
            print(report.as_json(results, findings), flush=True)
        elif self._rank == 0:
            print(f"\n{report.as_text(results, findings)}", flush=True)
        elif results.failure is not None:
            print(f"gradwire: error: {results.failure}", file=sys.stderr, flush=True)
        return findings

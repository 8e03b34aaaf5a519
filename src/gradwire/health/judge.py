"""Turns all ranks' vitals into findings. Each kind is reported once."""

import logging
from collections import Counter, deque
from collections.abc import Callable, Sequence
from dataclasses import replace
from statistics import median, median_high

import torch
from torch import Tensor

from gradwire import compat
from gradwire.findings import INPUT_SHARE, LEAST_SECONDS, Finding, Severity, finding
from gradwire.health.drift import Causes
from gradwire.health.remedies import NetworkBound
from gradwire.health.timesheet import Timesheet
from gradwire.health.vitals import NONE, TURNS, Vitals, turn

log = logging.getLogger("gradwire")

_SAME_ROUNDS = 5
# GradScaler halves its scale at each overflow, and float32 has no more halvings than this in it.
_SKIPPED_ROUNDS = 150
# Times are judged on this many rounds, every few rounds, once the first ones are over.
_WINDOW, _EVERY, _SETTLED = 15, 5, 20
# Input is judged on this many timed steps, at least and at most.
_FEWEST_TIMED, _MOST_TIMED = 3, 5
SLOWER, NETWORK_SHARE = 1.5, 0.3

#: Given a step's seconds and the least that any rank waits in it: a finding about the network.
NetworkCheck = Callable[[float, float], Finding | None]


class Judge:
    """It adds to `findings`. Vitals index `named`, and the first are those of rank `first`."""

    def __init__(
        self,
        named: Sequence[tuple[str, Tensor]],
        findings: list[Finding],
        timesheet: Timesheet,
        causes: Causes,
        *,
        logs: bool,
        first: int,
    ) -> None:
        self._named, self.findings, self._logs, self._first = named, findings, logs, first
        self._timesheet, self._causes = timesheet, causes
        #: For how many more rounds the weights may rightly differ.
        self._excused = 0
        self._recent: deque[Sequence[Vitals]] = deque(maxlen=_WINDOW + _EVERY)
        self._twins: Counter[tuple[int, int]] = Counter()
        #: Gradients that were not finite, until it shows whether they have reached the weights.
        self._suspects: tuple[int, dict[int, int]] | None = None
        self._spoiled_rounds = 0

    def hear(self, ranks: Sequence[Vitals], step: int, network: NetworkCheck | None) -> None:
        """Take in the round of `step`. Call `confirm` once that step may have been applied."""
        self._timesheet.hear([vitals.times for vitals in ranks])
        round, excused = ranks[0].round, self._excused
        self._excused = max(0, excused - 1)
        if round == NONE:
            return
        self._recent.append(ranks)
        bad = {rank: vitals.bad for rank, vitals in enumerate(ranks) if vitals.bad != NONE}
        self._suspects = (step, bad) if bad else None
        self._spoiled_rounds = self._spoiled_rounds + 1 if bad else 0
        if len(ranks) > 1:
            self._compare_gradients(ranks, step)
            if not excused and any(vitals.weights != ranks[0].weights for vitals in ranks):
                self._name_drift(ranks, step)
        if round % _EVERY == _EVERY - 1:
            self._count_threads(ranks)
            if round + 1 >= _SETTLED:
                self._judge_pace(step)
                self._judge_input(step)
            if network and round + 1 >= 2 * _EVERY and not self._has("network_bound"):
                self._judge_network(network)

    def excuse_weights(self) -> None:
        """A rank lags on purpose. Checksums that it takes now come up to two rounds later."""
        self._excused = 2

    def confirm(self) -> None:
        """GradScaler, or the script, may skip or mend a step. Only spoiled weights are a fault."""
        if self._suspects is None or self._has("nan"):
            return
        (step, bad), ranks = self._suspects, len(self._recent[-1])
        with torch.no_grad():
            spoiled = any(not self._named[n][1].isfinite().all() for n in set(bad.values()))
        if not spoiled and self._spoiled_rounds < _SKIPPED_ROUNDS:
            return
        first = min(bad)
        evidence = (
            f"At step {step}, the gradient of {self._named[bad[first]][0]} was NaN or infinite"
        )
        if len(bad) < ranks:
            others = f", as was one on {name_ranks(sorted(bad)[1:])}" if len(bad) > 1 else ""
            evidence += f" on rank {self._first + first}{others}."
            evidence += " The other ranks' were finite, so look at that batch."
        else:
            evidence += f" on rank {self._first + first}" + (
                ", and so was one on every rank." if ranks > 1 else "."
            )
        evidence += " It is the first such gradient in backward."
        if spoiled:
            evidence += " It has reached the weights."
        else:
            evidence += f" None of the last {_SKIPPED_ROUNDS} steps has had finite gradients."
        self._report("nan", "error", evidence)

    def _compare_gradients(self, ranks: Sequence[Vitals], step: int) -> None:
        ordered = sorted((v.gradients, rank) for rank, v in enumerate(ranks) if v.gradients > 0)
        twins, first = Counter[tuple[int, int]](), (0.0, NONE)
        for total, rank in ordered:
            # Ranks with other processors or threads round the same gradient differently.
            if total - first[0] <= 1e-6 * first[0]:
                pair = min(rank, first[1]), max(rank, first[1])
                twins[pair] = self._twins[pair] + 1
            else:
                first = total, rank
        self._twins = twins
        if twins and (same := [pair for pair, count in twins.items() if count >= _SAME_ROUNDS]):
            who = name_ranks(sorted({rank for pair in same for rank in pair}))
            evidence = f"The gradients of {who} were identical {_SAME_ROUNDS} times in a row"
            self._report("duplicate_data", "warning", f"{evidence}, up to step {step}.")

    def _name_drift(self, ranks: Sequence[Vitals], step: int) -> None:
        for place, (name, param) in enumerate(self._named[turn(ranks[0].round)]):
            sums = [vitals.weights[4 * place : 4 * place + 4] for vitals in ranks]
            usual = Counter(sums).most_common(1)[0][0]
            if odd := [rank for rank, checksum in enumerate(sums) if checksum != usual]:
                evidence = (
                    f"Before step {step}, parameter {name} on {name_ranks(odd)} differed from that "
                    f"on rank {sums.index(usual)}. Each parameter is compared every {TURNS} steps."
                )
                found = finding("workers_disagree", "error", evidence)
                return self._add(replace(found, advice=self._causes.of(param) or found.advice))
        return None

    def _count_threads(self, ranks: Sequence[Vitals]) -> None:
        threads, sharers = Counter[int](), Counter[int]()
        for vitals in ranks:
            threads[vitals.place] += vitals.threads
            sharers[vitals.place] += 1
        for vitals in ranks:
            total, count = threads[vitals.place], sharers[vitals.place]
            # With one thread a rank, there is nothing left to give up.
            if total > max(vitals.cores, count):
                who = name_ranks(
                    [
                        self._first + r
                        for r, other in enumerate(ranks)
                        if other.place == vitals.place
                    ]
                )
                evidence = f"The {total} threads of {who} compete for {vitals.cores} cores."
                each = max(1, vitals.cores // count)
                advice = f"Set OMP_NUM_THREADS={each}, or call torch.set_num_threads({each})."
                return self._add(Finding("oversubscribed", "warning", evidence, advice))
        return None

    def _judge_pace(self, step: int) -> None:
        by_rank = list(zip(*self._recent, strict=True))
        busy = [sorted(v.busy for v in rounds[-_WINDOW:]) for rounds in by_rank]
        typical = [times[_WINDOW // 2] for times in busy]
        slowest = typical.index(max(typical))
        usual = median_high(typical[:slowest] + typical[slowest + 1 :] or typical)
        # Its quicker steps must be slow too, or it has only been unlucky.
        if busy[slowest][_WINDOW // 5] > max(SLOWER * usual, usual + LEAST_SECONDS):
            evidence = (
                f"By step {step}, rank {slowest} takes {in_ms(typical[slowest])} for its part of a "
                f"step, and the others {in_ms(usual)}. They wait for it."
            )
            self._report("straggler", "warning", evidence)

    def _judge_input(self, step: int) -> None:
        steps = list(self._timesheet.steps)[-_MOST_TIMED:]
        steps = [ranks for ranks in steps if all(times.early_input != NONE for times in ranks)]
        # Beside compiled code, the calls of other modules are not seen, and would pass for input.
        if len(steps) < _FEWEST_TIMED or compat.compiler_is_used():
            return
        seconds = median(max(times.seconds for times in ranks) for ranks in steps)
        # A pause in the middle of a pass on some ranks alone is a straggler's.
        late = median(min(times.late_input for times in ranks) for ranks in steps)
        early = [median(times.early_input for times in own) for own in zip(*steps, strict=True)]
        limit = max(INPUT_SHARE * seconds, LEAST_SECONDS)
        if starved := [rank for rank, pause in enumerate(early) if pause + late > limit]:
            first, who = early[starved[0]], name_ranks([self._first + rank for rank in starved])
            places = {"step() and the next forward": first, "forward and backward": late}
            where = " and between ".join(
                place for place, pause in places.items() if pause > (first + late) / 10
            )
            evidence = (
                f"By step {step}, {in_ms(first + late)} of a step's {in_ms(seconds)} pass between "
                f"{where} on {who}, outside any model. That is where batches are loaded."
            )
            self._report("input_bound", "warning", evidence)

    def _judge_network(self, network: NetworkCheck) -> None:
        """A straggler waits for nobody, so what all ranks wait for is the network."""
        rounds = list(self._recent)[-_EVERY - 1 :]
        waits = sorted(min(vitals.waited for vitals in ranks) for ranks in rounds)
        seconds = median(ranks[0].busy + ranks[0].waited for ranks in rounds)
        if waits[0] > max(NETWORK_SHARE * seconds, LEAST_SECONDS):
            self._add(found := network(seconds, median(waits)))
            if isinstance(found, NetworkBound):
                self._timesheet.planned = found.remedies

    def _has(self, code: str) -> bool:
        return any(found.code == code for found in self.findings)

    def _report(self, code: str, severity: Severity, evidence: str) -> None:
        self._add(finding(code, severity, evidence))

    def _add(self, found: Finding | None) -> None:
        if found is not None and not self._has(found.code):
            self.findings.append(found)
            if self._logs:
                log.log(
                    logging.ERROR if found.severity == "error" else logging.WARNING, "%s", found
                )


def name_ranks(ranks: Sequence[int]) -> str:
    if len(ranks) == 1:
        return f"rank {ranks[0]}"
    last = f"{len(ranks) - 7} more" if len(ranks) > 8 else ranks[-1]
    return f"ranks {', '.join(map(str, ranks[: min(7, len(ranks) - 1)]))} and {last}"


def in_ms(seconds: float) -> str:
    return f"{1e3 * seconds:,.0f} ms"

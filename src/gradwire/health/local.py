"""The live checks among hosts that take local steps. Their vitals travel with each fragment.

Their weights differ on purpose, but their anchors must be equal, and their changes must not be.
"""

import math
import time
from collections import Counter, deque
from collections.abc import Sequence
from statistics import median_high

import torch
from torch import Tensor

from gradwire.findings import LEAST_SECONDS, Finding, finding, listed
from gradwire.health import checksums
from gradwire.health.judge import NETWORK_SHARE, SLOWER, in_ms, log, name_ranks

#: Times are judged over this many fragments.
_WINDOW = 12
#: Weight decay alone changes unused rows alike on all hosts, but not every fragment of a round.
_SAME_CHANGES = 8


class LocalChecks:
    """Every rank has the same `findings`, and rank 0 logs them. A round has `steps`."""

    def __init__(self, rank: int, hosts: Sequence[Sequence[int]], steps: int) -> None:
        self._logs, self._firsts, self._steps = rank == 0, [host[0] for host in hosts], steps
        self.findings: list[Finding] = []
        self._times: deque[list[list[float]]] = deque(maxlen=_WINDOW + 1)
        self._twins = Counter[tuple[int, ...]]()

    def measure(self, anchor: Tensor, change: Tensor, step: int, waited: float) -> Tensor:
        """This rank's vitals. `change` is the size of what it sends, and `waited` a total."""
        (checksum,) = checksums.of_each([anchor])
        mine = [checksum, float(change), step, time.perf_counter() - waited, waited]
        return torch.tensor(mine, dtype=torch.float64, device="cpu")

    def judge(self, rows: Tensor, step: int) -> None:
        anchors, changes, *times = rows.T.tolist()
        if bad := [rank for rank, change in enumerate(changes) if not math.isfinite(change)]:
            evidence = f"By step {step}, the weights of {name_ranks(bad)} were NaN or infinite."
            return self._add(finding("nan", "error", f"{evidence} That spreads to all hosts."))
        usual = Counter(anchors).most_common(1)[0][0]
        if odd := [rank for rank, anchor in enumerate(anchors) if anchor != usual]:
            evidence = (
                f"By step {step}, the weights from which {name_ranks(odd)} began a round of local "
                f"steps differed from those of rank {anchors.index(usual)}."
            )
            self._add(finding("workers_disagree", "error", evidence))
        self._compare_changes(changes, step)
        self._times.append(times)
        if len(self._times) > _WINDOW:
            self._judge_times(step)
        return None

    def _compare_changes(self, changes: Sequence[float], step: int) -> None:
        sizes = {changes[rank] for rank in self._firsts} - {0.0}
        if not sizes:
            return
        alike = [tuple(rank for rank in self._firsts if changes[rank] == size) for size in sizes]
        self._twins = Counter({each: self._twins[each] + 1 for each in alike if len(each) > 1})
        for ranks in (each for each, count in self._twins.items() if count >= _SAME_CHANGES):
            evidence = (
                f"The local steps of {name_ranks(ranks)} made identical changes {_SAME_CHANGES} "
                f"times in a row, up to step {step}."
            )
            self._add(finding("duplicate_data", "warning", evidence))

    def _judge_times(self, step: int) -> None:
        """Medians over the turns leave out pauses for validation or checkpoints."""
        turns = torch.tensor(list(self._times), dtype=torch.float64, device="cpu").diff(dim=0)
        if (turns[:, 0, 0] <= 0).any():
            return
        busy, waited = (turns[:, 1:] / turns[:, :1]).median(0).values.tolist()
        slowest = busy.index(max(busy))
        usual = median_high(busy[:slowest] + busy[slowest + 1 :])
        if busy[slowest] > max(SLOWER * usual, usual + LEAST_SECONDS):
            evidence = (
                f"By step {step}, rank {slowest} takes {in_ms(busy[slowest])} for a local "
                f"step, and the others {in_ms(usual)}. They wait for it."
            )
            self._add(finding("straggler", "warning", evidence))
        wait = min(waited[rank] for rank in self._firsts)
        seconds = max(busy) + wait
        if wait > max(NETWORK_SHARE * seconds, LEAST_SECONDS):
            enough = math.ceil(1.25 * self._steps * seconds / max(busy))
            evidence = (
                f"With local_steps={self._steps}, every host still waits {in_ms(wait)} of "
                f"a step's {in_ms(seconds)} for the network."
            )
            gain = f"{seconds / max(busy):.2f} times the speed, by prediction."
            advice = listed(f"Pass local_steps={enough}: {gain}", "Or use a stronger compression.")
            self._add(Finding("network_bound", "warning", evidence, advice))

    def _add(self, found: Finding) -> None:
        if all(found.code != each.code for each in self.findings):
            self.findings.append(found)
            if self._logs:
                (log.error if found.severity == "error" else log.warning)("%s", found)

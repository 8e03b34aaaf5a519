"""The ranks of a benchmark, and the harness's own untimed talk between them."""

import hashlib
import statistics
import time
from collections.abc import Sequence

import torch
import torch.distributed as dist

from gradwire.world import host_id

_PROBE_SECONDS = 0.5
_PROBE_BYTES = 4 << 20
_MAX_PROBE_MESSAGES = 256


class Crew:
    """A view of the default process group. Every method is collective."""

    def __init__(self) -> None:
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        hosts = self._labels(host_id().encode())
        # The lowest rank of each host speaks for its link.
        self.leaders = sorted({hosts.index(host) for host in hosts})
        self.hosts = tuple(hosts.count(hosts[leader]) for leader in self.leaders)

    def barrier(self) -> None:
        dist.barrier()

    def gather(self, values: Sequence[float]) -> list[list[float]]:
        """Every rank's values, by rank."""
        mine = torch.tensor(values, dtype=torch.float64)
        everyone = [torch.empty_like(mine) for _ in range(self.size)]
        dist.all_gather(everyone, mine)
        return [row.tolist() for row in everyone]

    def mean(self, value: float) -> float:
        """One number on all ranks, so that decisions based on a clock agree."""
        return statistics.fmean(row[0] for row in self.gather([value]))

    def agree(self, data: bytes) -> bool:
        return len(set(self._labels(data))) == 1

    def link_rate(self) -> float:
        """Bits a second that the slowest host sends to the next, with all hosts sending at once."""
        messages = 1
        while True:
            seconds = min(self._time_ring(messages) for _ in range(2))
            if seconds > _PROBE_SECONDS or messages >= _MAX_PROBE_MESSAGES:
                return 8 * messages * _PROBE_BYTES / seconds
            messages *= 4

    def _time_ring(self, messages: int) -> float:
        outgoing = torch.zeros(_PROBE_BYTES, dtype=torch.uint8)
        incoming = torch.zeros_like(outgoing)
        self.barrier()
        start = time.perf_counter()
        if self.rank in self.leaders:
            place = self.leaders.index(self.rank)
            source, target = self.leaders[place - 1], self.leaders[(place + 1) % len(self.leaders)]
            # Gloo sends only to a posted receive, and that notice would queue behind the data.
            transfers = [dist.irecv(incoming, source) for _ in range(messages)]
            transfers += [dist.isend(outgoing, target) for _ in range(messages)]
            for transfer in transfers:
                assert transfer is not None
                transfer.wait()
        return max(row[0] for row in self.gather([time.perf_counter() - start]))

    def _labels(self, data: bytes) -> list[tuple[float, ...]]:
        return [tuple(row) for row in self.gather(list(hashlib.sha256(data).digest()))]

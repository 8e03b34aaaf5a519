"""The ranks of a benchmark: their hosts, the numbers that they share, and their link's rate."""

import hashlib
import statistics
import time
from collections.abc import Mapping, Sequence
from functools import partial

import torch
import torch.distributed as dist

from gradwire.bench import network
from gradwire.bench.case import ROW_LIMIT_SECONDS
from gradwire.bench.rounds import Turn, interleave
from gradwire.comm import collectives, joining, team
from gradwire.comm.channel import Tag
from gradwire.world import host_id

_PROBE_SECONDS = 0.5
_PROBE_BYTES = 4 << 20
_MAX_PROBE_MESSAGES = 256


class RankGroup:
    """A view of the default process group. Every method is collective.

    `switch` is the process in the namespace of the hosts' switch, if their links can be shaped.
    """

    def __init__(self, switch: int | None = None) -> None:
        self._switch = switch
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        hosts = team.gather(host_id())
        # The lowest rank of each host speaks for its link.
        self.leaders = sorted({hosts.index(host) for host in hosts})
        self.hosts = tuple(hosts.count(hosts[leader]) for leader in self.leaders)

    barrier = staticmethod(team.barrier)

    def gather(self, values: Sequence[float]) -> list[list[float]]:
        """Every rank's values, by rank."""
        return team.gather([float(value) for value in values])

    def mean(self, value: float) -> float:
        """One number on all ranks, so that decisions based on a clock agree."""
        return statistics.fmean(team.gather(float(value)))

    def agree(self, data: bytes) -> bool:
        return len(set(team.gather(hashlib.sha256(data).hexdigest()))) == 1

    def race(self, turns: Mapping[str, Turn], seconds: float) -> dict[str, list[float]]:
        """Interleaves turns that all ranks begin together. The slowest rank's time counts."""

        def together(turn: Turn) -> float:
            self.barrier()
            return float(max(team.gather(turn())))

        shared = {name: partial(together, turn) for name, turn in turns.items()}
        return interleave(shared, seconds, warm_up=True, agree=self.mean)

    def shape(self, rate: float) -> None:
        """Limits every host's link to `rate` bits a second."""
        assert self._switch is not None
        if self.rank in self.leaders:
            network.shape(self.leaders.index(self.rank), self._switch, rate)
        self.barrier()

    def link_rate(self) -> float:
        """Bits a second that the slowest host sends to the next, with all hosts sending at once."""
        count = 1
        while True:
            seconds = min(self._time_ring(count) for _ in range(2))
            if seconds > _PROBE_SECONDS or count >= _MAX_PROBE_MESSAGES:
                return 8 * count * _PROBE_BYTES / seconds
            count *= 4

    def _time_ring(self, count: int) -> float:
        link = joining.job_link(ROW_LIMIT_SECONDS)
        assert link is not None
        outgoing = torch.zeros(_PROBE_BYTES, dtype=torch.uint8)
        incoming = torch.zeros_like(outgoing)
        self.barrier()
        start = time.perf_counter()
        if self.rank in self.leaders:
            place = self.leaders.index(self.rank)
            source, target = self.leaders[place - 1], self.leaders[(place + 1) % len(self.leaders)]
            # Gloo sends only to a posted receive, and that notice would queue behind the data.
            messages = [link.data.receive(incoming, source, Tag.POST) for _ in range(count)]
            messages += [link.data.send(outgoing, target, Tag.POST) for _ in range(count)]
            task = collectives.track(link, messages)
            link.wait(lambda: task.done)
        return float(max(team.gather(time.perf_counter() - start)))

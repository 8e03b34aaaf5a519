"""A link, and the way in which gradients are averaged over it."""

from collections.abc import Sequence

import torch
import torch.distributed as dist

from gradwire.comm import joining
from gradwire.comm.codecs import CODECS
from gradwire.comm.collective import Collective
from gradwire.comm.inboxes import Inboxes
from gradwire.comm.joining import Topology
from gradwire.comm.link import Link
from gradwire.comm.payloads import Scratch
from gradwire.comm.point_to_point import PointToPoint
from gradwire.comm.reduction import Layout, Reduction, Spec
from gradwire.comm.residuals import Residuals
from gradwire.plan.schedule import Schedule


class Transport:
    """Making one is a collective call. Its link closes when it is collected."""

    def __init__(self, group: dist.ProcessGroup, timeout: float, compression: str | None) -> None:
        self.link: Link = joining.open_link(group, timeout, owner=self)
        self.topology = joining.find_topology(self.link)
        self.one_host = len(self.topology.hosts) == 1
        self.latency = joining.measure_latency(self.link)
        self.residuals = Residuals(CODECS[compression]) if compression else None
        self.compression, self.scratch = compression, Scratch()
        self._inboxes = Inboxes()
        self._collectives: dist.ProcessGroup | None = None

    def use_collectives(self, backend: str) -> None:
        """Sum on the device from now on. All ranks must call it."""
        self._collectives = self.link.open_group(backend)
        # NCCL finds its own way through a host.
        self.topology = Topology(self.link.rank, (tuple(range(self.link.size)),))

    @property
    def collective(self) -> bool:
        return self._collectives is not None

    def ratio(self, dtype: torch.dtype) -> float:
        """The share of a dense gradient's bytes that travels."""
        return self.residuals.codec.ratio(dtype) if self.residuals else 1.0

    def layout(self, schedule: Schedule, specs: Sequence[Spec], *, lossy: bool = False) -> Layout:
        codec = self.residuals.codec if self.residuals and lossy else None
        with torch.inference_mode(False):
            return Layout(schedule, specs, on_host=self._collectives is None, codec=codec)

    def reduce(self, layout: Layout, *, norms: bool = False) -> Reduction:
        """Begin a reduction. `norms` says that `squared_norm` will probably be asked for."""
        if self._collectives is not None:
            return Collective(self.link, self._collectives, layout)
        return PointToPoint(
            self.link, self.topology, layout, self.residuals, self._inboxes, norms=norms
        )

    def close(self) -> None:
        joining.release(self.link)

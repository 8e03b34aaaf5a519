"""The exchange: reduces and gathers of slices, each with a handle. It knows nothing of autograd.

Each rank owns a part of every slice. A reduce leaves each owner with the mean of its part, which
is a reduce-scatter. A gather gives every rank all owners' parts, which is an all-gather.

All ranks post the same operations in the same order, and then `submit` them. An operation starts
once it has its values and those before it have started, so receives can be posted well ahead.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from gradwire import devices
from gradwire.comm.codecs import Codec
from gradwire.comm.joining import Topology
from gradwire.comm.link import Link


@dataclass(eq=False)
class Slice:
    """The form of a vector that the ranks exchange. All give it the same `number` and `key`."""

    number: int
    #: A checksum of the plan, so that ranks with different plans never mix messages.
    key: int
    length: int
    dtype: torch.dtype
    #: Where each owner's part starts, and where the last one ends.
    bounds: list[int]
    device: torch.device = devices.HOST
    #: What the codec has left out so far, if the slice travels through the codec.
    residual: Tensor | None = None
    #: Whether it serves one operation, for which no buffer is kept. Owners' parts then follow
    #: `bounds` on any backend, and a gather's result goes straight over its values.
    transient: bool = False


class Handle:
    """One operation on a slice. Network threads do nothing to it but complete it."""

    def __init__(self, slice: Slice) -> None:
        self.slice, self.done = slice, False
        #: The caller's memory, and the values once the operation can start on them.
        self.supplied: Tensor | None = None
        self.values: Tensor | None = None
        #: Gets the result before anything else can, on the thread that completes it.
        self.inspect: Callable[[Tensor], None] | None = None
        #: Called once it is done, on whichever thread completed it.
        self.then: Callable[[], None] | None = None
        self.may_overwrite: Callable[[], bool] | None = None
        self._result: Tensor | None = None

    def supply(self, values: Tensor, may_overwrite: Callable[[], bool] | None = None) -> None:
        """Hand over this rank's values, which nothing may change until the operation is done.

        The result goes over them, unless `may_overwrite()` is false when it is due.
        """
        self.may_overwrite, self.supplied, self.values = may_overwrite, values, values

    def complete(self, result: Tensor) -> None:
        if self.inspect is not None:
            self.inspect(result)
        self._result, self.done, self.inspect = result, True, None
        then, self.then, self.may_overwrite = self.then, None, None
        if then is not None:
            then()

    def confirm(self) -> None:
        """Raise unless the result is whole. Only a handle that is done once enqueued can tell."""

    def result(self) -> Tensor:
        """The whole slice, once done. After a reduce, only this rank's own part holds the mean."""
        assert self._result is not None
        return self._result

    def part(self, low: int, high: int) -> Tensor:
        """A range of the result, on the slice's device."""
        return self.result()[low:high]

    def total(self) -> Tensor:
        """The sum of the result, on the exchange's device. Call `result` first."""
        assert self._result is not None
        return self._result.sum(dtype=torch.float32)


class Exchange(ABC):
    """A way to move and sum slices over a link. `latency` is in seconds, for a tiny message."""

    #: Whether a handle is done as soon as it is enqueued, and `result` makes a stream wait.
    on_stream = False
    #: Where sums are made, and so where residuals lie.
    device = devices.HOST

    def __init__(self, link: Link, topology: Topology, latency: float, codec: Codec | None) -> None:
        self.link, self.topology, self.latency, self.codec = link, topology, latency, codec
        self.one_host = len(topology.hosts) == 1

    @property
    def holding(self) -> bool:
        """Whether what is supplied now must wait for a later part of backward."""
        return False

    @abstractmethod
    def reduce(self, slice: Slice) -> Handle:
        """Post a reduce."""

    @abstractmethod
    def gather(self, slice: Slice, after: Handle | None = None) -> Handle:
        """Post a gather, of the result of the reduce `after`, or else of what is supplied."""

    @abstractmethod
    def all_reduce(self, slice: Slice) -> Handle:
        """Post a reduce and its gather as one operation, which can take one hop instead of two."""

    @abstractmethod
    def submit(self, window: int) -> None:
        """Let the posted operations run, with about `window` bytes in flight."""

    @abstractmethod
    def advance(self, *, busy: bool = False) -> None:
        """Start what has been supplied. A `busy` caller leaves that to another thread if it can."""

    @abstractmethod
    def owned(self, slice: Slice, rank: int) -> tuple[int, int]:
        """The range of a slice that a rank owns."""

    def packing_buffer(self, slice: Slice) -> Tensor:
        """Zeros for a bucket to pack a slice's tensors into, for as long as the slice lasts."""
        return torch.zeros(slice.length, dtype=slice.dtype, device=slice.device)

    def drop_buffers(self) -> None:  # noqa: B027
        """Free what is kept for slices that have run. No operation may be pending."""

    def join_all(self) -> None:  # noqa: B027
        """As if `result` were called on each handle that is done."""

    def senders(self, slice: Slice) -> int:
        """For how many ranks this one takes a slice across the network."""
        return 1

    def ratio(self, dtype: torch.dtype) -> float:
        """The share of a dense gradient's bytes that travels."""
        return self.codec.ratio(dtype) if self.codec else 1.0

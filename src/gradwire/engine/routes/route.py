"""What a route must offer, and the bucket of a gradient that takes one."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Container, Sequence

import torch
from torch import Tensor

from gradwire.comm.collectives import AllGatherBytes
from gradwire.comm.link import Link
from gradwire.engine.bucket import Bucket, BucketPhase, Observer
from gradwire.engine.roll_call import PRESENT, SPARSE, Entry, RollCall
from gradwire.engine.table import Record


class Route(ABC):
    """A gradient as a payload, which each rank sends to all others."""

    name: str
    #: Its flag in the roll call, and its number in checkpoints.
    flag: int

    @abstractmethod
    def pack(
        self, record: Record, grad: Tensor, most_bytes: float, *, unchanged: bool
    ) -> Tensor | None:
        """This rank's payload, if it has one. `unchanged` is since this pass accumulated `grad`."""

    @abstractmethod
    def average(self, payloads: Sequence[Tensor | None], out: Tensor) -> None:
        """Write the mean of all ranks' gradients to `out`, which holds this rank's own."""

    @abstractmethod
    def try_out(self, record: Record, nbytes: int, what: str) -> float | None:
        """The seconds that `average` takes, or None if ranks would differ. It is collective."""

    def fits(self, roll_call: RollCall, index: int) -> bool:
        """Whether this round's gradient can take the route."""
        return roll_call.all_have(index, self.flag)


class RoutedBucket(Bucket):
    """One gradient that has a route. It leaves when the roll call shows whether it fits that."""

    def __init__(
        self, record: Record, route: Route, arrivals: "deque[Bucket]", observe: Observer
    ) -> None:
        super().__init__([record], arrivals)
        self.route, self._observe = route, observe
        self._payload: Tensor | None = None
        self._gather: AllGatherBytes | None = None

    @property
    def landed(self) -> bool:
        gather = self._gather
        return gather is None or gather.done

    def carry(self, payload: Tensor) -> None:
        self._payload = payload

    def close(self, entry: Entry, *, guarded: bool) -> None:
        self._take_final_gradients(entry)
        for index, grad in self.grads.items():
            self._observe(self.records, [grad], None)
            self.aliased = guarded and not grad.is_sparse and self._has_aliases(grad)
            # The roll call may be read on another thread, after the guard has gone on.
            self._unguarded[index] = grad.detach()
        self.phase = BucketPhase.PENDING

    def resolve(self, roll_call: RollCall, link: Link) -> AllGatherBytes | Tensor | None:
        """What must travel: the payloads, or else the dense gradient, or nothing."""
        index, spec = self.records[0].index, self.records[0].spec
        if not roll_call.any_has(index, PRESENT):
            return None
        fits = self.route.fits(roll_call, index)
        if self.unsure:
            own = self._unguarded.pop(index, None)
            if fits and roll_call.all_have(index, SPARSE):
                form = {"dtype": spec.dtype, "device": spec.device, "layout": torch.sparse_coo}
                self.grads[index] = torch.zeros(spec.shape, **form)  # type: ignore[call-overload]
            else:
                self.grads[index] = spec.empty().zero_() if own is None else own.to_dense()
        if not fits:
            # The training thread may guard the gradient at any moment, but not an alias of it.
            return self.values(index).detach()
        self._gather = AllGatherBytes(link, self._payload, roll_call.sizes(index))
        self._gather.then = self._note_arrival
        return self._gather

    def unpack(self) -> None:
        if self._gather is not None:
            self.route.average(self._gather.parts, self.values(self.records[0].index))

    def release(self, watched: Container[int] = ()) -> None:
        super().release(watched)
        self._payload = self._gather = None

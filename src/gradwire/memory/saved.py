"""What autograd holds in place of a saved tensor, and how it gets the tensor back.

Saved-tensor hooks switch off autograd's check for in-place changes, so it is repeated here.
"""

import weakref
from collections.abc import Sequence

import torch
from torch import Tensor

from gradwire import compat
from gradwire.compat import recording
from gradwire.memory.replay import Claim, Replayer
from gradwire.memory.steps import View


class Watch:
    """Notices in-place changes of a tensor without keeping its memory."""

    __slots__ = ("counter", "tensor", "version")

    def __init__(self, tensor: Tensor) -> None:
        self.counter = recording.counter_of(tensor)
        self.tensor, self.version = weakref.ref(tensor), compat.version(tensor)

    def changed(self) -> bool:
        return compat.version(self.counter) != self.version


class Kept:
    """A tensor that cannot be dropped, or is too small to."""

    __slots__ = ("_claim", "_tensor", "_version")

    def __init__(
        self, tensor: Tensor, claim: Claim | None = None, *, ordinary: bool = True
    ) -> None:
        # An operator's own output would form a cycle with its node.
        if tensor.is_leaf and (tensor.requires_grad or not ordinary):
            self._tensor = tensor
        elif ordinary:
            with recording.no_dispatch_modes():
                self._tensor = tensor.detach()
        else:
            self._tensor = tensor.detach()
        self._version, self._claim = compat.version(tensor), claim

    def restore(self) -> Tensor:
        if (version := compat.version(self._tensor)) != self._version:
            shape = () if self._tensor.is_nested else self._tensor.shape
            raise _modified(self._tensor.dtype, shape, version, self._version)
        return self._tensor


class Claimed:
    """A view of a storage that may be dropped."""

    __slots__ = ("_claim", "_order", "_replayer", "_view", "_watch")

    def __init__(
        self, claim: Claim, view: View, watch: Watch, replayer: Replayer, order: int
    ) -> None:
        self._claim, self._view, self._watch = claim, view, watch
        self._replayer, self._order = replayer, order

    def restore(self) -> Tensor:
        view, watch = self._view, self._watch
        if watch.changed():
            raise _modified(view.dtype, view.shape, compat.version(watch.counter), watch.version)
        if (storage := self._claim.node.data) is None:
            storage = self._replay()
        with recording.no_dispatch_modes():
            # A backward pass that builds a graph saves this again, to be checked as the original.
            return recording.with_counter(view.on(storage), watch.counter)

    def _replay(self) -> torch.UntypedStorage:
        replayer, again = self._replayer, recording.backward_keeps_graph()
        if again:
            replayer.forget(after=self._order)
            compat.after_this_backward(replayer.forget)
        # Kernels see what they saw in forward: gradient mode on, and autograd and autocast above.
        with torch.enable_grad(), recording.no_autocast(), recording.no_autograd():
            storage: torch.UntypedStorage = replayer.fetch(
                self._claim.node, again=again is not False
            )
        if again is None:
            replayer.forget()
        return storage


@compat.untraced
def unpack(saved: Kept | Claimed) -> Tensor:
    with compat.unguarded() if recording.makes_plain_tensors() else compat.plain_modes():
        return saved.restore()


def _modified(dtype: torch.dtype, shape: Sequence[int], version: int, wanted: int) -> RuntimeError:
    """Autograd's own error, so that callers who catch it notice no difference."""
    return RuntimeError(
        "one of the variables needed for gradient computation has been modified by an inplace "
        f"operation: [{dtype} {list(shape)}] is at version {version}; expected version {wanted} "
        "instead. Hint: torch.autograd.set_detect_anomaly(True) shows the operation that saved it."
    )

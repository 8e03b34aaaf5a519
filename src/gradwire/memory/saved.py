"""What is stored for backward in place of tensors and operator calls, and how it is restored.

Saved-tensor hooks switch off autograd's check for in-place changes, so it is repeated here.
"""

import weakref
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage

from gradwire import compat
from gradwire.compat import recording
from gradwire.errors import GradwireError
from gradwire.memory.replay import CallInfo, Replayer, SavedStorage

#: Kernels may round by the alignment of their data, up to this many bytes.
_ALIGNMENT = 64


class TensorMeta(NamedTuple):
    """How a tensor lies in its storage, and the size of that storage."""

    dtype: torch.dtype
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    nbytes: int

    @classmethod
    def of(cls, tensor: Tensor, storage: UntypedStorage) -> "TensorMeta":
        offset = int(tensor.storage_offset())
        return cls(tensor.dtype, offset, tuple(tensor.shape), tensor.stride(), storage.nbytes())

    def on(self, storage: UntypedStorage) -> Tensor:
        if storage.nbytes() < self.nbytes:
            raise GradwireError(
                "A tensor that backward needs has been freed by resizing its storage, as FSDP does "
                "with weights. gradwire.mirror cannot follow that: use level='off'."
            )
        empty = torch.empty(0, dtype=self.dtype, device=storage.device)
        return empty.set_(storage, self.offset, self.shape, self.strides)


class Operand(NamedTuple):
    """A tensor argument of a recorded call."""

    #: The index of its storage among the call's inputs. None if its content does not matter.
    place: int | None
    meta: TensorMeta
    device: torch.device
    #: Some kernels choose their algorithm by this.
    requires_grad: bool = False


class OpCall:
    """An operator and its arguments, with an `Operand` in place of each tensor."""

    __slots__ = ("_args", "_function", "_kwargs", "_settings", "info")

    def __init__(
        self,
        info: CallInfo,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> None:
        self.info, self._function, self._args, self._kwargs = info, function, args, kwargs
        self._settings = recording.settings(backends=info.has_backends)

    def run(self, inputs: Sequence[UntypedStorage]) -> list[UntypedStorage | None]:
        args = [_argument(value, inputs) for value in self._args]
        kwargs = {name: _argument(value, inputs) for name, value in self._kwargs.items()}
        same = recording.settings(backends=self.info.has_backends) == self._settings
        with nullcontext() if same else recording.settings_as(self._settings):
            result = self._function(*args, **kwargs)
        results = result if isinstance(result, tuple) else (result,)
        return [None if each is None else each.untyped_storage() for each in results]


def _argument(value: Any, inputs: Sequence[UntypedStorage]) -> Any:
    if type(value) is tuple:
        return [_argument(each, inputs) for each in value]
    if type(value) is not Operand:
        return value
    if value.place is None:
        return torch.ones(value.meta.shape, dtype=value.meta.dtype, device=value.device)
    tensor = value.meta.on(inputs[value.place])
    return tensor.requires_grad_() if value.requires_grad else tensor


def aligned_copy(storage: UntypedStorage) -> UntypedStorage:
    nbytes, shift = storage.nbytes(), storage.data_ptr() % _ALIGNMENT
    if not shift:
        return storage.clone()  # type: ignore[no-any-return]
    room = torch.empty(shift + nbytes, dtype=torch.uint8, device=storage.device)
    return room.untyped_storage()[shift:].copy_(storage)  # type: ignore[no-any-return]


class VersionCheck:
    """Notices in-place changes of a tensor without keeping its memory."""

    __slots__ = ("counter", "tensor", "version")

    def __init__(self, tensor: Tensor) -> None:
        self.counter = recording.counter_of(tensor)
        self.tensor, self.version = weakref.ref(tensor), compat.version(tensor)

    def changed(self) -> bool:
        return compat.version(self.counter) != self.version


class KeptTensor:
    """A saved tensor that cannot be dropped, or is too small to."""

    __slots__ = ("_saved", "_tensor", "_version")

    def __init__(
        self, tensor: Tensor, saved: SavedStorage | None = None, *, ordinary: bool = True
    ) -> None:
        # Without `detach`, an operator's own output would form a cycle with its autograd node.
        if tensor.is_leaf and (tensor.requires_grad or not ordinary):
            self._tensor = tensor
        elif ordinary:
            with recording.no_dispatch_modes():
                self._tensor = tensor.detach()
        else:
            self._tensor = tensor.detach()
        self._version, self._saved = compat.version(tensor), saved

    def restore(self) -> Tensor:
        if (version := compat.version(self._tensor)) != self._version:
            shape = () if self._tensor.is_nested else self._tensor.shape
            raise _modified(self._tensor.dtype, shape, version, self._version)
        return self._tensor


class DroppableTensor:
    """A saved tensor whose storage may be dropped."""

    __slots__ = ("_check", "_meta", "_order", "_replayer", "_saved")

    def __init__(
        self,
        saved: SavedStorage,
        meta: TensorMeta,
        check: VersionCheck,
        replayer: Replayer,
        order: int,
    ) -> None:
        self._saved, self._meta, self._check = saved, meta, check
        self._replayer, self._order = replayer, order

    def restore(self) -> Tensor:
        meta, check = self._meta, self._check
        if check.changed():
            raise _modified(meta.dtype, meta.shape, compat.version(check.counter), check.version)
        if (storage := self._saved.node.data) is None:
            storage = self._replay()
        with recording.no_dispatch_modes():
            # With create_graph, autograd saves this again, and must see changes of the original.
            return recording.with_counter(meta.on(storage), check.counter)

    def _replay(self) -> UntypedStorage:
        replayer, retain = self._replayer, recording.backward_keeps_graph()
        if retain:
            # Backward is done with whatever forward made after it saved this tensor.
            replayer.evict(after=self._order)
            compat.after_this_backward(replayer.evict)
        # Kernels run as they did in forward: with gradients on, and below autograd and autocast.
        with torch.enable_grad(), recording.no_autocast(), recording.no_autograd():
            storage: UntypedStorage = replayer.fetch(self._saved.node, retain=retain is not False)
        if retain is None:
            # The user reads a saved tensor outside any backward pass.
            replayer.evict()
        return storage


@compat.untraced
def unpack(saved: KeptTensor | DroppableTensor) -> Tensor:
    with compat.unguarded() if recording.makes_plain_tensors() else compat.plain_modes():
        return saved.restore()


def _modified(dtype: torch.dtype, shape: Sequence[int], version: int, wanted: int) -> RuntimeError:
    """Autograd's own error, so that callers who catch it notice no difference."""
    return RuntimeError(
        "one of the variables needed for gradient computation has been modified by an inplace "
        f"operation: [{dtype} {list(shape)}] is at version {version}; expected version {wanted} "
        "instead. Hint: torch.autograd.set_detect_anomaly(True) shows the operation that saved it."
    )

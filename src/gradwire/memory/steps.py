"""Operator calls in a form that can run again on storages."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage

from gradwire.compat import recording
from gradwire.errors import GradwireError
from gradwire.memory.replay import Kind

#: Kernels may round by the alignment of their data, up to this many bytes.
_ALIGNMENT = 64


class View(NamedTuple):
    """A tensor, but for its storage."""

    dtype: torch.dtype
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    nbytes: int

    @classmethod
    def of(cls, tensor: Tensor, storage: UntypedStorage) -> "View":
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
    """A tensor argument. With no `place` among the inputs, its content does not matter."""

    place: int | None
    view: View
    device: torch.device
    #: Some kernels choose their algorithm by this.
    requires_grad: bool = False


class Call:
    __slots__ = ("_args", "_function", "_kwargs", "_settings", "kind")

    def __init__(
        self,
        kind: Kind,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> None:
        self.kind, self._function, self._args, self._kwargs = kind, function, args, kwargs
        self._settings = recording.settings(backends=kind.has_backends)

    def run(self, inputs: Sequence[UntypedStorage]) -> list[UntypedStorage | None]:
        args = [_filled(value, inputs) for value in self._args]
        kwargs = {name: _filled(value, inputs) for name, value in self._kwargs.items()}
        same = recording.settings(backends=self.kind.has_backends) == self._settings
        with nullcontext() if same else recording.settings_as(self._settings):
            result = self._function(*args, **kwargs)
        results = result if isinstance(result, tuple) else (result,)
        return [None if each is None else each.untyped_storage() for each in results]


def _filled(value: Any, inputs: Sequence[UntypedStorage]) -> Any:
    if type(value) is tuple:
        return [_filled(each, inputs) for each in value]
    if type(value) is not Operand:
        return value
    if value.place is None:
        return torch.ones(value.view.shape, dtype=value.view.dtype, device=value.device)
    tensor = value.view.on(inputs[value.place])
    return tensor.requires_grad_() if value.requires_grad else tensor


def copy(storage: UntypedStorage) -> UntypedStorage:
    nbytes, shift = storage.nbytes(), storage.data_ptr() % _ALIGNMENT
    if not shift:
        return storage.clone()  # type: ignore[no-any-return]
    room = torch.empty(shift + nbytes, dtype=torch.uint8, device=storage.device)
    return room.untyped_storage()[shift:].copy_(storage)  # type: ignore[no-any-return]

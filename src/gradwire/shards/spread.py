"""Tensors of a `state_dict()` whose elements are spread over the ranks.

`torch.distributed.checkpoint` saves and loads each rank's own part of them. Anything else that
reads one gets it whole from its owners.
"""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gradwire import compat, devices
from gradwire.compat import checkpoint, operators
from gradwire.errors import UsageError
from gradwire.shards.ownership import Cut

Box = tuple[tuple[int, ...], tuple[int, ...]]


def boxes(shape: Sequence[int], start: int, stop: int) -> Iterator[Box]:
    """Offsets and sizes of the boxes that make up a range of a contiguous tensor, in order."""
    if start == stop:
        return
    if not shape:
        yield (), ()
        return
    row = math.prod(shape[1:])
    first, last = -(-start // row), stop // row
    ragged = [(start, stop)] if first > last else [(start, first * row), (last * row, stop)]
    for at, (low, high) in enumerate(ragged):
        if at and first < last:
            yield (first, *[0] * len(shape[1:])), (last - first, *shape[1:])
        for offsets, sizes in boxes(shape[1:], low % row, low % row + high - low):
            yield (low // row, *offsets), (1, *sizes)


def _views(cut: Cut, part: Tensor) -> dict[tuple[int, ...], Tensor]:
    """This rank's part as boxes of the whole tensor, by their offsets."""
    spec, found, at = cut.spec, {}, 0
    order = sorted(range(len(spec.shape)), key=lambda dim: -spec.stride[dim])
    back = sorted(range(len(order)), key=order.__getitem__)
    for start, stop in cut.own:
        for offsets, sizes in boxes([spec.shape[dim] for dim in order], start, stop):
            piece = part[at : (at := at + math.prod(sizes))]
            # The writer would copy a view of a larger storage, and keep the copy until it ends.
            piece = compat.borrow(piece) if piece.is_cpu else piece
            found[tuple(offsets[dim] for dim in back)] = piece.view(sizes).permute(back)
    return found


class Unstaged:
    """For a tensor's attribute that leads to the link. `async_save` copies all attributes."""

    def __deepcopy__(self, memo: dict[int, Any]) -> None:
        return None


class Fetcher(Unstaged, partial[Tensor]):
    """Gives a whole tensor, in host memory."""


class Checkpointable:
    """What `torch.distributed.checkpoint` asks of a tensor that has parts."""

    __slots__ = ()

    def own_part(self, *, loading: bool) -> tuple[Cut, Tensor]:
        raise NotImplementedError

    def note_access(self) -> None:
        """The part is about to be read or overwritten."""

    def __create_write_items__(self, name: str, _: object) -> list[Any]:
        cut, part = self.own_part(loading=False)
        vars(self)["_gradwire_boxes"] = views = _views(cut, part)
        return checkpoint.write_items(name, cut.spec.shape, views)

    def __create_chunk_list__(self) -> list[Any]:
        vars(self)["_gradwire_boxes"] = views = _views(*self.own_part(loading=True))
        return checkpoint.chunks(views)

    def __get_tensor_shard__(self, index: Any) -> Tensor:
        self.note_access()
        return vars(self)["_gradwire_boxes"][tuple(index.offset)]  # type: ignore[no-any-return]


class Spread(Checkpointable, Tensor):
    """A tensor of an optimizer's state. It has no memory but this rank's `part`."""

    cut: Cut
    part: Tensor
    fetch: Fetcher
    __torch_function__ = compat.NO_TORCH_FUNCTION

    @staticmethod
    def of(cut: Cut, part: Tensor, fetch: Fetcher) -> "Spread":
        spec = cut.spec
        made = compat.hollow(Spread, spec.shape, spec.stride, spec.dtype, spec.device)
        made.cut, made.part, made.fetch = cut, part, fetch
        return made

    def own_part(self, *, loading: bool) -> tuple[Cut, Tensor]:
        return self.cut, self.part

    @classmethod
    def __torch_dispatch__(cls, operator: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        name, kwargs = operators.name_of(operator), kwargs or {}
        if name in ("detach", "alias"):
            return Spread.of(args[0].cut, args[0].part, args[0].fetch)
        if name == "new_empty" and checkpoint.is_staging(*args):
            return args[0].fetch().clone()
        if name == "_to_copy":
            return operator(
                args[0].fetch(), **kwargs | {"device": kwargs.get("device") or args[0].device}
            )
        for at, key in operators.written_arguments(operator):
            target = args[at] if at < len(args) else kwargs.get(key)
            if any(
                isinstance(each, Spread)
                for each in (target if isinstance(target, list) else [target])
            ):
                raise UsageError(
                    "A sharded optimizer's state_dict() cannot be changed in place.\nChange a "
                    "copy.deepcopy() of it, and pass that to load_state_dict() on all ranks."
                )
        return operator(*_wholes(args), **{key: _wholes(each) for key, each in kwargs.items()})

    def _kept(self) -> Tensor:
        if "_whole" not in vars(self):
            vars(self)["_whole"] = _wholes(self)
        return vars(self)["_whole"]  # type: ignore[no-any-return]

    def data_ptr(self) -> int:
        return self._kept().data_ptr()

    def untyped_storage(self) -> torch.UntypedStorage:
        return self._kept().untyped_storage()

    def numpy(self, *, force: bool = False) -> Any:
        return self.fetch().numpy(force=force)

    def tolist(self) -> Any:
        return self.fetch().tolist()

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return memo.setdefault(id(self), self.fetch())  # type: ignore[no-any-return]

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.fetch().__reduce_ex__(protocol)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Spread(size={tuple(self.shape)}, dtype={self.dtype})"


def _wholes(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_wholes, value))
    return devices.move(value.fetch(), value.device) if isinstance(value, Spread) else value

"""A copy of some state as JSON and a list of tensors, which can travel without pickle."""

from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from gradwire import devices
from gradwire.comm import collectives
from gradwire.comm.channel import Tag
from gradwire.comm.link import Link
from gradwire.compat import recovery
from gradwire.engine.table import Spec
from gradwire.errors import UsageError

_WHAT = "called consolidate_state_dict()"
_PLAIN = (type(None), bool, int, float, str)
_SEQUENCES = {kind.__name__: kind for kind in (list, tuple, set, frozenset, torch.Size, bytes)}
_MAPPINGS = {kind.__name__: kind for kind in (dict, OrderedDict, Counter)}


@dataclass(frozen=True)
class Snapshot:
    """In `tree`, all but plain values are lists that begin with the name of their kind."""

    tree: Any
    tensors: list[Tensor]

    @classmethod
    def of(cls, value: Any, what: str, copy: Callable[[Tensor], Tensor] = Tensor.clone) -> Self:
        """`what` names the value in an error. Each of its tensors goes through `copy`."""
        tensors: list[Tensor] = []

        def encode(value: Any) -> Any:
            if (kind := type(value)) in _PLAIN:
                return value
            if isinstance(value, Tensor) and value.layout is torch.strided:
                tensors.append(copy(value.detach()))
                return ["tensor", value.is_cpu]
            if isinstance(value, Tensor) and value.is_sparse:
                parts = (*recovery.sparse_parts(value), list(value.shape))
                return ["sparse", value.is_coalesced(), *map(encode, parts)]
            if isinstance(value, dict):
                name = kind.__name__ if kind in _MAPPINGS.values() else "dict"
                return [name, *([encode(key), encode(each)] for key, each in value.items())]
            if kind in _SEQUENCES.values():
                return [kind.__name__, *map(encode, value)]
            if kind is deque:
                return ["deque", value.maxlen, *map(encode, value)]
            if kind is torch.dtype:
                return ["dtype", str(value).removeprefix("torch.")]
            if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
                return ["numpy", value.dtype.str, value.shape, value.ravel().tolist()]
            raise UsageError(
                f"{what} holds a {kind.__name__}, which cannot travel to another rank without "
                "pickle.\nKeep it in tensors, arrays, numbers, strings, lists and dicts."
            )

        return cls(encode(value), tensors)

    def value(self, device: torch.device) -> Any:
        """A new copy of the state. Tensors that were on a GPU are on `device`."""
        return _decode(self.tree, iter(self.tensors), device)

    def outline(self) -> list[Any]:
        """As JSON, without the tensors' values. In another layout, they would round differently."""
        return [self.tree, [[t.shape, Spec.of(t).stride, str(t.dtype)] for t in self.tensors]]

    @classmethod
    def empty(cls, outline: Sequence[Any]) -> Self:
        """One on the host, whose `parts` can receive those of the snapshot that was outlined."""
        tree, forms = outline
        tensors = [
            torch.empty_strided(shape, stride, dtype=_dtype(dtype), device=devices.HOST)
            for shape, stride, dtype in forms
        ]
        return cls(tree, tensors)

    def parts(self) -> list[Tensor]:
        """Its tensors as bytes on the host. For a dense one that lies there, that is its memory."""
        flats = (Spec.of(each).flatten(each).cpu() for each in self.tensors if each.numel())
        return [flat.view(torch.uint8) for flat in flats]


def copy(value: Any) -> Any:
    """With all tensors on the host."""
    return Snapshot.of(value, "The state", _same).value(devices.HOST)


def gather_at_first(link: Link, value: Any) -> dict[int, Any] | None:
    """Every rank's value, on rank 0. This is a collective call."""
    mine, data = Snapshot.of(value, "The optimizer's state", _same), link.data
    outlines = collectives.all_gather_json(link, mine.outline(), _WHAT)
    theirs = {} if link.rank else {peer: Snapshot.empty(outlines[peer]) for peer in data.peers}
    with link.reporting():
        messages = [data.send(part, 0, Tag.STATE) for part in (mine.parts() if link.rank else ())]
        messages += [data.receive(p, at, Tag.STATE) for at in theirs for p in theirs[at].parts()]
    collectives.finish(link, messages, Tag.STATE, _WHAT)
    if link.rank:
        return None
    return {rank: each.value(devices.HOST) for rank, each in {0: mine, **theirs}.items()}


def _same(tensor: Tensor) -> Tensor:
    return tensor


def to_host(tensor: Tensor) -> Tensor:
    return tensor.to(devices.HOST, copy=True)


def _dtype(name: str) -> torch.dtype:
    dtype = vars(torch)[name.removeprefix("torch.")]
    assert isinstance(dtype, torch.dtype)
    return dtype


def _decode(tree: Any, tensors: Iterator[Tensor], device: torch.device) -> Any:
    def decode(tree: Any) -> Any:
        return _decode(tree, tensors, device)

    match tree:
        case ["tensor", on_host]:
            return next(tensors).to(devices.HOST if on_host else device, copy=True)
        case ["sparse", coalesced, *parts]:
            return torch.sparse_coo_tensor(
                *map(decode, parts), is_coalesced=coalesced, check_invariants=True
            )
        case ["deque", most, *items]:
            return deque(map(decode, items), most)
        case ["dtype", name]:
            return _dtype(name)
        case ["numpy", dtype, shape, values]:
            return np.array(values, dtype).reshape(shape)[()]
        case [kind, *items] if kind in _MAPPINGS:
            return _MAPPINGS[kind]({decode(key): decode(each) for key, each in items})
        case [kind, *items]:
            return _SEQUENCES[kind](list(map(decode, items)))
    return tree

"""Matches keys with their tensors, and refuses what does not fit before anything has changed."""

import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradwire.errors import UsageError

Key = int | str
Keys = Key | Sequence[Key]
Values = Tensor | Sequence[Tensor] | Sequence[Tensor | Sequence[Tensor]]


class KeySpec(NamedTuple):
    """The shape, dtype and layout that `init` gave a key."""

    shape: torch.Size
    dtype: torch.dtype
    sparse: bool


@dataclass
class Batch:
    """The distinct keys of a call, with a tensor for each. Indices are places in `keys`."""

    keys: tuple[Key, ...]
    first: list[Tensor]
    #: Further tensors of a key: those of other devices, or of its repeats in the call.
    more: dict[int, list[Tensor]] = field(default_factory=dict)
    #: The indices whose first tensor is sparse, or not on the CPU.
    odd: set[int] = field(default_factory=set)

    def all_of(self, index: int) -> list[Tensor]:
        return [self.first[index], *self.more.get(index, ())]


def pair(key: object, values: object, what: str) -> tuple[list[Key], Sequence[Any]]:
    """A list of keys, and for each a tensor or a list of them."""
    if not isinstance(key, list | tuple | range):
        return [_key(key)], [values]
    keys = list(key) if set(map(type, key)) <= {int, str} else list(map(_key, key))
    if not isinstance(values, list | tuple) or len(values) != len(keys):
        given = f"a list of {len(values)}" if isinstance(values, list | tuple) else "no list"
        raise UsageError(
            f"There are {len(keys)} keys, but {what} is {given}. Give one for each key."
        )
    return keys, values


def batch(specs: Mapping[Key, KeySpec], key: object, values: object, what: str) -> Batch:
    """Check a call's tensors against their keys. `what` names the argument in errors."""
    keys, values = pair(key, values, what)
    distinct = tuple(dict.fromkeys(keys))
    if len(distinct) == len(keys) and _are_plain(specs, keys, values):
        return Batch(distinct, list(values))
    groups: dict[Key, list[Tensor]] = {key: [] for key in distinct}
    for one, given in zip(keys, values, strict=True):
        if one not in specs:
            raise UsageError(f"Key {one!r} has not been initialised. {_other_kind(specs, one)}")
        for tensor in tensors(one, given, what):
            _check_form(one, specs[one], tensor, what)
            groups[one].append(tensor)
    lists = list(groups.values())
    return Batch(
        distinct,
        [group[0] for group in lists],
        {index: group[1:] for index, group in enumerate(lists) if len(group) > 1},
        {index for index, group in enumerate(lists) if group[0].is_sparse or not group[0].is_cpu},
    )


def _are_plain(specs: Mapping[Key, KeySpec], keys: list[Key], values: Sequence[Any]) -> bool:
    """Whether each key has one fitting, dense CPU tensor. A call may have thousands of keys."""
    for key, value in zip(keys, values, strict=True):
        spec = specs.get(key)
        if type(value) not in (Tensor, torch.nn.Parameter) or spec is None:
            return False
        if value.shape != spec[0] or value.dtype is not spec[1]:
            return False
        if value.layout is not torch.strided or not value.is_cpu:
            return False
    return True


def tensors(key: Key, given: object, what: str) -> list[Tensor]:
    """A key's tensor, or its list of them."""
    found: list[Any] = list(given) if isinstance(given, list | tuple) else [given]
    for tensor in found or [found]:
        if not isinstance(tensor, Tensor):
            raise UsageError(
                f"The {what} of key {key!r} is {type(tensor).__name__}. Give a torch tensor, or a "
                "list of them with one for each device."
            )
        if tensor.layout != torch.strided and not (tensor.is_sparse and tensor.sparse_dim() == 1):
            # An empty sparse tensor, as torch.zeros makes it, has no rows to get wrong.
            if what == "out" and tensor.is_sparse:
                continue
            raise UsageError(
                f"The {what} of key {key!r} is sparse, but not by rows. Use tensor.to_sparse(1)."
            )
        # This read makes DistributedOptimizer apply an update that it has deferred.
        tensor.detach()
    return found


def first_values(specs: Mapping[Key, KeySpec], key: object, values: object) -> dict[Key, Tensor]:
    """The first value of each key of an `init`."""
    found: dict[Key, Tensor] = {}
    for one, given in zip(*pair(key, values, "value"), strict=True):
        if one in specs or one in found:
            raise UsageError(f"Key {one!r} has been initialised already. Push to change its value.")
        if type(one) is not type(other := next(iter(specs or found), one)):
            raise UsageError(
                f"Key {one!r} is {type(one).__name__}, but this store's keys are "
                f"{type(other).__name__}, as {other!r} is. Use one kind."
            )
        found[one] = tensors(one, given, "value")[0]
        if found[one].dtype == torch.bool or found[one].is_meta:
            raise UsageError(
                f"The value of key {one!r} holds no numbers to add. Give ints or floats."
            )
    return found


def spec_of(tensor: Tensor) -> KeySpec:
    return KeySpec(tensor.shape, tensor.dtype, tensor.is_sparse)


def row_ids(key: Key, spec: KeySpec, given: object, outs: int) -> list[Tensor]:
    """For each of a key's outs: distinct row numbers, in order."""
    if not spec.sparse:
        raise UsageError(f"Key {key!r} is dense. Use pull, or init it with tensor.to_sparse(1).")
    nested = isinstance(given, list | tuple) and any(
        isinstance(part, list | tuple) or getattr(part, "ndim", 0) for part in given
    )
    lists: list[Any] = list(given) if nested else [given]  # type: ignore[call-overload]
    if len(lists) not in (1, outs):
        raise UsageError(
            f"Key {key!r} has {outs} outs and {len(lists)} lists of row_ids. Match them."
        )
    found = []
    for ids in lists:
        try:
            numbers = torch.as_tensor(ids).detach().cpu().reshape(-1)
            whole = numbers.dtype != torch.bool and torch.equal(numbers, numbers.long().to(numbers))
        except (TypeError, ValueError, RuntimeError):
            whole = False
        if not whole:
            raise UsageError(f"The row_ids of key {key!r} must be whole numbers, not {ids!r}.")
        found.append(rows := numbers.long().unique())
        if len(rows) and not 0 <= rows[0] <= rows[-1] < spec.shape[0]:
            wrong = int(rows[0] if rows[0] < 0 else rows[-1])
            raise UsageError(f"Key {key!r} has {spec.shape[0]:,} rows, so it has no row {wrong}.")
    return found * (outs // len(found))


def _key(key: object) -> Key:
    if isinstance(key, str):
        return str(key)
    if isinstance(key, bool) or not hasattr(key, "__index__"):
        raise UsageError(f"A key must be an int or a str, not {key!r}.")
    return operator.index(key)


def _other_kind(specs: Mapping[Key, KeySpec], key: Key) -> str:
    other = next(iter(specs), key)
    if type(other) is type(key):
        return "Call init(key, value) first."
    return f"This store's keys are {type(other).__name__}, as {other!r} is."


def _check_form(key: Key, spec: KeySpec, tensor: Tensor, what: str) -> None:
    if tensor.shape != spec.shape:
        raise UsageError(
            f"Key {key!r} has shape {tuple(spec.shape)}, but this {what} has shape "
            f"{tuple(tensor.shape)}. Give a tensor of the shape that the key was initialised with."
        )
    if tensor.dtype != spec.dtype:
        raise UsageError(
            f"Key {key!r} has dtype {spec.dtype}, but this {what} has dtype {tensor.dtype}. "
            f"Convert it with .to({spec.dtype})."
        )

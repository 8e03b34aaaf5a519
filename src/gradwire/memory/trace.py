"""A record of one forward pass, for the simulation. It keeps no tensor alive."""

import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from gradwire.compat import recording
from gradwire.memory.operators import tensors_in
from gradwire.memory.replay import CallInfo
from gradwire.memory.scratch import Scratch
from gradwire.memory.tracker import SMALL


@dataclass(slots=True)
class TracedOp:
    """One call of an operator. Storages are given by their index in `Trace.sizes`."""

    name: str
    reads: list[int]
    writes: list[int] = field(default_factory=list)
    made: list[int] = field(default_factory=list)
    scratch: Scratch = field(default_factory=Scratch)
    #: The storages that get a gradient from it, each with the bytes that it reads of them.
    gradients: list[tuple[int, int]] = field(default_factory=list)
    #: How the recorder could replay it: the call, its inputs and its outputs.
    recipes: list[tuple[CallInfo, list[int], list[int | None]]] = field(default_factory=list)
    #: What autograd saves between this operator and the next.
    saves: list[int] = field(default_factory=list)


class Trace:
    """The operators of one forward pass, and the size and lifetime of each storage."""

    def __init__(self) -> None:
        self.sizes: list[int] = []
        self.flops = 0
        self.ops = [TracedOp("start", [])]
        #: The storages still in use at the end, and the bytes of each output that has a gradient.
        self.in_use: set[int] = set()
        self.returned: dict[int, int] = {}
        #: The index of the operator after which each storage was freed.
        self.freed: dict[int, int] = {}
        #: Whether a compiled part of the model has saved a large activation.
        self.has_compiled_saves = False
        self._live: dict[int, tuple[int, weakref.ref[UntypedStorage]]] = {}

    def operate(
        self,
        name: str,
        args: Sequence[Any],
        written: list[UntypedStorage],
        results: Sequence[Any],
        scratch: Scratch,
    ) -> None:
        op = TracedOp(name, [], [self._number(storage) for storage in written], scratch=scratch)
        for tensor in filter(recording.is_ordinary, tensors_in(args)):
            op.reads.append(number := self._number(tensor.untyped_storage()))
            if tensor.requires_grad and torch.is_grad_enabled():
                op.gradients.append((number, tensor.nbytes))
        for tensor in filter(recording.is_ordinary, tensors_in(results)):
            if id(storage := tensor.untyped_storage()) not in self._live:
                op.made.append(self._number(storage))
        self.ops.append(op)

    def pack_bits(self, bits: Tensor) -> None:
        self.ops[-1].made.append(self._number(bits.untyped_storage()))

    def derive(self, info: CallInfo, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        made = [None if each is None else self._number(each) for each in outputs]
        self.ops[-1].recipes.append((info, list(map(self._number, inputs)), made))

    def save(self, tensor: Tensor, storage: UntypedStorage) -> None:
        if storage.nbytes() >= SMALL and not recording.is_weight(tensor):
            self.has_compiled_saves = self.has_compiled_saves or recording.in_compiled_graph()
        self.ops[-1].saves.append(self._number(storage))

    def end(self, output: Any) -> None:
        for number, ref in list(self._live.values()):
            if (storage := ref()) is not None and recording.is_in_use(storage):
                self.in_use.add(number)
        for tensor in filter(recording.is_ordinary, leaves(output)):
            if tensor.requires_grad:
                self.returned[self._number(tensor.untyped_storage())] = tensor.nbytes

    def close(self) -> None:
        self._live = {}

    def _number(self, storage: UntypedStorage) -> int:
        if (known := self._live.get(key := id(storage))) is None:
            ref = weakref.ref(storage, partial(self._free, key))
            known = self._live[key] = len(self.sizes), ref
            self.sizes.append(storage.nbytes())
        return known[0]

    def _free(self, key: int, _: object) -> None:
        if (known := self._live.pop(key, None)) is not None:
            self.freed[known[0]] = len(self.ops) - 1


def leaves(value: Any) -> list[Tensor]:
    """The tensors in nested sequences and mappings."""
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return [tensor for each in value for tensor in leaves(each)]
    return []

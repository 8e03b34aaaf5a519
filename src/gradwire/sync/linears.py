"""Catches the factors of linear layers' gradients, and proves that they are the whole gradient.

The proof is by identity, since values cannot tell a small penalty from rounding. The tensor that
the layer's matmul yields in backward must reach the parameter itself, unchanged, and find no
gradient there. Holding that tensor keeps autograd from adding anything to it in place.

Layers are seen through torch's global forward hook, and only while some are listened for. Hooks
on the modules would end up in copies and pickles of the model, and break TorchScript.
"""

import weakref
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook

from gradwire import compat
from gradwire.comm import factors, payloads

#: What may lie between a layer's output and its matmul, and which input of each is the weight.
_RESHAPES = ("ViewBackward0", "UnsafeViewBackward0", "AddBackward0")
_MATMULS = {"AddmmBackward0": 2, "MmBackward0": 1}


@dataclass(frozen=True)
class Wanted:
    number: int
    most_bytes: float


class _Mark:
    """A tensor's identity and state at one moment."""

    def __init__(self, tensor: Tensor) -> None:
        self._state = tensor.data_ptr(), tensor.numel(), compat.version(tensor)

    def holds_for(self, tensor: Tensor | None) -> bool:
        return tensor is not None and not tensor.is_sparse and _Mark(tensor)._state == self._state


@dataclass
class _Firing:
    payload: Tensor
    product: Tensor
    mark: _Mark


class Linears:
    def __init__(self) -> None:
        #: The weights that a linear layer has been seen to use.
        self.seen: set[int] = set()
        self._wanted: Mapping[int, Wanted] = {}
        self._fired: dict[int, _Firing] = {}
        #: Payloads that held when their gradient arrived, with where that should then lie.
        self._proven: dict[int, tuple[Tensor, int | None]] = {}
        self._unhook: weakref.finalize[[], Linears] | None = None

    def listen(self, wanted: Mapping[int, Wanted]) -> None:
        """From now on, catch the factors of these weights, given by `id`."""
        self._wanted = wanted
        self._fired.clear()
        self._proven.clear()
        if wanted and self._unhook is None:
            handle = register_module_forward_hook(partial(_after_module, weakref.ref(self)))
            self._unhook = weakref.finalize(self, handle.remove)
        elif not wanted and self._unhook is not None:
            self._unhook()
            self._unhook = None

    def prove(
        self, number: int, param: Tensor, grad: Tensor | None, kept: Tensor | None, factor: float
    ) -> None:
        """`grad` has reached `param`, which is to accumulate `kept`, or `factor` times `grad`."""
        self._proven.pop(number, None)
        if (firing := self._fired.pop(number, None)) is None or kept is None or not factor:
            return
        with compat.unguarded():
            if not firing.mark.holds_for(grad) or compat.has_gradient_hooks(param):
                return
            if param.grad is None or not (param.grad.is_sparse or param.grad.any()):
                factors.scale(firing.payload, factor)
                self._proven[number] = (
                    firing.payload,
                    kept.data_ptr() if param.grad is None else None,
                )

    def payload(self, number: int, grad: Tensor) -> Tensor | None:
        """The factors of `grad`, which must be as it was accumulated in this pass."""
        payload, address = self._proven.pop(number, (None, None))
        return payload if address in (None, grad.data_ptr()) else None

    def _hear(self, module: nn.Linear, args: tuple[Any, ...], output: Any) -> None:
        weight = compat.own_parameter(module, "weight")
        if weight is None or (wanted := self._wanted.get(id(weight))) is None:
            return
        self.seen.add(wanted.number)
        stock = type(module).forward is nn.Linear.forward and "forward" not in vars(module)
        if not (stock and args and type(args[0]) is type(output) is Tensor and _is_plain(args[0])):
            return
        inputs = args[0]
        nbytes = payloads.size_of(output.nbytes, inputs.numel() * output.itemsize)
        if nbytes > wanted.most_bytes or output.dtype not in factors.DTYPES:
            return
        node = output.grad_fn
        while node is not None and node.name() in _RESHAPES:
            node = node.next_functions[0][0]
        if node is None or (place := _MATMULS.get(node.name())) is None:
            return
        if (turn := node.next_functions[place][0]) is None or turn.name() != "TBackward0":
            return
        last = turn.next_functions[0][0]
        if last is not None and last.name() == "ToCopyBackward0":
            last.register_hook(partial(self._cast, wanted.number))
            last = last.next_functions[0][0]
        if id(getattr(last, "variable", None)) == id(weight):
            held = inputs.detach()
            node.register_hook(partial(self._fire, wanted.number, weight, held, _Mark(held), place))

    def _fire(
        self,
        number: int,
        weight: Tensor,
        inputs: Tensor,
        mark: _Mark,
        place: int,
        results: Any,
        upstream: Any,
    ) -> None:
        self._fired.pop(number, None)
        product = results[place]
        # Gradient mode is on only under create_graph=True.
        if type(product) is not Tensor or torch.is_grad_enabled() or not _is_plain(product):
            return
        with compat.plain_modes():
            # A hook can change the gradient unseen, and may have removed itself by the proof.
            if mark.holds_for(inputs) and not compat.has_gradient_hooks(weight):
                rows = inputs.reshape(-1, inputs.shape[-1]).to(product.dtype)
                payload = factors.pack(upstream[0].to_dense(), rows)
                self._fired[number] = _Firing(payload, product, _Mark(product))

    def _cast(self, number: int, results: Any, upstream: Any) -> None:
        """Follow the product through the way back from autocast's copy of the weight."""
        firing = self._fired.pop(number, None)
        if firing is not None and firing.mark.holds_for(upstream[0]):
            self._fired[number] = _Firing(firing.payload, results[0], _Mark(results[0]))


def _after_module(linears: "weakref.ref[Linears]", module: Any, args: Any, output: Any) -> None:
    if isinstance(module, nn.Linear) and torch.is_grad_enabled() and (alive := linears()):
        alive._hear(module, args, output)


def _is_plain(tensor: Tensor) -> bool:
    ordinary = tensor.layout == torch.strided and not tensor.is_nested and not tensor.is_inference()
    return ordinary and not compat.is_transformed(tensor) and tensor.numel() > 0

"""Catches the factors of linear layers' gradients, and proves that they are the whole gradient.

The proof is by identity, since values cannot tell a small penalty from rounding. The tensor that
the layer's matmul yields in backward must reach the parameter itself, unchanged, and find no
gradient there. Holding that tensor keeps autograd from adding anything to it in place.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from gradwire import compat
from gradwire.compat import calls
from gradwire.engine.routes import payloads
from gradwire.engine.table import Record

DTYPES = (torch.float32, torch.float64, torch.bfloat16, torch.float16)
#: What may lie between a layer's output and its matmul, and which input of each is the weight.
_RESHAPES = ("ViewBackward0", "UnsafeViewBackward0", "AddBackward0")
_MATMULS = {"AddmmBackward0": 2, "MmBackward0": 1}


def pack(upstream: Tensor, inputs: Tensor) -> Tensor:
    """The payload. Its header holds the samples, the type and a scale for the product."""
    return payloads.pack([len(inputs), DTYPES.index(inputs.dtype), 1.0], upstream, inputs)


class _Mark:
    """A tensor's identity and state at one moment."""

    def __init__(self, tensor: Tensor) -> None:
        self._state = tensor.data_ptr(), tensor.numel(), compat.version(tensor)

    def holds_for(self, tensor: Tensor | None) -> bool:
        return tensor is not None and not tensor.is_sparse and _Mark(tensor)._state == self._state


@dataclass
class _Product:
    """A weight's gradient on its way from the matmul, and the payload of its factors."""

    payload: Tensor
    tensor: Tensor
    mark: _Mark


class Linears:
    """The `nn.Linear` layers among some modules. Those that are listened for have a tap."""

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        #: By the `id` of each weight.
        self.layers: dict[int, list[nn.Linear]] = {}
        for module in modules:
            if isinstance(module, nn.Linear):
                weight = compat.own_parameter(module, "weight")
                self.layers.setdefault(id(weight), []).append(module)
        self._wanted: dict[int, tuple[Record, float]] = {}
        self._products: dict[int, _Product] = {}
        #: Payloads that held when their gradient arrived, with where that should then lie.
        self._proven: dict[int, tuple[Tensor, int | None]] = {}

    def listen(self, most_bytes: Mapping[Record, float]) -> None:
        """From now on, catch the factors of these weights, if they take no more bytes."""
        before = self._wanted
        self._wanted = {id(record.param): (record, most) for record, most in most_bytes.items()}
        self._products.clear()
        self._proven.clear()
        for key in before.keys() ^ self._wanted.keys():
            for layer in self.layers.get(key, ()):
                (calls.untap if key in before else calls.tap)(layer, self._before_call)

    def prove(
        self, record: Record, grad: Tensor | None, accumulated: Tensor | None, scale: float | Tensor
    ) -> None:
        """Check the factors of `grad`, which has just reached its parameter.

        `accumulated` is `scale` times `grad`, or None in a pass that is not averaged.
        """
        self._proven.pop(record.index, None)
        product, param = self._products.pop(record.index, None), record.param
        if product is None or accumulated is None or not scale:
            return
        with compat.unguarded():
            if not product.mark.holds_for(grad) or compat.has_gradient_hooks(param):
                return
            if param.grad is None or not (param.grad.is_sparse or param.grad.any()):
                payloads.header(product.payload)[2] = float(scale)
                address = accumulated.data_ptr() if param.grad is None else None
                self._proven[record.index] = product.payload, address

    def payload(self, record: Record, grad: Tensor) -> Tensor | None:
        """The factors of `grad`, which must be as it was accumulated in this pass."""
        payload, address = self._proven.pop(record.index, (None, None))
        return payload if address in (None, grad.data_ptr()) else None

    @compat.untraced
    def _before_call(self, layer: Any, args: tuple[Any, ...]) -> Callable[[Any], None] | None:
        wanted = self._wanted.get(id(compat.own_parameter(layer, "weight")))
        stock = type(layer).forward is nn.Linear.forward and "forward" not in vars(layer)
        if not (wanted and stock and torch.is_grad_enabled()) or calls.has_forward_hooks(layer):
            return None
        plain = args and type(args[0]) is Tensor and _is_plain(args[0])
        return partial(self._after_call, *wanted, args[0]) if plain else None

    @compat.untraced
    def _after_call(self, record: Record, most_bytes: float, inputs: Tensor, output: Any) -> None:
        if type(output) is not Tensor or output.dtype not in DTYPES:
            return
        if payloads.size_of(output.nbytes, inputs.numel() * output.itemsize) > most_bytes:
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
            last.register_hook(partial(self._after_cast, record))
            last = last.next_functions[0][0]
        if getattr(last, "variable", None) is record.param:
            held = inputs.detach()
            node.register_hook(partial(self._after_matmul, record, held, _Mark(held), place))

    def _after_matmul(
        self, record: Record, inputs: Tensor, mark: _Mark, place: int, results: Any, upstream: Any
    ) -> None:
        self._products.pop(record.index, None)
        product = results[place]
        # Gradient mode is on only under create_graph=True.
        if type(product) is not Tensor or torch.is_grad_enabled() or not _is_plain(product):
            return
        with compat.plain_modes():
            # A hook can change the gradient unseen, and may have removed itself by the proof.
            if mark.holds_for(inputs) and not compat.has_gradient_hooks(record.param):
                rows = inputs.reshape(-1, inputs.shape[-1]).to(product.dtype)
                payload = pack(upstream[0].to_dense(), rows)
                self._products[record.index] = _Product(payload, product, _Mark(product))

    def _after_cast(self, record: Record, results: Any, upstream: Any) -> None:
        """Follow the product through the way back from autocast's copy of the weight."""
        product = self._products.pop(record.index, None)
        if product is not None and product.mark.holds_for(upstream[0]):
            self._products[record.index] = _Product(product.payload, results[0], _Mark(results[0]))


def _is_plain(tensor: Tensor) -> bool:
    ordinary = tensor.layout == torch.strided and not tensor.is_nested and not tensor.is_inference()
    return ordinary and not compat.is_transformed(tensor) and tensor.numel() > 0

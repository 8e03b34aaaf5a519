"""A model's trainable weights as one vector: which they are, where they start, and their places.

Weights follow each other in the order of `named_parameters`, each in row-major order whatever its
memory format. A tied weight counts once, and a complex number as two values. An embedding's
padding row keeps its place in the vector but does not move: torch gives it no gradient, so z's
would otherwise be wrong.
"""

import hashlib
from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn

from gradwire.errors import UsageError


class WeightLayout:
    """The order and the starting values of a model's trainable weights.

    `starts` are copies of the weights, and `index` gives each name's place among them.
    """

    def __init__(self, model: nn.Module) -> None:
        self.starts: list[Tensor] = []
        self.index: dict[str, int] = {}
        named = list(model.named_parameters(remove_duplicate=False))
        for name, param in named:
            _require_values(name, param)
        places: dict[object, int] = {}
        for name, param in named:
            if param.requires_grad and param.numel():
                self.index[name] = places.setdefault(_identity(param), len(places))
                if len(places) > len(self.starts):
                    self.starts.append(param.detach().clone())
        if not self.starts:
            raise UsageError(
                "The model has no trainable weight, so it has no subspace.\n"
                "Leave requires_grad on for the weights that should move."
            )
        _refuse_overlaps([*named, *model.named_buffers()])
        *firsts, self.size = accumulate(map(_count, self.starts), initial=0)
        padding: list[int] = []
        for path, module in model.named_modules():
            at = self.index.get(f"{path}.weight" if path else "weight")
            is_table = isinstance(module, nn.Embedding | nn.EmbeddingBag)
            if is_table and at is not None and isinstance(module.padding_idx, int):
                row, width = module.padding_idx, _count(self.starts[at][0])
                padding += range(firsts[at] + row * width, firsts[at] + (row + 1) * width)
        self._padding = torch.tensor(padding, dtype=torch.int64, device=self.starts[0].device)

    def weights(self, offsets: Tensor) -> tuple[Tensor, ...]:
        """Each start plus its part of `offsets`."""
        weights: tuple[Tensor, ...] = _Shift.apply(offsets, self)
        return weights

    def without_padding(self, vector: Tensor) -> Tensor:
        if not len(self._padding):
            return vector
        return vector.index_fill(0, self._padding.to(vector.device), 0)

    def frozen(self, model: nn.Module) -> list[Tensor]:
        """The model's other parameters."""
        return [param for name, param in model.named_parameters() if name not in self.index]

    def fingerprint(self, model: nn.Module) -> bytes:
        """SHA-256 of the shapes and values of the starting weights, then of the frozen ones.

        Values are hashed as float32, so the device, the memory format and widening do not count.
        """
        digest = hashlib.sha256(f"{len(self.starts)}".encode())
        for tensor in (*self.starts, *self.frozen(model)):
            digest.update(f"{tuple(tensor.shape)}".encode())
            values = tensor.detach().dequantize() if tensor.is_quantized else tensor.detach()
            array = _flat(values).cpu().float().contiguous().numpy()
            digest.update(array.astype("<f4", copy=False).data)
        return digest.digest()


class _Shift(torch.autograd.Function):
    """Adds offsets to all starting weights in one node, which also takes sparse gradients."""

    generate_vmap_rule = True

    @staticmethod
    def forward(offsets: Tensor, layout: WeightLayout) -> tuple[Tensor, ...]:
        weights = []
        for start, part in zip(layout.starts, _parts(offsets, layout), strict=True):
            weight = start + part
            # Kernels are chosen by strides, and a sum does not keep those of axes of length 1.
            if (weight.dtype, weight.stride()) != (start.dtype, start.stride()):
                like = weight.new_empty_strided(start.shape, start.stride(), dtype=start.dtype)
                weight = like.copy_(weight)
            weights.append(weight)
        return tuple(weights)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.kind, ctx.layout = (inputs[0].device, inputs[0].dtype), inputs[1]

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        joined = torch.cat([_flat(grad).to(*ctx.kind) for grad in grads])
        return ctx.layout.without_padding(joined), None

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        pairs = zip(_parts(tangents[0], ctx.layout), ctx.layout.starts, strict=True)
        return tuple(part.to(start.dtype, copy=True) for part, start in pairs)


def _parts(vector: Tensor, layout: WeightLayout) -> list[Tensor]:
    parts, starts, vector = [], layout.starts, layout.without_padding(vector)
    for start, part in zip(starts, vector.split(list(map(_count, starts))), strict=True):
        if start.is_complex():
            part = torch.complex(part[::2], part[1::2])
        parts.append(part.view(start.shape).to(start.device))
    return parts


def _flat(tensor: Tensor) -> Tensor:
    dense = tensor if tensor.layout == torch.strided else tensor.to_dense()
    return (torch.view_as_real(dense.resolve_conj()) if dense.is_complex() else dense).reshape(-1)


def _count(tensor: Tensor) -> int:
    return tensor.numel() * (2 if tensor.is_complex() else 1)


def _identity(tensor: Tensor) -> object:
    """Equal for two parameters that are tied, be it only through `.data`."""
    return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def _require_values(name: str, param: Tensor) -> None:
    if nn.parameter.is_lazy(param) or param.is_meta:
        raise UsageError(
            f"Parameter {name} has no values yet.\nRun one forward pass of a lazy module, or "
            "load a model from the meta device, before you create the Subspace."
        )
    if param.requires_grad and not _is_plain(param):
        raise UsageError(
            f"Parameter {name} is sparse, sharded or otherwise not an ordinary tensor.\n"
            "Make it one, or freeze it, before you create the Subspace."
        )


def _is_plain(tensor: Tensor) -> bool:
    wraps_others = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
    return tensor.layout == torch.strided and not (wraps_others or nn.parameter.is_lazy(tensor))


def _refuse_overlaps(named: Sequence[tuple[str, Tensor]]) -> None:
    """A weight that shares only some memory, or shares it in another order, would come untied."""
    storages: dict[object, dict[object, tuple[str, Tensor]]] = defaultdict(dict)
    for name, tensor in named:
        if _is_plain(tensor) and tensor.numel():
            storage = tensor.device, tensor.untyped_storage().data_ptr(), tensor.dtype
            storages[storage].setdefault((_identity(tensor), tensor.requires_grad), (name, tensor))
    for views in (list(each.values()) for each in storages.values() if len(each) > 1):
        length = views[0][1].untyped_storage().nbytes() // views[0][1].itemsize
        taken = torch.zeros(length, dtype=torch.bool, device="cpu")
        # Only trainable weights claim memory, so they go first.
        for name, tensor in sorted(views, key=lambda view: not view[1].requires_grad):
            own = taken.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
            if own.any():
                raise UsageError(
                    f"{name} shares its memory with a trainable weight, and a subspace would "
                    "move the two apart.\nUse one Parameter in both places, and transpose or "
                    "slice it in forward."
                )
            if tensor.requires_grad:
                own.fill_(True)

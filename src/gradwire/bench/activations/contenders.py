"""The ways to train a workload: plainly, with stock checkpointing, and mirrored."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from gradwire.bench.activations import rows, workloads
from gradwire.bench.activations.rows import Row
from gradwire.memory import mirror

#: What selective checkpointing keeps: the operators that are slow to compute again.
_COSTLY = (
    *("mm", "addmm", "bmm", "convolution", "mkldnn_rnn_layer"),
    "_scaled_dot_product_flash_attention_for_cpu",
)


class Variant:
    def __init__(self, row: Row, name: str) -> None:
        self._workload = workload = workloads.build(row)
        self.model, self._chunked = workload.model, row.chunked and name != rows.PLAIN
        if name in (rows.CHEAP, rows.DEEP):
            mirror(self.model, "cheap" if name == rows.CHEAP else "deep")
        elif name in (rows.BLOCKS, rows.SELECTIVE):
            options = _selective(self.model) if name == rows.SELECTIVE else {}
            for owner, method in workload.blocks:
                call = partial(checkpoint, getattr(owner, method), use_reentrant=False, **options)
                setattr(owner, method, call)
        self._gradients = []
        for param in self.model.parameters():
            param.grad = torch.zeros_like(param)
            self._gradients.append(param.grad)

    def step(self) -> None:
        """Forward and backward, into gradients that exist already."""
        self._workload.loss(self._chunked).backward()

    def outcome(self) -> list[Tensor]:
        """The gradients and buffers after one seeded step. It must be the first."""
        torch.manual_seed(1)
        self.step()
        return [each.clone() for each in (*self._gradients, *self.model.buffers())]


def _selective(model: nn.Module) -> dict[str, Any]:
    # It cannot handle a block that changes a kept result in place, as these stock layers do.
    for module in model.modules():
        if isinstance(module, nn.LSTMCell):
            vars(module)["forward"] = partial(_lstm_cell, module)
        elif isinstance(module, nn.GRUCell):
            vars(module)["forward"] = partial(_gru_cell, module)
    for module in model.modules():
        if isinstance(module, nn.Sequential):
            for before, layer in zip(module, list(module)[1:], strict=False):
                if isinstance(before, nn.Linear | nn.Conv2d) and isinstance(layer, nn.ReLU):
                    layer.inplace = False
    kept = [getattr(torch.ops.aten, name).default for name in _COSTLY]
    return {"context_fn": partial(create_selective_checkpoint_contexts, kept)}


def _lstm_cell(cell: nn.LSTMCell, x: Tensor, state: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
    gates = F.linear(state[0], cell.weight_hh, cell.bias_hh)
    entry, forget, new, out = (gates + F.linear(x, cell.weight_ih, cell.bias_ih)).chunk(4, 1)
    memory = forget.sigmoid() * state[1] + entry.sigmoid() * new.tanh()
    return out.sigmoid() * memory.tanh(), memory


def _gru_cell(cell: nn.GRUCell, x: Tensor, state: Tensor) -> Tensor:
    x_reset, x_update, x_new = F.linear(x, cell.weight_ih, cell.bias_ih).chunk(3, 1)
    reset, update, new = F.linear(state, cell.weight_hh, cell.bias_hh).chunk(3, 1)
    candidate = (x_new + new * (x_reset + reset).sigmoid()).tanh()
    return (state - candidate) * (x_update + update).sigmoid() + candidate

"""A store in one process. It also serves a distributed type when the job has one worker."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from gradwire.comm.codecs import padded
from gradwire.kvstore import tensor_ops
from gradwire.kvstore.arguments import Batch, Key
from gradwire.kvstore.store import Handle, KVStore
from gradwire.kvstore.update_rules import REPLACE, UpdateRule
from gradwire.updater import State


class LocalStore(KVStore):
    """A store that holds whole values, and applies each push at once."""

    def __init__(self, type: str) -> None:
        super().__init__(type, 0, 1)
        self._stored: dict[Key, Tensor] = {}
        self._kept: dict[Key, State] = {}
        #: By key, and by place in its list of values.
        self._residuals: dict[tuple[Key, int], Tensor] = {}

    def _init(self, new: Mapping[Key, Tensor]) -> None:
        for key, value in new.items():
            device = value.device if "device" in self._type else "cpu"
            self._stored[key] = value.detach().to_dense().to(device, copy=True).contiguous()

    def _exchange(
        self, values: Batch | None, outs: Batch | None, priority: float, waits: bool
    ) -> Handle:
        for index, key in enumerate(values.keys) if values else ():
            assert values is not None
            stored, parts = self._stored[key], values.all_of(index)
            if self._codec is not None:
                # As in MXNet, "device" quantises each tensor, and the other types their sum.
                if self._type != "device":
                    parts = [tensor_ops.total(parts, stored.device)]
                parts = [self._quantised(key, place, part) for place, part in enumerate(parts)]
            pushed = tensor_ops.total(parts, stored.device)
            if len(parts) == 1 and self._rule is not REPLACE:
                pushed = pushed.clone()  # An updater may keep or change it.
            self._rule.apply(key, pushed, stored, self._kept.setdefault(key, {}))
        for index, key in enumerate(outs.keys) if outs else ():
            assert outs is not None
            for out in outs.all_of(index):
                tensor_ops.write(out, self._stored[key])
        return Handle()

    def _quantised(self, key: Key, place: int, value: Tensor) -> Tensor:
        assert self._codec is not None
        flat = value.detach().cpu().reshape(-1)
        if (key, place) not in self._residuals:
            self._residuals[key, place] = torch.zeros(
                padded(len(flat)), dtype=torch.float32, device="cpu"
            )
        message = self._codec.compress(flat, self._residuals[key, place])
        return self._codec.decompress(message, len(flat), value.dtype).view(value.shape)

    def _pull_rows(self, wanted: Sequence[tuple[Key, Tensor, Tensor]], priority: float) -> Handle:
        for key, ids, out in wanted:
            stored = self._stored[key]
            rows = ids.to(stored.device)
            tensor_ops.write(out, tensor_ops.by_rows(rows, stored[rows], stored.shape))
        return Handle()

    def _use(self, rule: UpdateRule) -> None:
        self._rule, self._kept = rule, {}

    def _states(self) -> dict[Key, State]:
        return self._kept

    def _load(self, found: Mapping[Key, State]) -> None:
        self._kept = {
            key: {
                name: value.to(self._stored[key].device) if getattr(value, "ndim", 0) else value
                for name, value in state.items()
            }
            for key, state in found.items()
        }

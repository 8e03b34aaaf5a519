"""Other libraries' ways to shard, as contenders: FSDP2 and DeepSpeed."""

import hashlib
import os
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from gradwire import compat
from gradwire.bench.case import MIB, Case
from gradwire.bench.contenders import Contender, Way
from gradwire.bench.workloads import TrainingWorkload

_PREFETCHED = 2


class _AllToAll:
    """A reduce-scatter for FSDP2 that sends no more than it must. Gloo's own is an all-reduce.

    On a GPU, streams let each one overlap the next layers' backward. The CPU has none, so here it
    runs in the background until the next begins, or until `finish`. FSDP2 only takes views of its
    result.
    """

    def __init__(self) -> None:
        self._pending: Callable[[], None] | None = None

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(*size, dtype=dtype, device=device)

    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, group: Any, op: Any) -> None:
        parts = torch.empty_like(input_tensor)
        work: Any = dist.all_to_all_single(parts, input_tensor, group=group, async_op=True)
        self.finish()

        def complete() -> None:
            work.wait()
            join = torch.mean if op == dist.ReduceOp.AVG else torch.sum
            join(parts.view(group.size(), -1), 0, out=output_tensor.data)

        self._pending = complete

    def finish(self) -> None:
        pending, self._pending = self._pending, None
        if pending is not None:
            pending()


class Fsdp(Contender):
    """FSDP2 in groups of layers, with gathers in the background and ahead of their use."""

    def __init__(
        self,
        case: Case,
        work: TrainingWorkload,
        rank: int,
        group_mib: float,
        *,
        all_to_all: bool = True,
    ) -> None:
        self.peer = case.shard == "weights"
        self._keeps = case.shard != "weights" or case.keep_weights
        self.name = f"FSDP2 {group_mib:g} MiB"
        self.name += ", kept" if self._keeps else ""
        self.name += ", all-to-all" if all_to_all else ""
        self._group_bytes = group_mib * MIB * work.scale
        self._reduce = _AllToAll() if all_to_all and case.device == "cpu" else None
        super().__init__(case, work, rank)

    def digest(self) -> bytes:
        digest = hashlib.sha256()
        for weight in self.model.parameters():
            digest.update(weight.full_tensor().detach().cpu().numpy().data)  # type: ignore[attr-defined]
        return digest.digest()

    def _parallelize(self) -> None:
        mesh = init_device_mesh(self._case.device, (dist.get_world_size(),))
        shard = partial(fully_shard, mesh=mesh, reshard_after_forward=not self._keeps)
        groups: list[Any] = []
        for layers in _groups(self.model, self._group_bytes):
            shard(layers)
            groups.append(layers[0])
        root: Any = shard(self.model)
        for at, group in enumerate(groups):
            group.set_modules_to_forward_prefetch(groups[at + 1 : at + 1 + _PREFETCHED])
            group.set_modules_to_backward_prefetch(groups[max(0, at - _PREFETCHED) : at][::-1])
        if self._case.device == "cpu":
            compat.gather_in_background(root)
        for group in (root, *groups) if self._reduce else ():
            group.set_custom_reduce_scatter(self._reduce)
        self.optimizer = self._work.optimizer(self.model)

    def _backward(self, loss: Tensor) -> None:
        super()._backward(loss)
        if self._reduce is not None:
            self._reduce.finish()


def _groups(model: nn.Module, least_bytes: float) -> Iterator[list[nn.Module]]:
    """Runs of layers of about this size. A tied weight stays with the root."""
    uses = Counter(param for _, param in model.named_parameters(remove_duplicate=False))
    group, filled = [], 0
    for layer in _layers(model):
        if all(uses[param] == 1 for param in layer.parameters()):
            group.append(layer)
            filled += sum(param.nbytes for param in layer.parameters())
        if filled >= least_bytes:
            yield group
            group, filled = [], 0
    if group:
        yield group


def _layers(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        own = next(child.parameters(recurse=False), None) is not None
        yield from [child] if own else _layers(child)


class DeepSpeed(Contender):
    """ZeRO's stage 2 or 3. Its results are shown, and ratios are not against it."""

    saves_by_parts = False

    def __init__(self, case: Case, work: TrainingWorkload, rank: int, bucket_mib: float) -> None:
        self._stage = 3 if case.shard == "weights" else 2
        self.name = f"DeepSpeed stage {self._stage}, {bucket_mib:g} MiB"
        self._elements = int(bucket_mib * MIB * work.scale) // 256 * 64
        super().__init__(case, work, rank)

    def step(self) -> None:
        self._engine.backward(self._work.loss(self._engine, next(self._batches)))
        self._engine.step()

    def digest(self) -> bytes:
        with import_module("deepspeed").zero.GatheredParameters(list(self.model.parameters())):
            return super().digest()

    def _parallelize(self) -> None:
        os.environ.setdefault("DS_ACCELERATOR", self._case.device)
        warnings.filterwarnings("ignore", "`torch.distributed.* is deprecated", FutureWarning)
        zero = {"stage": self._stage, "overlap_comm": True}
        zero |= dict.fromkeys(("reduce_bucket_size", "allgather_bucket_size"), self._elements)
        zero |= {"stage3_prefetch_bucket_size": self._elements}
        if not self._case.keep_weights:
            # By default it keeps a billion weights from forward to backward.
            zero |= {"stage3_max_reuse_distance": 0}
        config = {
            "train_micro_batch_size_per_gpu": 1,
            "zero_optimization": zero,
            "zero_allow_untested_optimizer": True,
            "steps_per_print": 2**31,
        }
        made = import_module("deepspeed").initialize(
            model=self.model, optimizer=self.optimizer, config=config
        )
        self._engine: Any = made[0]


def fsdp_settings(case: Case) -> list[Way]:
    """Each size of group with the all-to-all, and the middle one with Gloo's reduce-scatter."""
    sizes = sorted(set(case.buckets))
    ways: list[Way] = [partial(Fsdp, group_mib=size) for size in sizes if case.device == "cpu"]
    own = sizes if case.device != "cpu" else [sizes[len(sizes) // 2]]
    return ways + [partial(Fsdp, group_mib=size, all_to_all=False) for size in own]


def deepspeed_settings(case: Case) -> list[Way]:
    """None unless it is installed."""
    sizes = sorted(set(case.buckets))[1::2] or case.buckets
    return [partial(DeepSpeed, bucket_mib=size) for size in sizes if find_spec("deepspeed")]

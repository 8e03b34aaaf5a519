"""The ways to train that a benchmark compares. All run one loop, each on its own model."""

import dataclasses
import hashlib
import types
from itertools import count
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

import gradwire
from gradwire.bench.case import MIB, Case
from gradwire.bench.workloads import Workload

_MAX_NORM = 1.0
_DEFAULT_FIRST_BUCKET_MIB, _DEFAULT_BUCKET_MIB = 1.0, 25.0
_entry_numbers = count()


class Contender:
    """Trains with no communication. Subclasses add it in `_parallelize`."""

    name = "compute alone"
    # A peer is another library's way; ratios are against the best peer.
    peer = False
    # The first step compiles and makes optimizer state, and DDP rebuilds its buckets after it.
    warm_up_steps = 1

    def __init__(self, case: Case, work: Workload, rank: int) -> None:
        self._case, self._work = case, work
        self._batches = work.batches(rank)
        self._scaler = torch.amp.GradScaler("cpu", enabled=case.grad_scaler)
        self.model = _own_entry(work.model()) if case.compile else work.model()
        self.optimizer = work.optimizer(self.model)
        self._parallelize()

    def step(self) -> None:
        self.optimizer.zero_grad()
        self._scaler.scale(self._work.loss(self.model, next(self._batches))).backward()
        if self._case.clip != "none":
            self._scaler.unscale_(self.optimizer)
            self._clip()
        self._scaler.step(self.optimizer)
        self._scaler.update()

    def drain(self) -> None:
        """Finishes whatever `step` left for later."""

    def stats(self) -> dict[str, Any] | None:
        return None

    def digest(self) -> bytes:
        """A hash of the weights, to compare between ranks."""
        digest = hashlib.sha256()
        for weight in self.model.parameters():
            digest.update(weight.detach().contiguous().numpy().data)
        return digest.digest()

    def _parallelize(self) -> None:
        self._compile()

    def _compile(self) -> None:
        if self._case.compile:
            compiled = torch.compile(self.model, dynamic=False)
            assert isinstance(compiled, nn.Module)
            self.model = compiled

    def _clip(self) -> None:
        nn.utils.clip_grad_norm_(self.model.parameters(), _MAX_NORM)


class Ddp(Contender):
    """DDP with a bucket size and gradients as views of the buckets, or (None) as it comes."""

    peer = True

    def __init__(self, case: Case, work: Workload, rank: int, bucket_mib: float | None) -> None:
        self.name = "DDP default" if bucket_mib is None else f"DDP {bucket_mib:g} MiB view"
        self._bucket_mib = bucket_mib
        super().__init__(case, work, rank)

    def _parallelize(self) -> None:
        scale = self._work.scale
        options: dict[str, Any] = {}
        if self._bucket_mib is not None:
            options = {"bucket_cap_mb": self._bucket_mib * scale, "gradient_as_bucket_view": True}
        elif scale != 1:
            # The last size repeats, so this is the default layout at the model's scale.
            sizes = [_DEFAULT_FIRST_BUCKET_MIB * scale, _DEFAULT_BUCKET_MIB * scale]
            options = {"bucket_cap_mb_list": sizes}
        self.model = DistributedDataParallel(self.model, **options)
        # Compiling outside DDP lets dynamo split the graph at the buckets, which keeps overlap.
        self._compile()


class Gradwire(Contender):
    # The plan is final after step 12.
    warm_up_steps = 13

    def __init__(self, case: Case, work: Workload, rank: int, *, priority: bool = True) -> None:
        self.name = "gradwire" if priority else "gradwire priority=False"
        self._priority = priority
        super().__init__(case, work, rank)

    def drain(self) -> None:
        self._distributed.synchronize()

    def stats(self) -> dict[str, Any]:
        return dataclasses.asdict(self._distributed.stats())

    def _parallelize(self) -> None:
        self._compile()
        self.optimizer = self._distributed = gradwire.DistributedOptimizer(
            self.optimizer, self.model, priority=self._priority
        )

    def _clip(self) -> None:
        if self._case.clip == "ours":
            self._distributed.clip_grad_norm_(_MAX_NORM)
        else:
            super()._clip()


def ddp_settings(case: Case, model_bytes: float) -> list[float | None]:
    """The bucket sizes to sweep. Those that hold the whole unscaled model are one setting."""
    sizes = sorted(set(case.buckets))
    whole = [size for size in sizes if size * MIB >= model_bytes]
    return [None, *(size for size in sizes if size not in whole[1:])]


class _Entry(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, inputs: Tensor) -> Tensor:
        outputs: Tensor = self.model(inputs)
        return outputs


def _own_entry(model: nn.Module) -> nn.Module:
    """Wraps a model in a `forward` whose code object no other model has.

    Dynamo keeps graphs on the code object. Contenders that shared one would run each other's
    graphs, split for the wrong buckets, or reach the recompile limit and run eagerly.
    """
    name = f"forward{next(_entry_numbers)}"
    code = _Entry.forward.__code__.replace(co_name=name, co_qualname=name)
    entry = type("Entry", (_Entry,), {"forward": types.FunctionType(code, globals())})
    wrapped: nn.Module = entry(model)
    return wrapped

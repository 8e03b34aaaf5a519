"""The ways to train that a benchmark compares. All run one loop, each on its own model."""

import dataclasses
import hashlib
import types
from collections.abc import Callable
from itertools import count, cycle, islice
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.nn.parallel import DistributedDataParallel

import gradwire
from gradwire.bench.case import MIB, Case
from gradwire.bench.workloads import TrainingWorkload, gradient_bytes

MAX_NORM = 1.0
_BATCHES_ON_DEVICE = 16
_DEFAULT_FIRST_BUCKET_MIB, _DEFAULT_BUCKET_MIB = 1.0, 25.0
_POWER_RANK, _ONE_BUCKET_MIB = 4, 2**16
_HOOKS = {"bf16": default_hooks.bf16_compress_hook, "fp16": default_hooks.fp16_compress_hook}
_entry_numbers = count()


class Contender:
    """Trains with no communication. Subclasses add it in `_parallelize`."""

    name = "compute alone"
    # A peer is another library's way; ratios are against the best peer.
    peer = False
    # The first step compiles and makes optimizer state, and DDP rebuilds its buckets after it.
    warm_up_steps = 1
    #: Whether `torch.distributed.checkpoint` can save it.
    saves_by_parts = True

    def __init__(self, case: Case, work: TrainingWorkload, rank: int) -> None:
        self._case, self._work = case, work
        self._batches = work.batches(rank)
        if case.device != "cpu":
            # A copy in each step would make the host wait for the GPU.
            pool = islice(self._batches, _BATCHES_ON_DEVICE)
            self._batches = cycle([tuple(t.to(case.device) for t in batch) for batch in pool])
        self._scaler = torch.amp.GradScaler(case.device, enabled=case.grad_scaler)
        model = work.model().to(case.device)
        self.model = _own_entry(model) if case.compile else model
        self.optimizer = work.optimizer(self.model)
        self._parallelize()

    def step(self) -> None:
        self.optimizer.zero_grad()
        self._backward(self._work.loss(self.model, next(self._batches)))
        self._update()

    def set_rate(self, rate: float) -> None:
        for group in self.optimizer.param_groups:
            group["lr"] = rate

    def drain(self) -> None:
        """Finishes whatever `step` left for later."""

    def close(self) -> None:
        """Ends its training."""

    def stats(self) -> dict[str, Any] | None:
        return None

    def digest(self) -> bytes:
        """A hash of the weights, to compare between ranks."""
        digest = hashlib.sha256()
        for weight in self.model.parameters():
            digest.update(weight.detach().cpu().contiguous().numpy().data)
        return digest.digest()

    def _parallelize(self) -> None:
        self._compile()

    def _backward(self, loss: Tensor) -> None:
        self._scaler.scale(loss).backward()

    def _update(self) -> None:
        if self._case.clip != "none":
            self._scaler.unscale_(self.optimizer)
            self._clip()
        self._scaler.step(self.optimizer)
        self._scaler.update()

    def _compile(self) -> None:
        if self._case.compile:
            compiled = torch.compile(self.model, dynamic=False)
            assert isinstance(compiled, nn.Module)
            self.model = compiled

    def _clip(self) -> None:
        nn.utils.clip_grad_norm_(self.model.parameters(), MAX_NORM)


#: Makes a contender for a rank.
Way = Callable[[Case, TrainingWorkload, int], Contender]


class Ddp(Contender):
    """DDP with a bucket size and gradients as views of the buckets, or (None) as it comes."""

    peer = True

    def __init__(
        self, case: Case, work: TrainingWorkload, rank: int, bucket_mib: float | None
    ) -> None:
        self.name = "DDP default" if bucket_mib is None else f"DDP {bucket_mib:g} MiB view"
        self._bucket_mib, self._hook = bucket_mib, _HOOKS.get(case.compression or "")
        self.name += f", {case.compression} hook" if self._hook else ""
        self.name += ", sparse" if case.sparse_peer else ""
        super().__init__(case, work, rank)

    def _options(self) -> dict[str, Any]:
        scale = self._work.scale
        if self._bucket_mib is not None:
            # The compiler refuses buckets under 1 MiB, which a paced model's scale can give.
            size = max(self._bucket_mib * scale, 1.0 if self._case.compile else 0.0)
            return {"bucket_cap_mb": size, "gradient_as_bucket_view": True}
        # The last size repeats, so this is the default layout at the model's scale.
        sizes = [_DEFAULT_FIRST_BUCKET_MIB * scale, _DEFAULT_BUCKET_MIB * scale]
        return {} if scale == 1 else {"bucket_cap_mb_list": sizes}

    def _parallelize(self) -> None:
        for module in self.model.modules():
            if isinstance(module, nn.Embedding):
                module.sparse = self._case.sparse_peer
        self.model = DistributedDataParallel(self.model, **self._options())
        if self._hook is not None:
            self.model.register_comm_hook(None, _renamed(self._hook))
        # Compiling outside DDP lets dynamo split the graph at the buckets, which keeps overlap.
        self._compile()


class PowerSgd(Contender):
    """DDP with its low-rank hook. Its results are not DDP's, so ratios are not against it."""

    name = f"DDP PowerSGD rank {_POWER_RANK}"
    # Its first two steps are dense.
    warm_up_steps = 3

    def _parallelize(self) -> None:
        # The hook starts collectives from callbacks, so on Gloo those of two buckets can cross.
        self.model = DistributedDataParallel(self.model, bucket_cap_mb=_ONE_BUCKET_MIB)
        state = powerSGD_hook.PowerSGDState(None, _POWER_RANK, start_powerSGD_iter=2)
        self.model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
        self._compile()


class Gradwire(Contender):
    # The plan is final after step 12.
    warm_up_steps = 13

    def __init__(self, case: Case, work: TrainingWorkload, rank: int, **options: Any) -> None:
        """`options` go to gradwire, beside those that the case sets."""
        named = [f"{name}={value}" for name, value in options.items()]
        self.name = " ".join(filter(None, ("gradwire", case.shard, case.compression, *named)))
        self._given = options
        if case.shard:
            # Only the room for waiting gradients is tuned.
            self.warm_up_steps = 9
        super().__init__(case, work, rank)

    def drain(self) -> None:
        self._distributed.synchronize()

    def stats(self) -> dict[str, Any]:
        return dataclasses.asdict(self._distributed.stats())

    def _parallelize(self) -> None:
        self._distributed: Any
        if self._case.ddp_class:
            self.model = gradwire.DistributedDataParallel(self.model, **self._options())
            self._distributed = self.model
            self._compile()
            return
        self._compile()
        self.optimizer = self._distributed = gradwire.DistributedOptimizer(
            self.optimizer, self.model, **self._options()
        )

    def _options(self) -> dict[str, Any]:
        """Only those that the row sets, since the frameworks' adapters do not take them all."""
        case = self._case
        options = {
            "compression": case.compression,
            "shard": case.shard,
            "weight_memory": gradient_bytes(self.model) if case.keep_weights else None,
        }
        return {name: value for name, value in options.items() if value is not None} | self._given

    def _clip(self) -> None:
        if self._case.clip == "ours":
            self._distributed.clip_grad_norm_(MAX_NORM)
        else:
            super()._clip()


def ddp_settings(case: Case, model_bytes: float) -> list[float | None]:
    """The bucket sizes to sweep. Those that hold the whole unscaled model are one setting."""
    sizes = sorted(set(case.buckets))
    whole = [size for size in sizes if size * MIB >= model_bytes]
    return [None, *(size for size in sizes if size not in whole[1:])]


def _renamed(hook: Any) -> Any:
    """DDP refuses a function named `bf16_compress_hook` without NCCL, though Gloo can run it."""

    def compress(state, bucket):  # type: ignore[no-untyped-def]
        return hook(state, bucket)

    return compress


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

"""The ways to train on a slow link. Each takes a step's loss, and may or may not communicate."""

from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from importlib import import_module
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager
from torch.optim import Optimizer

import gradwire
from gradwire.bench import torchft
from gradwire.bench.network import address
from gradwire.optimizer import strategy_of

Loss = Callable[[nn.Module], Tensor]
_CLIP = 1.0


class Way(ExitStack):
    """As it is, no rank exchanges anything."""

    def __init__(self, model: nn.Module, optimizer: Optimizer) -> None:
        super().__init__()
        self.model, self.optimizer = model, optimizer

    def step(self, loss: Loss) -> None:
        loss(self.model).backward()
        self._update()

    def finish(self) -> None:
        """Leave all ranks with one model."""

    def _update(self) -> None:
        nn.utils.clip_grad_norm_(self.model.parameters(), _CLIP)
        self.optimizer.step()
        self.optimizer.zero_grad()


class Gradwire(Way):
    """With `passes`, it accumulates so many for each update."""

    optimizer: gradwire.DistributedOptimizer

    def __init__(
        self, model: nn.Module, optimizer: Optimizer, *, passes: int = 1, **options: Any
    ) -> None:
        super().__init__(model, gradwire.DistributedOptimizer(optimizer, model, **options))
        self._passes, self._made = passes, 0
        self.callback(self.optimizer.close)

    def step(self, loss: Loss) -> None:
        self._made += 1
        with self.optimizer.no_sync() if self._made % self._passes else nullcontext():
            (loss(self.model) / self._passes).backward()
        if not self._made % self._passes:
            self._update()

    def finish(self) -> None:
        strategy_of(self.optimizer).equalize()


class PostLocal(Way):
    """torch's post-local SGD. Its first phase, which averages at every step, has no steps."""

    def __init__(self, model: nn.Module, optimizer: Optimizer, *, steps: int) -> None:
        super().__init__(model, optimizer)
        self._averager = PeriodicModelAverager(steps, warmup_steps=steps - 1)

    def step(self, loss: Loss) -> None:
        loss(self.model).backward()
        nn.utils.clip_grad_norm_(self.model.parameters(), _CLIP)
        self.optimizer.step()
        self._averager.average_parameters(self.optimizer.param_groups)
        self.optimizer.zero_grad()

    def finish(self) -> None:
        _average(self.model)


class TorchftDiloco(Way):
    """Streaming, with two fragments that each travel for nearly half a round, or else blocking."""

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer,
        *,
        steps: int,
        outer: tuple[float, float],
        streams: bool,
    ) -> None:
        super().__init__(model, optimizer)
        rank, params = dist.get_rank(), list(model.parameters())
        if rank == 0:
            self.callback(torchft.lighthouse(address(0)).shutdown)
        dist.barrier()
        manager = torchft.manager(
            address(rank),
            address(0),
            rank,
            model,
            optimizer,
            use_async_quorum=False,
            init_sync=False,
        )
        self.callback(manager.shutdown, wait=False)
        self.callback(dist.barrier)
        ends = torch.tensor([param.numel() for param in params]).cumsum(0)
        half = 1 + int((ends[:-1] - ends[-1] / 2).abs().argmin())
        parts = [params[:half], params[half:]] if streams else [params]
        outers = [torch.optim.SGD(part, *outer, nesterov=outer[1] > 0) for part in parts]
        diloco = import_module("torchft.local_sgd").DiLoCo(
            manager,
            [nn.ParameterList(part) for part in parts],
            optimizer,
            outers,
            sync_every=steps,
            pin_memory=False,
            use_bucketization=True,
            fragment_sync_delay=steps // 2 - 1 if streams else 0,
        )
        self.enter_context(diloco)

    def finish(self) -> None:
        _average(self.model)


@torch.no_grad()
def _average(model: nn.Module) -> None:
    for param in model.parameters():
        dist.all_reduce(param.div_(dist.get_world_size()))

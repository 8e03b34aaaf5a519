"""The ways to train on a slow link. After `drain`, all ranks hold one model."""

from contextlib import ExitStack, nullcontext
from importlib import import_module
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager

import gradwire
from gradwire.bench import torchft
from gradwire.bench.case import Case
from gradwire.bench.contenders import Contender, Gradwire
from gradwire.bench.network import address
from gradwire.bench.workloads import TrainingWorkload
from gradwire.optimizer import strategy_of

#: All of them clip by torch's function.
CASE = Case(clip="stock")


class Ours(Gradwire):
    """gradwire with any options. With `passes`, it accumulates so many for each update."""

    optimizer: gradwire.DistributedOptimizer

    def __init__(
        self, case: Case, work: TrainingWorkload, rank: int, passes: int = 1, **options: Any
    ) -> None:
        super().__init__(case, work, rank, **options)
        self._passes, self._made = passes, 0

    def step(self) -> None:
        self._made += 1
        with self.optimizer.no_sync() if self._made % self._passes else nullcontext():
            self._backward(self._work.loss(self.model, next(self._batches)) / self._passes)
        if not self._made % self._passes:
            self._update()
            self.optimizer.zero_grad()

    def drain(self) -> None:
        strategy_of(self.optimizer).equalize()

    def close(self) -> None:
        self.optimizer.close()


class PostLocal(Contender):
    """torch's post-local SGD. Its first phase, which averages at every step, has no steps."""

    def __init__(self, case: Case, work: TrainingWorkload, rank: int, steps: int) -> None:
        super().__init__(case, work, rank)
        self._averager = PeriodicModelAverager(steps, warmup_steps=steps - 1)

    def step(self) -> None:
        super().step()
        self._averager.average_parameters(self.optimizer.param_groups)

    def drain(self) -> None:
        _average(self.model)


class TorchftDiloco(Contender):
    """Streaming, with two fragments that each travel for nearly half a round, or else blocking."""

    def __init__(
        self,
        case: Case,
        work: TrainingWorkload,
        rank: int,
        steps: int,
        outer: tuple[float, float],
        streams: bool,
    ) -> None:
        super().__init__(case, work, rank)
        model, optimizer, params = self.model, self.optimizer, list(self.model.parameters())
        self._exits = ExitStack()
        if rank == 0:
            self._exits.callback(torchft.lighthouse(address(0)).shutdown)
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
        self._exits.callback(manager.shutdown, wait=False)
        self._exits.callback(dist.barrier)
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
        self._exits.enter_context(diloco)

    def drain(self) -> None:
        _average(self.model)

    def close(self) -> None:
        self._exits.close()


@torch.no_grad()
def _average(model: nn.Module) -> None:
    for param in model.parameters():
        dist.all_reduce(param.div_(dist.get_world_size()))

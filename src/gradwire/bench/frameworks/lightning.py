"""A workload under Lightning's Trainer."""

import logging
import warnings
from typing import Any

import lightning
import torch.distributed as dist
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import DDPStrategy
from torch import Tensor
from torch.optim import Optimizer

from gradwire.adapters.lightning import GradwireStrategy
from gradwire.bench.frameworks.loop import Loop
from gradwire.bench.workloads import Batch


class LightningLoop(Loop):
    def fit(self) -> None:
        logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
        logging.getLogger("lightning.fabric").setLevel(logging.ERROR)
        warnings.filterwarnings("ignore", module="lightning")
        trainer = lightning.Trainer(
            accelerator="cpu",
            devices=1,
            num_nodes=dist.get_world_size(),
            plugins=[_Joined()],
            strategy=GradwireStrategy(**self.ours) if self.ddp is None else DDPStrategy(**self.ddp),
            gradient_clip_val=self.max_norm,
            max_epochs=1,
            use_distributed_sampler=False,
            barebones=True,
        )
        trainer.fit(_Module(self), self.loader)


class _Joined(LightningEnvironment):
    """The ranks have joined already, and each counts as a node."""

    creates_processes_externally = True

    def local_rank(self) -> int:
        return 0

    def node_rank(self) -> int:
        return dist.get_rank()


class _Module(lightning.LightningModule):
    def __init__(self, loop: LightningLoop) -> None:
        super().__init__()
        self.net, self._loop = loop.model, loop

    def training_step(self, batch: Batch) -> Tensor:
        return self._loop.work.loss(self.net, batch)

    def configure_optimizers(self) -> Optimizer:
        return self._loop.optimizer

    def on_train_batch_end(self, *_: Any) -> None:
        if self._loop.ddp is None:
            self._loop.wrapped = self.trainer.optimizers[0]
        self.trainer.should_stop = not self._loop.pause()

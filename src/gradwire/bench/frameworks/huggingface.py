"""A workload under Hugging Face's Trainer."""

import os
import tempfile
from typing import Any

from accelerate import DistributedDataParallelKwargs
from torch import Tensor, nn
from transformers import PrinterCallback, Trainer, TrainerCallback, TrainingArguments
from transformers.utils import logging

from gradwire.adapters.huggingface import GradwireTrainer
from gradwire.bench.frameworks.loop import Loop
from gradwire.bench.workloads import Batch


class TrainerLoop(Loop):
    def fit(self) -> None:
        logging.set_verbosity_error()
        # Accelerate asks for one, though the ranks have joined already.
        os.environ.setdefault("MASTER_ADDR", "127.0.0.1")
        arguments = TrainingArguments(
            # Nothing is saved.
            tempfile.gettempdir(),
            use_cpu=True,
            ddp_backend="gloo",
            max_steps=2**40,
            max_grad_norm=self.max_norm or 0.0,
            lr_scheduler_type="constant",
            save_strategy="no",
            logging_strategy="no",
            report_to=[],
            disable_tqdm=True,
        )
        kind, options = (GradwireTrainer, self.ours) if self.ddp is None else (Trainer, {})
        trainer: Any = kind(_Module(self), arguments, optimizers=(self.optimizer, None), **options)
        # Trainer's own arguments cannot give DDP its best settings.
        trainer.accelerator.ddp_handler = DistributedDataParallelKwargs(**self.ddp or {})
        trainer.get_train_dataloader = lambda: self.loader
        trainer.remove_callback(PrinterCallback)
        trainer.add_callback(_Pausing(self, trainer))
        self.loader.collate_fn = lambda batch: {"batch": batch}
        trainer.train()


class _Module(nn.Module):
    def __init__(self, loop: Loop) -> None:
        super().__init__()
        self.net, self._work = loop.model, loop.work

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        return {"loss": self._work.loss(self.net, batch)}


class _Pausing(TrainerCallback):
    def __init__(self, loop: Loop, trainer: Any) -> None:
        self._loop, self._trainer = loop, trainer

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._loop.ddp is None:
            self._loop.wrapped = self._trainer.distributed_optimizer
        control.should_training_stop = not self._loop.pause()

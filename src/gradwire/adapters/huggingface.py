"""Hugging Face's Trainer on gradwire: `GradwireTrainer` in place of `Trainer`."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import TYPE_CHECKING, Any

from torch import nn

from gradwire.ddp import wrapper
from gradwire.ddp.replacing import replaced_in
from gradwire.errors import UsageError, need
from gradwire.optimizer import DistributedOptimizer

if TYPE_CHECKING:
    from transformers import Trainer
else:
    Trainer = need("transformers", "huggingface", "GradwireTrainer").Trainer

__all__ = ["GradwireTrainer"]


class GradwireTrainer(Trainer):
    """Trainer, with gradwire's DDP class.

    The named arguments are DistributedOptimizer's, and the rest are Trainer's.
    """

    optimizer: Any

    def __init__(
        self,
        *args: Any,
        priority: bool = True,
        compression: str | None = None,
        shard_optimizer: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        self._shard = shard_optimizer
        self._options: dict[str, Any] = {
            "priority": priority,
            "compression": compression or wrapper.defaults.get("compression"),
            "shard": wrapper.defaults.get("shard"),
            "timeout": self.args.ddp_timeout,
        }

    @property
    def distributed_optimizer(self) -> DistributedOptimizer | None:
        """For its `stats()` and `findings`, once training has begun."""
        optimizer = self.optimizer
        while optimizer is not None and not isinstance(optimizer, DistributedOptimizer):
            optimizer = getattr(optimizer, "optimizer", None)
        return optimizer

    def create_accelerator_and_postprocess(self) -> None:
        super().create_accelerator_and_postprocess()
        if self.is_deepspeed_enabled or self.is_fsdp_enabled:
            raise UsageError(
                "GradwireTrainer averages the gradients itself, so it cannot run beside DeepSpeed "
                "or FSDP.\nLeave those out, or use the plain Trainer."
            )
        accelerator: Any = self.accelerator
        prepare, stock_no_sync = accelerator.prepare_model, accelerator.no_sync

        def prepare_model(*args: Any, **kwargs: Any) -> Any:
            with replaced_in(nn.parallel, **self._options):
                return prepare(*args, **kwargs)

        @contextmanager
        def no_sync(model: nn.Module) -> Iterator[None]:
            # Accelerate makes no DDP wrapper for a model that it has prepared for evaluation.
            optimizer = self.distributed_optimizer
            with stock_no_sync(model), optimizer.no_sync() if optimizer else nullcontext():
                yield

        accelerator.prepare_model, accelerator.no_sync = prepare_model, no_sync

    def create_optimizer(self, *args: Any, **kwargs: Any) -> Any:
        """A DistributedOptimizer adds sharding, and saves the residuals of compression."""
        super().create_optimizer(*args, **kwargs)
        if (optimizer := self.distributed_optimizer) is None:
            options: dict[str, Any] = self._options | {"shard_optimizer": self._shard}
            self.optimizer = optimizer = DistributedOptimizer(self.optimizer, self.model, **options)
        # Accelerate reads the whole state next, to move it to the device.
        optimizer.consolidate_state_dict()
        return self.optimizer

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        if self.distributed_optimizer is None:
            raise UsageError(
                "GradwireTrainer has not wrapped the optimizer, so perhaps nothing would be "
                "averaged.\nEnd your own create_optimizer with: return super().create_optimizer()"
            )
        return super().training_step(*args, **kwargs)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        # All ranks call it so at the start of a checkpoint, before the optimizer is saved.
        if _internal_call and self.is_in_train and (optimizer := self.distributed_optimizer):
            optimizer.consolidate_state_dict()
        super().save_model(output_dir, _internal_call)

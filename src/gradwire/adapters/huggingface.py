"""Hugging Face's Trainer on gradwire: `GradwireTrainer` in place of `Trainer`."""

from collections.abc import Iterable
from contextlib import AbstractContextManager
from functools import partial
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from gradwire.errors import UsageError, need
from gradwire.optimizer import DistributedOptimizer

if TYPE_CHECKING:
    from transformers import Trainer
else:
    Trainer = need("transformers", "huggingface", "GradwireTrainer").Trainer

__all__ = ["GradwireTrainer"]


class GradwireTrainer(Trainer):
    """Wraps the optimizer, and keeps Accelerate from wrapping the model.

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
        self._options: dict[str, Any] = {
            "priority": priority,
            "compression": compression,
            "shard_optimizer": shard_optimizer,
        }
        super().__init__(*args, **kwargs)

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
        prepare = accelerator.prepare_model

        def prepare_model(model: nn.Module, device_placement: Any = None, **_: Any) -> Any:
            # For evaluation, Accelerate sets up the device, autocast and compiling, but no DDP.
            return prepare(model, device_placement=device_placement, evaluation_mode=True)

        accelerator.prepare_model, accelerator.no_sync = prepare_model, self._no_sync
        accelerator.clip_grad_norm_ = partial(self._clip, accelerator.clip_grad_norm_)

    def create_optimizer(self, *args: Any, **kwargs: Any) -> Any:
        super().create_optimizer(*args, **kwargs)
        if self.distributed_optimizer is None:
            model: Any = self.model
            options = self._options | {"timeout": self.args.ddp_timeout}
            self.optimizer = DistributedOptimizer(self.optimizer, model, **options)
        # Accelerate reads the whole state next, to move it to the device.
        self._wrapped().consolidate_state_dict()
        return self.optimizer

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        self._wrapped()
        return super().training_step(*args, **kwargs)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        if (optimizer := self.distributed_optimizer) is not None:
            optimizer.consolidate_state_dict()
        super()._save_optimizer_and_scheduler(output_dir)

    def _wrapped(self) -> DistributedOptimizer:
        # With neither DDP nor our optimizer, each rank would silently train a model of its own.
        if (optimizer := self.distributed_optimizer) is None:
            raise UsageError(
                "GradwireTrainer has not wrapped the optimizer, so nothing would be averaged.\n"
                "End your own create_optimizer with: return super().create_optimizer()"
            )
        return optimizer

    def _no_sync(self, model: nn.Module) -> AbstractContextManager[None]:
        return self._wrapped().no_sync()

    def _clip(
        self, stock: Any, parameters: Iterable[Tensor], max_norm: float, norm_type: float = 2
    ) -> Any:
        """gradwire's clipping keeps the overlap, but covers only what the optimizer trains."""
        parameters, optimizer = list(parameters), self._wrapped()
        trained = {id(param) for group in optimizer.param_groups for param in group["params"]}
        if norm_type != 2 or any(p.requires_grad and id(p) not in trained for p in parameters):
            return stock(parameters, max_norm, norm_type)
        self.accelerator.unscale_gradients()
        return optimizer.clip_grad_norm_(max_norm)

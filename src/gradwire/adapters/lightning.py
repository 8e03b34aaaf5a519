"""A Lightning strategy: `Trainer(strategy=GradwireStrategy(), devices=2)`."""

from typing import TYPE_CHECKING, Any

from torch.optim import Optimizer

from gradwire import world
from gradwire.compat.ddp import is_served
from gradwire.ddp.replacing import replaced_in
from gradwire.ddp.wrapper import settings_of
from gradwire.errors import UsageError, need
from gradwire.optimizer import DistributedOptimizer

if TYPE_CHECKING:
    from lightning.pytorch import Trainer
    from lightning.pytorch.strategies import ddp
else:
    ddp = need("lightning.pytorch.strategies.ddp", "lightning", "GradwireStrategy")

__all__ = ["GradwireStrategy"]


class GradwireStrategy(ddp.DDPStrategy):
    """Lightning's DDP strategy, with gradwire's DDP class.

    The named arguments are DistributedOptimizer's, and the rest are DDPStrategy's.
    """

    optimizers: list[Optimizer]

    def __init__(
        self,
        *,
        priority: bool = True,
        compression: str | None = None,
        shard_optimizer: bool = False,
        **launching: Any,
    ) -> None:
        super().__init__(**launching)
        world.order_nccl_launches()
        self._priority, self._compression, self._shard = priority, compression, shard_optimizer

    def configure_ddp(self) -> None:
        with replaced_in(ddp, priority=self._priority, compression=self._compression):
            super().configure_ddp()

    def setup_optimizers(self, trainer: "Trainer") -> None:
        """A DistributedOptimizer adds sharding, and saves the residuals of compression."""
        super().setup_optimizers(trainer)
        wrapper: Any = self.model
        if is_served(wrapper) and not wrapper.parameters_to_ignore:
            options: dict[str, Any] = vars(settings_of(wrapper)) | {"shard_optimizer": self._shard}
            options["process_group"] = wrapper.process_group
            self.optimizers = [
                DistributedOptimizer(each, wrapper.module, **options) for each in self.optimizers
            ]
        elif self._shard:
            raise UsageError(
                "shard_optimizer cannot work with torch's own DDP, or with parameters that DDP "
                "ignores.\nLeave it out."
            )

"""A Lightning strategy: `Trainer(strategy=GradwireStrategy(), devices=2)`."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

from torch.optim import Optimizer

from gradwire.errors import need
from gradwire.optimizer import DistributedOptimizer

if TYPE_CHECKING:
    from lightning.pytorch import Trainer
    from lightning.pytorch.strategies import DDPStrategy
else:
    DDPStrategy = need("lightning.pytorch.strategies", "lightning", "GradwireStrategy").DDPStrategy

__all__ = ["GradwireStrategy"]


class GradwireStrategy(DDPStrategy):
    """Lightning's DDP strategy, with each optimizer wrapped in place of the model.

    The named arguments are DistributedOptimizer's, and the rest are DDPStrategy's. Those that
    DDPStrategy would pass on to DDP, such as `find_unused_parameters`, are not needed.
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
        self._options: dict[str, Any] = {
            "priority": priority,
            "compression": compression,
            "shard_optimizer": shard_optimizer,
        }

    def configure_ddp(self) -> None:
        """The model stays as it is."""

    def setup_optimizers(self, trainer: "Trainer") -> None:
        super().setup_optimizers(trainer)
        model, timeout = self.lightning_module, self._timeout
        assert model is not None
        options = self._options | ({"timeout": timeout.total_seconds()} if timeout else {})
        self.optimizers = [DistributedOptimizer(each, model, **options) for each in self.optimizers]
        # torch's own clipping would wait for every average.
        self.precision_plugin.clip_grad_by_norm = _clip

    @contextmanager
    def block_backward_sync(self) -> Iterator[None]:
        with ExitStack() as stack:
            for optimizer in self._wrapped():
                stack.enter_context(optimizer.no_sync())
            yield

    def on_train_end(self) -> None:
        for optimizer in self._wrapped():
            optimizer.synchronize()
        super().on_train_end()

    def _wrapped(self) -> list[DistributedOptimizer]:
        return [each for each in self.optimizers if isinstance(each, DistributedOptimizer)]


def _clip(optimizer: Optimizer, clip_val: float) -> None:
    # A module's own hook for clipping passes Lightning's wrapper of the optimizer.
    wrapped: Any = getattr(optimizer, "optimizer", optimizer)
    wrapped.clip_grad_norm_(clip_val)

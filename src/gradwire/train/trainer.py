"""One rank's training step, and its part of validation."""

from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing, contextmanager, nullcontext
from itertools import count
from typing import Any

import torch
from torch import Tensor, nn

import gradwire
from gradwire import world
from gradwire.errors import GradwireError
from gradwire.optimizer import strategy_of
from gradwire.train import factories
from gradwire.train.loader import BatchLoader
from gradwire.train.metrics import RunningMeans
from gradwire.train.recipe import Recipe
from gradwire.train.seeding import Purpose, seed_all
from gradwire.train.setup import Setup
from gradwire.train.task import BatchScore, unwrapped

_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)


class Trainer:
    """The model with its DistributedOptimizer and its loaders.

    In a resumed run, `optimizer` holds its own state, and `exchange` is DistributedOptimizer's.
    """

    def __init__(
        self,
        setup: Setup,
        recipe: Recipe,
        optimizer: torch.optim.Optimizer,
        exchange: dict[str, Any],
    ) -> None:
        self._config, self._task, self.model = setup.config, setup.task, setup.model
        self._recipe, config = recipe, self._config
        if config.mirror != "off":
            gradwire.mirror(self.model, config.mirror)
        compression = None if config.compression == "none" else config.compression
        self.asynchronous = config.kvstore == "dist_async"
        #: Whether gradients are weighed by a count of this rank's own, and not by the loader.
        self._counts = self.asynchronous or not self._task.weighs_samples
        state = optimizer.state_dict() | exchange if exchange else None
        self.optimizer = gradwire.DistributedOptimizer(
            optimizer,
            self.model,
            kvstore=config.kvstore,
            compression=compression,
            shard_optimizer=config.shard_optimizer,
            shard=None if config.shard == "none" else config.shard,
            local_steps=config.local_steps,
            outer_lr=config.outer_lr,
            outer_momentum=config.outer_momentum,
            max_staleness=config.max_staleness if self.asynchronous else None,
        )
        if state is not None:
            self.optimizer.load_state_dict(state)
        self.loader = BatchLoader(setup, self.optimizer, training=True)
        self._validation = BatchLoader(setup, self.optimizer, training=False)

    def train(self, epoch: int, batch: int, step: int) -> Generator[tuple[RunningMeans, float]]:
        """Train from `batch` of `epoch` on. After each step, yield its metrics and its weight."""
        optimizer, (rank, size) = self.optimizer, world.place()
        self.loader.seek(epoch, batch)
        self.model.train()
        for whole in self.loader:
            running, weight = RunningMeans(), 0
            if self._counts and not len(whole):
                optimizer.set_batch_weight(0)
            for number, tensors in enumerate(whole):
                seed_all(self._config.seed, Purpose.STEP, step, rank, number)
                weight += self._backward(tensors, running)
            for group in optimizer.param_groups:
                # Asynchronously, each worker's part of a batch is an update of its own.
                group["lr"] = self._recipe.rate(step) * (1 / size if self.asynchronous else 1.0)
            if self._recipe.clip:
                optimizer.clip_grad_norm_(self._recipe.clip)
            optimizer.step()
            optimizer.zero_grad()
            yield running, weight
            step += 1

    def validate(self, running: RunningMeans) -> Generator[None]:
        """Score this rank's validation samples. All ranks yield equally often."""
        # All workers must score one model.
        strategy_of(self.optimizer).equalize()
        self.model.eval()
        self._validation.seek(0, 0)
        rank, numbers = world.place()[0], count()
        with closing(iter(self._validation)) as batches:
            for whole in batches:
                with closing(iter(whole)) as pieces, torch.no_grad():
                    for tensors in pieces:
                        seed_all(self._config.seed, Purpose.VALIDATION, rank, next(numbers))
                        self._score(tensors, running)
                yield

    def _backward(self, tensors: list[Tensor], running: RunningMeans) -> int:
        with _lone_sample(self.model) if len(tensors[0]) == 1 else nullcontext():
            score = self._score(tensors, running)
        if self._counts:
            self.optimizer.set_batch_weight(score.weight)
        with self._explained():
            score.loss.backward()
        return score.weight

    def _score(self, tensors: list[Tensor], running: RunningMeans) -> BatchScore:
        with self._explained():
            score = self._task.score(self.model, tensors)
        metrics = {"loss": score.loss, "accuracy": score.accuracy}
        running.add(len(tensors[0]), score.weight, metrics)
        return score

    @contextmanager
    def _explained(self) -> Iterator[None]:
        """Turn an error in the model, or a lack of memory, into one message."""
        with factories.users_code(f"--model {self._config.model} failed"):
            try:
                yield
            except RuntimeError as error:
                if isinstance(error, torch.OutOfMemoryError) or "allocate memory" in str(error):
                    raise GradwireError(
                        "The batch does not fit in memory. Add --accumulate "
                        f"{2 * self._config.accumulate}, which keeps its size and splits it."
                    ) from error
                raise


@contextmanager
def _lone_sample(model: nn.Module) -> Iterator[None]:
    """Have batch norms use their running statistics where a batch of one gives no variance."""

    def before(norm: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        norm.training = inputs[0].numel() > inputs[0].shape[1]

    with ExitStack() as stack:
        for module in unwrapped(model).modules():
            if isinstance(module, _NORMS) and module.training:
                stack.enter_context(module.register_forward_pre_hook(before))
                stack.callback(module.train)
        yield

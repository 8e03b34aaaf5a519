"""One rank's training step, and its part of validation."""

from collections.abc import Generator, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

import gradwire
from gradwire.data import ShardSampler
from gradwire.errors import GradwireError
from gradwire.train import factories, projecting
from gradwire.train.feed import Feed, Piece
from gradwire.train.recipe import Recipe
from gradwire.train.seeding import Use, seed_all
from gradwire.train.setup import Setup
from gradwire.train.tally import Tally
from gradwire.train.task import Outcome
from gradwire.world import World

_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)


class Trainer:
    """`optimizer` already holds any state that is resumed, but for `exchange`."""

    def __init__(
        self,
        setup: Setup,
        recipe: Recipe,
        optimizer: torch.optim.Optimizer,
        world: World,
        feed: Feed,
        exchange: dict[str, Any],
    ) -> None:
        self._config, self._task, self.model = setup.config, setup.task, setup.model
        self._recipe, self._rank, self._feed = recipe, world.rank, feed
        config = self._config
        if config.mirror != "off":
            gradwire.mirror(self.model, config.mirror)
        compression = None if config.compression == "none" else config.compression
        self.asynchronous = config.kvstore == "dist_async"
        # There, each worker's part of a batch is an update of its own.
        self._share = 1 / world.size if self.asynchronous else 1.0
        state = optimizer.state_dict() | exchange if exchange else None
        self.optimizer = gradwire.DistributedOptimizer(
            optimizer,
            self.model,
            kvstore=config.kvstore,
            compression=compression,
            shard_optimizer=config.shard_optimizer,
            shard=None if config.shard == "none" else config.shard,
            max_staleness=config.max_staleness if self.asynchronous else None,
        )
        if state is not None:
            self.optimizer.load_state_dict(state)

    def train(self, epoch: int, batch: int, step: int) -> Generator[tuple[Tally, float]]:
        """Train from `batch` of `epoch` on. After each step, yield its tally and its weight."""
        config, optimizer, split = self._config, self.optimizer, self._task.train
        sampler = ShardSampler(split, seed=config.seed)
        place = {"epoch": epoch, "position": batch * config.batch_size}
        sampler.load_state_dict(sampler.state_dict() | place)
        self.model.train()
        tally, weight, number = Tally(), 0, 0
        for piece in self._feed(split, sampler.batches(config.batch_size), epoch):
            seed_all(config.seed, Use.STEP, step, self._rank, number)
            weight += self._backward(piece, tally)
            number += 1
            if piece.last:
                for group in optimizer.param_groups:
                    group["lr"] = self._recipe.rate(step) * self._share
                if self._recipe.clip:
                    optimizer.clip_grad_norm_(self._recipe.clip)
                optimizer.step()
                optimizer.zero_grad()
                yield tally, weight
                tally, weight, number, step = Tally(), 0, 0, step + 1

    def validate(self, tally: Tally) -> Generator[None]:
        """Score this rank's validation samples. All ranks yield equally often."""
        split = self._task.validation
        parts = ShardSampler(split, shuffle=False).batches(self._config.batch_size)
        if self.asynchronous:
            # All workers must score one model.
            self.optimizer.consolidate_state_dict()
        self.model.eval()
        for number, piece in enumerate(self._feed(split, parts, None)):
            if piece.tensors:
                seed_all(self._config.seed, Use.VALIDATION, self._rank, number)
                with torch.no_grad():
                    self._score(piece, tally)
            if piece.last:
                yield

    def _backward(self, piece: Piece, tally: Tally) -> int:
        if not piece.tensors:
            self.optimizer.set_batch_weight(0)
            return 0
        with _lone_sample(self.model) if len(piece.tensors[0]) == 1 else nullcontext():
            outcome = self._score(piece, tally)
        self.optimizer.set_batch_weight(outcome.weight)
        with nullcontext() if piece.last else self.optimizer.no_sync(), self._explained():
            outcome.loss.backward()
        return outcome.weight

    def _score(self, piece: Piece, tally: Tally) -> Outcome:
        with self._explained():
            outcome = self._task.score(self.model, piece.tensors)
        metrics = {"loss": outcome.loss, "accuracy": outcome.accuracy}
        tally.add(len(piece.tensors[0]), outcome.weight, metrics)
        return outcome

    @contextmanager
    def _explained(self) -> Iterator[None]:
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
    """An epoch can end in one sample, and one value has no variance: use the running one."""

    def before(norm: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        norm.training = inputs[0].numel() > inputs[0].shape[1]

    with ExitStack() as stack:
        for module in projecting.inner(model).modules():
            if isinstance(module, _NORMS) and module.training:
                stack.enter_context(module.register_forward_pre_hook(before))
                stack.callback(module.train)
        yield

"""The training and validation loops of one rank."""

import math
import time
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

import gradwire
from gradwire.data.images import ImageSet
from gradwire.errors import GradwireError
from gradwire.train import team
from gradwire.train.config import Config
from gradwire.train.progress import Progress, Score
from gradwire.train.setup import Setup, uses_cuda
from gradwire.train.shards import epoch_order, shards
from gradwire.world import World

_MOMENTUM = 0.9
_WEIGHT_DECAY = 5e-4
# An epoch's last batch can be a handful of samples, whose noisy gradient would undo many steps.
_MAX_GRAD_NORM = 1.0
# Reading the metrics makes the ranks wait for each other, so it happens only this often.
_WINDOW = 20


class _Tally:
    """This rank's running sums. They stay on the device, so adding to them never waits."""

    def __init__(self, device: torch.device) -> None:
        self._sums = torch.zeros(2, dtype=torch.float64, device=device)
        self._samples = 0
        self._start = time.perf_counter()

    def add(self, loss: Tensor, logits: Tensor, labels: Tensor) -> None:
        self._sums += torch.stack([loss.detach(), (logits.argmax(1) == labels).sum()])
        self._samples += len(labels)

    def score(self) -> Score:
        """The score of all ranks together. Every rank must call this."""
        loss, correct, samples = team.total(F.pad(self._sums, (0, 1), value=self._samples))
        if not math.isfinite(loss):
            raise GradwireError(f"The loss is {loss}: training has diverged. Lower --lr.")
        seconds = time.perf_counter() - self._start
        return Score(loss / samples, correct / samples, int(samples), seconds)


class Trainer:
    """SGD with Nesterov momentum, whose rate falls from `config.lr` to zero along a cosine."""

    def __init__(self, config: Config, setup: Setup, world: World) -> None:
        self.device = world.device if uses_cuda(config) else torch.device("cpu")
        # With channels last, LeNet's step on a CPU takes little more than half the time.
        self.model = setup.model.to(self.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.steps = 0
        self._config = config
        self._setup = setup
        self._world = world
        self._mean = torch.tensor(setup.mean, device=self.device).view(-1, 1, 1)
        self._std = torch.tensor(setup.std, device=self.device).view(-1, 1, 1)
        self._batches = math.ceil(len(setup.train) / config.batch_size)

        sgd = torch.optim.SGD(
            self.model.parameters(),
            lr=config.lr,
            momentum=_MOMENTUM,
            nesterov=True,
            weight_decay=_WEIGHT_DECAY,
        )
        self.optimizer = gradwire.DistributedOptimizer(sgd, self.model, kvstore=config.kvstore)
        self._schedule = torch.optim.lr_scheduler.CosineAnnealingLR(
            self.optimizer, T_max=config.epochs * self._batches
        )

    @property
    def lr(self) -> float:
        """The rate of the next step."""
        return float(self._schedule.get_last_lr()[0])

    def train_epoch(self, epoch: int, progress: Progress) -> Score:
        """Train on every sample once."""
        self.model.train()
        progress.start(epoch, self._batches)
        whole, window = _Tally(self.device), _Tally(self.device)
        order = epoch_order(len(self._setup.train), seed=self._config.seed, epoch=epoch)
        for done, (images, labels, count) in enumerate(self._load(self._setup.train, order), 1):
            self.optimizer.zero_grad()
            logits = self.model(images)
            loss = F.cross_entropy(logits, labels, reduction="sum")
            # Gradients are averaged over ranks. This scale makes that the mean over the samples,
            # however unevenly the batch divides.
            (loss * (self._world.size / count)).backward()
            self.optimizer.clip_grad_norm_(_MAX_GRAD_NORM)
            self.optimizer.step()
            self._schedule.step()
            self.steps += 1

            whole.add(loss, logits, labels)
            window.add(loss, logits, labels)
            progress.step()
            if done % _WINDOW == 0:
                progress.window(epoch, done - _WINDOW, done, window.score())
                window = _Tally(self.device)
        return whole.score()

    @torch.no_grad()
    def validate(self) -> Score:
        """Score every validation sample once."""
        self.model.eval()
        tally = _Tally(self.device)
        validation = self._setup.validation
        for images, labels, _ in self._load(validation, torch.arange(len(validation))):
            logits = self.model(images)
            tally.add(F.cross_entropy(logits, labels, reduction="sum"), logits, labels)
        return tally.score()

    def _load(self, split: ImageSet, order: Tensor) -> Iterator[tuple[Tensor, Tensor, int]]:
        rank, size = self._world.rank, self._world.size
        for indices, count in shards(order, self._config.batch_size, rank=rank, size=size):
            part = split.subset(indices)
            images = (part.images.to(self.device) - self._mean) / self._std
            yield images, part.labels.to(self.device), count

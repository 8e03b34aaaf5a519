"""What compression costs in accuracy and saves in time: whole trainings of LeNet."""

import logging
import math
import time
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from gradwire.bench.case import GOAL_ACCURACY, Case
from gradwire.bench.contenders import Contender, Gradwire, PowerSgd
from gradwire.bench.group import RankGroup
from gradwire.bench.results import Training
from gradwire.bench.workloads import Batch
from gradwire.data import ShardSampler, splits
from gradwire.data.images import ImageSet
from gradwire.errors import UsageError
from gradwire.models.lenet import LeNet

log = logging.getLogger(__name__)

RATE = 0.1
_STEPS_BETWEEN_TESTS, _TEST_BATCH = 50, 250
#: Tests begin after this share of the run. Earlier ones would only fill the row's 10 minutes.
_FIRST_TEST = 0.3


class LenetWorkload:
    """LeNet on the images at `path`, with the default recipe of `gradwire train`.

    `batch` counts the samples of all ranks. `seed` may change between trainings.
    """

    scale = 1.0

    def __init__(self, path: str, batch: int) -> None:
        sets = splits.align(splits.open_splits(path))
        images = [each for each in sets if isinstance(each, ImageSet) and each.classes]
        if len(images) != 2:
            raise UsageError(f"{path} must hold a training and a test set of classed images.")
        self.seed, self._classes, self._batch = 0, images[0].classes or 0, batch
        self.train, self.test = (_in_memory(each) for each in images)
        self._std, self._mean = torch.std_mean(self.train[0][:4096].float())
        self.steps_an_epoch = math.ceil(len(images[0]) / self._batch)

    def model(self) -> nn.Module:
        torch.manual_seed(self.seed)
        channels, height, width = self.train[0].shape[1:]
        model = LeNet((channels, height, width), self._classes)
        model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        return model

    def optimizer(self, model: nn.Module) -> torch.optim.Optimizer:
        return torch.optim.SGD(model.parameters(), RATE, 0.9, weight_decay=5e-4, nesterov=True)

    def batches(self, rank: int) -> Iterator[Batch]:
        sampler = ShardSampler(self.train[1], seed=self.seed)
        while True:
            for part in sampler.batches(self._batch):
                yield self.train[0][part], self.train[1][part]

    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        return F.cross_entropy(model((batch[0] - self._mean) / self._std), batch[1])

    @torch.no_grad()
    def accuracy(self, model: nn.Module, group: RankGroup) -> float:
        mine = (each[group.rank :: group.size].split(_TEST_BATCH) for each in self.test)
        pairs = zip(*mine, strict=True)
        right = sum(
            int((model((x - self._mean) / self._std).argmax(1) == y).sum()) for x, y in pairs
        )
        return group.mean(right) * group.size / len(self.test[1])


def decay(step: int, steps: int) -> float:
    """The share of the learning rate, which holds for half the run and then falls to 0."""
    return min(1, 2 - 2 * step / steps)


def compare(case: Case, task: LenetWorkload, group: RankGroup) -> list[Training]:
    """Train with each seed in each way, in turn."""
    exact = partial(Gradwire, replace(case, compression=None, data=None))
    trainings, steps = [], case.epochs * task.steps_an_epoch
    for task.seed in range(case.seeds):
        for way in (exact, partial(Gradwire, case), partial(PowerSgd, case)):
            trainings.append(done := _train(way(task, group.rank), task, steps, group))
            log.info("%s, seed %d: %.2f%%", done.name, done.seed, 100 * done.accuracy)
    return trainings


def _train(contender: Contender, task: LenetWorkload, steps: int, group: RankGroup) -> Training:
    seconds, to_goal, accuracy, done = 0.0, None, 0.0, 0
    first = max(1, round(_FIRST_TEST * steps))
    for stop in [*range(first, steps, _STEPS_BETWEEN_TESTS), steps]:
        if to_goal is not None and stop < steps:
            continue
        group.barrier()
        started = time.perf_counter()
        for step in range(done, stop):
            contender.set_rate(RATE * decay(step, steps))
            contender.step()
        contender.drain()
        seconds, done = seconds + group.mean(time.perf_counter() - started), stop
        accuracy = task.accuracy(contender.model, group)
        if to_goal is None and accuracy >= GOAL_ACCURACY:
            to_goal = seconds
    return Training(
        name=contender.name,
        seed=task.seed,
        accuracy=accuracy,
        seconds=seconds,
        seconds_to_goal=to_goal,
        identical_weights=group.agree(contender.digest()),
    )


def _in_memory(images: ImageSet) -> tuple[Tensor, Tensor]:
    pixels = [images[index][0] for index in range(len(images))]
    if len({image.shape for image in pixels}) > 1:
        raise UsageError(f"The images of {images.origin} differ in size. Use a set of one size.")
    return torch.stack(pixels), torch.from_numpy(images.labels)

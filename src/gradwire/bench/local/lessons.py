"""Small real tasks, on which a run takes seconds. Each rank draws its own batches."""

import pydoc_data.topics
from abc import ABC, abstractmethod
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from gradwire.bench.case import Case
from gradwire.bench.learning import Lesson as Images
from gradwire.errors import UsageError
from gradwire.models.transformer import Transformer

_CONTEXT, _SEQUENCES, _IMAGES = 32, 16, 32
_LEAST_BYTES, _TESTED = 100_000, 2048


class Lesson(ABC):
    title: str
    #: Where the search for the learning rate begins.
    rate: float

    @abstractmethod
    def model(self, seed: int) -> nn.Module: ...

    @abstractmethod
    def optimizer(self, model: nn.Module) -> torch.optim.Optimizer: ...

    @abstractmethod
    def loss(self, model: nn.Module, dice: torch.Generator) -> Tensor:
        """On a random batch."""

    @abstractmethod
    def held_out(self, model: nn.Module, rank: int, size: int) -> float:
        """The mean loss on this rank's part."""


class Text(Lesson):
    """Bytes of a file, or of the language reference that comes with Python."""

    title, rate = "A Transformer of 2 layers of width 64 on bytes of text, with AdamW", 8e-3

    def __init__(self, path: str | None) -> None:
        try:
            raw = (
                Path(path).read_bytes()
                if path
                else "".join(pydoc_data.topics.topics.values()).encode()
            )
        except OSError as error:
            raise UsageError(f"Cannot read {path}: {error.strerror}. Name a text file.") from None
        # A paragraph that comes twice could land in both parts.
        paragraphs = list(dict.fromkeys(raw.split(b"\n\n")))
        held = b"\n\n".join(paragraphs[::10])
        del paragraphs[::10]
        if len(trained := b"\n\n".join(paragraphs)) < _LEAST_BYTES:
            raise UsageError(f"{path} has under {_LEAST_BYTES:,} bytes of distinct paragraphs.")
        self._train, test = (torch.tensor(list(each[: 2**24])) for each in (trained, held))
        self._test = test.unfold(0, _CONTEXT + 1, _CONTEXT)[:_TESTED]

    def model(self, seed: int) -> nn.Module:
        torch.manual_seed(seed)
        return Transformer(layers=2, width=64, words=256, context=_CONTEXT)

    def optimizer(self, model: nn.Module) -> torch.optim.Optimizer:
        return torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95), fused=True)

    def loss(self, model: nn.Module, dice: torch.Generator) -> Tensor:
        windows = self._train.unfold(0, _CONTEXT + 1, 1)
        return self._loss(
            model, windows[torch.randint(len(windows), (_SEQUENCES,), generator=dice)]
        )

    def held_out(self, model: nn.Module, rank: int, size: int) -> float:
        return float(self._loss(model, self._test[rank::size]))

    def _loss(self, model: nn.Module, windows: Tensor) -> Tensor:
        return F.cross_entropy(model(windows[:, :-1]).flatten(0, 1), windows[:, 1:].flatten())


class Pictures(Lesson):
    title, rate = "LeNet on images, with Nesterov SGD", 0.1

    def __init__(self, path: str) -> None:
        self._images = Images(Case(model="lenet", paced=False, compression="2bit", data=path))

    def model(self, seed: int) -> nn.Module:
        self._images.seed = seed
        return self._images.model()

    def optimizer(self, model: nn.Module) -> torch.optim.Optimizer:
        return self._images.optimizer(model)

    def loss(self, model: nn.Module, dice: torch.Generator) -> Tensor:
        pixels, labels = self._images.train
        chosen = torch.randint(len(labels), (_IMAGES,), generator=dice)
        return self._images.loss(model, (pixels[chosen], labels[chosen]))

    def held_out(self, model: nn.Module, rank: int, size: int) -> float:
        parts = zip(*(each[rank::size].split(250) for each in self._images.test), strict=True)
        return float(torch.stack([self._images.loss(model, part) for part in parts]).mean())

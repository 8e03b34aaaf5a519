"""Small real tasks, on which a run takes seconds. Each rank draws its own batches."""

import pydoc_data.topics
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from gradwire.bench.learning import LenetWorkload
from gradwire.bench.workloads import Batch
from gradwire.errors import UsageError
from gradwire.models.transformer import Transformer

_CONTEXT, _SEQUENCES, _IMAGES = 32, 16, 32
_LEAST_BYTES, _TESTED = 100_000, 2048


class TextTask:
    """Bytes of a file, or of the language reference that comes with Python."""

    title = "A Transformer of 2 layers of width 64 on bytes of text, with AdamW"
    #: `rate` is where the search for the learning rate begins.
    rate, seed, scale = 8e-3, 0, 1.0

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

    def model(self) -> nn.Module:
        torch.manual_seed(self.seed)
        return Transformer(layers=2, width=64, words=256, context=_CONTEXT)

    def optimizer(self, model: nn.Module) -> torch.optim.Optimizer:
        return torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95), fused=True)

    def batches(self, rank: int) -> Iterator[Batch]:
        return _draw((self._train.unfold(0, _CONTEXT + 1, 1),), _SEQUENCES, self.seed, rank)

    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        (windows,) = batch
        return F.cross_entropy(model(windows[:, :-1]).flatten(0, 1), windows[:, 1:].flatten())

    def held_out(self, model: nn.Module, rank: int, size: int) -> float:
        """The mean loss on this rank's part."""
        return float(self.loss(model, (self._test[rank::size],)))


class ImageTask(LenetWorkload):
    title, rate = "LeNet on images, with Nesterov SGD", 0.1

    def __init__(self, path: str) -> None:
        super().__init__(path, _IMAGES)

    def batches(self, rank: int) -> Iterator[Batch]:
        return _draw(self.train, _IMAGES, self.seed, rank)

    def held_out(self, model: nn.Module, rank: int, size: int) -> float:
        parts = zip(*(each[rank::size].split(250) for each in self.test), strict=True)
        return float(torch.stack([self.loss(model, part) for part in parts]).mean())


def _draw(samples: Batch, count: int, seed: int, rank: int) -> Iterator[Batch]:
    generator = torch.Generator().manual_seed(seed * 1000 + rank)
    while True:
        chosen = torch.randint(len(samples[0]), (count,), generator=generator)
        yield tuple(each[chosen] for each in samples)

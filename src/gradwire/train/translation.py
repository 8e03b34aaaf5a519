"""Learning to translate parallel text, word by word."""

import zlib
from collections import Counter
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, nn

from gradwire import models
from gradwire.data.text import TextSet
from gradwire.errors import UsageError
from gradwire.models.parts import PAD
from gradwire.train.config import Config
from gradwire.train.task import Arrays, BatchScore, LearningTask, logits_of, split, unwrapped

_SPECIAL = ("<pad>", "<unk>", "<s>", "</s>")
_UNKNOWN, _START, _END = 1, 2, 3
#: The vocabulary comes from at most this many pairs, and a sentence is cut after this many words.
_COUNTED, _LONGEST = 500_000, 200


class Translation(LearningTask):
    """The task of a translator, with a vocabulary of the most frequent words on each side."""

    noun, slow_to_load, weighs_samples = "sentence pairs", False, False

    def __init__(self, sets: Sequence[TextSet], config: Config) -> None:
        self.train, self.validation = split(sets, config.seed)
        counts: tuple[Counter[str], ...] = Counter(), Counter()
        self.checksum = len(self.validation)
        for index in self.train.some(_COUNTED):
            for counter, sentence in zip(counts, sets[0][index], strict=True):
                counter.update(words := sentence.split())
                self.checksum = zlib.crc32(" ".join(words).encode(), self.checksum)
        lists = [_vocabulary(counter, config.max_words) for counter in counts]
        self._numbers = [
            {word: at for at, word in enumerate(words) if at != PAD} for words in lists
        ]
        self.description = {"source_words": lists[0], "target_words": lists[1]}
        self.facts = {name: len(words) for name, words in self.description.items()}
        self.note = f"{len(lists[0]):,} source and {len(lists[1]):,} target words"

    def reference_model(self, name: str) -> nn.Module:
        if name not in models.TRANSLATORS:
            raise UsageError(
                f"--model {name} cannot translate text. "
                f"Choose from: {', '.join(models.TRANSLATORS)}."
            )
        return models.TRANSLATORS[name](*self.facts.values())

    def load(self, dataset: TextSet, indices: Sequence[int], epoch: int | None) -> Arrays:
        sides = zip(*(dataset[index] for index in indices), strict=True)
        source, target = (
            _padded([[numbers.get(w, _UNKNOWN) for w in s.split()[:_LONGEST]] for s in sentences])
            for sentences, numbers in zip(sides, self._numbers, strict=True)
        )
        return source[:, 1:], target

    def score(self, model: nn.Module, batch: Sequence[Tensor]) -> BatchScore:
        source, target = batch
        wanted = target[:, 1:]
        if type(unwrapped(model)) in models.TRANSLATORS.values():
            loss, guesses = model(source, target[:, :-1], wanted)
        else:
            logits = logits_of(
                model(source, target[:, :-1]), (*wanted.shape, self.facts["target_words"])
            )
            loss = F.cross_entropy(logits.flatten(0, 1), wanted.flatten(), ignore_index=PAD)
            guesses = logits.argmax(2)
        real = wanted != PAD
        right, tokens = ((guesses == wanted) & real).sum(dtype=torch.float64), int(real.sum())
        return BatchScore(loss, right / tokens, tokens)


def _vocabulary(counts: Counter[str], most: int) -> list[str]:
    words = sorted(counts.keys() - set(_SPECIAL), key=lambda word: (-counts[word], word))
    return [*_SPECIAL, *words[:most]]


def _padded(sentences: list[list[int]]) -> NDArray[np.int64]:
    rows = np.full((len(sentences), max(map(len, sentences)) + 2), PAD, np.int64)
    for row, words in zip(rows, sentences, strict=True):
        row[: len(words) + 2] = [_START, *words, _END]
    return rows

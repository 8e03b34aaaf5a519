"""Models and data as a user would write them, for `--model own_code:...`."""

import os
import random
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import TensorDataset

from gradwire.models.translators import LstmTranslator


def points():
    inputs = torch.randn(230, 6)
    labels = (inputs[:, 0] > 0).long() + 2 * (inputs[:, 1] > 0)
    return TensorDataset(inputs[:193], labels[:193]), TensorDataset(inputs[193:], labels[193:])


def lopsided():
    """Nine samples in ten have one class, and the inputs say nothing about it."""
    labels = (torch.arange(200) % 10 == 0).long()
    return tuple(TensorDataset(torch.randn(200, 6), labels) for _ in range(2))


def tokens():
    text = torch.randint(50, (40, 9))
    return TensorDataset(text[:, :-1], text[:, 1:])


def smooth():
    """For the shipped images. A ReLU that flips would turn rounding into a large difference."""
    return nn.Sequential(nn.Flatten(), nn.Linear(784, 64), nn.Tanh(), nn.Linear(64, 10))


class Jittered:
    """Draws from the global generators, as transforms do."""

    def __init__(self):
        self.inputs, self.labels = points()[0].tensors

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        return self.inputs[index] + 0.1 * torch.randn(6) + 0.1 * random.random(), self.labels[index]


class Faulty(nn.Identity):
    """`FAULT="rank pass signal"` has a rank signal itself at a pass of training or validation."""

    passes = 0

    def forward(self, x):
        if fault := os.environ.get("FAULT"):
            rank, at, number = map(int, fault.split())
            first = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") == "0"
            if first and (rank, at) == (int(os.environ.get("RANK", 0)), self.passes):
                os.kill(os.getpid(), number)
        self.passes += 1
        return x


def noisy(shape, num_classes):
    """BatchNorm, dropout, a tied weight and a lazy one."""
    tied = nn.Linear(16, 16)
    return nn.Sequential(
        *(
            Faulty(),
            nn.Flatten(),
            nn.LazyLinear(16),
            nn.BatchNorm1d(16),
            nn.Dropout(0.2),
            nn.ReLU(),
        ),
        *(tied, nn.ReLU(), tied, nn.Linear(16, num_classes)),
    )


class Spy(nn.Linear):
    """Notes each forward's batch size, threads and a random number, in the folder `SPY`."""

    def __init__(self, classes):
        super().__init__(6, classes)

    def forward(self, x):
        if self.training:
            with (Path(os.environ["SPY"]) / f"rank{os.environ['RANK']}").open("a") as file:
                print(len(x), torch.get_num_threads(), torch.rand(()).item(), file=file)
        return super().forward(x)


def translator(source_words, target_words):
    return LstmTranslator(source_words, target_words, hidden=32, dropout=0.0)


def broken():
    return nn.Linear(3, 1 // 0)


def narrow():
    return nn.Linear(6, 2)


def misfit():
    return nn.Linear(7, 4)


def needy(depth):
    return nn.Linear(6, depth)

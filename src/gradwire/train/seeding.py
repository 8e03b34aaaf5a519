"""Random streams that follow from their place in the run, so that none has to be saved."""

import random
from enum import IntEnum

import numpy as np
import torch


class Purpose(IntEnum):
    """What a random stream is for. The values are part of the seed, so they must not change."""

    SETUP = 1
    HELD_OUT = 2
    STEP = 3
    LOADING = 4
    AUGMENT = 5
    VALIDATION = 6


def stream(seed: int, purpose: Purpose, *place: int) -> np.random.Generator:
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(purpose, *place)))


def seed_all(seed: int, purpose: Purpose, *place: int) -> None:
    """Seed the global generators of torch, NumPy and Python, which users' code draws from."""
    words = np.random.SeedSequence(seed, spawn_key=(purpose, *place)).generate_state(3).tolist()
    torch.default_generator.manual_seed(words[0])
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed(words[0])
    np.random.seed(words[1])
    random.seed(words[2])

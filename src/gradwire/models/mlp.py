"""A multilayer perceptron."""

import math
from collections.abc import Sequence

from torch import nn

from gradwire.models.parts import undecided, with_relu


class MLP(nn.Sequential):
    """Flattens an input of any `shape`. At the defaults it is the 784-200-200-10 network."""

    def __init__(
        self,
        shape: Sequence[int] = (1, 28, 28),
        classes: int = 10,
        hidden: Sequence[int] = (200, 200),
    ) -> None:
        super().__init__(nn.Flatten())
        inputs = math.prod(shape)
        for width in hidden:
            self.extend(with_relu(nn.Linear(inputs, width)))
            inputs = width
        self.append(undecided(nn.Linear(inputs, classes)))

"""LeNet at the sizes of Caffe's and MXNet's MNIST examples, with ReLU activations."""

import torch.nn.functional as F
from torch import Tensor, nn

from gradwire.models.parts import Shape, for_relu, undecided

_LEAST_SIDE, _MOST_ROWS = 16, 13


class LeNet(nn.Module):
    """Two 5x5 convolutions of 20 and 50 filters, each pooled, then 500 hidden units.

    Small images are padded, and the features of large ones are pooled further.
    """

    def __init__(self, shape: Shape = (1, 28, 28), classes: int = 10) -> None:
        super().__init__()
        channels, height, width = shape
        self._padding = (0, max(0, _LEAST_SIDE - width), 0, max(0, _LEAST_SIDE - height))
        rows, columns = (
            min(_MOST_ROWS, ((max(side, _LEAST_SIDE) - 4) // 2 - 4) // 2)
            for side in (height, width)
        )
        self._grid = rows, columns
        self.conv1 = for_relu(nn.Conv2d(channels, 20, 5))
        self.conv2 = for_relu(nn.Conv2d(20, 50, 5))
        self.fc1 = for_relu(nn.Linear(50 * rows * columns, 500))
        self.fc2 = undecided(nn.Linear(500, classes))

    def forward(self, images: Tensor) -> Tensor:
        if any(self._padding):
            images = F.pad(images, self._padding)
        features = F.relu(F.max_pool2d(self.conv1(images), 2))
        features = F.relu(F.max_pool2d(self.conv2(features), 2))
        if features.shape[2:] != self._grid:
            features = F.adaptive_avg_pool2d(features, self._grid)
        logits: Tensor = self.fc2(F.relu(self.fc1(features.flatten(1))))
        return logits

"""LeNet at the sizes of Caffe's and MXNet's MNIST examples, with ReLU activations."""

import torch.nn.functional as F
from torch import Tensor, nn

from gradwire.errors import UsageError


class LeNet(nn.Module):
    """Two 5x5 convolutions of 20 and 50 filters, each pooled, then 500 hidden units."""

    def __init__(self, shape: tuple[int, int, int] = (1, 28, 28), classes: int = 10) -> None:
        super().__init__()
        channels, height, width = shape
        rows, columns = (((side - 4) // 2 - 4) // 2 for side in (height, width))
        if min(rows, columns) < 1:
            raise UsageError(
                f"LeNet needs images of at least 16x16 pixels, not {height}x{width}. "
                "Pad or enlarge them."
            )
        self.conv1 = nn.Conv2d(channels, 20, 5)
        self.conv2 = nn.Conv2d(20, 50, 5)
        self.fc1 = nn.Linear(50 * rows * columns, 500)
        self.fc2 = nn.Linear(500, classes)

    def forward(self, images: Tensor) -> Tensor:
        features = F.relu(F.max_pool2d(self.conv1(images), 2))
        features = F.relu(F.max_pool2d(self.conv2(features), 2))
        logits: Tensor = self.fc2(F.relu(self.fc1(features.flatten(1))))
        return logits

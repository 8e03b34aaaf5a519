"""SqueezeNet 1.1 (Iandola et al., 2016)."""

import torch
from torch import Tensor, nn

from gradwire.models.parts import IMAGENET, Shape, conv_relu, is_small, undecided

#: The squeezed widths of the modules that follow each pooling.
_STAGES = ((16, 16), (32, 32), (48, 48, 64, 64))


class _Fire(nn.Module):
    def __init__(self, inputs: int, squeezed: int) -> None:
        super().__init__()
        self.squeeze = conv_relu(inputs, squeezed, 1)
        self.narrow = conv_relu(squeezed, 4 * squeezed, 1)
        self.wide = conv_relu(squeezed, 4 * squeezed, 3)

    def forward(self, x: Tensor) -> Tensor:
        x = self.squeeze(x)
        return torch.cat([self.narrow(x), self.wide(x)], 1)


class SqueezeNet(nn.Module):
    """The original's last ReLU is left out: a class that it switches off never learns again."""

    def __init__(self, shape: Shape = IMAGENET, classes: int = 1000) -> None:
        super().__init__()
        inputs = 64
        self.features = conv_relu(shape[0], inputs, 3, 1 if is_small(shape) else 2)
        for stage in _STAGES:
            self.features.append(nn.MaxPool2d(3, 2, 1))
            for squeezed in stage:
                self.features.append(_Fire(inputs, squeezed))
                inputs = 8 * squeezed
        self.features.append(nn.Dropout())
        self.head = undecided(nn.Linear(inputs, classes))

    def forward(self, images: Tensor) -> Tensor:
        logits: Tensor = self.head(self.features(images).mean(dim=(2, 3)))
        return logits

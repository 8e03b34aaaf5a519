"""What the reference networks have in common."""

from typing import TypeVar

from torch import nn

#: An image's channels, height and width.
Shape = tuple[int, int, int]
IMAGENET: Shape = (3, 224, 224)
#: The number that fills up a short sentence.
PAD = 0

_Layer = TypeVar("_Layer", nn.Linear, nn.Conv2d)


def is_small(shape: Shape) -> bool:
    """Whether a first layer made for ImageNet would throw most of the image away."""
    return min(shape[1:]) < 64


def undecided(layer: _Layer) -> _Layer:
    """Make a last layer's outputs nearly equal, so that the loss starts near ln(classes)."""
    nn.init.normal_(layer.weight, std=0.05 / layer.weight[0].numel() ** 0.5)
    if layer.bias is not None:
        nn.init.zeros_(layer.bias)
    return layer


def for_relu(layer: _Layer) -> _Layer:
    """With no norms, torch's default scale lets the signal fade from layer to layer."""
    nn.init.kaiming_normal_(layer.weight, nonlinearity="relu")
    if layer.bias is not None:
        nn.init.zeros_(layer.bias)
    return layer


def with_relu(layer: _Layer) -> nn.Sequential:
    return nn.Sequential(for_relu(layer), nn.ReLU(inplace=True))


def conv_relu(inputs: int, outputs: int, kernel: int, stride: int = 1) -> nn.Sequential:
    return with_relu(nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2))


def dense_head(inputs: int, width: int, classes: int) -> nn.Sequential:
    """The two hidden layers with dropout that end AlexNet and VGG."""
    head = nn.Sequential()
    for before in (inputs, width):
        head.extend([nn.Linear(before, width), nn.ReLU(inplace=True), nn.Dropout()])
    return head.append(undecided(nn.Linear(width, classes)))

"""VGG-19 (Simonyan and Zisserman, 2015), whose first linear layer holds 71% of its weights."""

from torch import Tensor, nn

from gradwire.models.parts import IMAGENET, Shape, conv_relu, dense_head

_STAGES = ((64, 2), (128, 2), (256, 4), (512, 4), (512, 4))  # (channels, convolutions)


class VGG19(nn.Module):
    """`shape` sizes the first linear layer. Images of other sizes are pooled to fit it."""

    def __init__(self, shape: Shape = IMAGENET, classes: int = 1000) -> None:
        super().__init__()
        self.features = nn.Sequential()
        inputs, height, width = shape
        for channels, count in _STAGES:
            for _ in range(count):
                self.features.extend(conv_relu(inputs, channels, 3))
                inputs = channels
            self.features.append(nn.MaxPool2d(2, ceil_mode=True))
        rows, columns = (min(7, -(-side // 32)) for side in (height, width))
        self.features.extend([nn.AdaptiveAvgPool2d((rows, columns)), nn.Flatten()])
        self.head = dense_head(inputs * rows * columns, 4096, classes)

    def forward(self, images: Tensor) -> Tensor:
        logits: Tensor = self.head(self.features(images))
        return logits

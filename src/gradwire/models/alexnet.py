"""AlexNet in its one-tower form (Krizhevsky, 2014)."""

from torch import Tensor, nn

from gradwire.models.parts import IMAGENET, Shape, conv_relu, dense_head, is_small


class AlexNet(nn.Module):
    """Small images get a first layer without a stride, and fewer cells in the last pooling."""

    def __init__(self, shape: Shape = IMAGENET, classes: int = 1000) -> None:
        super().__init__()
        kernel, stride = (3, 1) if is_small(shape) else (11, 4)
        rows, columns = (min(6, -(-side // (8 * stride))) for side in shape[1:])
        self.features = nn.Sequential(
            *conv_relu(shape[0], 64, kernel, stride),
            nn.MaxPool2d(3, 2, 1),
            *conv_relu(64, 192, 5),
            nn.MaxPool2d(3, 2, 1),
            *conv_relu(192, 384, 3),
            *conv_relu(384, 256, 3),
            *conv_relu(256, 256, 3),
            nn.MaxPool2d(3, 2, 1),
            nn.AdaptiveAvgPool2d((rows, columns)),
            nn.Flatten(),
        )
        self.head = dense_head(256 * rows * columns, 4096, classes)

    def forward(self, images: Tensor) -> Tensor:
        logits: Tensor = self.head(self.features(images))
        return logits

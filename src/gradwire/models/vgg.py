"""VGG-19 (Simonyan and Zisserman, 2015), whose first linear layer holds 71% of its weights."""

from torch import Tensor, nn

_STAGES = ((64, 2), (128, 2), (256, 4), (512, 4), (512, 4))  # (channels, convolutions)


class VGG19(nn.Module):
    """Takes 3-channel images of 32 pixels or more, with the same weights at every size."""

    def __init__(self, classes: int = 1000) -> None:
        super().__init__()
        self.features = nn.Sequential()
        inputs = 3
        for channels, count in _STAGES:
            for _ in range(count):
                conv = nn.Conv2d(inputs, channels, 3, padding=1)
                # With no norms, torch's default scale lets the signal die out over 16 layers.
                nn.init.kaiming_normal_(conv.weight, nonlinearity="relu")
                self.features.extend([conv, nn.ReLU(inplace=True)])
                inputs = channels
            self.features.append(nn.MaxPool2d(2))
        self.features.extend([nn.AdaptiveAvgPool2d(7), nn.Flatten()])

        self.head = nn.Sequential()
        for width in (inputs * 7 * 7, 4096):
            self.head.extend([nn.Linear(width, 4096), nn.ReLU(inplace=True), nn.Dropout()])
        self.head.append(nn.Linear(4096, classes))

    def forward(self, images: Tensor) -> Tensor:
        logits: Tensor = self.head(self.features(images))
        return logits

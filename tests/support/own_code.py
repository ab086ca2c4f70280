"""A user-defined network and loss, identical to those in docs/extending.md."""

from torch import nn
from torch.nn import functional


class TinyNet(nn.Module):
    def __init__(self, bands, classes, width=16):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Conv2d(bands, width, 3, stride=2, padding=1),
            nn.BatchNorm2d(width),
            nn.ReLU(),
            nn.Conv2d(width, width, 3, padding=2, dilation=2),
            nn.ReLU(),
            nn.Conv2d(width, classes, 1),
        )

    def forward(self, images):
        return self.layers(images)


def smoothed(logits, masks):
    return functional.cross_entropy(logits, masks, ignore_index=255, label_smoothing=0.1)

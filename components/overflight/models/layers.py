"""Layers shared by several model families."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional


class NetworkOutput(NamedTuple):
    """The outputs of a network. `auxiliary` and `presence` are used only in training."""

    logits: Tensor
    """(batch, outputs, height, width)."""
    auxiliary: Tensor | None = None
    """Logits of an earlier layer, with the shape of `logits`."""
    presence: Tensor | None = None
    """Logits for the presence of each class in the tile, (batch, classes)."""
    binary: Tensor | None = None
    """One channel of logits for each name in the setting `outputs`, (batch, names, height, width)."""


class PooledBatchNorm(nn.BatchNorm2d):
    """Batch norm that uses its running statistics if a batch has only one value per channel."""

    def forward(self, features: Tensor) -> Tensor:
        if features.numel() > self.num_features:
            return super().forward(features)
        return functional.batch_norm(
            features, self.running_mean, self.running_var, self.weight, self.bias, eps=self.eps
        )


def create_conv_bn_relu(
    in_channels: int, out_channels: int, kernel_size: int = 1, *, bias: bool = False
) -> nn.Sequential:
    """Return a size-preserving convolution from `in_channels` to `out_channels`, with batch norm and ReLU."""
    convolution = nn.Conv2d(in_channels, out_channels, kernel_size, padding=kernel_size // 2, bias=bias)
    return nn.Sequential(convolution, nn.BatchNorm2d(out_channels), nn.ReLU(inplace=True))


def create_logit_head(in_channels: int, out_channels: int) -> nn.Sequential:
    """Return dropout followed by a 1×1 convolution from `in_channels` to `out_channels` logits."""
    return nn.Sequential(nn.Dropout2d(0.1), nn.Conv2d(in_channels, out_channels, 1))


def resize_like(features: Tensor, reference: Tensor) -> Tensor:
    """Resize `features` bilinearly to the height and width of `reference`."""
    return functional.interpolate(features, reference.shape[2:], mode="bilinear")


def concatenate_scales(feature_maps: Sequence[Tensor]) -> Tensor:
    """Resize `feature_maps` to the size of the first, and concatenate their channels."""
    return torch.cat(
        [feature_maps[0], *(resize_like(feature_map, feature_maps[0]) for feature_map in feature_maps[1:])], dim=1
    )

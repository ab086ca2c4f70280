"""ENet (Paszke et al., 2016)."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

from overflight.models.settings import NetworkSettings

FAMILIES = {"enet": {"keys": [], "defaults": {"pretrained": False}}}

Activation = Callable[[], nn.Module]

_ASYMMETRIC = 0
_MIDDLE_STAGE_DILATIONS = (1, 2, _ASYMMETRIC, 4, 1, 8, _ASYMMETRIC, 16)
"""The dilation of each block's main convolution. `_ASYMMETRIC` selects a 5×1 and 1×5 pair instead."""


def _add_batch_norm(convolution: nn.Conv2d | nn.ConvTranspose2d, activation: Activation = nn.Identity) -> nn.Module:
    return nn.Sequential(convolution, nn.BatchNorm2d(convolution.out_channels), activation())


class _Bottleneck(nn.Module):
    def __init__(self, channels: int, activation: Activation, dilation: int = 1, dropout: float = 0.1) -> None:
        super().__init__()
        hidden_channels = channels // 4
        if dilation == _ASYMMETRIC:
            main_convolutions = [
                nn.Conv2d(hidden_channels, hidden_channels, kernel_size, padding="same", bias=False)
                for kernel_size in ((5, 1), (1, 5))
            ]
        else:
            main_convolutions = [
                nn.Conv2d(hidden_channels, hidden_channels, 3, padding=dilation, dilation=dilation, bias=False)
            ]
        layers = [
            nn.Conv2d(channels, hidden_channels, 1, bias=False),
            *main_convolutions,
            nn.Conv2d(hidden_channels, channels, 1, bias=False),
        ]
        self.branch = nn.Sequential(*(_add_batch_norm(layer, activation) for layer in layers), nn.Dropout2d(dropout))
        self.activation = activation()

    def forward(self, features: Tensor) -> Tensor:
        return self.activation(features + self.branch(features))  # type: ignore[no-any-return]


class _DownsamplingBlock(nn.Module):
    def __init__(self, in_channels: int, out_channels: int, dropout: float) -> None:
        super().__init__()
        hidden_channels = in_channels // 4
        self.added = out_channels - in_channels
        self.branch = nn.Sequential(
            _add_batch_norm(nn.Conv2d(in_channels, hidden_channels, 2, stride=2, bias=False), nn.PReLU),
            _add_batch_norm(nn.Conv2d(hidden_channels, hidden_channels, 3, padding=1, bias=False), nn.PReLU),
            _add_batch_norm(nn.Conv2d(hidden_channels, out_channels, 1, bias=False), nn.PReLU),
            nn.Dropout2d(dropout),
        )
        self.activation = nn.PReLU()

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        skip, pool_indices = functional.max_pool2d(features, 2, return_indices=True)
        skip = functional.pad(skip, (0, 0, 0, 0, 0, self.added))
        return self.activation(skip + self.branch(features)), pool_indices


class _UpsamplingBlock(nn.Module):
    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        hidden_channels = in_channels // 4
        self.skip = _add_batch_norm(nn.Conv2d(in_channels, out_channels, 1, bias=False))
        self.branch = nn.Sequential(
            _add_batch_norm(nn.Conv2d(in_channels, hidden_channels, 1, bias=False), nn.ReLU),
            _add_batch_norm(nn.ConvTranspose2d(hidden_channels, hidden_channels, 2, stride=2, bias=False), nn.ReLU),
            _add_batch_norm(nn.Conv2d(hidden_channels, out_channels, 1, bias=False)),
            nn.Dropout2d(0.1),
        )

    def forward(self, features: Tensor, pool_indices: Tensor) -> Tensor:
        branch = self.branch(features)
        skip = self.skip(features)
        # Max-unpooling, written as a scatter so that it exports to ONNX.
        unpooled = skip.new_zeros(branch.shape).flatten(2).scatter(2, pool_indices.flatten(2), skip.flatten(2))
        return functional.relu(branch + unpooled.view(branch.shape))


class ENet(nn.Module):
    """A small encoder and decoder, trained from scratch."""

    def __init__(self, band_count: int, output_count: int) -> None:
        super().__init__()
        self.stem = nn.Conv2d(band_count, 16 - band_count, 3, stride=2, padding=1, bias=False)
        self.stem_norm = nn.Sequential(nn.BatchNorm2d(16), nn.PReLU())
        self.down_1 = _DownsamplingBlock(16, 64, 0.01)
        self.stage_1 = nn.Sequential(*(_Bottleneck(64, nn.PReLU, dropout=0.01) for _ in range(4)))
        self.down_2 = _DownsamplingBlock(64, 128, 0.1)
        self.middle = nn.Sequential(*(_Bottleneck(128, nn.PReLU, dilation) for dilation in 2 * _MIDDLE_STAGE_DILATIONS))
        self.up_4 = _UpsamplingBlock(128, 64)
        self.stage_4 = nn.Sequential(_Bottleneck(64, nn.ReLU), _Bottleneck(64, nn.ReLU))
        self.up_5 = _UpsamplingBlock(64, 16)
        self.head = nn.Sequential(
            _Bottleneck(16, nn.ReLU),
            nn.ConvTranspose2d(16, output_count, 3, stride=2, padding=1, output_padding=1, bias=False),
        )

    def forward(self, image: Tensor) -> Tensor:
        pooled = functional.max_pool2d(image, 3, stride=2, padding=1)
        features, fine_indices = self.down_1(self.stem_norm(torch.cat([self.stem(image), pooled], dim=1)))
        features, coarse_indices = self.down_2(self.stage_1(features))
        features = self.stage_4(self.up_4(self.middle(features), coarse_indices))
        return self.head(self.up_5(features, fine_indices))  # type: ignore[no-any-return]


def build_body(
    settings: NetworkSettings,
    band_count: int,
    output_count: int,
    class_vectors: Tensor | None,
    *,
    download_weights: bool,
) -> nn.Module:
    """Build ENet, which has no settings and no pretrained weights."""
    return ENet(band_count, output_count)

"""HRNetV2 (Sun et al., 2019) and OCRNet (Yuan et al., 2020) on timm's HRNets, with SE, CBAM or scSE attention."""

from typing import cast

import timm
import torch
from timm.models.resnet import BasicBlock, Bottleneck
from torch import Tensor, nn

from overflight.models.layers import (
    NetworkOutput,
    concatenate_scales,
    create_conv_bn_relu,
    create_logit_head,
    resize_like,
)
from overflight.models.settings import Attention, NetworkSettings

FAMILIES = {
    "hrnet": {
        "keys": ["encoder", "encoder_rate", "width", "attention"],
        "defaults": {"encoder": "hrnet_w18.ms_aug_in1k"},
        "encoder_prefix": "hrnet_",
    },
    "ocrnet": {
        "keys": ["encoder", "encoder_rate", "width", "attention", "auxiliary_loss"],
        "defaults": {"encoder": "hrnet_w18.ms_aug_in1k", "width": 512},
        "encoder_prefix": "hrnet_",
    },
}


def _create_zero_conv(in_channels: int, out_channels: int, kernel_size: int = 1) -> nn.Conv2d:
    convolution = nn.Conv2d(in_channels, out_channels, kernel_size, padding=kernel_size // 2, bias=False)
    nn.init.zeros_(convolution.weight)
    return convolution


class _SE(nn.Module):
    def __init__(self, norm: nn.BatchNorm2d) -> None:
        super().__init__()
        channels = norm.num_features
        squeeze = nn.Conv2d(channels, max(channels // 16, 1), 1, bias=False)
        # A narrow branch has one hidden unit, and its mean input is `norm.bias`. A unit whose weights have a
        # negative dot product with that bias would be a dead ReLU, and its gate would get no gradient.
        with torch.no_grad():
            squeeze.weight[squeeze.weight.flatten(1) @ norm.bias < 0] *= -1
        self.excite = nn.Sequential(squeeze, nn.ReLU(), _create_zero_conv(squeeze.out_channels, channels))

    def compute_channel_gate(self, features: Tensor) -> Tensor:
        return torch.sigmoid(self.excite(features.mean((2, 3), keepdim=True)))

    def forward(self, features: Tensor) -> Tensor:
        return features * (2 * self.compute_channel_gate(features))


class _SCSE(_SE):
    def __init__(self, norm: nn.BatchNorm2d) -> None:
        super().__init__(norm)
        self.spatial = _create_zero_conv(norm.num_features, 1)

    def forward(self, features: Tensor) -> Tensor:
        return features * (self.compute_channel_gate(features) + torch.sigmoid(self.spatial(features)))


class _CBAM(_SE):
    def __init__(self, norm: nn.BatchNorm2d) -> None:
        super().__init__(norm)
        self.spatial = _create_zero_conv(2, 1, 7)

    def compute_channel_gate(self, features: Tensor) -> Tensor:
        mean = features.mean((2, 3), keepdim=True)
        maximum = features.amax((2, 3), keepdim=True)
        return torch.sigmoid(self.excite(mean) + self.excite(maximum))

    def forward(self, features: Tensor) -> Tensor:
        features = super().forward(features)
        pooled = torch.cat([features.mean(1, keepdim=True), features.amax(1, keepdim=True)], dim=1)
        return features * (2 * torch.sigmoid(self.spatial(pooled)))


def add_attention(encoder: nn.Module, attention: Attention) -> None:
    """Insert an `attention` module after the last batch norm of each residual block of `encoder`, before the sum.

    Each module is initialised to the identity, so a pretrained encoder's features are unchanged. The last layer of
    every gate is zero, where the sigmoid is 0.5: SE and CBAM double their gates, and the two gates of scSE sum to 1.
    """
    if attention == "none":
        return
    gate_class = {"se": _SE, "cbam": _CBAM, "scse": _SCSE}[attention]
    for block in list(encoder.modules()):
        if isinstance(block, BasicBlock | Bottleneck):
            block.se = gate_class(cast(nn.BatchNorm2d, block.bn3 if isinstance(block, Bottleneck) else block.bn2))


class _Trunk(nn.Module):
    """HRNet's four branches, concatenated at stride 4."""

    def __init__(self, settings: NetworkSettings, band_count: int) -> None:
        super().__init__()
        self.encoder = timm.create_model(
            str(settings.encoder),
            pretrained=settings.pretrained,
            in_chans=band_count,
            features_only=True,
            feature_location="",  # The branches themselves, without the classifier's widening blocks.
            out_indices=(1, 2, 3, 4),
        )
        self.channels: int = sum(self.encoder.feature_info.channels())  # type: ignore[union-attr,operator]
        add_attention(self.encoder, settings.attention)

    def forward(self, image: Tensor) -> Tensor:
        return concatenate_scales(self.encoder(image))


def _create_v2_head(in_channels: int, width: int, output_count: int) -> nn.Module:
    return nn.Sequential(create_conv_bn_relu(in_channels, width, bias=True), nn.Conv2d(width, output_count, 1))


class HRNet(nn.Module):
    """The trunk with the V2 head."""

    def __init__(self, settings: NetworkSettings, band_count: int, output_count: int) -> None:
        super().__init__()
        self.trunk = _Trunk(settings, band_count)
        self.head = _create_v2_head(self.trunk.channels, settings.width or self.trunk.channels, output_count)

    def forward(self, image: Tensor) -> Tensor:
        return resize_like(self.head(self.trunk(image)), image)


class ObjectContext(nn.Module):
    """The object-contextual representations (OCR) head: each pixel attends to one vector per class."""

    def __init__(self, in_channels: int, width: int, output_count: int) -> None:
        super().__init__()
        key_channels = width // 2
        # A head narrower than the published 512 channels narrows the auxiliary head too.
        self.regions = _create_v2_head(
            in_channels, in_channels if width >= 512 else min(in_channels, width), output_count
        )
        self.pixels = create_conv_bn_relu(in_channels, width, 3, bias=True)
        self.query = nn.Sequential(
            create_conv_bn_relu(width, key_channels), create_conv_bn_relu(key_channels, key_channels)
        )
        self.key = nn.Sequential(
            create_conv_bn_relu(width, key_channels), create_conv_bn_relu(key_channels, key_channels)
        )
        self.value = create_conv_bn_relu(width, key_channels)
        self.widen = create_conv_bn_relu(key_channels, width)
        self.head = nn.Sequential(create_conv_bn_relu(2 * width, width), create_logit_head(width, output_count))

    def compute_logits(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Return the final logits and the object-region logits, both at the spatial size of `features`."""
        region_logits = self.regions(features)
        pixels = self.pixels(features)
        # A specialist has one logit, and attention over a single region would be the same for all pixels.
        regions = torch.cat([-region_logits, region_logits], dim=1) if region_logits.shape[1] == 1 else region_logits
        centres = (pixels.flatten(2) @ regions.flatten(2).softmax(dim=2).mT)[..., None]
        query = self.query(pixels)
        key = self.key(centres)[..., 0]
        value = self.value(centres)[..., 0]
        attention = (query.flatten(2).mT @ key / key.shape[1] ** 0.5).softmax(dim=2)
        context = self.widen((attention @ value.mT).mT.unflatten(2, query.shape[2:]))
        return self.head(torch.cat([context, pixels], dim=1)), region_logits


class OCRNet(ObjectContext):
    """The HRNet trunk with the OCR head."""

    def __init__(self, settings: NetworkSettings, band_count: int, output_count: int) -> None:
        assert settings.width
        trunk = _Trunk(settings, band_count)
        super().__init__(trunk.channels, settings.width, output_count)
        self.trunk = trunk

    def forward(self, image: Tensor) -> NetworkOutput:
        logits, region_logits = self.compute_logits(self.trunk(image))
        return NetworkOutput(resize_like(logits, image), resize_like(region_logits, image) if self.training else None)


def build_body(
    settings: NetworkSettings,
    band_count: int,
    output_count: int,
    class_vectors: Tensor | None,
    *,
    download_weights: bool,
) -> nn.Module:
    """Build HRNet or OCRNet for `band_count` input bands and `output_count` logits."""
    network_class = HRNet if settings.family == "hrnet" else OCRNet
    return network_class(settings.model_copy(update={"pretrained": download_weights}), band_count, output_count)

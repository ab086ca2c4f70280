"""A self-supervised vision transformer for semantics, in parallel with a small CNN for colour and boundaries.

The transformer generalises to unseen scenes far better than an ImageNet CNN, but its patches are coarse.
"""

from itertools import accumulate, pairwise
from typing import Any, Self

import timm
import torch
from torch import Tensor, nn
from torch.nn import functional

from overflight.models.families.hrnet import ObjectContext
from overflight.models.graph_unit import GraphUnit
from overflight.models.layers import NetworkOutput, create_conv_bn_relu, resize_like
from overflight.models.settings import LIGHT_ENCODER, NetworkSettings

FAMILIES = {
    "vit": {
        "keys": ["encoder", "encoder_rate", "width", "tokens", "outputs"],
        "defaults": {"encoder": "vit_small_patch14_dinov2.lvd142m", "width": 64},
        "can_be_student": True,
    }
}

_TAP_COUNT = 3
_LOGIT_GAIN = 3
"""Scales the logits, so that a few hundred steps reach the magnitude at which a rare class becomes the argmax."""


_PLAIN_CHANNELS = (24, 48, 64, 64)


class _PlainCNN(nn.Module):
    """Features at strides 4, 8, 16 and 32, each with a local receptive field."""

    def __init__(self, band_count: int) -> None:
        super().__init__()

        def create_downsampling(in_channels: int, out_channels: int, stride: int, padding: int) -> nn.Sequential:
            convolution = nn.Conv2d(in_channels, out_channels, stride + 2 * padding, stride, padding, bias=False)
            return nn.Sequential(convolution, nn.BatchNorm2d(out_channels), nn.ReLU(inplace=True))

        stem_channels = _PLAIN_CHANNELS[0]
        self.stages = nn.ModuleList(
            [
                nn.Sequential(
                    create_downsampling(band_count, stem_channels, 4, 0),
                    create_conv_bn_relu(stem_channels, stem_channels, 3),
                )
            ]
        )
        self.stages.extend(
            create_downsampling(in_channels, out_channels, 2, 1)
            for in_channels, out_channels in pairwise(_PLAIN_CHANNELS)
        )

    def forward(self, image: Tensor) -> list[Tensor]:
        return list(accumulate(self.stages, lambda features, stage: stage(features), initial=image))[1:]


class _MobileNet(nn.Module):
    """MobileNetV3 up to stride 16. If `pretrained`, its first stages, the costliest to train, are frozen."""

    def __init__(self, band_count: int, *, download_weights: bool, pretrained: bool) -> None:
        super().__init__()
        stages: Any = timm.create_model(
            LIGHT_ENCODER, pretrained=download_weights, in_chans=band_count, features_only=True, out_indices=(1, 2, 3)
        )
        stages.blocks = stages.blocks[:5]
        self.stages: Any = stages
        self._frozen: list[nn.Module] = [stages.conv_stem, stages.bn1, *stages.blocks[:2]] if pretrained else []
        for module in self._frozen:
            module.requires_grad_(False)
        self.train()

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for module in self._frozen:
            module.eval()
        return self

    def forward(self, image: Tensor) -> list[Tensor]:
        return list(self.stages(image))


class TokenNetwork(nn.Module):
    """Base class of networks that use the tokens from three depths of a transformer."""

    def __init__(self, settings: NetworkSettings, band_count: int, *, download_weights: bool) -> None:
        super().__init__()
        assert settings.encoder
        token_settings = settings.tokens
        transformer: Any = timm.create_model(
            settings.encoder, pretrained=download_weights, in_chans=band_count, num_classes=0, dynamic_img_size=True
        )
        if token_settings.depth:
            if token_settings.depth > len(transformer.blocks):
                raise ValueError(
                    f"tokens.depth={token_settings.depth} exceeds the encoder's {len(transformer.blocks)} blocks"
                )
            transformer.blocks = transformer.blocks[: token_settings.depth]
        depth = len(transformer.blocks)
        if settings.pretrained or token_settings.stored:
            transformer.requires_grad_(False)
            transformer.blocks[depth if token_settings.stored else token_settings.frozen :].requires_grad_(True)
        self.transformer = transformer
        self.side = token_settings.side
        self.embed_dim: int = transformer.embed_dim
        # Skip the first blocks of a truncated transformer, whose features are too low-level.
        interval_count = _TAP_COUNT + 1 if token_settings.depth else _TAP_COUNT
        self.taps = sorted(
            {
                max(depth * interval_index // interval_count, 1) - 1
                for interval_index in range(interval_count - _TAP_COUNT + 1, interval_count + 1)
            }
        )
        self.channels: int = len(self.taps) * self.embed_dim

    def compute_tokens(self, image: Tensor) -> Tensor:
        """Return the tokens of `image`, (batch, bands, height, width), as (batch, rows, columns, channels)."""
        patch_size = self.transformer.patch_embed.patch_size
        size = [
            max(round(length / self.side), 1) * patch_length
            for length, patch_length in zip(image.shape[2:], patch_size, strict=True)
        ]
        intermediates = self.transformer.forward_intermediates(
            functional.interpolate(image, size, mode="bilinear"), self.taps, norm=True, intermediates_only=True
        )
        return torch.cat([tokens.permute(0, 2, 3, 1) for tokens in intermediates], dim=3)


class TokenProbe(TokenNetwork):
    """A two-layer perceptron on each token."""

    def __init__(
        self, settings: NetworkSettings, band_count: int, output_count: int, *, download_weights: bool
    ) -> None:
        super().__init__(settings, band_count, download_weights=download_weights)
        assert settings.width
        hidden_width = 3 * settings.width
        self.head = nn.Sequential(
            nn.Dropout(0.15), nn.Linear(self.channels, hidden_width), nn.GELU(), nn.Linear(hidden_width, output_count)
        )

    def forward(self, image: Tensor, tokens: Tensor | None = None) -> Tensor:
        logits = self.head(self.compute_tokens(image) if tokens is None else tokens)
        return resize_like(logits.permute(0, 3, 1, 2).contiguous(), image)


class HybridViT(TokenNetwork):
    """Adds the tokens to the CNN features at stride 16, and refines the result at strides 8 and 4."""

    def __init__(
        self,
        settings: NetworkSettings,
        band_count: int,
        output_count: int,
        class_vectors: Tensor | None,
        *,
        download_weights: bool,
    ) -> None:
        super().__init__(settings, band_count, download_weights=download_weights)
        assert settings.width
        width = settings.width
        self.encoder: nn.Module
        if settings.tokens.cnn == "plain":
            self.encoder = _PlainCNN(band_count)
            channels = list(_PLAIN_CHANNELS)
        elif settings.tokens.cnn == "mobilenet-short":
            self.encoder = short_mobilenet = _MobileNet(
                band_count, download_weights=download_weights, pretrained=settings.pretrained
            )
            channels = short_mobilenet.stages.feature_info.channels()
        else:
            mobilenet: Any = timm.create_model(
                LIGHT_ENCODER,
                pretrained=download_weights,
                in_chans=band_count,
                features_only=True,
                out_indices=(1, 2, 3, 4),
            )
            self.encoder = mobilenet
            channels = mobilenet.feature_info.channels()
        widths = [width // 2, width, 2 * width, 2 * width]
        self.entries = nn.ModuleList(map(create_conv_bn_relu, channels, widths))
        self.meaning = nn.Sequential(
            nn.Dropout2d(0.15),
            create_conv_bn_relu(self.channels, 2 * width),
            create_conv_bn_relu(2 * width, 2 * width, 3),
        )
        self.mix_16 = nn.Sequential(create_conv_bn_relu(2 * width, 2 * width, 3), nn.Conv2d(2 * width, width, 1))
        self.mix_8 = create_conv_bn_relu(width, width, 3)
        self.narrow = nn.Conv2d(width, width // 2, 1)
        self.mix_4 = create_conv_bn_relu(width // 2, width // 2, 3)
        context = settings.tokens.context
        self.logits_8 = (
            ObjectContext(width, width, output_count) if context == "ocr" else nn.Conv2d(width, output_count, 1)
        )
        self.logits_4 = nn.Conv2d(width // 2, output_count, 1)
        self.binary_8, self.binary_4 = (
            nn.Conv2d(channel_count, len(settings.outputs), 1) if settings.outputs else None
            for channel_count in (width, width // 2)
        )
        has_unit = context == "ginet" and settings.graph.unit != "none"
        self.unit = GraphUnit(width, settings.graph.nodes, class_vectors) if has_unit else None

    def forward(self, image: Tensor, tokens: Tensor | None = None) -> NetworkOutput:
        token_features = self.meaning((self.compute_tokens(image) if tokens is None else tokens).permute(0, 3, 1, 2))
        features_4, features_8, features_16, *features_32 = (
            projection(level) for projection, level in zip(self.entries, self.encoder(image), strict=True)
        )
        for level in (*features_32, token_features):
            features_16 = features_16 + resize_like(level, features_16)
        coarse = self.mix_8(features_8 + resize_like(self.mix_16(features_16), features_8))
        presence = auxiliary = None
        if self.unit:
            coarse, presence = self.unit(coarse)
        if isinstance(self.logits_8, ObjectContext):
            logits, region_logits = self.logits_8.compute_logits(coarse)
            auxiliary = resize_like(region_logits.contiguous(), image) if self.training else None
        else:
            logits = self.logits_8(coarse)
        fine = self.mix_4(features_4 + resize_like(self.narrow(coarse), features_4))
        logits = self.logits_4(fine) + resize_like(logits, features_4)
        binary = None
        if self.binary_4 and self.binary_8:
            binary = self.binary_4(fine) + resize_like(self.binary_8(coarse), features_4)
            binary = resize_like(_LOGIT_GAIN * binary.contiguous(), image)
        # The loss needs contiguous channels-first logits. Copying before the upsampling costs 1/16 as much.
        return NetworkOutput(resize_like(_LOGIT_GAIN * logits.contiguous(), image), auxiliary, presence, binary)


def build_body(
    settings: NetworkSettings,
    band_count: int,
    output_count: int,
    class_vectors: Tensor | None,
    *,
    download_weights: bool,
) -> nn.Module:
    """Build the transformer with a CNN or, with `cnn: none`, with a perceptron."""
    if settings.tokens.cnn == "none":
        return TokenProbe(settings, band_count, output_count, download_weights=download_weights)
    return HybridViT(settings, band_count, output_count, class_vectors, download_weights=download_weights)

"""GINet (Wu et al., 2020): an encoder, joint pyramid upsampling and the graph interaction unit."""

from collections.abc import Sequence

import torch
from segmentation_models_pytorch.encoders import get_encoder
from torch import Tensor, nn

from overflight.models.graph_unit import GraphUnit
from overflight.models.layers import (
    NetworkOutput,
    concatenate_scales,
    create_conv_bn_relu,
    create_logit_head,
    resize_like,
)
from overflight.models.settings import NetworkSettings

FAMILIES = {
    "ginet": {
        "keys": ["encoder", "encoder_rate", "width", "graph", "auxiliary_loss"],
        "defaults": {"encoder": "resnet50.a1_in1k", "width": 512},
    }
}


class JointPyramid(nn.Module):
    """Joint pyramid upsampling (JPU): merges three stages at the finest stride into 4 × `width` channels."""

    def __init__(self, channels: Sequence[int], width: int) -> None:
        super().__init__()
        stacked_channels = width * len(channels)
        self.narrow = nn.ModuleList(create_conv_bn_relu(in_channels, width, 3) for in_channels in channels)
        self.dilated = nn.ModuleList(
            nn.Sequential(
                nn.Conv2d(
                    stacked_channels,
                    stacked_channels,
                    3,
                    padding=dilation,
                    dilation=dilation,
                    groups=stacked_channels,
                    bias=False,
                ),
                nn.BatchNorm2d(stacked_channels),
                create_conv_bn_relu(stacked_channels, width),
            )
            for dilation in (1, 2, 4, 8)
        )

    def forward(self, stages: Sequence[Tensor]) -> Tensor:
        stacked = concatenate_scales([narrow(stage) for narrow, stage in zip(self.narrow, stages, strict=True)])
        return torch.cat([branch(stacked) for branch in self.dilated], dim=1)


class GINet(nn.Module):
    """GINet on any timm encoder with stages at strides 8, 16 and 32."""

    def __init__(
        self, settings: NetworkSettings, band_count: int, output_count: int, class_vectors: Tensor | None
    ) -> None:
        super().__init__()
        assert settings.width
        width = settings.width
        graph = settings.graph
        self.encoder = get_encoder(f"tu-{settings.encoder}", band_count, weights=settings.pretrained or None)
        channels = self.encoder.out_channels[-3:]
        self.pyramid = JointPyramid(channels, width)
        self.narrow = create_conv_bn_relu(4 * width, width, 3)
        self.unit = None if graph.unit == "none" else GraphUnit(width, graph.nodes, class_vectors)
        self.head = create_logit_head(width, output_count)
        self.auxiliary = nn.Sequential(
            create_conv_bn_relu(channels[1], width // 2, 3), create_logit_head(width // 2, output_count)
        )

    def forward(self, image: Tensor) -> NetworkOutput:
        stages = self.encoder(image)[-3:]
        features = self.narrow(self.pyramid(stages))
        presence = None
        if self.unit:
            features, presence = self.unit(features)
        auxiliary = resize_like(self.auxiliary(stages[1]), image) if self.training else None
        return NetworkOutput(resize_like(self.head(features), image), auxiliary, presence)


def build_body(
    settings: NetworkSettings,
    band_count: int,
    output_count: int,
    class_vectors: Tensor | None,
    *,
    download_weights: bool,
) -> nn.Module:
    """Build GINet, whose semantic graph has one node for each row of `class_vectors`."""
    return GINet(settings.model_copy(update={"pretrained": download_weights}), band_count, output_count, class_vectors)

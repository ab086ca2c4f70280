"""The architectures of segmentation_models_pytorch, on timm encoders."""

from functools import reduce
from typing import Any

import segmentation_models_pytorch as smp
import torch
from torch import Tensor, nn

from overflight.models.layers import PooledBatchNorm
from overflight.models.settings import NetworkSettings

FAMILY_DEFAULTS = {
    "keys": ["encoder", "encoder_rate", "width"],
    "defaults": {"encoder": "mobilenetv3_large_100.ra_in1k", "width": 64},
    "can_be_student": True,
}
FAMILIES: dict[str, dict[str, Any]] = {
    "unet": {},
    "fpn": {},
    "pspnet": {},
    "deeplabv3plus": {},
    "segformer": {},
    "upernet": {},
    "unetplusplus": {},
    "manet": {},
    "linknet": {"keys": ["encoder", "encoder_rate"], "defaults": {"encoder": "mobilenetv3_large_100.ra_in1k"}},
    "deeplabv3": {},
    "pan": {"min_size_px": 128},
    "dpt": {"defaults": {"encoder": "vit_small_patch14_dinov2.lvd142m", "width": 64}, "can_be_student": False},
}


class _SumMerge(nn.Module):
    """Adds feature maps pairwise, which avoids the stacked copy that smp's FPN makes."""

    def forward(self, levels: list[Tensor]) -> Tensor:
        return reduce(torch.add, levels)


def _get_decoder_options(family: str, width: int) -> dict[str, Any]:
    match family:
        case "unet" | "unetplusplus" | "manet":
            return {"decoder_channels": [max(2 * width >> level, 16) for level in range(5)]}
        case "fpn":
            return {"decoder_pyramid_channels": width, "decoder_segmentation_channels": width}
        case "pspnet":  # At smp's default depth of 3, it would use only the first layers of its encoder.
            return {"psp_out_channels": width, "encoder_depth": 4, "upsampling": 16}
        case "segformer":
            return {"decoder_segmentation_channels": width}
        case "dpt":
            channels = {"decoder_fusion_channels": width, "decoder_intermediate_channels": (width,) * 4}
            return channels | {"dynamic_img_size": True, "dynamic_img_pad": True}
    return {"decoder_channels": width}


def build_body(
    settings: NetworkSettings,
    band_count: int,
    output_count: int,
    class_vectors: Tensor | None,
    *,
    download_weights: bool,
) -> nn.Module:
    """Build `settings.family` for `band_count` input bands and `output_count` logits."""
    options = _get_decoder_options(settings.family, settings.width) if settings.width else {}
    body: nn.Module = smp.create_model(
        settings.family, f"tu-{settings.encoder}", download_weights or None, band_count, output_count, **options
    )
    decoder = body.get_submodule("decoder")
    if settings.family == "fpn":
        decoder.merge = _SumMerge()
    for name, module in list(decoder.named_modules()):
        if type(module) is nn.BatchNorm2d:
            decoder.set_submodule(name, PooledBatchNorm(module.num_features))
    for module in body.modules():
        if isinstance(module, nn.Upsample):
            # smp aligns corners, which shifts thin objects by an amount that depends on their tile position.
            module.align_corners = False
    return body

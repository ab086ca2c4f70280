"""Image encoders and flood classifiers on timm models, and the export of any auxiliary model."""

from pathlib import Path
from typing import Any

import timm
import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from overflight.core.arrays import Array
from overflight.core.errors import InputError
from overflight.core.files import write_json
from overflight.inference.auxiliary import AUXILIARY_RECORD_FILENAME, AuxiliaryRecord
from overflight.inference.member import ONNX_FILENAME
from overflight.models.encoder_config import get_input_normalisation
from overflight.models.export import export_and_verify
from overflight.models.settings import EncoderSettings


class ImageEncoder(nn.Module):
    """Maps photos, (batch, size, size, bands) uint8, to region features, (batch, rows, columns, channels)."""

    mean: Tensor
    std: Tensor

    def __init__(self, settings: EncoderSettings, band_count: int) -> None:
        super().__init__()
        for name, values in zip(("mean", "std"), get_input_normalisation(settings.encoder, band_count), strict=True):
            self.register_buffer(name, 255 * torch.tensor(values))
        try:
            self.body: Any = timm.create_model(
                settings.encoder, settings.pretrained, num_classes=0, in_chans=band_count
            )
            with torch.no_grad():
                self.body.eval()(torch.zeros(1, band_count, settings.side, settings.side))
        except Exception as error:  # The errors of timm and huggingface_hub share no base class.
            reason = str(error).strip().partition("\n")[0]
            raise InputError(
                f"could not build '{settings.encoder}' with side={settings.side} ({reason}). Choose another encoder. "
                "If its weights could not be downloaded, check the connection or set 'pretrained: false'."
            ) from error

    def normalise_input(self, photos: Tensor) -> Tensor:
        """Convert `photos`, (batch, size, size, bands) uint8, to normalised float32, (batch, bands, size, size)."""
        return ((photos.float() - self.mean) / self.std).permute(0, 3, 1, 2)

    def forward(self, photos: Tensor) -> Tensor:
        features: Tensor = self.body.forward_features(self.normalise_input(photos))
        if features.ndim == 3:  # Transformer tokens. Skip the class and register tokens.
            tokens: Tensor = features[:, getattr(self.body, "num_prefix_tokens", 0) :]
            return tokens.reshape(len(tokens), round(tokens.shape[1] ** 0.5), -1, tokens.shape[2])
        return features if getattr(self.body, "output_fmt", None) == "NHWC" else features.permute(0, 2, 3, 1)


def export_auxiliary_model(
    output_directory: Path,
    module: nn.Module,
    example_inputs: dict[str, Array],
    output_names: list[str],
    **record_fields: Any,
) -> None:
    """Export `module` into `output_directory`, with an `AuxiliaryRecord` of `record_fields`, its size and GFLOPs."""
    export_and_verify(module, [example_inputs], output_names, output_directory / ONNX_FILENAME, fp16=True)
    with FlopCounterMode(display=False) as counter:
        module.requires_grad_(False)(*map(torch.tensor, example_inputs.values()))
    cost = {
        "megabytes": round((output_directory / ONNX_FILENAME).stat().st_size / 1e6, 2),
        "gflops": round(counter.get_total_flops() / 1e9, 2),
    }
    write_json(output_directory / AUXILIARY_RECORD_FILENAME, AuxiliaryRecord(**record_fields, **cost).model_dump())


class FloodClassifierNetwork(nn.Module):
    """Maps photos, (batch, size, size, bands) uint8, to the logit of "flooded", (batch, 1)."""

    def __init__(self, encoder: ImageEncoder, channels: int) -> None:
        super().__init__()
        self.encoder = encoder
        self.head = nn.Linear(channels, 1)

    def forward(self, photos: Tensor) -> Tensor:
        return self.head(self.encoder.body(self.encoder.normalise_input(photos)))  # type: ignore[no-any-return]

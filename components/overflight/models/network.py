"""The segmentation network wrapper, and its construction from settings."""

import importlib
import logging

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from overflight.core.arrays import Array
from overflight.core.errors import InputError
from overflight.inference.onnx_model import Backbone
from overflight.inference.sliding_window import TileModel
from overflight.models.custom import CustomNetwork
from overflight.models.encoder_config import get_input_normalisation
from overflight.models.families.vit import TokenNetwork
from overflight.models.layers import NetworkOutput, resize_like
from overflight.models.registry import load_families
from overflight.models.settings import NetworkSettings

# timm warns that the classifier's weights are unused, which is expected for an encoder.
logging.getLogger("timm.models._builder").setLevel(logging.ERROR)

_STRIDE = 32


class Network(nn.Module):
    """A segmentation network that includes its input normalisation, so that every runtime takes uint8 pixels."""

    mean: Tensor
    std: Tensor

    def __init__(
        self, body: nn.Module, mean: list[float], std: list[float], zoom: float = 1, min_size_px: int = 2 * _STRIDE
    ) -> None:
        super().__init__()
        self.body = body
        self.zoom = zoom
        self.min_side = min_size_px
        self.binary_output_names: tuple[str, ...] = ()
        self.backbone: Backbone | None = None
        """If set, it computes the tokens of a `vit` instead of the network's transformer."""
        self.register_buffer("mean", 255 * torch.tensor(mean))
        self.register_buffer("std", 255 * torch.tensor(std))

    def _normalise_input(self, tiles: Tensor) -> Tensor:
        # Permute to channels-first before normalising: ONNX Runtime is ten times slower on a last axis of length 3.
        return (tiles.permute(0, 3, 1, 2).float() - self.mean[:, None, None]) / self.std[:, None, None]

    def compute_tokens(self, tiles: Tensor) -> Tensor:
        """Return the transformer tokens of a `vit` for uint8 `tiles`, as (batch, rows, columns, channels)."""
        assert isinstance(self.body, TokenNetwork)
        return self.body.compute_tokens(self._normalise_input(tiles))

    def compute_outputs(self, tiles: Tensor, *tokens: Tensor) -> NetworkOutput:
        """Run all heads on `tiles`, (batch, height, width, bands) uint8. A `vit` accepts cached `tokens`.

        The height and width are arbitrary.
        """
        image = self._normalise_input(tiles)
        height, width = (max(1, round(size_px * self.zoom)) for size_px in tiles.shape[1:3])
        zoomed = image if self.zoom == 1 else functional.interpolate(image, (height, width), mode="bilinear")
        pad_bottom, pad_right = (max(-size_px % _STRIDE, self.min_side - size_px) for size_px in (height, width))
        padded = functional.pad(zoomed, (0, pad_right, 0, pad_bottom)) if pad_bottom or pad_right else zoomed
        result = self.body(padded, *(feature_map.float() for feature_map in tokens))
        logits, auxiliary, presence, binary = result if isinstance(result, NetworkOutput) else NetworkOutput(result)

        def restore_size(feature_map: Tensor) -> Tensor:
            feature_map = feature_map if feature_map.shape[2:] == padded.shape[2:] else resize_like(feature_map, padded)
            feature_map = feature_map[..., :height, :width] if pad_bottom or pad_right else feature_map
            return feature_map if self.zoom == 1 else resize_like(feature_map, image)

        auxiliary, binary = (None if output is None else restore_size(output) for output in (auxiliary, binary))
        return NetworkOutput(restore_size(logits), auxiliary, presence, binary)

    def forward(self, tiles: Tensor, *tokens: Tensor) -> Tensor:
        """Return only the logits for `tiles`, (batch, outputs, height, width)."""
        return self.compute_outputs(tiles, *tokens).logits

    def prepare_inputs(self, tiles: Array) -> dict[str, Array]:
        """Return the arguments of `forward` for `tiles`, keyed by ONNX input name."""
        tokens = {"tokens": np.array([*map(self.backbone.get_tokens, tiles)])} if self.backbone else {}
        return {"tiles": tiles} | tokens

    def to_tile_model(self, tile_shape: tuple[int, int]) -> TileModel:
        """Wrap the network, which must be in evaluation mode, for sliding-window inference with `tile_shape`."""

        @torch.no_grad()
        def score_tiles(tiles: Array) -> Array:
            logits: Tensor = self(
                *(torch.tensor(value, device=self.mean.device) for value in self.prepare_inputs(tiles).values())
            )
            return logits.float().cpu().numpy()

        return TileModel(score_tiles, tile_shape)


def build_network(
    settings: NetworkSettings,
    output_count: int,
    class_vectors: Array | None = None,
    band_count: int = 3,
    *,
    download_weights: bool = True,
) -> Network:
    """Build a network. Unavailable pretrained weights raise `InputError`, with no fallback to random weights.

    Args:
        settings: The family and its architecture.
        output_count: The number of classes, or 1 for a specialist.
        class_vectors: One row per class (for a specialist: background, then its class), if
            `settings.needs_class_embeddings`.
        band_count: The number of input bands.
        download_weights: False if trained weights will overwrite the pretrained ones.
    """
    if settings.needs_class_embeddings != (class_vectors is not None):
        raise ValueError("class_vectors must be passed if and only if the network has a semantic graph")
    mean, std = get_input_normalisation(settings.encoder, band_count)
    embeddings = None if class_vectors is None else torch.tensor(class_vectors).float()
    if settings.is_custom:
        return Network(CustomNetwork(settings, band_count, output_count), mean, std, settings.zoom)
    family = load_families()[settings.family]
    try:
        body = importlib.import_module(family.module).build_body(
            settings, band_count, output_count, embeddings, download_weights=download_weights and settings.pretrained
        )
    except Exception as error:  # The errors of timm, smp and huggingface_hub share no base class.
        reason = str(error).strip().partition("\n")[0]
        download_hint = " If its weights could not be downloaded, check the connection or set 'pretrained: false'."
        raise InputError(
            f"could not build {settings.family} on the encoder '{settings.encoder}' ({reason}). "
            f"Choose another encoder.{download_hint if settings.pretrained else ''}"
        ) from error
    network = Network(body, mean, std, settings.zoom, family.min_size_px)
    network.binary_output_names = settings.outputs
    return network.to(memory_format=torch.channels_last)


def select_device() -> torch.device:
    """Return the CUDA device if one is available, else the CPU."""
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")

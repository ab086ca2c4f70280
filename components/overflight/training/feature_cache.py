"""Training a head on the cached tokens of a frozen transformer, which saves most of a step's time on a CPU."""

from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from overflight.core.arrays import Array, ImageArray, Mask
from overflight.core.files import hash_array, hash_values, write_file_atomically
from overflight.core.progress import map_with_progress
from overflight.datasets.prepared import PreparedSplit
from overflight.inference.onnx_model import Backbone
from overflight.inference.sliding_window import compute_tile_windows
from overflight.models.export import export_backbone
from overflight.models.network import Network
from overflight.ops.masks import count_class_pixels
from overflight.ops.resize import pad_to_shape
from overflight.training.dataset import CropDataset
from overflight.training.samplers import CropWindow, sample_class_locations
from overflight.training.settings import MemberSettings

_MAX_SAMPLE_COUNT = 200_000


def load_shared_backbone(network: Network, split: PreparedSplit, cache_directory: Path) -> Backbone:
    """Open the transformer of `network` from `cache_directory`, exporting it first if it is not cached."""
    weight_hashes = [
        hash_array(value.numpy()) for value in network.get_submodule("body.transformer").state_dict().values()
    ]
    key = hash_values(weight_hashes, network.body.side, network.body.taps, network.mean.tolist(), split.tile)
    if not (path := cache_directory / f"{key[:16]}.onnx").exists():
        with write_file_atomically(path) as temporary_path:
            export_backbone(network, split.sample_tiles(1)[0], temporary_path)
    return Backbone(path, cache_directory=cache_directory, fills_cache=True)


class CachedFeatureDataset(CropDataset):
    """Token-aligned crops with their tokens. Geometric augmentation applies to both, colour only to the pixels."""

    def __init__(self, crops: CropDataset, backbone: Backbone, sampling_fraction: float = 1) -> None:
        """Compute the tokens missing from the cache of `backbone`, for up to `sampling_fraction` of `tokens.stored`."""
        self.token_size_px = crops.member.tokens.side
        self._backbone = backbone
        tiles = _TiledSplit(crops.split, _select_images_within_budget(crops, sampling_fraction), backbone.tile)
        super().__init__(tiles, sample_class_locations(tiles, crops.seed), crops.member, crops.seed)
        self._token_paths = map_with_progress(
            lambda index: backbone.ensure_cache_file(pad_to_shape(tiles.read_pixels(index), tiles.tile)),
            range(len(tiles)),
            "Caching tokens",
            use_threads=False,
        )

    def create_auxiliary_crops(
        self, split: PreparedSplit, member: MemberSettings, seed: int, sampling_fraction: float
    ) -> CropDataset:
        return CachedFeatureDataset(
            super().create_auxiliary_crops(split, member, seed, sampling_fraction), self._backbone, sampling_fraction
        )

    def _read_layers(self, window: CropWindow) -> list[Array]:
        rows, columns = -(-self._shapes[window.image_index] // self.token_size_px)
        tokens = np.load(self._token_paths[window.image_index], mmap_mode="r")[:rows, :columns]
        window_tokens = max(1, round(window.size_px / self.token_size_px))
        crop_tokens = self.member.crop // self.token_size_px
        top, left = np.clip(
            window.top_left // self.token_size_px, 0, np.maximum(np.array(tokens.shape[:2]) - window_tokens, 0)
        )
        tokens = tokens[top : top + window_tokens, left : left + window_tokens]
        tokens = np.pad(
            tokens, [(0, window_tokens - length) for length in tokens.shape[:2]] + [(0, 0)], mode="symmetric"
        )
        resized_tokens = functional.interpolate(
            torch.tensor(tokens[None]).float().permute(0, 3, 1, 2), crop_tokens, mode="bilinear"
        )
        image_and_mask = self._read_crop(
            window.image_index, top * self.token_size_px, left * self.token_size_px, window_tokens * self.token_size_px
        )
        return [*image_and_mask, resized_tokens[0].permute(1, 2, 0).numpy()]


def _select_images_within_budget(crops: CropDataset, sampling_fraction: float) -> list[int]:
    """Return the indices of the images that fit in `sampling_fraction` of `tokens.stored` megapixels.

    If not all fit, they are selected in the order in which the sampler of `crops` draws them.
    """
    pixel_counts = crops.split.read_shapes().prod(axis=1)
    remaining_pixels = 1e6 * sampling_fraction * crops.member.tokens.stored
    if pixel_counts.sum() <= remaining_pixels:
        return list(range(len(pixel_counts)))
    # A fixed seed, so that members with the same sampler select the same images and share their tokens.
    rng = np.random.default_rng(0)
    selected_indices = set()
    for _ in range(_MAX_SAMPLE_COUNT):
        if (image_index := crops.sampler.sample_window(rng, 0).image_index) not in selected_indices:
            selected_indices.add(image_index)
            if (remaining_pixels := remaining_pixels - pixel_counts[image_index]) <= 0:
                break
    return sorted(selected_indices)


class _TiledSplit(PreparedSplit):
    """Presents each inference tile of `image_indices` as an image, so that inference reuses the cached tokens."""

    def __init__(self, source_split: PreparedSplit, image_indices: list[int], tile_shape: tuple[int, int]) -> None:
        super().__init__(source_split.directory)
        self._source_split = source_split
        self.tile = tile_shape
        self._tiles = []
        counts, shapes = [], []
        for image_index in image_indices:
            mask = source_split.read_mask(image_index)
            for window in compute_tile_windows(mask.shape, self.tile):
                self._tiles.append((image_index, window))
                counts.append(count_class_pixels(mask[window], len(self.scheme.classes)))
                shapes.append(mask[window].shape)
        self._size = len(self._tiles)
        self._counts: Array = np.array(counts)
        self._shapes: Array = np.array(shapes)

    @cached_property
    def samples(self) -> list[dict[str, Any]]:
        source_samples = self._source_split.samples
        unlabelled = {"label": None}  # A student's split ends with images that only its teacher has labelled.
        return [source_samples[index] if index < len(source_samples) else unlabelled for index, _ in self._tiles]

    def read_class_counts(self) -> Array:
        return self._counts

    def read_shapes(self) -> Array:
        return self._shapes

    def read_pixels(self, index: int) -> ImageArray:
        image_index, window = self._tiles[index]
        return self._source_split.read_pixels(image_index)[window]

    def read_mask(self, index: int) -> Mask:
        image_index, window = self._tiles[index]
        return self._source_split.read_mask(image_index)[window]

    def read_target(self, index: int) -> Mask:
        image_index, window = self._tiles[index]
        return self._source_split.read_target(image_index)[window]

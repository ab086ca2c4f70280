"""Sliding-window inference: predicting an image of any size with a model that takes tiles of one size."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from overflight.core.arrays import Array, ImageArray, Mask
from overflight.ops.resize import pad_to_shape
from overflight.ops.windows import TILE_OVERLAP, PixelWindow, create_sliding_spans, create_window_grid

_BATCH_SIZE = 4


@dataclass(frozen=True)
class TileModel:
    """A function from fixed-size tiles to logits."""

    score_tiles: Callable[[Array], Array]
    """Maps (tiles, height, width, bands) uint8 to logits, (tiles, outputs, height, width) float32."""
    tile_shape: tuple[int, int]
    score_flipped: Callable[[tuple[int, ...], Array], Array] | None = None
    """For a head on a frozen backbone: scores tiles flipped along the given axes, and flips the logits back.

    The tokens of the unflipped tile are flipped, as in training, so the backbone does not run again.
    """
    binary_outputs: tuple[str, ...] = ()
    """The names of the trailing channels of `score_tiles`, each an independent binary logit and not a class."""

    def split_channels(self, channels: Array) -> tuple[Array, dict[str, Array]]:
        """Split `channels`, (outputs, ...), into those of the classes and each binary output by name."""
        class_count = len(channels) - len(self.binary_outputs)
        return channels[:class_count], dict(zip(self.binary_outputs, channels[class_count:], strict=True))


def compute_tile_windows(shape: tuple[int, ...], tile_shape: tuple[int, int]) -> list[PixelWindow]:
    """Return the overlapping windows of `tile_shape` that cover `shape`. They extend beyond a smaller image."""
    return create_window_grid(
        shape,
        tile_shape,
        lambda length, tile_size_px: create_sliding_spans(
            max(length, tile_size_px), tile_size_px, compute_stride(tile_size_px)
        ),
    )


def predict_logits(model: TileModel, image: ImageArray) -> Array:
    """Return the class logits of `model` for `image`, (classes, height, width), blended where tiles overlap."""
    return model.split_channels(predict_channels(model, image))[0]


def predict_channels(model: TileModel, image: ImageArray) -> Array:
    """Return the class logits and binary outputs of `model` for `image`, (outputs, height, width), blended."""
    height, width = image.shape[:2]
    rows, columns = model.tile_shape
    padded = pad_to_shape(image, model.tile_shape)
    if padded.shape[:2] == model.tile_shape:
        return model.score_tiles(padded[None])[0, :, :height, :width]

    windows = compute_tile_windows(padded.shape, model.tile_shape)
    weight = np.outer(_create_taper(rows), _create_taper(columns))
    weights = np.zeros(padded.shape[:2], np.float32)
    total: Array | None = None
    for start in range(0, len(windows), _BATCH_SIZE):
        batch = windows[start : start + _BATCH_SIZE]
        for window, logits in zip(batch, model.score_tiles(np.stack([padded[w] for w in batch])), strict=True):
            if total is None:
                total = np.zeros((len(logits), *weights.shape), np.float32)
            total[:, window[0], window[1]] += logits * weight
            weights[window] += weight
    assert total is not None
    total /= weights
    return total[:, :height, :width]


def predict_labels(model: TileModel, image: ImageArray) -> Mask:
    """Return the labels of `model` for `image` without TTA, (height, width) uint8."""
    return convert_logits_to_labels(predict_logits(model, image))


def convert_logits_to_labels(logits: Array) -> Mask:
    """Return the argmax of `logits`, (outputs, height, width), as uint8. A single output is thresholded at 0."""
    if len(logits) == 1:
        return np.asarray(logits[0] > 0, np.uint8)
    # A loop over channels is several times faster than argmax along axis 0.
    best = logits[0].copy()
    labels = np.zeros(logits.shape[1:], np.uint8)
    for label in range(1, len(logits)):
        np.maximum(labels, (logits[label] > best).view(np.uint8) * np.uint8(label), out=labels)
        np.maximum(best, logits[label], out=best)
    return labels


def compute_stride(tile_size_px: int) -> int:
    """Return the stride in pixels for `tile_size_px`. A window that starts at a multiple of it gets the same tiles."""
    return round(tile_size_px * (1 - TILE_OVERLAP))


def _create_taper(length: int) -> Array:
    """Return `length` triangular blending weights. They are lowest at the tile's edges, which have least context."""
    rising = np.arange(1, length + 1, dtype=np.float32)
    return np.minimum(rising, rising[::-1])

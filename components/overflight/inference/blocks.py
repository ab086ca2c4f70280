"""Seamless block-wise prediction of images that are too large for a single pass."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import product

import numpy as np

from overflight.core.arrays import Array
from overflight.inference.sliding_window import compute_stride
from overflight.ops.windows import PixelWindow, create_full_window, get_relative_window

_MAX_BLOCK_ELEMENTS = 32_000_000
"""The maximum of pixels × classes in a block, which bounds its memory."""
_MIN_OVERLAP_PX = 384


@dataclass(frozen=True)
class Block:
    """A window of the image that is predicted in one pass."""

    window: PixelWindow
    core: PixelWindow
    """The part of `window` that is copied to the output. The cores partition the image."""

    @property
    def relative_core(self) -> PixelWindow:
        """The core, relative to the origin of `window`."""
        return get_relative_window(self.core, self.window)


def split_into_blocks(shape: tuple[int, ...], tile_shape: tuple[int, int], class_count: int) -> list[Block]:
    """Return the blocks of an image of `shape` in row-major order. A small image is a single block.

    Adjacent blocks overlap by whole tiles of the image's grid, so each core pixel is blended from the same tiles as in
    a single pass, and repair has at least half of the overlap as context.
    """
    block_size_px = int(np.sqrt(_MAX_BLOCK_ELEMENTS / class_count))
    if shape[0] * shape[1] <= block_size_px**2:
        return [Block(create_full_window(shape), create_full_window(shape))]
    pairs = product(
        *(
            _compute_spans(length, tile_size_px, block_size_px)
            for length, tile_size_px in zip(shape, tile_shape, strict=False)
        )
    )
    return [Block((rows[0], columns[0]), (rows[1], columns[1])) for rows, columns in pairs]


def stitch_blocks(
    shape: tuple[int, ...],
    tile_shape: tuple[int, int],
    class_count: int,
    predict: Callable[[PixelWindow], dict[str, Array]],
) -> dict[str, Array]:
    """Assemble layers of `shape` block by block. `predict` returns named (height, width) layers for a window."""
    blocks = split_into_blocks(shape, tile_shape, class_count)
    if len(blocks) == 1:
        return predict(blocks[0].window)
    layers: dict[str, Array] = {}
    for block in blocks:
        for name, block_layer in predict(block.window).items():
            if name not in layers:
                layers[name] = np.zeros(shape[:2], block_layer.dtype)
            layers[name][block.core] = block_layer[block.relative_core]
    return layers


def _compute_spans(length: int, tile_size_px: int, block_size_px: int) -> list[tuple[slice, slice]]:
    stride = compute_stride(tile_size_px)
    overlap = tile_size_px + stride * max(0, -(-(_MIN_OVERLAP_PX - tile_size_px) // stride))
    step = stride * max(round((block_size_px - overlap) / stride), -(-overlap // stride))
    # The image's last tile is shifted inwards. It must not overlap the core of a block that does not contain it.
    starts = [0, *range(step, length - tile_size_px - overlap // 2, step)]
    ends = [start + overlap for start in starts[1:]] + [length]
    seams = [0, *(start + overlap // 2 for start in starts[1:]), length]
    return [(slice(start, ends[index]), slice(seams[index], seams[index + 1])) for index, start in enumerate(starts)]

"""Drawing masks, instances and attention maps over images."""

from collections.abc import Sequence

import cv2
import numpy as np

from overflight.core.arrays import IGNORE, Array, ImageArray, Mask
from overflight.ops.resize import compute_downscaled_shape, downscale_image, resize_image, resize_nearest

PREVIEW_SIZE_PX = 512


def create_preview(image: ImageArray, max_side: int = PREVIEW_SIZE_PX) -> ImageArray:
    """Return `image` as RGB, downscaled so that its longer side is at most `max_side` pixels."""
    return convert_to_rgb(downscale_image(np.asarray(image), max_side))


def draw_overlay(image: ImageArray, mask: Mask, palette: Array, max_side: int = PREVIEW_SIZE_PX) -> ImageArray:
    """Blend a preview of `image` with the `palette` colours, (256, 3), of `mask`, except at `IGNORE` pixels."""
    image = create_preview(image, max_side)
    mask = resize_nearest(np.asarray(mask), image.shape)
    blended = cv2.addWeighted(image, 0.45, np.take(palette, mask, axis=0), 0.55, 0)
    return cv2.copyTo(image, (mask == IGNORE).view(np.uint8), blended)


def create_image_grid(rows: Sequence[Sequence[ImageArray]]) -> ImageArray:
    """Arrange `rows` of equally sized images in a grid, each with a black border of 2 pixels."""
    return np.vstack([np.hstack([np.pad(image, ((2, 2), (2, 2), (0, 0))) for image in row]) for row in rows])


def convert_to_rgb(image: ImageArray) -> ImageArray:
    """Return `image` as (height, width, 3) for display: its first three bands, or its first band as greyscale."""
    return np.ascontiguousarray(image[..., :3] if image.shape[2] >= 3 else image[..., [0, 0, 0]])


_CANVAS_SIZE_PX = 1024
_HIGHLIGHT_COLOUR = (255, 214, 0)


def _create_canvas(image: ImageArray) -> ImageArray:
    """Return an RGB copy of `image` whose longer side is `_CANVAS_SIZE_PX`, which is large enough for text."""
    return np.array(
        resize_image(
            convert_to_rgb(image), compute_downscaled_shape((1000 * len(image), 1000 * image.shape[1]), _CANVAS_SIZE_PX)
        )
    )


def draw_instances(image: ImageArray, instances: Array, /) -> ImageArray:
    """Outline `instances` on `image` and dim the background.

    `instances` is a bool region, or an integer label image. Integer labels are drawn at their centroids.
    """
    canvas = _create_canvas(image)
    labels = resize_nearest(instances.astype(np.uint16), canvas.shape)
    canvas[labels == 0] //= 2
    canvas[cv2.morphologyEx(labels, cv2.MORPH_GRADIENT, np.ones((3, 3), np.uint8)) > 0] = _HIGHLIGHT_COLOUR
    if instances.dtype != bool:
        rows, columns = np.nonzero(labels)
        sums = [np.bincount(labels[rows, columns], weights) for weights in (None, columns, rows)]
        for label in np.flatnonzero(sums[0]).tolist():
            x, y = (int(total[label] / sums[0][label]) for total in sums[1:])
            position = int(np.clip(x - 10, 2, canvas.shape[1] - 40)), int(np.clip(y + 8, 22, len(canvas) - 4))
            for offset, colour in ((2, (0, 0, 0)), (0, _HIGHLIGHT_COLOUR)):
                text_origin = position[0] + offset, position[1] + offset
                cv2.putText(canvas, str(label), text_origin, cv2.FONT_HERSHEY_SIMPLEX, 0.9, colour, 2, cv2.LINE_AA)
    return canvas


def draw_attention(image: ImageArray, attention: Array, /) -> ImageArray:
    """Dim `image` where the 2D `attention` map of a learned model is low."""
    canvas = _create_canvas(image)
    brightness: Array = cv2.resize(attention / attention.max(), canvas.shape[1::-1])
    return (canvas * (0.2 + 0.8 * brightness[..., None])).astype(np.uint8)

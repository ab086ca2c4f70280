"""Augmentations for imagery of other regions: camera tilt, lighting, and simulated floods."""

from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np
from numpy.random import Generator

from overflight.core.arrays import IGNORE, Array, ImageArray, Mask
from overflight.core.scheme import Scheme
from overflight.datasets.prepared import PreparedSplit
from overflight.ops.components import dilate_region, label_connected_components
from overflight.ops.masks import create_class_mask

_MAX_UPRIGHT_ANGLE_DEGREES = 12
_MAX_PERSPECTIVE = 0.5
"""The largest relative difference in scale between opposite edges of a tilted crop."""
_MIN_TEXTURE_SIZE_PX = 48
_MAX_TEXTURE_COUNT = 100
_MAX_UNKNOWN_FRACTION = 0.1
_MIN_FLOODED_OUTLINE_FRACTION = 0.25
_OPAQUE_FROM = 0.85
"""From this opacity of the water, a road under it is no longer visible."""


def tilt_crop(image: ImageArray, mask: Mask, rng: Generator, *, upright: bool) -> tuple[ImageArray, Mask]:
    """Rotate a square crop by any angle, or only slightly if `upright`, and view it from a tilted camera."""
    size_px = len(mask)
    angle_degrees = rng.uniform(-1, 1) * (_MAX_UPRIGHT_ANGLE_DEGREES if upright else 180)
    tilt = 0 if upright else rng.random() ** 2
    to_centre = np.array([[1, 0, -size_px / 2], [0, 1, -size_px / 2], [0, 0, 1]])
    rotation = np.vstack([cv2.getRotationMatrix2D((0, 0), angle_degrees, 1), [0, 0, 1]])
    perspective = np.array([[1, 0, 0], [0, 1 - 0.4 * tilt, 0], [0, -_MAX_PERSPECTIVE * tilt / size_px, 1]])
    homography = np.linalg.inv(to_centre) @ perspective @ rotation @ to_centre

    def warp_layer(layer: Array, interpolation: int) -> Array:
        warped = cv2.warpPerspective(layer, homography, mask.shape, flags=interpolation, borderMode=cv2.BORDER_REFLECT)
        return np.asarray(warped).reshape(layer.shape)

    return warp_layer(image, cv2.INTER_LINEAR), warp_layer(mask, cv2.INTER_NEAREST)


def vary_lighting(image: ImageArray, rng: Generator) -> ImageArray:
    """Return an RGB `image` with another exposure, white balance and haze, and perhaps a shadow or less detail."""
    size_px = len(image)
    if rng.random() < 0.25:
        shadow = cv2.blur(np.where(_generate_noise(size_px, rng) > 0.4, np.uint8(255), np.uint8(0)), (5, 5))
        tint = rng.uniform(0.3, 0.7) * np.array([1, 0.95, 0.82])
        light = cv2.merge([cv2.convertScaleAbs(shadow, alpha=-strength, beta=255) for strength in tint])
        image = cv2.multiply(image, light, scale=1 / 255)
    levels = np.linspace(0, 1, 256)[:, None] ** np.exp(rng.normal(0, 0.3)) * np.exp(rng.normal(0, 0.06, 3))
    haze = 0.35 * rng.random() ** 3
    levels = (1 - haze) * levels + haze * rng.uniform(0.6, 0.9)
    image = cv2.LUT(image, np.clip(255 * levels, 0, 255).astype(np.uint8)[None])
    if rng.random() < 0.2:
        coarse_size_px = round(size_px / rng.uniform(1.3, 3))
        coarse = cv2.resize(image, (coarse_size_px, coarse_size_px), interpolation=cv2.INTER_AREA)
        image = cv2.resize(coarse, (size_px, size_px))
    if rng.random() < 0.2:
        encoded = cv2.imencode(".jpg", image, [cv2.IMWRITE_JPEG_QUALITY, int(rng.integers(30, 80))])[1]
        image = np.asarray(cv2.imdecode(encoded, cv2.IMREAD_COLOR))
    return image


def _generate_noise(size_px: int, rng: Generator) -> Array:
    """Return smooth noise with a standard deviation near 1, (size_px, size_px) float32."""
    coarse, fine = (
        cv2.resize(rng.standard_normal((cells, cells), np.float32), (size_px, size_px), interpolation=cv2.INTER_CUBIC)
        for cells in (int(rng.integers(2, 6)), 16)
    )
    return np.asarray(coarse + 0.15 * fine)


def collect_textures(split: PreparedSplit, class_indices: Sequence[int]) -> list[ImageArray]:
    """Return squares that show only `class_indices`, from up to 100 images of `split`."""
    pixel_counts = split.read_class_counts()[:, class_indices].sum(axis=1)
    image_indices = np.flatnonzero(pixel_counts >= _MIN_TEXTURE_SIZE_PX**2)
    textures = (
        _extract_texture(split.read_pixels(index), create_class_mask(split.read_mask(index), class_indices))
        for index in image_indices[:: len(image_indices) // _MAX_TEXTURE_COUNT + 1].tolist()
    )
    return [texture for texture in textures if texture is not None]


def _extract_texture(image: ImageArray, region: Array) -> ImageArray | None:
    """Return the largest square of `image` inside the bool `region`, or None if it is under 48 pixels wide."""
    distances = cv2.distanceTransform(np.pad(region, 1).view(np.uint8), cv2.DIST_C, 3)[1:-1, 1:-1]
    row, column = np.unravel_index(distances.argmax(), distances.shape)
    radius_px = int(distances[row, column]) - 3  # Label boundaries are a few pixels off.
    if 2 * radius_px < _MIN_TEXTURE_SIZE_PX:
        return None
    return np.array(image[row - radius_px : row + radius_px, column - radius_px : column + radius_px])


@dataclass(frozen=True)
class FloodSimulator:
    """Covers the ground of a dry crop with real water from other images, around its buildings and trees.

    Few regions have labelled floods, so a network would otherwise take the look of those regions for the flood. Some
    crops get dry ground instead of water, so that the seam of a pasted texture says nothing about a flood.
    """

    scheme: Scheme
    water_textures: Sequence[ImageArray]
    ground_textures: Sequence[ImageArray]
    ground_index: int
    """The class of `ground_textures`."""
    submerged_road_code: int
    """The code of the partial label that allows water and flooded road."""

    def can_cover(self, mask: Mask) -> bool:
        """Return True if `mask` shows no flood, and names one class at nearly every pixel."""
        is_labelled = (mask >= len(self.scheme.classes)).mean() < _MAX_UNKNOWN_FRACTION
        return bool(is_labelled) and not create_class_mask(mask, self.scheme.flooded_indices).any()

    def cover_ground(self, image: ImageArray, mask: Mask, rng: Generator) -> Array:
        """Change `image` and `mask` in place, and return the flood water, with any lake, (height, width) bool."""
        scheme = self.scheme
        buildings = create_class_mask(mask, scheme.get_kind_indices("building"))
        counted_indices = [index for index, scheme_class in enumerate(scheme.classes) if scheme_class.counted]
        elevated = buildings | create_class_mask(mask, [*scheme.canopy_indices, *counted_indices])
        depth = _generate_noise(len(mask), rng) + rng.uniform(-0.5, 1.5)
        is_water = not self.ground_textures or rng.random() < 0.75
        opacity = min(1, rng.uniform(0.7, 1.2)) if is_water else 1
        weights = cv2.blur(np.clip(0.5 + depth * rng.uniform(3, 25), 0, 1) * ~elevated, (3, 3)) * np.float32(opacity)
        texture = _tile_texture(self.water_textures if is_water else self.ground_textures, len(mask), rng)
        image[:] = cv2.blendLinear(texture, image, weights, 1 - weights)
        covered = (depth > 0) & ~elevated
        if not is_water:
            mask[covered] = self.ground_index
            return np.zeros_like(covered)
        roads = covered & create_class_mask(mask, scheme.get_kind_indices("road"))
        mask[covered] = scheme.get_kind_indices("water")[0]
        mask[roads] = self._get_flooded_index("road") if opacity < _OPAQUE_FROM else self.submerged_road_code
        count, labels = label_connected_components(buildings)
        outline, wet_outline = (
            np.bincount(labels[buildings & dilate_region(outside, 3)], minlength=count + 1)
            for outside in (~elevated, covered)
        )
        is_flooded = wet_outline > _MIN_FLOODED_OUTLINE_FRACTION * outline
        mask[is_flooded[labels]] = self._get_flooded_index("building")
        mask[((wet_outline > 0) & ~is_flooded)[labels]] = IGNORE
        return np.asarray(covered | (mask == scheme.get_kind_indices("water")[0]))

    def _get_flooded_index(self, kind: str) -> int:
        return next(index for index in self.scheme.flooded_indices if self.scheme.classes[index].kind == kind)


def _tile_texture(textures: Sequence[ImageArray], size_px: int, rng: Generator) -> ImageArray:
    """Return one of `textures`, rotated, enlarged and mirrored to fill a square of `size_px`."""
    texture = textures[int(rng.integers(len(textures)))]
    scale = rng.uniform(0.6, 1.5) * max(1, size_px / len(texture)) ** rng.uniform(0.3, 1)
    transform = cv2.getRotationMatrix2D((0, 0), rng.uniform(0, 360), scale)
    tiled = cv2.warpAffine(texture, transform, (size_px, size_px), borderMode=cv2.BORDER_REFLECT)
    return np.asarray(cv2.convertScaleAbs(tiled, alpha=rng.uniform(0.8, 1.2))).reshape(size_px, size_px, -1)

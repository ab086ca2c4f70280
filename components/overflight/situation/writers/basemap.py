"""Images embedded in the page and the KMZ: downsampled orthophotos, and image chips of single features."""

import base64
import io
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
import rasterio
import shapely
from PIL import Image
from rasterio import Affine
from rasterio.enums import Resampling
from rasterio.vrt import WarpedVRT

from overflight.core.progress import map_with_progress
from overflight.data.crs import WGS84, compute_footprint, get_utm_crs, reproject_geometry
from overflight.ops.lines import get_representative_points
from overflight.photogrammetry.views import GridWindow, OrthorectifiedImage
from overflight.situation.writers.listing import Feature

_MIN_SIZE_PX, _MAX_SIZE_PX = 128, 8192
_CHIP_SIZE_PX = 240
_CHIP_EXTENT_RANGE_M = 36, 140
"""The minimum and maximum ground extent of an image chip."""
_MAX_CHIP_COUNT = 900


@dataclass(frozen=True)
class Basemap:
    """A site's orthophoto on a grid of longitude and latitude."""

    image: Image.Image
    """RGBA."""
    bounds: tuple[float, float, float, float]
    """West, south, east and north."""


def create_basemaps(orthophoto_paths: Sequence[Path], max_pixels: int) -> list[Basemap]:
    """Downsample `orthophoto_paths` by a common factor, to a total of about `max_pixels` pixels."""
    shapes = []
    for path in orthophoto_paths:
        with rasterio.open(path) as raster:
            shapes.append(raster.shape)
    scale = min(1, (max_pixels / np.prod(shapes, axis=1, dtype=float).sum()) ** 0.5)
    basemaps = []
    for path, shape in zip(orthophoto_paths, shapes, strict=True):
        site_scale = np.clip(scale * max(shape), min(_MIN_SIZE_PX, *shape), _MAX_SIZE_PX) / max(shape)
        height, width = (max(1, round(size_px * site_scale)) for size_px in shape)
        with rasterio.open(path) as raster:
            west, south, east, north = compute_footprint(raster).bounds
            overview_level = min(len(raster.overviews(1)), int(-np.log2(site_scale))) - 1
        transform = Affine((east - west) / width, 0, west, 0, (south - north) / height, north)
        grid = {"crs": WGS84, "transform": transform, "height": height, "width": width}
        with (
            rasterio.open(path, **{"overview_level": overview_level} if overview_level >= 0 else {}) as raster,
            WarpedVRT(raster, **grid, add_alpha=True, resampling=Resampling.bilinear) as warped,
        ):
            basemaps.append(Basemap(Image.fromarray(np.dstack([*warped.read()])), (west, south, east, north)))
    return basemaps


def encode_webp_url(image: Image.Image, max_characters: float = np.inf) -> str:
    """Encode `image` as a WebP data URL, downsampling it until the URL has at most `max_characters`."""
    while True:
        encoded = io.BytesIO()
        image.save(encoded, "WEBP", quality=60, method=1)
        url = "data:image/webp;base64," + base64.b64encode(encoded.getvalue()).decode()
        if len(url) <= max_characters or min(image.size) <= _MIN_SIZE_PX:
            return url
        scale = 0.95 * (max_characters / len(url)) ** 0.5
        image = image.resize((max(1, round(image.width * scale)), max(1, round(image.height * scale))))


def render_image_chips(
    features: Sequence[Feature], views: dict[str, OrthorectifiedImage], max_characters: float
) -> dict[int, str]:
    """Return data URLs of image chips by index in `features`, in order, up to a total of `max_characters`.

    Each chip is cropped from the feature's best image, which is looked up by name in `views`.
    """
    indices = [index for index, feature in enumerate(features) if feature.fields["image"]][:_MAX_CHIP_COUNT]

    def encode_chip(index: int) -> str:
        return encode_webp_url(render_image_chip(features[index].shape, views[features[index].fields["image"]]))

    urls = map_with_progress(encode_chip, indices, "Cutting close-ups")
    chip_count = np.searchsorted(np.cumsum([len(url) for url in urls]), max_characters)
    return dict(zip(indices[:chip_count], urls, strict=False))


def render_image_chip(shape: shapely.Geometry, view: OrthorectifiedImage, size_px: int = _CHIP_SIZE_PX) -> Image.Image:
    """Return a north-up crop of `view`, `size_px` square, around the WGS84 `shape`, with its outline drawn on it."""
    centre = get_representative_points(np.array([shape]))[0]
    crs = get_utm_crs(centre.x, centre.y)
    shape, centre = reproject_geometry(np.array([shape, centre]), WGS84, crs)
    extent_m = float(np.clip(3.2 * shapely.minimum_bounding_radius(shape), *_CHIP_EXTENT_RANGE_M))
    pixel_m = extent_m / size_px
    transform = Affine(pixel_m, 0, centre.x - extent_m / 2, 0, -pixel_m, centre.y + extent_m / 2)
    image, weight = view.warp_image(GridWindow(crs, transform, (size_px, size_px)))
    image = np.where(weight[..., None] > 0, image, np.uint8(48))
    for line in shapely.get_parts(shape.buffer(1.5, join_style="mitre").boundary if shape.area else shape):
        points = np.column_stack(~transform @ (*shapely.get_coordinates(line).T,))
        cv2.polylines(image, [points.round().astype(np.int32)], False, (255, 255, 255), 1, cv2.LINE_AA)
    return Image.fromarray(image)

"""Georeferenced photos and mosaics, which can be warped onto any ground grid."""

from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
import rasterio
import shapely
from rasterio import Affine
from rasterio.crs import CRS
from rasterio.vrt import WarpedVRT

from overflight.core.arrays import IGNORE, Array
from overflight.core.scheme import Scheme
from overflight.data.crs import LocalProjection, compute_footprint, reproject_geometry, reproject_to_wgs84
from overflight.inference.bands import SCORE_BANDS, STORED_BAND_COUNT, PredictionBands
from overflight.photogrammetry.camera import compute_ground_offsets, get_frame_corners
from overflight.photogrammetry.photo_cache import PhotoCache, approximate_probabilities
from overflight.photogrammetry.pose_estimation import CameraPose

MAX_SLANT = 2.2
"""The maximum ground distance from the nadir point, in camera heights. It equals 65 degrees off nadir."""
_EDGE_WEIGHT = 0.05
_UNMATCHED_WEIGHT = 0.5
"""A pose from tags alone may be off by metres, so such a photo has a lower weight than fitted photos."""
_MOSAIC_WEIGHT = 0.9


class GridWindow(NamedTuple):
    """A georeferenced window of a ground grid."""

    crs: CRS
    transform: Affine
    shape: tuple[int, int]


class WarpedImage(NamedTuple):
    """One image, warped to a `GridWindow`."""

    values: Array
    """(height, width, channels) uint8."""
    weight: Array
    """From 0, outside the image, to 1 at a frame's centre, (height, width) float32."""


@dataclass(frozen=True)
class _View:
    key: str
    """A hash of everything that determines the view."""
    time: datetime | None
    is_unsuitable: bool
    """Makes every pixel uncertain if the cached prediction is of format 1, which has no uncertainty band."""


@dataclass(frozen=True)
class OrthorectifiedPhoto(_View):
    """A photo's cached prediction, with its camera pose."""

    prediction_cache: PhotoCache
    pose: CameraPose
    pixel_m: float
    """The size of a working pixel at the frame's centre."""
    batch_key: tuple[str, ...] = ()
    """Only photos with equal keys are blended without a check that they agree."""

    @cached_property
    def frame_polygon(self) -> shapely.Geometry:
        """The ground polygon of the frame's corners, clockwise from top left, in the CRS of `pose`."""
        return shapely.Polygon(self.pose.camera.footprint)

    @cached_property
    def outline(self) -> shapely.Geometry:
        """The ground polygon within `MAX_SLANT` that the photo covers, in WGS84."""
        east, north, height = self.pose.camera.position
        max_extent = shapely.Point(east, north).buffer(1.1 * MAX_SLANT * height, quad_segs=3)
        return reproject_to_wgs84(np.array([self.frame_polygon & max_extent]), self.pose.crs)[0]

    def warp_probabilities(self, window: GridWindow, scheme: Scheme) -> WarpedImage:
        """Warp the class probabilities of `scheme`, scaled to 0-255, followed by `SCORE_BANDS`, to `window`."""
        probabilities = self.prediction_cache.read_probabilities()
        scores = self.prediction_cache.read_scores(probabilities, scheme, is_unsuitable=self.is_unsuitable)
        channels = [*probabilities, *scores]
        matrix = self._compute_homography(probabilities.shape[1:], window)
        groups = [
            _warp_pixels(cv2.merge(channels[start : start + 4]), matrix, window) for start in range(0, len(channels), 4)
        ]
        return WarpedImage(np.dstack(groups), self._compute_weights(probabilities, window))

    def warp_image(self, window: GridWindow) -> WarpedImage:
        """Warp the photo to `window`."""
        image = self.prediction_cache.read_image()
        warped = _warp_pixels(image, self._compute_homography(image.shape, window), window)
        return WarpedImage(warped, self._compute_weights(self.prediction_cache.read_probabilities(), window))

    def _compute_homography(self, shape: tuple[int, ...], window: GridWindow) -> Array:
        """Return the homography from the pixel centres of an image of `shape` to those of `window`."""
        corners = shapely.get_coordinates(reproject_geometry(self.frame_polygon, self.pose.crs, window.crs))[:4]
        grid_corners = np.column_stack(~window.transform @ (*corners.T,))
        image_corners = (get_frame_corners(np.ones(2)) + 1) / 2 * shape[1::-1]
        return cv2.getPerspectiveTransform(
            *((points - 0.5).astype(np.float32) for points in (image_corners, grid_corners))
        )

    def _compute_weights(self, probabilities: Array, window: GridWindow) -> Array:
        camera = self.pose.camera
        y, x = ((np.arange(size_px, dtype=np.float32) + 0.5) / size_px * 2 - 1 for size_px in probabilities.shape[1:])
        weight = np.outer(1 - y**2, 1 - x**2).clip(_EDGE_WEIGHT)
        weight *= probabilities.sum(axis=0, dtype=np.uint16) > 0
        if (
            np.linalg.norm(compute_ground_offsets(camera.rotation, get_frame_corners(camera.half_size)), axis=1).max()
            > MAX_SLANT
        ):
            points = np.dstack(np.meshgrid(x, y)) * camera.half_size
            weight *= np.linalg.norm(compute_ground_offsets(camera.rotation, points), axis=2) <= MAX_SLANT
        weight *= 1 if self.pose.matched else _UNMATCHED_WEIGHT
        matrix = self._compute_homography(weight.shape, window)
        return cv2.warpPerspective(weight, matrix, window.shape[::-1], flags=cv2.INTER_NEAREST)


def _warp_pixels(pixels: Array, matrix: Array, window: GridWindow) -> Array:
    return cv2.warpPerspective(pixels, matrix, window.shape[::-1], borderMode=cv2.BORDER_REPLICATE)


@dataclass(frozen=True)
class OrthorectifiedMosaic(_View):
    """The prediction raster and the orthophoto of a mosaic, or of merged tiles."""

    prediction_path: Path
    orthophoto_path: Path

    @cached_property
    def outline(self) -> shapely.Geometry:
        """The raster's footprint, in WGS84."""
        with rasterio.open(self.prediction_path) as raster:
            return compute_footprint(raster)

    @cached_property
    def is_uncertain(self) -> bool:
        """Whether every pixel is uncertain, although the raster does not say so."""
        with rasterio.open(self.prediction_path) as raster:
            return self.is_unsuitable and raster.count < STORED_BAND_COUNT

    @cached_property
    def pixel_m(self) -> float:
        with rasterio.open(self.prediction_path) as raster:
            return max(LocalProjection(raster).pixel_size_m)

    def warp_probabilities(self, window: GridWindow, scheme: Scheme) -> WarpedImage:
        """Warp the class probabilities of `scheme`, scaled to 0-255, followed by `SCORE_BANDS`, to `window`.

        The probability outside the top class is distributed so that the stored water probability is preserved.
        """
        bands = PredictionBands.from_array(_read_warped(self.prediction_path, window), 100 * self.is_uncertain)
        values = approximate_probabilities(bands.mask, bands.confidence, len(scheme.classes))
        valid = bands.mask != IGNORE
        if scheme.flood_and_water_indices:
            dry_indices = [index for index in range(len(values)) if index not in scheme.flood_and_water_indices]
            for indices, total in (
                (scheme.flood_and_water_indices, bands.water_probability / 100),
                (dry_indices, 1 - bands.water_probability / 100),
            ):
                values[indices] += (total - values[indices].sum(axis=0)).clip(0) / len(indices)
        channels = [*(255 * values * valid).round().astype(np.uint8), *(getattr(bands, name) for name in SCORE_BANDS)]
        return WarpedImage(np.dstack(channels), valid * np.float32(_MOSAIC_WEIGHT))

    def warp_image(self, window: GridWindow) -> WarpedImage:
        """Warp the orthophoto to `window`."""
        *bands, alpha = _read_warped(self.orthophoto_path, window, add_alpha=True)
        return WarpedImage(np.dstack(bands), (alpha > 0) * np.float32(_MOSAIC_WEIGHT))


def _read_warped(path: Path, window: GridWindow, **options: bool) -> Array:
    grid = {"crs": window.crs, "transform": window.transform, "height": window.shape[0], "width": window.shape[1]}
    with rasterio.open(path) as raster, WarpedVRT(raster, **grid, **options) as warped:
        return np.asarray(warped.read())


OrthorectifiedImage = OrthorectifiedPhoto | OrthorectifiedMosaic

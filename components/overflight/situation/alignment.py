"""Alignment of a user's layer with the imagery, which is commonly offset by a few metres. Shapes are in pixels."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import cv2
import numpy as np
import shapely
from rasterio import Affine
from rasterio.features import rasterize
from scipy.spatial import KDTree

from overflight.core.arrays import Array
from overflight.ops.masks import create_class_mask
from overflight.ops.windows import create_window_grid, get_relative_window, get_window_shape, pad_window, split_by_size
from overflight.vectorization.prediction_raster import PredictionRaster

MAX_SHIFT_M = 8
_CELL_M = 48
_SEARCH_STEP_M = 0.5
_SMOOTHING_SIGMA_M = 50
"""The standard deviation of the Gaussian that weights the scores of neighbouring cells."""
_GLOBAL_WEIGHT = 0.3
"""The weight of the site's mean score. It dominates in cells that have few features."""
_SHIFT_PENALTY = 0.02
"""The penalty of the maximum shift, as a fraction of the best overlap. It prevents drift along a straight road."""


@dataclass(frozen=True)
class ShiftField:
    """A shift for each grid cell that contains features, interpolated between the cell centres."""

    centres: Array
    shifts: Array
    cell_size_px: float

    @classmethod
    def fit(cls, shapes: Array, prediction: PredictionRaster, class_indices: Sequence[int]) -> Self:
        """Fit the shifts that best align `shapes` with `class_indices` in `prediction`, by local cross-correlation."""
        step = max(1, round(_SEARCH_STEP_M / prediction.pixel_m))
        search_radius = int(np.ceil(MAX_SHIFT_M / prediction.pixel_m / step))
        cell_size_px = step * max(8, round(_CELL_M / prediction.pixel_m / step))
        tree = shapely.STRtree(shapes)
        centres, overlaps = [], []
        for rows, columns in create_window_grid(prediction.shape, cell_size_px, split_by_size):
            cell_shapes = shapes[
                tree.query(shapely.box(columns.start, rows.start, columns.stop, rows.stop), "intersects")
            ]
            if len(cell_shapes):
                to_pixels = Affine.translation(columns.start, rows.start) @ Affine.scale(step)
                template = rasterize(cell_shapes, (cell_size_px // step,) * 2, transform=to_pixels, dtype="float32")
                class_fractions = _compute_class_fractions(
                    prediction, class_indices, (rows.start, columns.start), cell_size_px, search_radius * step, step
                )
                centres.append((columns.start + cell_size_px / 2, rows.start + cell_size_px / 2))
                overlaps.append(cv2.matchTemplate(class_fractions, template, cv2.TM_CCORR).ravel())
        if not centres:
            return cls(np.zeros((1, 2)), np.zeros((1, 2)), cell_size_px)
        centre_tree, scores = KDTree(centres), np.array(overlaps)
        sigma = _SMOOTHING_SIGMA_M / prediction.pixel_m
        weights = centre_tree.sparse_distance_matrix(centre_tree, 2.5 * sigma, output_type="coo_matrix")
        weights.data = np.exp(-0.5 * (weights.data / sigma) ** 2)
        scores = weights @ scores + _GLOBAL_WEIGHT * scores.mean(axis=0)
        candidate_shifts = np.indices((2 * search_radius + 1,) * 2).reshape(2, -1).T[:, ::-1] - search_radius
        costs = _SHIFT_PENALTY * ((candidate_shifts / search_radius) ** 2).sum(axis=1)
        best_indices = (scores / scores.max(axis=1, keepdims=True).clip(1) - costs).argmax(axis=1)
        return cls(np.array(centres), step * candidate_shifts[best_indices], cell_size_px)

    def interpolate_shifts(self, points: Array) -> Array:
        """Return the shifts at `points`, (points, 2). The field is smooth, so connected lines stay connected."""
        # Far from all cells the nearest one would change abruptly, so the field is constant beyond their bounds.
        points = points.clip(self.centres.min(axis=0) - self.cell_size_px, self.centres.max(axis=0) + self.cell_size_px)
        distances, cells = KDTree(self.centres).query(points, list(range(1, min(9, len(self.centres)) + 1)))
        weights = np.exp(-2 * (distances**2 - distances[:, :1] ** 2) / self.cell_size_px**2)[..., None]
        return np.asarray((weights * self.shifts[cells]).sum(axis=1) / weights.sum(axis=1))

    def shift_lines(self, lines: Array) -> Array:
        """Densify `lines`, and shift each vertex."""
        return np.asarray(
            shapely.transform(
                shapely.segmentize(lines, self.cell_size_px / 2), lambda xy: xy + self.interpolate_shifts(xy)
            )
        )

    def shift_polygons(self, polygons: Array) -> Array:
        """Translate each of `polygons` by the shift at its centroid."""
        shifts = self.interpolate_shifts(shapely.get_coordinates(shapely.centroid(polygons)))
        polygon_indices = shapely.get_coordinates(polygons, return_index=True)[1]
        return np.asarray(shapely.transform(polygons, lambda xy: xy + shifts[polygon_indices]))


def _compute_class_fractions(
    prediction: PredictionRaster,
    class_indices: Sequence[int],
    origin: tuple[int, int],
    size_px: int,
    margin_px: int,
    step: int,
) -> Array:
    """Return the blurred fraction of `class_indices` in a square window, downsampled by `step`.

    The window starts at `origin` (row, column), is `size_px` wide, and is padded by `margin_px`.
    """
    window = (
        slice(origin[0] - margin_px, origin[0] + size_px + margin_px),
        slice(origin[1] - margin_px, origin[1] + size_px + margin_px),
    )
    clipped_window = pad_window(window, 0, prediction.shape)
    region = np.zeros(get_window_shape(window), np.float32)
    region[get_relative_window(clipped_window, window)] = create_class_mask(
        prediction.read_window(clipped_window).mask, class_indices
    )
    downsampled = cv2.resize(region, None, fx=1 / step, fy=1 / step, interpolation=cv2.INTER_AREA)
    # The blur puts the correlation peak on a road's centre line, and centres a footprint that is smaller than its roof.
    return cv2.GaussianBlur(downsampled, (0, 0), max(0.5, 1.5 / (step * prediction.pixel_m)))

"""Estimation of the water surface from the terrain along the flood's edge, after FwDET 2.1 (Cohen et al., 2022).

FwDET gives each cell the smoothed elevation of the nearest edge. Here a plane is fitted to the nearby edges of the same
water body, which averages opposite shores and gives a residual for the error estimate.
"""

from typing import NamedTuple

import cv2
import numpy as np
from scipy import ndimage
from scipy.spatial import KDTree

from overflight.core.arrays import Array

_MAX_EDGE_SLOPE = 0.2
_MIN_OUTWARD_SLOPE = -0.02
"""Where the terrain falls away from the water by more than this, the edge is a segmentation error or a wall."""
_OBSTACLE_DISTANCE_M, _SLOPE_SIGMA_M, _MAX_HIDDEN_GAP_M, _SURFACE_MARGIN_M = 3, 3, 10, 8
_MIN_ISLAND_M2, _MIN_EDGE_LENGTH_M = 100, 10
_BLOCK_SIZE_M, _MEDIAN_BLOCK_COUNT, _FIT_BLOCK_COUNT, _FIT_RADIUS_M = 10, 5, 48, 30
_GRADIENT_PRIOR_M = 12
"""The ridge term of the fit: edges must spread over about this distance in a direction to tilt the surface in it."""
_EDGE_POSITION_ERROR_M, _TERRAIN_ERROR_M, _GRADIENT_ERROR = 1.5, 0.08, 0.002
"""Standard errors of the edge's position, of the terrain under a feature, and of the extrapolated surface gradient."""


class FloodMasks(NamedTuple):
    """Bool masks on one grid, each (height, width)."""

    flood: Array
    """Flood water."""
    permanent: Array
    hidden: Array
    """Buildings and trees, under which the water may continue."""
    outside: Array
    """Cells without imagery."""


class WaterSurface(NamedTuple):
    """The estimate on the grid of the masks. It extends `_SURFACE_MARGIN_M` beyond the flood."""

    depth_m: Array
    """The surface minus the terrain, which is negative on higher ground, or NaN if unknown."""
    error_m: Array
    """The standard error of `depth_m`."""
    body_indices: Array
    """The label of the water body of each cell, or 0."""


def estimate_water_surface(masks: FloodMasks, terrain: Array, cell_m: float, terrain_pixel_m: float) -> WaterSurface:
    """Estimate the depth of the flood in `masks`.

    Args:
        masks: The flood and its surroundings.
        terrain: The ground elevation in metres on the same grid, with NaN for missing data.
        cell_m: The size of a grid cell.
        terrain_pixel_m: The original resolution of `terrain`.
    """
    flood = _fill_small_islands(masks.flood, _MIN_ISLAND_M2 / cell_m**2)
    distances_m, nearest_cells = ndimage.distance_transform_edt(~flood, cell_m, return_indices=True)
    is_connected = flood | masks.permanent | (masks.hidden & (distances_m <= _MAX_HIDDEN_GAP_M))
    body_indices = ndimage.label(is_connected, np.ones((3, 3)))[0][*nearest_cells]
    body_indices[(distances_m > max(_SURFACE_MARGIN_M, 1.5 * cell_m)) | ~flood.any()] = 0
    ground = _smooth_values(terrain, 1 / cell_m)
    gradient = np.array(np.gradient(_smooth_values(terrain, _SLOPE_SIGMA_M / cell_m), cell_m))
    slope = np.hypot(*gradient)
    is_edge = _find_true_edges(masks._replace(flood=flood), gradient, cell_m)
    position_error_m = np.hypot(_EDGE_POSITION_ERROR_M, max(cell_m, terrain_pixel_m) / 3)
    depth_m, error_m = np.full((2, *flood.shape), np.nan, np.float32)
    for label, window in enumerate(ndimage.find_objects(body_indices), 1):
        if window is None:
            continue
        is_body = body_indices[window] == label
        edge_cells = is_edge[window] & is_body
        if edge_cells.sum() * cell_m / 2 < _MIN_EDGE_LENGTH_M:
            continue
        blocks = _aggregate_edge_cells(edge_cells, terrain[window], slope[window] * position_error_m, cell_m)
        surface, surface_error = _fit_surface(blocks, is_body.shape, cell_m)
        depth_m[window][is_body] = (surface - ground[window])[is_body]
        ground_error = np.hypot(_TERRAIN_ERROR_M, slope[window] * terrain_pixel_m / 3)
        error_m[window][is_body] = np.hypot(surface_error, ground_error)[is_body]
    return WaterSurface(depth_m, error_m, body_indices)


def _fill_small_islands(flood: Array, min_cell_count: float) -> Array:
    """Fill the holes of `flood` below `min_cell_count`. They are debris, vehicles or glints more often than land."""
    labels = ndimage.label(~flood)[0]
    return np.asarray(flood | (np.bincount(labels.ravel()) < min_cell_count)[labels])


def _smooth_values(values: Array, sigma_cells: float) -> Array:
    """Apply a Gaussian filter to `values`. NaN cells stay NaN, and do not affect their neighbours."""
    is_valid = ~np.isnan(values)
    total, weight = (
        cv2.GaussianBlur(array.astype(np.float32), (0, 0), max(sigma_cells, 0.3))
        for array in (np.where(is_valid, values, 0), is_valid)
    )
    return np.where(is_valid, total / weight.clip(1e-6), np.float32(np.nan))


def _find_true_edges(masks: FloodMasks, gradient: Array, cell_m: float) -> Array:
    """Return the cells on both sides of the flood's edge where it meets open, gently rising ground.

    `gradient` is that of the terrain along rows and columns, (2, height, width), with NaN for missing data.
    """
    flood = masks.flood.astype(np.uint8)
    is_edge = cv2.morphologyEx(flood, cv2.MORPH_GRADIENT, cv2.getStructuringElement(cv2.MORPH_CROSS, (3, 3))) > 0
    kernel_size = 2 * max(2, round(_OBSTACLE_DISTANCE_M / cell_m)) + 1
    obstacles = (masks.hidden | masks.permanent | masks.outside).astype(np.uint8)
    kernel = np.ones((kernel_size, kernel_size), np.uint8)
    is_edge &= cv2.dilate(obstacles, kernel, borderType=cv2.BORDER_CONSTANT, borderValue=(1,)) == 0
    inward = np.array(np.gradient(cv2.GaussianBlur(flood.astype(np.float32), (0, 0), 2)))[:, is_edge]
    outward_slope = -(gradient[:, is_edge] * inward).sum(axis=0) / np.hypot(*inward).clip(1e-6)
    is_edge[is_edge] = (np.hypot(*gradient[:, is_edge]) <= _MAX_EDGE_SLOPE) & (outward_slope >= _MIN_OUTWARD_SLOPE)
    return np.asarray(is_edge)


def _aggregate_edge_cells(edge_cells: Array, terrain: Array, errors_m: Array, cell_m: float) -> Array:
    """Return the row and column in metres, the elevation and its error, of each block of the edge, (blocks, 4)."""
    positions_m = np.argwhere(edge_cells) * cell_m
    block_indices = np.unique(positions_m // _BLOCK_SIZE_M @ [2**20, 1], return_inverse=True)[1]
    columns = *positions_m.T, terrain[edge_cells], errors_m[edge_cells]
    blocks = np.column_stack([np.bincount(block_indices, column) / np.bincount(block_indices) for column in columns])
    neighbour_ranks = range(1, min(_MEDIAN_BLOCK_COUNT, len(blocks)) + 1)
    blocks[:, 2] = np.median(blocks[KDTree(blocks[:, :2]).query(blocks[:, :2], neighbour_ranks)[1], 2], axis=1)
    return blocks


def _fit_surface(blocks: Array, shape: tuple[int, ...], cell_m: float) -> tuple[Array, Array]:
    """Return the surface elevation and its standard error on a grid of `shape`, from the edge `blocks`."""
    node_shape = np.ceil(np.array(shape) * cell_m / max(_BLOCK_SIZE_M, 8 * cell_m)).astype(int)
    nodes_m = ((np.indices(node_shape).reshape(2, -1).T + 0.5) * shape / node_shape - 0.5) * cell_m
    neighbour_ranks = range(1, min(_FIT_BLOCK_COUNT, len(blocks)) + 1)
    distances_m, block_indices = KDTree(blocks[:, :2]).query(nodes_m, neighbour_ranks)
    neighbours = blocks[block_indices]
    weights = 1 / (distances_m**2 + _FIT_RADIUS_M**2)
    weights /= weights.sum(axis=1, keepdims=True)
    means = np.einsum("nk,nkc->nc", weights, neighbours)
    offsets = neighbours[..., :3] - means[:, None, :3]
    moments = np.swapaxes(offsets * weights[..., None], 1, 2) @ offsets
    gradients = np.linalg.solve(moments[:, :2, :2] + _GRADIENT_PRIOR_M**2 * np.eye(2), moments[:, :2, 2:])
    surface = means[:, 2] + ((nodes_m - means[:, :2]) * gradients[..., 0]).sum(axis=1)
    residuals = offsets[..., 2] - (offsets[..., :2] @ gradients)[..., 0]
    # A misplaced edge shifts all blocks alike, so their errors do not average out.
    variance = (weights * residuals**2).sum(axis=1) + means[:, 3] ** 2 + (_GRADIENT_ERROR * distances_m[:, 0]) ** 2
    surface, error = (cv2.resize(values.reshape(node_shape), shape[::-1]) for values in (surface, np.sqrt(variance)))
    return surface, error

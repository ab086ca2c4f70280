"""Poses of photos that match no other, such as those of open water: from their tags and their matched neighbours."""

from collections.abc import Callable, Sequence

import numpy as np
from scipy.spatial import KDTree
from scipy.spatial.transform import Rotation

from overflight.core.arrays import Array
from overflight.data.camera_tags import MIN_HEIGHT_M, CameraTags
from overflight.photogrammetry.priors import get_tagged_height, get_tagged_rotation

ElevationSampler = Callable[[Array], Array]
"""Returns a terrain model's elevations in metres, or NaN, at (points, 2) latitudes and longitudes."""

_NEIGHBOUR_COUNT = 7
_MAX_HEIGHT_TAG_DIFFERENCE_M = 5
_MAX_ANGLE_DIFFERENCE = np.radians(10)
_MAX_TRACK_DISTANCE_M = 10
_TAKE_OFF_SEARCH_OFFSETS = np.stack(np.meshgrid(*[np.linspace(-0.005, 0.005, 11)] * 2), axis=-1).reshape(-1, 2)
"""A grid, in degrees, of about 500 m on each side of a flight's first photo."""


def fill_from_neighbours(positions: Array, values: Array) -> Array:
    """Return `values` with each NaN replaced by the median of the nearest finite values, by their `positions`."""
    is_known = np.isfinite(values)
    filled_values = values.copy()
    if is_known.any() and not is_known.all():
        ranks = list(range(1, min(_NEIGHBOUR_COUNT, is_known.sum()) + 1))
        nearest = KDTree(positions[is_known]).query(positions[~is_known], ranks)[1]
        filled_values[~is_known] = np.median(values[is_known][nearest], axis=1)
    return filled_values


def estimate_heights(
    tags: Sequence[CameraTags], positions: Array, fitted_heights: Array, sample_elevations: ElevationSampler | None
) -> Array:
    """Return the height above ground of each photo of one sequence, in metres, or NaN.

    A tag gives the height above the take-off point. The offset to the ground comes from the nearest `fitted_heights`,
    which are NaN for unmatched photos, and from the terrain model of `sample_elevations`.
    """
    tagged_heights = np.array([row.height for row in tags], float)
    is_plausible = np.isfinite([get_tagged_height(row) for row in tags])
    is_matched = np.isfinite(fitted_heights)
    elevations = np.zeros(len(tags))
    take_off_elevation = 0.0
    if sample_elevations and np.isfinite(samples := sample_elevations(np.array([row.position for row in tags]))).any():
        elevations = fill_from_neighbours(positions, samples)
        take_off_elevation = _estimate_take_off_elevation(tags[0], elevations[0], sample_elevations)
    take_off_elevations = fill_from_neighbours(positions, fitted_heights + elevations - tagged_heights)
    heights = tagged_heights + np.nan_to_num(take_off_elevations, nan=take_off_elevation) - elevations
    # A low tag is that of a take-off, unless matched photos nearby have it too.
    neighbour_tags = fill_from_neighbours(positions, np.where(is_matched, tagged_heights, np.nan))
    is_plausible |= np.abs(tagged_heights - neighbour_tags) <= _MAX_HEIGHT_TAG_DIFFERENCE_M
    heights = np.where(is_matched, fitted_heights, np.where(is_plausible & (heights >= MIN_HEIGHT_M), heights, np.nan))
    return np.where(np.isnan(tagged_heights), fill_from_neighbours(positions, heights), heights)


def _estimate_take_off_elevation(tags: CameraTags, elevation: float, sample_elevations: ElevationSampler) -> float:
    """Return the take-off altitude in `tags` if the terrain nearby reaches it, and else the `elevation` below them."""
    if tags.altitude is None or tags.height is None:
        return elevation
    nearby_elevations = np.append(sample_elevations(np.array(tags.position) + _TAKE_OFF_SEARCH_OFFSETS), elevation)
    altitude = tags.altitude - tags.height
    return altitude if np.nanmin(nearby_elevations) <= altitude <= np.nanmax(nearby_elevations) else elevation


def interpolate_rotation(
    tags: CameraTags, position: Array, north_bearing: float, neighbour_positions: Array, neighbour_rotations: Array
) -> Array | None:
    """Return the rotation of a photo whose `tags` lack an angle, or None if its neighbours do not determine it.

    Args:
        tags: The photo's tags.
        position: Its map coordinates.
        north_bearing: True north's grid bearing in degrees.
        neighbour_positions: Those of the last matched photo before it and the first after it, (2, 2).
        neighbour_rotations: Their fitted rotations, (2, 3, 3).
    """
    if tags.yaw is not None:
        pitches = np.arcsin(neighbour_rotations[:, 2, 2].clip(-1, 1))
        is_steady = np.ptp(pitches) <= _MAX_ANGLE_DIFFERENCE
        return get_tagged_rotation(tags, north_bearing, np.degrees(pitches.mean())) if is_steady else None
    start, end = neighbour_positions
    fraction = np.clip((position - start) @ (end - start) / max(1, (end - start) @ (end - start)), 0, 1)
    is_on_track = np.linalg.norm(start + fraction * (end - start) - position) <= _MAX_TRACK_DISTANCE_M
    turn = Rotation.from_matrix(neighbour_rotations[1] @ neighbour_rotations[0].T)
    if not is_on_track or turn.magnitude() > _MAX_ANGLE_DIFFERENCE:
        return None
    return np.asarray((turn**fraction).as_matrix() @ neighbour_rotations[0])

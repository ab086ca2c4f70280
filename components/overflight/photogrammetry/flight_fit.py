"""The fit of one flight's cameras to their matches, without the matches and the positions that are outliers."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from overflight.core.arrays import Array
from overflight.data.camera_tags import CameraTags
from overflight.ops.components import find_connected_components
from overflight.photogrammetry.adjustment import CameraPriors, TiePoints, adjust_cameras, compute_residuals
from overflight.photogrammetry.camera import is_too_oblique
from overflight.photogrammetry.priors import (
    MIN_BASELINE_M,
    compute_priors,
    compute_relative_poses,
    estimate_rotations,
    get_tagged_height,
)
from overflight.photogrammetry.sequences import find_contradicted_positions, find_wrong_tracks, interpolate_positions

_MAX_MEDIAN_RESIDUAL = 0.02
"""In focal lengths. A pair with a larger residual has matched a moving object or a repeating pattern."""
_MAX_GPS_OFFSET_SIGMAS = 6
_MIN_OVERRULING_PAIRS = 3
_MIN_EXTENT_M = 2 * MIN_BASELINE_M


@dataclass(frozen=True)
class FlightFit:
    """The cameras of a flight. A camera outside `matched_mask` has its initial position and rotation."""

    positions: Array
    """Map coordinates, (cameras, 2)."""
    heights: Array
    """Metres above the ground, or NaN outside `matched_mask`."""
    rotations: Array
    """(cameras, 3, 3)."""
    focal_factors: Array
    """The ratio of each fitted focal length to the initial one."""
    matched_mask: Array
    suspect_mask: Array
    """True where the GPS position was rejected."""
    wrong_track_mask: Array
    """True for each sequence's cameras if its GPS track as a whole does not fit its matches."""


def fit_flight(
    tags: Sequence[CameraTags],
    positions: Array,
    suspect_mask: Array,
    sequence_ids: Array,
    north_bearing: float,
    tie_points: TiePoints,
) -> FlightFit:
    """Fit the cameras with `tags` to `tie_points`.

    Args:
        tags: The tags of each photo, in capture order within each sequence.
        positions: Their GPS positions as map coordinates, (photos, 2).
        suspect_mask: True where `positions` holds only a guess.
        sequence_ids: Equal for the photos of one sequence.
        north_bearing: True north's grid bearing in degrees.
        tie_points: The matches, sorted by their camera indices.
    """
    initial_rotations = estimate_rotations(tags, north_bearing, tie_points)
    is_oblique = np.array([is_too_oblique(rotation, np.zeros(2)) for rotation in initial_rotations])
    tie_points = tie_points[np.asarray(~is_oblique[tie_points.camera_indices].any(axis=1))]
    factors, image_baselines = compute_relative_poses(initial_rotations, tie_points)
    wrong_track_mask = find_wrong_tracks(
        positions, tie_points.camera_indices, factors[:, 0], image_baselines[:, 0], sequence_ids
    )
    suspect_mask = suspect_mask | find_contradicted_positions(
        positions, tie_points.camera_indices, np.abs(image_baselines).mean(axis=1), sequence_ids
    )
    positions = interpolate_positions(positions, suspect_mask, sequence_ids)
    priors = compute_priors(tags, positions, suspect_mask, initial_rotations, tie_points)
    tie_points = tie_points[np.isfinite(priors.means[tie_points.camera_indices, 2]).all(axis=1)]
    priors = replace(priors, means=np.nan_to_num(priors.means))
    parameters, tie_points = _adjust_without_outliers(priors, tie_points)
    matched_mask = _find_anchored_cameras(tags, positions, suspect_mask, tie_points)
    return FlightFit(
        np.where(matched_mask[:, None], parameters[:, :2], positions),
        np.where(matched_mask, np.exp(parameters[:, 2] + parameters[:, 6]), np.nan),
        np.where(matched_mask[:, None, None], priors.compute_rotations(parameters), initial_rotations),
        np.exp(parameters[:, 6]),
        matched_mask,
        suspect_mask,
        wrong_track_mask,
    )


def _adjust_without_outliers(priors: CameraPriors, tie_points: TiePoints) -> tuple[Array, TiePoints]:
    """Adjust the cameras, then repeat without the `tie_points` pairs that are outliers.

    An outlier has a high residual, or moves a camera far from its GPS position in `priors`.
    """
    parameters = adjust_cameras(priors, tie_points)
    if not len(pairs := tie_points.camera_indices):
        return parameters, tie_points
    residuals = np.linalg.norm(compute_residuals(priors, parameters, tie_points), axis=2)
    keep_mask = np.median(residuals, axis=1) <= _MAX_MEDIAN_RESIDUAL
    gps_offsets = np.linalg.norm(((parameters - priors.means) / priors.sigmas)[:, :2], axis=1)
    # A GPS position is overruled by several pairs, or by the preceding or following photo. Others may match by chance.
    votes = np.where(np.diff(pairs)[:, 0] == 1, _MIN_OVERRULING_PAIRS, 1) * keep_mask
    vote_counts = np.bincount(pairs.ravel(), votes.repeat(2), len(parameters))
    keep_mask &= ~((gps_offsets > _MAX_GPS_OFFSET_SIGMAS) & (vote_counts < _MIN_OVERRULING_PAIRS))[pairs].any(axis=1)
    if keep_mask.all():
        return parameters, tie_points
    return adjust_cameras(priors, tie_points[keep_mask], parameters), tie_points[keep_mask]


def _find_anchored_cameras(
    tags: Sequence[CameraTags], positions: Array, suspect_mask: Array, tie_points: TiePoints
) -> Array:
    """Return the bool mask of the cameras that `tie_points` connect to a known position, scale and heading.

    Photos of a hover match each other, but only complete `tags` or distant `positions` fix their scale and heading.
    """
    block_ids = find_connected_components(len(tags), tie_points.camera_indices)
    has_complete_tags = np.array(
        [None not in (row.yaw, row.pitch, row.focal) and np.isfinite(get_tagged_height(row)) for row in tags]
    )
    anchored_mask = np.zeros(len(tags), bool)
    for block_id in np.unique(block_ids[tie_points.camera_indices]):
        block_mask = block_ids == block_id
        if (located_mask := block_mask & ~suspect_mask).any():
            extent_m = np.linalg.norm(np.ptp(positions[located_mask], axis=0))
            anchored_mask[block_mask] = has_complete_tags[block_mask].any() or extent_m >= _MIN_EXTENT_M
    return anchored_mask

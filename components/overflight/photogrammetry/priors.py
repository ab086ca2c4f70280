"""Initial camera poses: from the tags, or from tie points where the tags are missing or wrong."""

from collections.abc import Sequence

import numpy as np
from scipy.spatial.transform import Rotation

from overflight.core.arrays import Array
from overflight.data.camera_tags import MIN_HEIGHT_M, CameraTags
from overflight.photogrammetry.adjustment import CameraPriors, TiePoints
from overflight.photogrammetry.camera import compute_ground_offsets, create_rotation_matrix

GPS_SIGMA_M = 2.5
_SUSPECT_GPS_SIGMA_M = 100
_HEIGHT_SIGMA = 0.1
_TILT_SIGMA, _YAW_SIGMA = np.radians([2, 8])
_TAGGED_FOCAL_SIGMA, _UNTAGGED_FOCAL_SIGMA = 1e-4, 0.1
_UNTAGGED_SIGMA_FACTOR = 8
"""The factor on the prior standard deviation of a value that has no tag."""
MIN_BASELINE_M = 6
"""Over a shorter baseline, GPS error dominates its length and direction."""
_MAX_HEIGHT_RATIO, _MAX_YAW_ERROR = 1.5, np.radians(30)
MAX_HEIGHT_M = 3000
_CANDIDATE_PITCHES = np.arange(-90, -10, 5)
_MIN_TRANSFER_ERROR = 0.002
"""The error, in focal lengths, below which two pitches explain a pair equally well."""
_MIN_ERROR_RATIO = 2
"""The factor by which another pitch must reduce a photo's error to replace the usual pitch of its camera."""
_DISPLAYED_TO_STORED_AXES = {
    2: [[-1, 0], [0, 1]],
    3: [[-1, 0], [0, -1]],
    4: [[1, 0], [0, -1]],
    5: [[0, 1], [1, 0]],
    6: [[0, 1], [-1, 0]],
    7: [[0, -1], [-1, 0]],
    8: [[0, -1], [1, 0]],
}
"""By EXIF orientation, the matrix that converts an image point of the displayed image to one of the sensor."""


def get_tagged_height(tags: CameraTags) -> float:
    """Return the height in `tags` in metres, or NaN if it is missing or implausible."""
    return tags.height if tags.height is not None and MIN_HEIGHT_M <= tags.height <= MAX_HEIGHT_M else np.nan


def get_tagged_rotation(tags: CameraTags, north_bearing: float = 0, default_pitch: float = -90) -> Array:
    """Return the rotation of the displayed image according to `tags`, with `default_pitch` if they have no pitch.

    `north_bearing` is true north's grid bearing. All angles are in degrees.
    """
    rotation = create_rotation_matrix(
        (tags.yaw or 0) + north_bearing, default_pitch if tags.pitch is None else tags.pitch, tags.roll or 0
    )
    rotation[:, :2] = rotation[:, :2] @ _DISPLAYED_TO_STORED_AXES.get(tags.orientation, np.eye(2))
    return rotation


def estimate_rotations(tags: Sequence[CameraTags], north_bearing: float, tie_points: TiePoints) -> Array:
    """Return the rotations in `tags`, (cameras, 3, 3), with each missing pitch estimated from `tie_points`.

    At the true pitch, the ground projections of a pair's points differ only by a similarity transform.
    """
    lacks_pitch = np.array([photo_tags.pitch is None for photo_tags in tags])
    tie_points = tie_points[np.asarray(lacks_pitch[tie_points.camera_indices].all(axis=1))]
    pitches = np.full(len(tags), -90)
    if len(tie_points.camera_indices):
        pair_costs = np.log([_compute_transfer_errors(float(pitch), tie_points) for pitch in _CANDIDATE_PITCHES]).T
        costs = np.zeros((len(tags), len(_CANDIDATE_PITCHES)))
        np.add.at(costs, tie_points.camera_indices, pair_costs[:, None])
        costs /= np.bincount(tie_points.camera_indices.ravel(), minlength=len(tags)).clip(1)[:, None]
        camera_names = np.array([photo_tags.camera or "" for photo_tags in tags])
        for name in np.unique(camera_names):
            # Independent choices would differ by noise, and a degree of pitch moves a footprint by a metre.
            is_member = camera_names == name
            costs[is_member, costs[is_member].sum(axis=0).argmin()] -= np.log(_MIN_ERROR_RATIO)
        pitches = _CANDIDATE_PITCHES[costs.argmin(axis=1)]
    return np.array([get_tagged_rotation(*row) for row in zip(tags, [north_bearing] * len(tags), pitches, strict=True)])


def _compute_transfer_errors(pitch: float, tie_points: TiePoints) -> Array:
    """Return for each pair in `tie_points` the RMS image error of a similarity on the ground, at `pitch` degrees."""
    rotation = create_rotation_matrix(0, pitch, 0)
    ground_points = compute_ground_offsets(rotation, tie_points.points) @ np.array([1, 1j])
    # A ground error at a distant point is a small error in the image.
    weights = 1 / (1 + np.abs(ground_points) ** 2).prod(axis=1)
    factors, offsets = _fit_similarities(ground_points[:, 1], ground_points[:, 0], weights)
    predicted = factors[:, None] * ground_points[:, 1] + offsets[:, None]
    rays = np.stack([predicted.real, predicted.imag, -np.ones(predicted.shape)], axis=-1) @ rotation
    errors = rays[..., :2] / rays[..., 2:].clip(1e-3) - tie_points.points[:, 0]
    return np.asarray(np.sqrt((errors**2).sum(axis=2).mean(axis=1)).clip(_MIN_TRANSFER_ERROR, 1))


def _fit_similarities(sources: Array, targets: Array, weights: Array) -> tuple[Array, Array]:
    """Fit `targets` = factor × `sources` + offset to each row of complex points. Return the factors and the offsets."""
    source_centres, target_centres = (np.average(points, 1, weights) for points in (sources, targets))
    sources, targets = sources - source_centres[:, None], targets - target_centres[:, None]
    factors = (weights * targets * sources.conj()).sum(axis=1) / (weights * np.abs(sources) ** 2).sum(axis=1).clip(
        1e-30
    )
    return factors, target_centres - factors * source_centres


def compute_relative_poses(rotations: Array, tie_points: TiePoints) -> tuple[Array, Array]:
    """Return the pose of each camera's partner in `tie_points`, as two complex arrays of shape (pairs, 2).

    Returns:
        The partner's height and yaw error relative to the camera's, as modulus and argument.
        The partner's position relative to the camera, in camera heights, given the camera's one of `rotations`.
    """
    points = compute_ground_offsets(rotations[tie_points.camera_indices], tie_points.points) @ np.array([1, 1j])
    fits = [_fit_similarities(points[:, 1 - side], points[:, side], np.ones(points[:, 0].shape)) for side in (0, 1)]
    factors, baselines = np.transpose(fits, (1, 2, 0))
    return factors, baselines


def compute_priors(
    tags: Sequence[CameraTags], positions: Array, suspect_mask: Array, rotations: Array, tie_points: TiePoints
) -> CameraPriors:
    """Return the priors of cameras from their `tags`, their initial `rotations` and `tie_points`.

    `positions` are map coordinates, (cameras, 2), which are only a guess where `suspect_mask` is True. A height that
    neither the tags nor the tie points determine is NaN.
    """
    heights = np.array([get_tagged_height(photo_tags) for photo_tags in tags])
    no_yaw, no_pitch, no_focal, is_video = np.array(
        [(row.yaw is None, row.pitch is None, not row.focal, row.video_time_s is not None) for row in tags]
    ).T
    calibration_heights = np.where(no_focal | is_video, heights, np.nan)
    estimates, neighbour_counts = _estimate_heights_and_yaws(
        rotations,
        np.where(suspect_mask, np.nan, positions @ np.array([1, 1j])),
        np.where(no_yaw | no_focal, np.nan, heights),
        tie_points,
    )
    has_estimate = np.isfinite(estimates)
    with np.errstate(invalid="ignore", divide="ignore"):
        wrong_height = np.abs(np.log(np.abs(estimates) / heights)) > np.log(_MAX_HEIGHT_RATIO)
    wrong_yaw = np.abs(np.angle(estimates)) > _MAX_YAW_ERROR
    can_overrule = neighbour_counts != 1
    use_estimated_height = has_estimate & (np.isnan(heights) | no_focal | (wrong_height & can_overrule))
    use_estimated_yaw = has_estimate & (no_yaw | (wrong_yaw & can_overrule))
    heights = np.where(use_estimated_height, np.abs(estimates), heights)
    yaw_corrections = np.where(use_estimated_yaw, np.angle(estimates), 0)
    rotations = Rotation.from_rotvec(yaw_corrections[:, None] * np.array([0, 0, 1])).as_matrix() @ rotations
    untagged = np.column_stack(
        [use_estimated_height | np.isnan(heights), no_pitch, no_pitch, use_estimated_yaw | no_yaw]
    )
    sigmas = np.column_stack(
        [
            *[np.where(suspect_mask, _SUSPECT_GPS_SIGMA_M, GPS_SIGMA_M)] * 2,
            np.where(untagged, _UNTAGGED_SIGMA_FACTOR, 1) * [_HEIGHT_SIGMA, _TILT_SIGMA, _TILT_SIGMA, _YAW_SIGMA],
            np.where(no_focal | is_video, _UNTAGGED_FOCAL_SIGMA, _TAGGED_FOCAL_SIGMA),
        ]
    )
    first_indices: dict[tuple[str | None, float | None], int] = {}
    lens_indices = [first_indices.setdefault((row.camera, row.focal), index) for index, row in enumerate(tags)]
    means = np.column_stack([positions, np.log(heights), np.zeros((len(tags), 4))])
    return CameraPriors(rotations, means, sigmas, np.array(lens_indices), calibration_heights)


def _estimate_heights_and_yaws(
    rotations: Array, positions: Array, trusted_heights: Array, tie_points: TiePoints
) -> tuple[Array, Array]:
    """Compare each camera's baselines according to `tie_points` with those between the complex GPS `positions`.

    A camera without a usable baseline takes its estimate from a matched camera that has one, or else from one with a
    height in `trusted_heights`. Both `positions` and `trusted_heights` are NaN where unknown.

    Returns:
        For each camera, a complex number whose modulus is its height and whose argument is its yaw error, or NaN.
        For each camera, the number of baselines that support this estimate.
    """
    pairs = tie_points.camera_indices
    factors, image_baselines = compute_relative_poses(rotations, tie_points)
    baselines = positions[pairs[:, ::-1]] - positions[pairs]
    usable = (np.abs(baselines) >= MIN_BASELINE_M) & (np.abs(baselines) < MAX_HEIGHT_M * np.abs(image_baselines))
    samples: list[list[complex]] = [[] for _ in rotations]
    for camera_index, sample in zip(pairs[usable], baselines[usable] / image_baselines[usable], strict=True):
        samples[camera_index].append(sample)
    estimates = np.array(
        [np.median(np.real(row)) + 1j * np.median(np.imag(row)) if row else np.nan for row in samples], complex
    )
    for fallbacks in (estimates, trusted_heights):
        estimates = np.where(np.isnan(estimates), fallbacks, estimates)
        while (frontier := np.isfinite(estimates[pairs]) & np.isnan(estimates[pairs[:, ::-1]])).any():
            estimates[pairs[:, ::-1][frontier]] = np.nan_to_num(estimates[pairs[frontier]] * factors[frontier])
    return estimates, np.array([len(row) for row in samples])

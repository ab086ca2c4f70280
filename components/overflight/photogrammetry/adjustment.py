"""Bundle adjustment over flat ground: one robust least-squares fit of all cameras, with their tags as priors."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.sparse import coo_array, diags_array
from scipy.sparse.linalg import splu
from scipy.spatial.transform import Rotation

from overflight.core.arrays import Array
from overflight.photogrammetry.camera import compute_ground_offsets

PARAMETER_COUNT = 7
"""Per camera: east, north, log height, a rotation vector that is applied to the prior attitude, and a log focal factor.

The height is that for the prior focal length. Both grow by the focal factor, which leaves a nadir footprint unchanged.
"""
_MATCH_SIGMA = 0.002
"""The standard deviation of a tie point's residual, in focal lengths. Relief causes most of it."""
_OUTLIER_SIGMAS = 3
_SIGMA_SCHEDULE = (45, 15, 5, 2, 1, 1, 1, 1)
"""The factor on `_MATCH_SIGMA` in each iteration. It starts high because the initial poses are off by metres."""
_MAX_STEP = np.array([20, 20, 0.3, 0.2, 0.2, 0.5, 0.1])
_DERIVATIVE_STEP = 1e-5
_MIN_DEPTH = 0.1
"""In camera heights. It keeps the image point of a ground point behind the camera finite."""
_MAX_LOG_FOCAL_FACTOR = 0.35
"""A height tag that implies a larger change of the focal length is not a height above the ground."""
_COMMON_BIAS_MASK, _BIAS_SHRINKAGE = np.array([0, 0, 1, 0, 0, 1, 0]), 8
"""A flight's heights and yaws have a common bias, from its take-off point and its compass. The bias is penalised once,
not once per camera.
"""


@dataclass(frozen=True)
class TiePoints:
    """The matched points of pairs of photos."""

    camera_indices: Array
    """(pairs, 2)."""
    points: Array
    """Image points, (pairs, 2, matches, 2)."""

    def __getitem__(self, selection: Array) -> Self:
        return type(self)(self.camera_indices[selection], self.points[selection])


@dataclass(frozen=True)
class CameraPriors:
    """The prior distribution of each camera's parameters."""

    rotations: Array
    """(cameras, 3, 3)."""
    means: Array
    """(cameras, `PARAMETER_COUNT`)."""
    sigmas: Array
    """The standard deviation of each parameter."""
    lens_indices: Array
    """For each camera, the index of the first camera with the same lens. These share one focal factor."""
    calibration_heights: Array
    """The tagged height in metres of each camera with an uncertain focal length, and NaN for the others."""

    def compute_rotations(self, parameters: Array) -> Array:
        """Return the rotation matrices, (cameras, 3, 3), for `parameters`, (cameras, `PARAMETER_COUNT`)."""
        return np.asarray(Rotation.from_rotvec(parameters[:, 3:6]).as_matrix() @ self.rotations)


def compute_residuals(
    priors: CameraPriors, parameters: Array, tie_points: TiePoints, second_parameters: Array | None = None
) -> Array:
    """Return the transfer error of each of `tie_points`, in prior focal lengths, (pairs, matches, 2).

    Half of a pair's points are projected over the ground into the second photo, and half into the first. An error
    measured on the ground would favour cameras that shrink it. `second_parameters`, if set, replaces `parameters` for
    the second camera of each pair.
    """
    cameras = []
    for side, values in enumerate((parameters, parameters if second_parameters is None else second_parameters)):
        indices = tie_points.camera_indices[:, side]
        focal_factors = np.exp(values[indices, None, 6:])
        heights = np.exp(values[indices, None, 2:3]) * focal_factors
        cameras.append((values[indices, None, :2], heights, priors.compute_rotations(values)[indices], focal_factors))
    residuals = np.empty(tie_points.points[:, 0].shape)
    for side in (0, 1):
        positions, heights, rotations, focal_factors = cameras[side]
        points = tie_points.points[:, side, side::2] / focal_factors
        ground_points = positions + heights * compute_ground_offsets(rotations, points)
        positions, heights, rotations, focal_factors = cameras[1 - side]
        rays = (ground_points - positions) / heights @ rotations[:, :2] - rotations[:, 2:]
        points = focal_factors * rays[..., :2] / rays[..., 2:].clip(_MIN_DEPTH)
        residuals[:, side::2] = points - tie_points.points[:, 1 - side, side::2]
    return residuals


def adjust_cameras(priors: CameraPriors, tie_points: TiePoints, initial_parameters: Array | None = None) -> Array:
    """Fit all camera parameters to `tie_points` and `priors`, by Gauss-Newton iterations on a Cauchy loss.

    A camera without tie points keeps its prior. With `initial_parameters`, an earlier result, only the last three
    iterations run.
    """
    parameters = priors.means.copy()
    if not len(tie_points.camera_indices):
        return parameters
    if initial_parameters is not None:
        parameters[tie_points.camera_indices] = initial_parameters[tie_points.camera_indices]
        parameters[:, 6] = initial_parameters[:, 6]
    matched_indices = np.unique(tie_points.camera_indices)
    camera_columns = np.arange(parameters.size).reshape(parameters.shape)
    camera_columns[:, 6] = camera_columns[priors.lens_indices, 6]
    columns = camera_columns[tie_points.camera_indices].reshape(-1, 2 * PARAMETER_COUNT)
    matrix_indices = (
        np.repeat(columns, 2 * PARAMETER_COUNT, axis=1).ravel(),
        np.tile(columns, 2 * PARAMETER_COUNT).ravel(),
    )
    for sigma_factor in _SIGMA_SCHEDULE if initial_parameters is None else _SIGMA_SCHEDULE[-3:]:
        residuals = compute_residuals(priors, parameters, tie_points)
        sigma = sigma_factor * _MATCH_SIGMA
        sqrt_weights = _compute_cauchy_weights(np.linalg.norm(residuals, axis=2, keepdims=True) / sigma) ** 0.5 / sigma
        jacobian = np.empty((*residuals.shape, 2 * PARAMETER_COUNT), np.float32)
        for parameter_index, perturbation in enumerate(_DERIVATIVE_STEP * np.eye(PARAMETER_COUNT)):
            for pair_position, parameter_pair in enumerate(
                ((parameters + perturbation, parameters), (parameters, parameters + perturbation))
            ):
                perturbed_residuals = compute_residuals(priors, parameter_pair[0], tie_points, parameter_pair[1])
                jacobian[..., pair_position * PARAMETER_COUNT + parameter_index] = (
                    sqrt_weights * (perturbed_residuals - residuals) / _DERIVATIVE_STEP
                )
        pair_jacobians = jacobian.reshape(len(columns), -1, 2 * PARAMETER_COUNT).astype(float)
        pair_gradients = np.einsum("prc,pr->pc", pair_jacobians, (sqrt_weights * residuals).reshape(len(columns), -1))
        prior_residuals = parameters - priors.means
        prior_residuals[:, 6] -= _estimate_log_focal_factors(priors, parameters, matched_indices)
        prior_residuals[matched_indices] -= (
            _COMMON_BIAS_MASK
            * np.median(prior_residuals[matched_indices], axis=0)
            * len(matched_indices)
            / (len(matched_indices) + _BIAS_SHRINKAGE)
        )
        weights = _compute_cauchy_weights(prior_residuals / priors.sigmas) / priors.sigmas**2
        normal = coo_array(
            ((pair_jacobians.swapaxes(1, 2) @ pair_jacobians).ravel(), matrix_indices), shape=(parameters.size,) * 2
        )
        gradient = (
            np.bincount(columns.ravel(), pair_gradients.ravel(), parameters.size) + (weights * prior_residuals).ravel()
        )
        # The matrix is positive definite, and pivoting would cause fill-in.
        matrix = (normal + diags_array(weights.ravel())).tocsc()
        step = splu(matrix, "MMD_AT_PLUS_A", diag_pivot_thresh=0, options={"SymmetricMode": True}).solve(gradient)
        parameters -= step[camera_columns].clip(-_MAX_STEP, _MAX_STEP)
    return parameters


def _estimate_log_focal_factors(priors: CameraPriors, parameters: Array, matched_indices: Array) -> Array:
    """Return for each camera the log focal factor at which `parameters` has the calibration heights of `priors`.

    Matches along parallel lines do not determine the focal length.
    """
    samples = np.log(priors.calibration_heights) - parameters[:, 2]
    indices = matched_indices[np.isfinite(samples[matched_indices])]
    factors = np.zeros(len(parameters))
    for lens_index in np.unique(priors.lens_indices[indices]):
        factor = np.median(samples[indices[priors.lens_indices[indices] == lens_index]])
        factors[priors.lens_indices == lens_index] = factor if abs(factor) <= _MAX_LOG_FOCAL_FACTOR else 0
    return factors


def _compute_cauchy_weights(normalised_residuals: Array) -> Array:
    return np.asarray(1 / (1 + (normalised_residuals / _OUTLIER_SIGMAS) ** 2))

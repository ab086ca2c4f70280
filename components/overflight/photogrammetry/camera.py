"""Pinhole cameras over flat ground. The world's axes point east, north and up, in metres.

Image points are counted from the frame's centre, to the right and down, as multiples of the focal length.
"""

from dataclasses import dataclass

import numpy as np
from scipy.spatial.transform import Rotation

from overflight.core.arrays import Array

_NORTH_FACING_ROTATION = np.array([[1.0, 0, 0], [0, 0, 1], [0, -1, 0]])
_MIN_DEPRESSION = 0.02
"""Keeps the ground point of a ray near the horizon finite."""
_MAX_TILT, _MAX_CORNER_TILT = 50, 82
"""The maximum off-nadir angles, in degrees, of the optical axis and of the ray through any corner."""


def create_rotation_matrix(yaw: float, pitch: float, roll: float) -> Array:
    """Return the camera-to-world rotation for `yaw`, `pitch` and `roll` in degrees, as defined in `CameraTags`."""
    return np.asarray(
        Rotation.from_euler("ZXY", [-yaw, pitch, roll], degrees=True).as_matrix() @ _NORTH_FACING_ROTATION
    )


def compute_ground_offsets(rotations: Array, points: Array) -> Array:
    """Project image `points`, (..., points, 2), to the ground from unit height with `rotations`, (..., 3, 3)."""
    rays = points @ rotations[..., :2].swapaxes(-1, -2) + rotations[..., None, :, 2]
    return np.asarray(rays[..., :2] / np.maximum(-rays[..., 2:], _MIN_DEPRESSION))


def get_frame_corners(half_size: Array) -> Array:
    """Return the four corner image points, clockwise from top left. `half_size` is half the width and height."""
    return np.asarray(half_size * np.array([[-1, -1], [1, -1], [1, 1], [-1, 1]]))


def is_too_oblique(rotation: Array, half_size: Array) -> bool:
    """Return True if a frame with `rotation` and `half_size` is too oblique for the flat-ground model."""
    rays = np.column_stack([get_frame_corners(half_size), np.ones(4)])
    nadir_cosines = -(rays @ rotation[2]) / np.linalg.norm(rays, axis=1)
    return bool(
        -rotation[2, 2] < np.cos(np.radians(_MAX_TILT)) or nadir_cosines.min() < np.cos(np.radians(_MAX_CORNER_TILT))
    )


@dataclass(frozen=True)
class Camera:
    """The pose and field of view of one photo."""

    position: Array
    """East, north and height above the ground."""
    rotation: Array
    half_size: Array
    """The image point of the bottom right corner."""

    def project_to_ground(self, points: Array) -> Array:
        """Return the east and north coordinates of image `points`, (points, 2)."""
        return np.asarray(self.position[:2] + self.position[2] * compute_ground_offsets(self.rotation, points))

    @property
    def footprint(self) -> Array:
        """The ground coordinates of the frame's corners, in the order of `get_frame_corners`."""
        return self.project_to_ground(get_frame_corners(self.half_size))

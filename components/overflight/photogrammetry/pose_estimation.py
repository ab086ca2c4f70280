"""Camera pose estimation: reject unusable tags, match neighbouring photos, and adjust each flight's cameras."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from functools import partial

import numpy as np
import shapely
from rasterio.crs import CRS
from scipy.spatial import KDTree

from overflight.core.arrays import Array
from overflight.data.camera_tags import DEFAULT_FOCAL, MIN_HEIGHT_M, CameraTags
from overflight.data.crs import WGS84, convert_to_cartesian, get_utm_crs, reproject_geometry
from overflight.ops.components import find_connected_components
from overflight.photogrammetry.camera import Camera, compute_ground_offsets, is_too_oblique
from overflight.photogrammetry.features import Features
from overflight.photogrammetry.flight_fit import FlightFit, fit_flight
from overflight.photogrammetry.matching import MAX_PAIR_DISTANCE_M, PairMatcher, select_pairs
from overflight.photogrammetry.priors import MAX_HEIGHT_M, get_tagged_rotation
from overflight.photogrammetry.sequences import (
    clear_unrecorded_angles,
    find_position_jumps,
    find_take_off_photos,
    get_timestamps,
    interpolate_positions,
    split_into_sequences,
)
from overflight.photogrammetry.unmatched import ElevationSampler, estimate_heights, interpolate_rotation

_MIN_FOCAL = 0.35
"""12 mm on 35 mm film. Only fisheye lenses are wider."""
_MAX_CORRECTABLE_JUMP_M = 250
_MAX_VIEW_OFFSET = 0.4
"""In camera heights. Cameras that look farther ahead than this may be adjacent without seeing the same ground."""
_MAX_FEATURELESS_KEYPOINTS = 150
"""A photo with more keypoints should have matched its neighbours if it had their angles."""


class PoseFailure(StrEnum):
    """The reason why a photo has no pose. Each value completes "The photo is left out because ..."."""

    NO_POSITION = "it has no GPS position"
    HORIZON = "it looks towards the horizon"
    GPS_OUTLIER = "its GPS position lies far from the photos taken before and after it"
    NO_POSE = "its tags lack a usable height, angle or focal length, and it matches no neighbour"
    FISHEYE = "it is a fisheye view or a panorama"
    TOO_LOW = "it was taken too near the ground, as at take-off"
    TRACK_MISMATCH = "its video's GPS track does not fit the imagery, so the .SRT file may belong to another video"


@dataclass(frozen=True)
class Frame:
    """The input of pose estimation for one photo."""

    tags: CameraTags
    shape: tuple[int, ...]
    load_features: Callable[[], Features]

    @property
    def focal(self) -> float:
        return self.tags.focal or DEFAULT_FOCAL

    @property
    def half_size(self) -> Array:
        return np.array([size_px / (2 * max(self.shape[:2]) * self.focal) for size_px in self.shape[1::-1]])


@dataclass(frozen=True)
class CameraPose:
    """A photo's camera, in the UTM zone of its flight."""

    camera: Camera
    crs: CRS
    matched: bool
    """True if the pose was fitted to neighbouring photos, and False if it comes from the tags."""

    @property
    def ground_extent_m(self) -> float:
        """The ground distance along the frame's longer side, through its centre."""
        return float(self.camera.position[2] / -self.camera.rotation[2, 2] * 2 * self.camera.half_size.max())


def estimate_camera_poses(
    frames: Sequence[Frame], sample_elevations: ElevationSampler | None = None
) -> list[CameraPose | PoseFailure]:
    """Return the pose of each of `frames`, or the reason why it has none.

    `frames` must be sorted by name. `sample_elevations` improves the heights of photos that match no other.
    """
    results: list[CameraPose | PoseFailure] = [PoseFailure.NO_POSITION] * len(frames)
    located_indices = np.flatnonzero([frame.tags.position is not None for frame in frames])
    usable_rows = []
    for sequence_id, sequence in enumerate(
        split_into_sequences([frame.tags for frame in frames if frame.tags.position])
    ):
        indices = located_indices[sequence]
        tags = clear_unrecorded_angles([frames[index].tags for index in indices])
        positions = convert_to_cartesian(np.array([photo_tags.position for photo_tags in tags]))
        jump_mask = find_position_jumps(positions, get_timestamps(tags))
        jumps_m = np.linalg.norm(interpolate_positions(positions, jump_mask, np.zeros(len(tags))) - positions, axis=1)
        for index, photo_tags, jump_m, is_take_off in zip(
            indices, tags, jumps_m, find_take_off_photos(tags), strict=True
        ):
            frame = replace(frames[index], tags=photo_tags)
            if jump_m > _MAX_CORRECTABLE_JUMP_M:
                results[index] = PoseFailure.GPS_OUTLIER
            elif not photo_tags.rectilinear or frame.focal < _MIN_FOCAL:
                results[index] = PoseFailure.FISHEYE
            elif is_take_off:
                results[index] = PoseFailure.TOO_LOW
            elif is_too_oblique(get_tagged_rotation(photo_tags), frame.half_size):
                results[index] = PoseFailure.HORIZON
            else:
                usable_rows.append((index, frame, sequence_id, jump_m > 0))
    if usable_rows:
        indices, usable_frames, sequence_ids, suspect_mask = map(np.array, zip(*usable_rows, strict=True))
        flight_ids = _cluster_positions(np.array([frame.tags.position for frame in usable_frames]))
        for flight_id in np.unique(flight_ids):
            mask = flight_ids == flight_id
            poses = _estimate_flight_poses(
                usable_frames[mask].tolist(), sequence_ids[mask], suspect_mask[mask], sample_elevations
            )
            for index, pose in zip(indices[mask], poses, strict=True):
                results[index] = pose
    return results


def _cluster_positions(positions: Array) -> Array:
    """Return a cluster index for each of `positions`, (photos, 2) latitude and longitude."""
    # Cluster grid cells, since the number of nearby photo pairs grows quadratically in a dense flight.
    cells, cell_indices = np.unique(convert_to_cartesian(positions) // MAX_PAIR_DISTANCE_M, axis=0, return_inverse=True)
    cell_pairs = KDTree(cells).query_pairs(1, np.inf, output_type="ndarray")
    return np.asarray(find_connected_components(len(cells), cell_pairs)[cell_indices.ravel()])


def _estimate_flight_poses(
    frames: list[Frame], sequence_ids: Array, suspect_mask: Array, sample_elevations: ElevationSampler | None
) -> list[CameraPose | PoseFailure]:
    """Return the result for each of `frames`. Where `suspect_mask` is True, only matches can give a position."""
    tags = [frame.tags for frame in frames]
    coordinates = np.array([photo_tags.position for photo_tags in tags])[:, ::-1]
    median_coordinates = coordinates[np.argsort(coordinates[:, 0])[len(coordinates) // 2]]
    crs = get_utm_crs(*median_coordinates)
    points = shapely.points(np.vstack([coordinates, median_coordinates, median_coordinates + np.array([0, 1e-4])]))
    projected = shapely.get_coordinates(reproject_geometry(points, WGS84, crs))
    north_bearing = float(np.degrees(np.arctan2(*(projected[-1] - projected[-2]))))
    positions = interpolate_positions(projected[:-2], suspect_mask, sequence_ids)
    matcher = PairMatcher([frame.load_features for frame in frames], np.array([frame.focal for frame in frames]))
    fit_tie_points = partial(fit_flight, tags, positions, suspect_mask, sequence_ids, north_bearing)
    fit = fit_tie_points(matcher.add_pairs(select_pairs(positions, sequence_ids)))
    view_offsets = compute_ground_offsets(fit.rotations, np.zeros((1, 2)))[:, 0] * np.nan_to_num(fit.heights)[:, None]
    if (np.linalg.norm(view_offsets, axis=1) > _MAX_VIEW_OFFSET * fit.heights).any():
        fit = fit_tie_points(matcher.add_pairs(select_pairs(fit.positions + view_offsets, sequence_ids)))
    results: list[CameraPose | PoseFailure] = []
    for indices in np.split(np.arange(len(frames)), np.flatnonzero(np.diff(sequence_ids)) + 1):
        heights = estimate_heights(
            [tags[index] for index in indices], fit.positions[indices], fit.heights[indices], sample_elevations
        )
        matched_indices = indices[fit.matched_mask[indices]]
        for index, height in zip(indices, heights, strict=True):
            frame, is_matched = frames[index], bool(fit.matched_mask[index])
            half_size = frame.half_size / fit.focal_factors[index]
            rotation: Array | None = fit.rotations[index]
            if is_too_oblique(fit.rotations[index], half_size):
                results.append(PoseFailure.HORIZON)
                continue
            if not is_matched and None in (frame.tags.yaw, frame.tags.pitch, frame.tags.focal):
                rotation = _infer_rotation(frame, index, matched_indices, fit, north_bearing)
            if fit.wrong_track_mask[index] and frame.tags.video_time_s is not None:
                results.append(PoseFailure.TRACK_MISMATCH)
            elif fit.suspect_mask[index] and not is_matched:
                results.append(PoseFailure.GPS_OUTLIER)
            elif (height if np.isfinite(height) else abs(frame.tags.height or np.inf)) < MIN_HEIGHT_M / 2:
                results.append(PoseFailure.TOO_LOW)
            elif rotation is None or not height <= MAX_HEIGHT_M:
                results.append(PoseFailure.NO_POSE)
            else:
                camera = Camera(np.append(fit.positions[index], height), rotation, half_size)
                results.append(CameraPose(camera, crs, is_matched))
    return results


def _infer_rotation(
    frame: Frame, index: int, matched_indices: Array, fit: FlightFit, north_bearing: float
) -> Array | None:
    """Return the rotation of the unmatched `frame` at `index` in `fit`, from adjacent `matched_indices`, or None."""
    insertion_index = int(np.searchsorted(matched_indices, index))
    is_enclosed = 0 < insertion_index < len(matched_indices)
    if not (is_enclosed or (len(matched_indices) and frame.tags.yaw is not None)):
        return None
    if len(frame.load_features().points) > _MAX_FEATURELESS_KEYPOINTS:
        return None
    neighbours = matched_indices.take([insertion_index - 1, insertion_index], mode="clip")
    return interpolate_rotation(
        frame.tags, fit.positions[index], north_bearing, fit.positions[neighbours], fit.rotations[neighbours]
    )

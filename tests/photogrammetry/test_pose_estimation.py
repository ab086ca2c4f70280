"""Pose estimation with wrong and missing tags. Keypoints are projections of random ground points, not detections."""

from dataclasses import replace
from datetime import datetime, timedelta

import numpy as np
import pytest
import shapely
from rasterio.crs import CRS

from overflight.data.camera_tags import CameraTags
from overflight.data.crs import WGS84, reproject_geometry
from overflight.photogrammetry.camera import Camera, create_rotation_matrix
from overflight.photogrammetry.features import Features
from overflight.photogrammetry.pose_estimation import CameraPose, Frame, PoseFailure, estimate_camera_poses

UTM_CRS, ORIGIN = CRS.from_epsg(32615), np.array([500_000, 3_300_000])
FOCAL = 0.69
UNTAGGED = dict.fromkeys(("yaw", "pitch", "focal", "height"))
_rng = np.random.default_rng(0)
GROUND_POINTS = np.column_stack([_rng.uniform(-100, 300, (7000, 2)) + ORIGIN, _rng.normal(0, 0.3, 7000)])
DESCRIPTORS = (255 * _rng.random((7000, 128)) ** 4).astype(np.uint8)


def convert_to_position(point):
    return reproject_geometry(shapely.Point(point[:2]), UTM_CRS, WGS84).coords[0][::-1]


def project_features(camera, focal):
    rays = (GROUND_POINTS - camera.position) @ camera.rotation
    points = rays[:, :2] / rays[:, 2:]
    visible_indices = np.flatnonzero((rays[:, 2] > 0) & (np.abs(points) < camera.half_size).all(axis=1))[:300]
    return Features((focal * points[visible_indices]).astype(np.float32), DESCRIPTORS[visible_indices])


def create_flight(line_count=3, pitch=-90, focal=FOCAL, height=55):
    """Return the true cameras and the frames of `line_count` lines of 8 photos, with noise in the tags."""
    rng = np.random.default_rng(1)
    cameras, frames = [], []
    for index in range(8 * line_count):
        line, step = divmod(index, 8)
        yaw = 180 * (line % 2)
        position = np.array([*(ORIGIN + np.array([30 * line, 20 * (7 - step if yaw else step)])), height])
        cameras.append(Camera(position, create_rotation_matrix(yaw, pitch, 0), np.array([0.5, 0.375]) / focal))
        tags = CameraTags(
            position=convert_to_position(position + rng.normal(0, 1, 3)),
            height=height,
            yaw=yaw + rng.normal(0, 2),
            pitch=pitch,
            focal=focal,
            time=datetime(2026, 6, 1) + timedelta(seconds=3 * index),
        )
        features = project_features(cameras[-1], focal)
        frames.append(Frame(tags, (600, 800), lambda features=features: features))
    return cameras, frames


def update_tags(frame, **changes):
    return replace(frame, tags=frame.tags.model_copy(update=changes))


def remove_features(frame):
    return replace(frame, load_features=lambda: Features(np.zeros((0, 2), np.float32), DESCRIPTORS[:0]))


def compute_max_error(cameras, poses):
    """Return the largest corner error in metres. Every one of `poses` must be a `CameraPose`."""
    assert [pose for pose in poses if not isinstance(pose, CameraPose)] == []
    return max(np.abs(pose.camera.footprint - true.footprint).max() for true, pose in zip(cameras, poses, strict=True))


def shift_positions(cameras, frames, indices, offset):
    for index in indices:
        frames[index] = update_tags(frames[index], position=convert_to_position(cameras[index].position[:2] + offset))


@pytest.mark.parametrize("is_timed", [True, False])
@pytest.mark.parametrize("indices", [[0], [11], [11, 12], [23]])
@pytest.mark.parametrize("offset", [(30, 0), (0, -45), (0, 90), (-140, 140)])
def test_estimate_camera_poses_matches_overrule_gps_jump(offset, indices, is_timed):
    cameras, frames = create_flight()
    shift_positions(cameras, frames, indices, offset)
    frames = frames if is_timed else [update_tags(frame, time=None) for frame in frames]
    assert compute_max_error(cameras, estimate_camera_poses(frames)) < 3


@pytest.mark.parametrize(
    ("indices", "offset"), [([11], (90, 0)), ([11], (0, 200)), ([11, 12], (5000, 0)), ([22, 23], (5000, 0))]
)
def test_estimate_camera_poses_gps_jump_without_matches_is_excluded(indices, offset):
    cameras, frames = create_flight()
    shift_positions(cameras, frames, indices, offset)
    poses = estimate_camera_poses([remove_features(frame) for frame in frames])
    assert [index for index, pose in enumerate(poses) if pose == PoseFailure.GPS_OUTLIER] == indices


def test_estimate_camera_poses_interleaved_drones_are_not_jumps():
    cameras, frames = create_flight()
    shift_positions(cameras, frames, range(0, 24, 3), (900, 0))
    assert all(isinstance(pose, CameraPose) for pose in estimate_camera_poses(list(map(remove_features, frames))))


@pytest.mark.parametrize(("tagged_height", "height"), [(15, 55), (15, 70), (-12, 55), (1, 55), (120, 55)])
def test_estimate_camera_poses_unmatched_photo_takes_height_offset(tagged_height, height):
    _, frames = create_flight(height=height)
    frames = [update_tags(frame, height=tagged_height) for frame in frames]
    frames[12] = remove_features(frames[12])
    poses = estimate_camera_poses(frames)
    assert poses[12].camera.position[2] == pytest.approx(height, rel=0.03) and not poses[12].matched
    assert poses[12].ground_extent_m == pytest.approx(height / FOCAL, rel=0.03)


def test_estimate_camera_poses_terrain_model_corrects_unmatched_heights():
    _, frames = create_flight(1)
    start_latitude = frames[0].tags.position[0]
    poses = estimate_camera_poses(
        list(map(remove_features, frames)), lambda positions: 300 + 0.2 * (positions[:, 0] - start_latitude) * 111_000
    )
    assert [pose.camera.position[2] for pose in poses] == pytest.approx(55 - 4 * np.arange(8), abs=1)


@pytest.mark.parametrize("survey_photo_count", [0, 16])
def test_estimate_camera_poses_take_off_photos_are_excluded(survey_photo_count):
    cameras, frames = create_flight(2)
    close_up = replace(frames[0], load_features=create_flight(5)[1][-1].load_features)
    take_off_frames = [update_tags(close_up, height=height) for height in (0.3, 1.2, 2.4, 4)]
    poses = estimate_camera_poses(take_off_frames + frames[:survey_photo_count])
    assert poses[:4] == [PoseFailure.TOO_LOW] * 4
    assert not survey_photo_count or compute_max_error(cameras, poses[4:]) < 3


def test_estimate_camera_poses_zero_gimbal_is_decided_per_camera():
    cameras, frames = create_flight()
    frames[:-1] = [
        update_tags(frame, camera="DJI FC7303", yaw=0, pitch=0, flight_yaw=frame.tags.yaw) for frame in frames[:-1]
    ]
    frames[4] = remove_features(frames[4])
    *poses, horizon_pose = estimate_camera_poses([*frames, update_tags(frames[-1], yaw=0, pitch=0)])
    assert compute_max_error(cameras, poses) < 4 and horizon_pose == PoseFailure.HORIZON


@pytest.mark.parametrize(("pitch", "focal"), [(-90, 0.9), (-70, 0.58), (-55, 0.9)])
def test_estimate_camera_poses_finds_heading_pitch_and_focal_length(pitch, focal):
    cameras, frames = create_flight(pitch=pitch, focal=focal)
    frames = [update_tags(frame, **UNTAGGED) for frame in frames]
    frames[4] = remove_features(frames[4])
    poses = estimate_camera_poses(frames)
    assert compute_max_error(cameras, poses) < 4
    assert pitch == -90 or 0.5 / poses[0].camera.half_size[0] == pytest.approx(focal, rel=0.05)


@pytest.mark.parametrize("pitch", [-30, -10])
def test_estimate_camera_poses_untagged_view_of_horizon_is_excluded(pitch):
    poses = estimate_camera_poses([update_tags(frame, **UNTAGGED) for frame in create_flight(1, pitch)[1]])
    assert PoseFailure.HORIZON in poses and not any(isinstance(pose, CameraPose) for pose in poses)


def test_estimate_camera_poses_untagged_hover_is_excluded():
    frame = update_tags(create_flight(1)[1][0], yaw=None, pitch=None)
    assert estimate_camera_poses([frame] * 4) == [PoseFailure.NO_POSE] * 4


def test_estimate_camera_poses_video_with_other_track_is_excluded():
    cameras, frames = create_flight()
    frames = [update_tags(frame, **UNTAGGED, video_time_s=3 * index) for index, frame in enumerate(frames)]
    assert compute_max_error(cameras, estimate_camera_poses(frames)) < 3
    positions = [convert_to_position(ORIGIN + np.array([20 * index, 0])) for index in range(len(frames))]
    frames = [update_tags(frame, position=position) for frame, position in zip(frames, positions, strict=True)]
    assert set(estimate_camera_poses(frames)) == {PoseFailure.TRACK_MISMATCH}

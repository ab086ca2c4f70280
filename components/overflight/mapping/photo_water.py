"""Projection of the permanent-water layer into one photo, by the pose in its tags."""

import cv2
import numpy as np
import shapely

from overflight.data.camera_tags import CameraTags
from overflight.data.crs import WGS84, find_intersecting_geometries, reproject_geometry, reproject_to_wgs84
from overflight.data.images import LoadedImage
from overflight.photogrammetry.camera import get_frame_corners
from overflight.photogrammetry.features import detect_features
from overflight.photogrammetry.pose_estimation import Frame, estimate_camera_poses
from overflight.vectorization.permanent_water import SHORE_TOLERANCE_PX, PermanentWater

_POSE_TOLERANCE_M = 3
"""The typical error on the ground of a pose that comes from the tags alone."""


def project_permanent_water(
    permanent_water: PermanentWater, tags: CameraTags, image: LoadedImage
) -> shapely.Geometry | None:
    """Return the buffered `permanent_water` in the pixels of `image`, or None if `tags` give the photo no pose."""
    frame = Frame(
        tags, image.source_shape, lambda: detect_features(image.pixels, np.zeros(image.pixels.shape[:2], bool))
    )
    pose = estimate_camera_poses([frame])[0]
    if isinstance(pose, str):
        return None
    corners = pose.camera.footprint
    footprint = shapely.Polygon(corners)
    outline = reproject_to_wgs84(np.array([footprint.buffer(_POSE_TOLERANCE_M)]), pose.crs)[0]
    bodies = shapely.intersection(find_intersecting_geometries(permanent_water.tree, outline)[1], outline)
    ground_water = reproject_geometry(shapely.union_all(bodies), WGS84, pose.crs).buffer(_POSE_TOLERANCE_M) & footprint
    if ground_water.is_empty:
        return ground_water
    image_corners = (get_frame_corners(np.ones(2)) + 1) / 2 * image.pixels.shape[1::-1]
    matrix = cv2.getPerspectiveTransform((corners - corners[0]).astype(np.float32), image_corners.astype(np.float32))
    water = shapely.transform(ground_water, lambda xy: cv2.perspectiveTransform((xy - corners[0])[None], matrix)[0])
    water = water.buffer(SHORE_TOLERANCE_PX)
    shapely.prepare(water)
    return water

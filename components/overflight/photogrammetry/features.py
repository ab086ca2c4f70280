"""SIFT keypoints of a photo, and their matches between two photos."""

from dataclasses import dataclass

import cv2
import numpy as np

from overflight.core.arrays import Array, ImageArray
from overflight.ops.resize import downscale_image, resize_nearest

MATCHES_PER_PAIR = 20
_DETECTION_SIZE_PX = 512
_MAX_KEYPOINTS = 600
_CONTRAST_THRESHOLD = 0.02
_LOWE_RATIO = 0.8
_MIN_INLIERS = 12
_INLIER_THRESHOLD = 0.005
"""The maximum reprojection error of an inlier, as a fraction of the frame's longer side."""


@dataclass(frozen=True)
class Features:
    """The keypoints of one photo."""

    points: Array
    """Offsets right and down from the frame's centre, as fractions of its longer side, (keypoints, 2) float32."""
    descriptors: Array
    """(keypoints, 128) uint8."""


def detect_features(photo: ImageArray, static_mask: Array) -> Features:
    """Detect SIFT keypoints in the RGB `photo`, within the bool `static_mask` of surfaces that do not move."""
    grey = cv2.cvtColor(downscale_image(photo, _DETECTION_SIZE_PX), cv2.COLOR_RGB2GRAY)
    detection_mask = resize_nearest(static_mask.view(np.uint8), grey.shape)
    sift = cv2.SIFT.create(_MAX_KEYPOINTS, contrastThreshold=_CONTRAST_THRESHOLD, enable_precise_upscale=True)
    keypoints, descriptors = sift.detectAndCompute(grey, detection_mask)
    if not keypoints:
        return Features(np.zeros((0, 2), np.float32), np.zeros((0, 128), np.uint8))
    pixels = np.array([keypoint.pt for keypoint in keypoints])
    points = (pixels + 0.5 - np.array(grey.shape[::-1]) / 2) / max(grey.shape)
    return Features(points.astype(np.float32), descriptors.astype(np.uint8))


def match_features(first_features: Features, second_features: Features) -> Array | None:
    """Return the homography inliers between `first_features` and `second_features`, (2, `MATCHES_PER_PAIR`, 2).

    Return None if there are fewer than `_MIN_INLIERS`.
    """
    if min(len(first_features.points), len(second_features.points)) < _MIN_INLIERS:
        return None
    # RootSIFT: the square roots have unit length, so one matrix product gives every distance.
    first_descriptors, second_descriptors = (
        np.sqrt(features.descriptors / features.descriptors.sum(axis=1, keepdims=True, dtype=np.float32).clip(1))
        for features in (first_features, second_features)
    )
    similarity = first_descriptors @ second_descriptors.T
    rows = np.arange(len(first_descriptors))
    nearest = similarity.argmax(axis=1)
    best_similarity = similarity[rows, nearest]
    mutual = best_similarity >= similarity.max(axis=0)[nearest]
    similarity[rows, nearest] = 0
    keep_mask = mutual & (1 - best_similarity < _LOWE_RATIO**2 * (1 - similarity.max(axis=1)))
    # SIFT lists a point once for each of its orientations.
    pairs = np.unique(np.hstack([first_features.points[keep_mask], second_features.points[nearest[keep_mask]]]), axis=0)
    if len(pairs) < _MIN_INLIERS:
        return None
    homography, inliers = cv2.findHomography(
        _DETECTION_SIZE_PX * pairs[:, :2],
        _DETECTION_SIZE_PX * pairs[:, 2:],
        cv2.USAC_DEFAULT,
        _DETECTION_SIZE_PX * _INLIER_THRESHOLD,
        maxIters=500,
    )
    if homography is None or inliers.sum() < _MIN_INLIERS:
        return None
    pairs = pairs[inliers.ravel() > 0]
    selected_pairs = pairs[np.linspace(0, len(pairs) - 1, MATCHES_PER_PAIR).round().astype(int)]
    return np.array([selected_pairs[:, :2], selected_pairs[:, 2:]], float)

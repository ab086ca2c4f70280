"""Finding overlapping and duplicate images without comparing all pairs.

Each image has keypoints with binary descriptors. Sorting all descriptors by random subsets of their bytes makes
similar ones adjacent. These vote for image pairs, and only a few pairs per image are then matched in full.
Flipped duplicates, whose keypoints do not match, are found from thumbnails.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from itertools import compress

import cv2
import numpy as np
import shapely
from scipy.spatial import KDTree

from overflight.core.arrays import Array, ImageArray
from overflight.core.progress import create_progress_bar, map_with_progress
from overflight.ops.draw import convert_to_rgb
from overflight.ops.resize import downscale_image, get_dihedral_views

_THUMBNAIL_SIZE_PX = 32
_THUMBNAIL_NEIGHBOUR_COUNT = 8
_MAX_SIGNATURE_DISTANCE = 3
"""The maximum distance between the signatures of two duplicates, in grey levels."""
_MIN_TEXTURE = 0.5
"""The minimum median high-pass magnitude of a thumbnail, in grey levels. Flatter ones cannot be distinguished."""
_MIN_DUPLICATE_CORRELATION = 0.97


def create_thumbnail(grey: Array) -> Array:
    """Resize `grey`, (height, width) uint8, to a square of `_THUMBNAIL_SIZE_PX`."""
    return cv2.resize(grey, (_THUMBNAIL_SIZE_PX, _THUMBNAIL_SIZE_PX), interpolation=cv2.INTER_AREA)


def find_duplicates(thumbnails: list[Array]) -> list[tuple[int, int]]:
    """Return the index pairs of `thumbnails` that are flipped, rotated or re-encoded copies of each other.

    Exported augmentations are such copies, and keypoints do not match across a flip. Candidates are the nearest
    neighbours by an orientation-invariant signature, and must correlate in one of the eight orientations.
    """
    textured_indices = [
        index
        for index, thumbnail in enumerate(thumbnails)
        if np.median(abs(_apply_high_pass(thumbnail))) >= _MIN_TEXTURE
    ]
    if len(textured_indices) < 2:
        return []
    signatures = np.array([_compute_signature(thumbnails[index]) for index in textured_indices])
    neighbours = KDTree(signatures).query(
        signatures, _THUMBNAIL_NEIGHBOUR_COUNT + 1, distance_upper_bound=_MAX_SIGNATURE_DISTANCE
    )[1]
    rows, ranks = np.nonzero(neighbours < len(textured_indices))
    pairs = np.sort(np.take(textured_indices, np.column_stack([rows, neighbours[rows, ranks]])), axis=1)
    candidates = np.unique(pairs[pairs[:, 0] != pairs[:, 1]], axis=0).tolist()
    return [(first, second) for first, second in candidates if _is_duplicate(thumbnails[first], thumbnails[second])]


def _compute_signature(thumbnail: Array) -> Array:
    """Return the ten distinct values of `thumbnail`, resized to 8×8 and averaged over all orientations."""
    downsampled = cv2.resize(thumbnail.astype(np.float32), (8, 8), interpolation=cv2.INTER_AREA)
    return np.asarray(np.mean(get_dihedral_views(downsampled), axis=0)[np.triu_indices(4)])


def _apply_high_pass(thumbnail: Array) -> Array:
    values = thumbnail.astype(np.float32)
    return np.asarray(values - cv2.blur(values, (5, 5)))


def _is_duplicate(first: Array, second: Array) -> bool:
    first_detail, second_detail = _apply_high_pass(first), _apply_high_pass(second)
    best_correlation = max(float((view * second_detail).sum()) for view in get_dihedral_views(first_detail))
    return bool(
        best_correlation >= _MIN_DUPLICATE_CORRELATION * np.linalg.norm(first_detail) * np.linalg.norm(second_detail)
    )


MATCHING_SIZE_PX = 512
_KEYPOINT_BUDGET, _MIN_KEYPOINTS, _MAX_KEYPOINTS = 5_000_000, 32, 1000
_PIXELS_PER_KEYPOINT, _MIN_TILE_KEYPOINTS = 170, 300
"""A small tile gets the same keypoint density as a photo, because matching time is quadratic in the keypoint count."""
_SORT_COUNT, _SORTED_NEIGHBOUR_COUNT = 24, 2
_MAX_HAMMING_DISTANCE = 60
_MIN_VOTES, _CANDIDATES_PER_IMAGE = 4, 12
_MIN_MATCHES = 10
_MIN_OVERLAP_CORRELATION = 0.25
_MIN_OVERLAP_FRACTION = 0.02
_HYPERPLANES = np.random.default_rng(0).standard_normal((128, 256)).astype(np.float32)
_HYPERPLANES -= _HYPERPLANES.mean(axis=0)


@dataclass(frozen=True, slots=True)
class Keypoints:
    """The strongest keypoints of one image."""

    coordinates: Array
    """Column, row and orientation in degrees, (points, 3) int16."""
    descriptors: Array
    """Packed binary descriptors, (points, 32) uint8."""


def compute_keypoint_count(image_count: int) -> int:
    """Divide a fixed keypoint budget among `image_count` images, so that memory is bounded.

    In a very large dataset, only large overlaps are therefore detected.
    """
    return int(np.clip(_KEYPOINT_BUDGET // max(image_count, 1), _MIN_KEYPOINTS, _MAX_KEYPOINTS))


def to_matching_image(image: ImageArray, keypoint_count: int) -> Array:
    """Convert `image` to greyscale at a size that suits `keypoint_count`. A smaller image is faster to search."""
    return cv2.cvtColor(
        convert_to_rgb(downscale_image(image, round(MATCHING_SIZE_PX * (keypoint_count / _MAX_KEYPOINTS) ** 0.5))),
        cv2.COLOR_RGB2GRAY,
    )


def find_keypoints(grey: Array, max_count: int) -> Keypoints:
    """Find up to `max_count` SIFT keypoints in `grey`, and binarise the descriptors with 256 random hyperplanes."""
    max_count = min(max_count, max(grey.size // _PIXELS_PER_KEYPOINT, _MIN_TILE_KEYPOINTS))
    points, descriptors = cv2.SIFT.create(max_count, contrastThreshold=0.02).detectAndCompute(grey, None)
    if descriptors is None or not points:
        return Keypoints(np.zeros((0, 3), np.int16), np.zeros((0, 32), np.uint8))
    coordinates = np.rint([(*point.pt, point.angle) for point in points[:max_count]]).astype(np.int16)
    return Keypoints(coordinates, np.packbits(np.sqrt(descriptors[:max_count]) @ _HYPERPLANES > 0, axis=1))


def find_candidate_pairs(image_keypoints: list[Keypoints]) -> list[tuple[int, int]]:
    """Return a few index pairs per image: those with the most descriptor matches at a consistent rotation.

    `image_keypoints` has one element per image.
    """
    image_indices = np.repeat(
        np.arange(len(image_keypoints), dtype=np.int32), [len(keypoints.descriptors) for keypoints in image_keypoints]
    )
    if len(image_indices) < 2:
        return []
    nearest, distances = _find_nearest_descriptors(
        np.concatenate([keypoints.descriptors for keypoints in image_keypoints]), image_indices
    )
    matched_indices = np.flatnonzero(distances <= _MAX_HAMMING_DISTANCE)
    angles = np.concatenate([keypoints.coordinates[:, 2] for keypoints in image_keypoints])
    first, second = (
        np.minimum(matched_indices, nearest[matched_indices]),
        np.maximum(matched_indices, nearest[matched_indices]),
    )
    pairs = image_indices[first].astype(np.int64) * len(image_keypoints) + image_indices[second]
    # Each vote counts for two neighbouring sectors of 15 degrees, so that no rotation is split between two.
    sectors = (angles[first] - angles[second]) % 360 // 15
    keys, votes = np.unique([24 * pairs + (sectors + step) % 24 for step in (0, 1)], return_counts=True)
    keys = keys[votes >= _MIN_VOTES]
    votes = votes[votes >= _MIN_VOTES]
    selected_pairs: dict[tuple[int, int], None] = {}
    candidate_counts = np.zeros(len(image_keypoints), int)
    for key in (keys[np.argsort(-votes, kind="stable")] // 24).tolist():
        pair = divmod(key, len(image_keypoints))
        if pair not in selected_pairs and candidate_counts[list(pair)].min() < _CANDIDATES_PER_IMAGE:
            selected_pairs[pair] = None
            candidate_counts[list(pair)] += 1
    return sorted(selected_pairs)


def _find_nearest_descriptors(descriptors: Array, image_indices: Array) -> tuple[Array, Array]:
    """Return, for each of `descriptors`, the index of a similar one in another image, and their Hamming distance.

    `image_indices` holds the image of each descriptor.
    """
    words = descriptors.view(np.uint64)
    rng = np.random.default_rng(0)
    nearest = np.zeros(len(descriptors), np.int32)
    distances = np.full(len(descriptors), 256, np.uint16)
    with create_progress_bar("Looking for overlaps", _SORT_COUNT) as bar:
        for _ in range(_SORT_COUNT):
            keys = np.ascontiguousarray(descriptors[:, rng.choice(32, 4, replace=False)]).view(np.uint32)[:, 0]
            order = np.argsort(keys).astype(np.int32)
            sorted_words = words[order]
            sorted_image_indices = image_indices[order]
            for step in range(1, _SORTED_NEIGHBOUR_COUNT + 1):
                pair_distances = sum(
                    np.bitwise_count(word[step:] ^ word[:-step]).astype(np.uint16) for word in sorted_words.T
                )
                close_indices = np.flatnonzero(
                    (pair_distances <= _MAX_HAMMING_DISTANCE)
                    & (sorted_image_indices[step:] != sorted_image_indices[:-step])
                )
                for first, second in (
                    (order[close_indices], order[close_indices + step]),
                    (order[close_indices + step], order[close_indices]),
                ):
                    is_closer = pair_distances[close_indices] < distances[first]  # type: ignore[index]
                    nearest[first[is_closer]], distances[first[is_closer]] = (
                        second[is_closer],
                        pair_distances[close_indices][is_closer],  # type: ignore[index]
                    )
            bar.update()
    return nearest, distances


def estimate_alignment(first: Keypoints, second: Keypoints) -> Array | None:
    """Return the (2, 3) similarity transform from `first` to `second`, or None if it has too few inliers."""
    knn_matches = cv2.BFMatcher(cv2.NORM_HAMMING).knnMatch(first.descriptors, second.descriptors, k=2)
    matches = {
        pair[0].trainIdx: pair[0].queryIdx for pair in knn_matches if pair[0].distance < 0.85 * pair[-1].distance
    }
    if len(matches) < _MIN_MATCHES:
        return None
    source_points, target_points = first.coordinates[list(matches.values()), :2], second.coordinates[list(matches), :2]
    matrix, inlier_mask = cv2.estimateAffinePartial2D(
        source_points.astype(np.float32), target_points.astype(np.float32), ransacReprojThreshold=6
    )
    if matrix is None or not 0.25 < np.hypot(*matrix[0, :2]) < 4:
        return None
    return matrix if len(np.unique(source_points[inlier_mask[:, 0] > 0], axis=0)) >= _MIN_MATCHES else None


def is_correlated(first: Array, second: Array, matrix: Array) -> bool:
    """Return True if the greyscale image `first`, warped by `matrix`, correlates with `second` in their overlap.

    Keypoints alone are not enough, because different houses of the same design match.
    """

    def apply_band_pass(grey: Array) -> Array:
        return cv2.GaussianBlur(np.float32(grey), (0, 0), 3) - cv2.blur(np.float32(grey), (41, 41))  # type: ignore[call-overload,no-any-return]

    overlap_mask = cv2.warpAffine(np.ones_like(first), matrix, second.shape[::-1], flags=cv2.INTER_NEAREST) > 0
    if overlap_mask.mean() < _MIN_OVERLAP_FRACTION:
        return False
    warped_detail = cv2.warpAffine(apply_band_pass(first), matrix, second.shape[::-1])[overlap_mask]
    reference_detail = apply_band_pass(second)[overlap_mask]
    return bool(
        warped_detail @ reference_detail
        > _MIN_OVERLAP_CORRELATION * np.linalg.norm(warped_detail) * np.linalg.norm(reference_detail)
    )


def find_overlapping_images(
    image_keypoints: list[Keypoints], load_image: Callable[[int], Array]
) -> list[tuple[int, int]]:
    """Return the index pairs of `image_keypoints` whose images overlap.

    `load_image` maps an index to the result of `to_matching_image`.
    """
    load_image = lru_cache(512)(load_image)

    def is_overlapping(pair: tuple[int, int]) -> bool:
        matrix = estimate_alignment(image_keypoints[pair[0]], image_keypoints[pair[1]])
        return matrix is not None and is_correlated(load_image(pair[0]), load_image(pair[1]), matrix)

    pairs = find_candidate_pairs(image_keypoints)
    return list(compress(pairs, map_with_progress(is_overlapping, pairs, "Matching")))


def find_overlapping_footprints(footprints: list[shapely.Geometry | None]) -> list[tuple[int, int]]:
    """Return the index pairs of `footprints` that intersect in more than `_MIN_OVERLAP_FRACTION` of the smaller."""
    shapes = np.array(footprints, object)
    pairs = shapely.STRtree(shapes).query(shapes, "intersects")
    pairs = pairs[:, pairs[0] < pairs[1]]
    is_overlapping = shapely.area(shapely.intersection(*shapes[pairs])) > _MIN_OVERLAP_FRACTION * shapely.area(shapes)[
        pairs
    ].min(axis=0)
    return [(first, second) for first, second in pairs.T[is_overlapping].tolist()]

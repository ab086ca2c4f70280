"""Selection and matching of the pairs of photos that may overlap."""

from collections.abc import Callable, Sequence
from functools import lru_cache

import numpy as np
from scipy.spatial import KDTree

from overflight.core.arrays import Array
from overflight.core.progress import map_with_progress
from overflight.photogrammetry.adjustment import TiePoints
from overflight.photogrammetry.features import MATCHES_PER_PAIR, Features, match_features
from overflight.photogrammetry.priors import GPS_SIGMA_M

MAX_PAIR_DISTANCE_M = 500
_CANDIDATE_COUNT, _NEIGHBOUR_COUNT, _SECTOR_COUNT = 64, 3, 6
_FEATURE_CACHE_SIZE = 600


def select_pairs(positions: Array, sequence_ids: Array) -> Array:
    """Pair each of `positions` with its nearest neighbours, and the nearest per sector, which joins flight lines.

    Consecutive photos with equal `sequence_ids` are paired too, since a wrong position would separate them.
    """
    count = len(positions)
    ranks = list(range(1, min(_CANDIDATE_COUNT, count) + 1))
    distances, nearest = KDTree(positions).query(positions, ranks)
    offsets = positions[nearest] - positions[:, None]
    sectors = (np.arctan2(offsets[..., 1], offsets[..., 0]) / (2 * np.pi) * _SECTOR_COUNT // 1) % _SECTOR_COUNT
    selected = np.zeros(nearest.shape, bool)
    selected[:, : _NEIGHBOUR_COUNT + 1] = True
    for sector in range(_SECTOR_COUNT):
        in_sector = (sectors == sector) & (distances > 2 * GPS_SIGMA_M)
        selected |= in_sector & (in_sector.cumsum(axis=1) == 1)
    photo_indices, rank = np.nonzero(selected & (distances <= MAX_PAIR_DISTANCE_M))
    pairs = np.sort(np.column_stack([photo_indices, nearest[photo_indices, rank]]), axis=1)
    consecutive_pairs = np.column_stack([np.arange(count - 1), np.arange(1, count)])[np.diff(sequence_ids) == 0]
    pairs = np.vstack([pairs, consecutive_pairs])
    return np.unique(pairs[pairs[:, 0] != pairs[:, 1]], axis=0)


class PairMatcher:
    """Accumulates the matches between photos. Each photo has one of `feature_loaders` and one of `focals`."""

    def __init__(self, feature_loaders: Sequence[Callable[[], Features]], focals: Array) -> None:
        self._load_features = lru_cache(_FEATURE_CACHE_SIZE)(lambda index: feature_loaders[index]())
        self._focals = focals
        self._matches: dict[tuple[int, ...], Array | None] = {}

    def add_pairs(self, pairs: Array) -> TiePoints:
        """Match the new ones of `pairs`, (pairs, 2), and return all tie points so far, sorted by camera indices."""
        new_pairs = [pair for pair in map(tuple, pairs.tolist()) if pair not in self._matches]
        matches = map_with_progress(
            lambda pair: match_features(*map(self._load_features, pair)), new_pairs, "Matching photos"
        )
        self._matches.update(zip(new_pairs, matches, strict=True))
        matched_pairs = sorted(pair for pair, points in self._matches.items() if points is not None)
        camera_indices = np.array(matched_pairs, int).reshape(-1, 2)
        points = np.array([self._matches[pair] for pair in matched_pairs]).reshape(-1, 2, MATCHES_PER_PAIR, 2)
        return TiePoints(camera_indices, points / self._focals[camera_indices][..., None, None])

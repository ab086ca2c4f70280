"""Feature IDs that are stable through new layers, flights and reviews."""

import base64
import hashlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import numpy as np
import shapely

from overflight.core.arrays import Array
from overflight.core.files import write_file_atomically
from overflight.ops.lines import get_representative_points

BUILDING_PREFIX = "B"
_NEAR_DEGREES, _MAX_DISTANCE_DEGREES = 0.00002, 0.00006
"""About 2 m, and about 6 m, which allows for the GPS error between two flights."""
_ENTRY_DTYPE = np.dtype([("id", "U8"), ("shape_hash", "U7"), ("point", float, 2), ("is_current", bool)])
"""An ID, the hash of its shape in the user's layer, an interior point in WGS84, and whether the last run used it."""


@dataclass
class FeatureIds:
    """Every ID that an output directory has used, by prefix. An ID follows its location, and is never reassigned."""

    entries: dict[str, Array] = field(default_factory=dict)

    @classmethod
    def from_file(cls, path: Path) -> Self:
        """Read the IDs that `save_file` wrote to `path`. A missing file has none."""
        if not path.exists():
            return cls()
        with np.load(path) as arrays:
            return cls(dict(arrays))

    def save_file(self, path: Path) -> None:
        """Write the IDs to `path` atomically."""
        with write_file_atomically(path) as temporary_path, temporary_path.open("wb") as file:
            np.savez(file, allow_pickle=False, **self.entries)

    def register_ids(self, prefix: str, ids: Array, points: Array, shape_hashes: Array | str = "") -> None:
        """Make `ids` the current IDs of `prefix`, at the WGS84 `points`. Other IDs are kept as not current."""
        current = np.zeros(len(ids), _ENTRY_DTYPE)
        current["id"], current["shape_hash"], current["is_current"] = ids, shape_hashes, True
        current["point"] = shapely.get_coordinates(points)
        previous = self.entries.get(prefix, current[:0])
        retired = previous[~np.isin(previous["id"], current["id"])]
        retired["is_current"] = False
        self.entries[prefix] = np.concatenate([current, retired])

    def assign_ids(self, prefix: str, shapes: Array, layer_shapes: Array | None = None) -> Array:
        """Return and register an ID for each of `shapes` (WGS84). It starts with the letter `prefix`.

        A feature keeps the ID of the same one of `layer_shapes`, which are its shape in the user's layer or None, and
        otherwise takes the nearest free ID.
        """
        previous = self.entries.get(prefix, np.zeros(0, _ENTRY_DTYPE))
        points = get_representative_points(shapes)
        layer_shapes = np.full(len(shapes), None, object) if layer_shapes is None else layer_shapes
        shape_hashes = np.array([_hash_text(text) if text else "" for text in shapely.to_wkt(layer_shapes, 6)], "U7")
        entry_indices = np.full(len(shapes), -1)
        indices_by_hash: dict[str, list[int]] = {}
        for entry_index in np.flatnonzero(previous["shape_hash"] != "")[::-1].tolist():
            indices_by_hash.setdefault(previous["shape_hash"][entry_index], []).append(entry_index)
        for index, shape_hash in enumerate(shape_hashes):
            if candidates := indices_by_hash.get(shape_hash):
                entry_indices[index] = candidates.pop()
        _match_by_location(shapes, points, previous, entry_indices)
        ids = np.append(previous["id"], "").astype(object)[entry_indices]
        used_ids = set(previous["id"].tolist())
        for index in np.flatnonzero(entry_indices < 0).tolist():
            new_id = prefix + (shape_hashes[index] or _hash_text(shapely.to_wkt(points[index], 5)))
            while new_id in used_ids:
                new_id = prefix + _hash_text(new_id)
            ids[index] = new_id
            used_ids.add(new_id)
        self.register_ids(prefix, ids, points, shape_hashes)
        return np.asarray(ids)


def _match_by_location(shapes: Array, points: Array, entries: Array, entry_indices: Array) -> None:
    """Fill the elements of `entry_indices` that are -1 with the nearest unused one of `entries`, if there is any."""
    unmatched_indices = np.flatnonzero(entry_indices < 0)
    free_indices = np.setdiff1d(np.arange(len(entries)), entry_indices)
    free_points = shapely.points(entries["point"][free_indices])
    rows, columns = shapely.STRtree(free_points).query(shapes[unmatched_indices], "dwithin", _MAX_DISTANCE_DEGREES)
    indices, candidates, candidate_points = unmatched_indices[rows], free_indices[columns], free_points[columns]
    is_far = shapely.distance(shapes[indices], candidate_points) > _NEAR_DEGREES
    order = np.lexsort(
        (shapely.distance(points[indices], candidate_points), ~entries["is_current"][candidates], is_far)
    )
    used_candidates = set()
    for index, candidate in zip(indices[order].tolist(), candidates[order].tolist(), strict=True):
        if entry_indices[index] < 0 and candidate not in used_candidates:
            entry_indices[index] = candidate
            used_candidates.add(candidate)


def _hash_text(text: str) -> str:
    """Hash `text` to seven base32 characters. With a letter in front, spreadsheets treat them as text."""
    return base64.b32encode(hashlib.sha256(text.encode()).digest()).decode()[:7]

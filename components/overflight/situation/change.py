"""Change detection against a baseline result of the same area."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Self

import numpy as np
import shapely
from scipy.spatial import KDTree

from overflight.analysis.states import State
from overflight.core.arrays import Array
from overflight.core.errors import InputError, prefix_input_errors
from overflight.core.files import hash_file, hash_values, read_json
from overflight.core.times import parse_time
from overflight.data.crs import compute_spherical_lengths, convert_to_cartesian
from overflight.data.situation_files import SITUATION_GPKG
from overflight.data.vectors import read_layers
from overflight.ops.lines import LineSamples
from overflight.situation.tables import Table

NEWLY_FLOODED, DRY_AGAIN = "newly flooded", "dry again"
_MATCH_DISTANCE_M = 8
"""Allows for the GPS error of both flights."""
_STEP_DEGREES = 0.00002
_MIN_CHANGE_M = 8
_MAX_LINK_M = 35
_DEGREE_M = 111_000


@dataclass(frozen=True)
class BaselineResult:
    """The buildings and roads of an earlier situation: that of the previous flight, or of `--before`."""

    buildings: Table
    roads: Table
    hash: str
    flown_at: datetime | None = None
    """The last capture time in the directory that `--before` names, without a UTC offset, or None."""

    @classmethod
    def from_tables(cls, buildings: Table, roads: Table, key: str) -> Self:
        """Return the baseline of a site's `buildings` and `roads`, which the hash `key` identifies."""
        buildings, roads = (Table(table.shapes, {"state": table["state"]}) for table in (buildings, roads))
        return cls(buildings, roads, key)

    @classmethod
    def from_disjoint(cls, baselines: Sequence[Self]) -> Self:
        """Concatenate `baselines`, which cover separate sites."""
        return cls(
            Table.from_tables([baseline.buildings for baseline in baselines]),
            Table.from_tables([baseline.roads for baseline in baselines]),
            hash_values([baseline.hash for baseline in baselines]),
        )

    @classmethod
    def from_overlapping(cls, baselines: Sequence[Self]) -> Self:
        """Return the first of `baselines`, with the buildings and roads of the others that it lacks."""
        merged = baselines[0]
        for baseline in baselines[1:]:
            is_missing = _find_missing_buildings(merged.buildings.shapes, baseline.buildings.shapes, _DEGREE_M)
            lines = _find_missing_roads(merged.reference_roads, baseline.reference_roads, _DEGREE_M)
            roads = Table.from_columns(lines, state=State.DRY)
            merged = cls.from_disjoint([merged, cls(baseline.buildings.select_rows(is_missing), roads, baseline.hash)])
        return merged

    @property
    def reference_roads(self) -> Array:
        """The lines that were seen to be roads. A short unsure segment may be a link that tracing guessed."""
        states = self.roads["state"]
        is_long = compute_spherical_lengths(self.roads.shapes) > _MAX_LINK_M
        is_seen = np.isin(states, [State.DRY, State.FLOODED]) | ((states == State.UNSURE) & is_long)
        return np.asarray(self.roads.shapes[is_seen])

    @classmethod
    def from_path(cls, path: Path) -> Self:
        """Read the baseline at `path`, which is an output directory of `map` or its GeoPackage."""
        geopackage_path = path / SITUATION_GPKG if path.is_dir() else path
        with prefix_input_errors(f"--before {path}"):
            layers = {layer.name: layer for layer in read_layers(geopackage_path)} if geopackage_path.is_file() else {}
            if not all(name in layers and "state" in layers[name].fields for name in ("buildings", "roads")):
                raise InputError(
                    "found no layers 'buildings' and 'roads' with a 'state' field. "
                    "Pass the --out directory of an earlier run with a flood model."
                )
        states = {state.label: state for state in State}
        buildings, roads = (
            Table.from_columns(
                layer.geometries,
                state=np.array([states.get(label, State.UNSURE) for label in layer.fields["state"]], int),
            )
            for layer in (layers["buildings"], layers["roads"])
        )
        flown_at = None
        with suppress(OSError, ValueError, KeyError, TypeError):  # There is no JSON file, or it has no times.
            flown_at = parse_time(read_json(geopackage_path.with_suffix(".json"))["flown"]["to"] or "")
        return cls(buildings, roads, hash_file(geopackage_path), flown_at and flown_at.replace(tzinfo=None))

    def detect_building_changes(self, buildings: Table) -> Array:
        """Return the change label of each of `buildings`, or None. A change needs a dry or flooded state in both."""
        interior_points = shapely.point_on_surface(buildings.shapes)
        centroids, baseline_centroids = (
            shapely.get_coordinates(shapely.centroid(table.shapes)) for table in (buildings, self.buildings)
        )
        baseline_states = _find_nearest_states(centroids, baseline_centroids, self.buildings["state"])
        building_indices, baseline_indices = shapely.STRtree(self.buildings.shapes).query(interior_points, "within")
        baseline_states[building_indices] = self.buildings["state"][baseline_indices]
        return _label_changes(*_compare_states(baseline_states, buildings["state"]))

    def detect_road_changes(self, roads: Table) -> dict[str, Array]:
        """Return the columns `change` and `change_m` of `roads`: each segment's change label and changed length."""
        observed_indices = np.flatnonzero(roads["state"] != State.NOT_SEEN)
        baseline_roads = self.roads.select_rows(self.roads["state"] != State.NOT_SEEN)
        samples, baseline_samples = (
            LineSamples.from_lines(lines, _STEP_DEGREES)
            for lines in (roads.shapes[observed_indices], baseline_roads.shapes)
        )
        baseline_states = _find_nearest_states(
            samples.points, baseline_samples.points, baseline_roads["state"][baseline_samples.line_indices]
        )
        changed_lengths_m = np.zeros((2, len(roads)))
        for row, changed in zip(
            changed_lengths_m,
            _compare_states(baseline_states, roads["state"][observed_indices][samples.line_indices]),
            strict=True,
        ):
            row[observed_indices] = (
                np.bincount(samples.line_indices, changed, len(observed_indices))
                / np.diff(samples.offsets)
                * roads["length_m"][observed_indices]
            )
        significant = changed_lengths_m >= np.minimum(_MIN_CHANGE_M, 0.9 * roads["length_m"]).clip(0.1)
        return {
            "change": _label_changes(*significant),
            "change_m": (changed_lengths_m * significant).sum(axis=0).round(1),
        }


def add_baseline_buildings(outlines: Array, baseline_outlines: Array, unit_m: float) -> Array:
    """Return `outlines`, followed by the `baseline_outlines` that they lack, such as a house under water.

    `unit_m` is the length in metres of one unit of their coordinates.
    """
    return np.append(outlines, baseline_outlines[_find_missing_buildings(outlines, baseline_outlines, unit_m)])


def add_baseline_roads(lines: Array, baseline_lines: Array, unit_m: float) -> Array:
    """Return `lines`, followed by the parts of `baseline_lines` that they lack, such as a road under water.

    Each part is extended to the line that it leaves. `unit_m` is the length in metres of one coordinate unit.
    """
    return np.append(lines, _find_missing_roads(lines, baseline_lines, unit_m))


def _find_missing_buildings(outlines: Array, baseline_outlines: Array, unit_m: float) -> Array:
    """Return a bool mask of the `baseline_outlines` that no one of `outlines` matches.

    One outline matches all that it mostly covers, and also the nearest one, which GPS error may have displaced.
    """
    is_missing = np.ones(len(baseline_outlines), bool)
    if len(outlines) and len(baseline_outlines):
        centres = shapely.point_on_surface(baseline_outlines)
        is_missing[shapely.STRtree(outlines).query(centres, "within")[0]] = False
        interior_points = shapely.point_on_surface(outlines)
        max_distance = _MATCH_DISTANCE_M / 2 / unit_m
        is_missing[shapely.STRtree(baseline_outlines).query_nearest(interior_points, max_distance)[1]] = False
    return is_missing


def _find_missing_roads(lines: Array, baseline_lines: Array, unit_m: float) -> Array:
    """Return the parts of `baseline_lines` beyond `_MATCH_DISTANCE_M` of `lines`, extended to touch those."""
    distance = _MATCH_DISTANCE_M / unit_m
    tree = shapely.STRtree(lines)
    missing_lines = []
    for baseline_line in shapely.get_parts(baseline_lines):
        nearby_lines = shapely.multilinestrings(
            shapely.get_parts(lines[tree.query(baseline_line, "dwithin", distance)])
        )
        if nearby_lines is None or nearby_lines.is_empty:
            missing_lines.append(baseline_line)
            continue
        for part in shapely.get_parts(baseline_line - nearby_lines.buffer(distance)):
            if part.length * unit_m < 1:
                continue
            connectors = shapely.shortest_line(shapely.get_point(part, [0, -1]), nearby_lines)
            start, end = (
                [connector.coords[1]] if connector.length < 1.01 * distance else [] for connector in connectors
            )
            missing_lines.append(shapely.LineString([*start, *part.coords, *end]))
    return np.array(missing_lines, object)


def _find_nearest_states(points: Array, baseline_points: Array, baseline_states: Array) -> Array:
    tree = KDTree(convert_to_cartesian(baseline_points[:, ::-1]))
    nearest = tree.query(convert_to_cartesian(points[:, ::-1]), distance_upper_bound=_MATCH_DISTANCE_M)[1]
    return np.asarray(np.append(baseline_states, State.NOT_SEEN)[nearest])


def _compare_states(baseline_states: Array, states: Array) -> tuple[Array, Array]:
    return (baseline_states == State.DRY) & (states == State.FLOODED), (baseline_states == State.FLOODED) & (
        states == State.DRY
    )


def _label_changes(newly_flooded: Array, dry_again: Array) -> Array:
    return np.asarray(np.take(np.array([None, NEWLY_FLOODED, DRY_AGAIN], object), newly_flooded + 2 * dry_again))

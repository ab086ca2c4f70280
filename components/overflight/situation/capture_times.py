"""The capture time of the imagery that decides each point of a situation."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Self

import numpy as np
import shapely

from overflight.core.arrays import Array
from overflight.core.times import to_timestamp
from overflight.ops.lines import get_representative_points
from overflight.situation.tables import Table

_MAX_DISTANCE_DEGREES = 0.0001
"""About 10 m. The regions are traced on a coarse grid, so a feature at their edge may lie just outside."""
_OVERLAP_DEGREES = 0.00002
_LINE_FRACTIONS = np.linspace(0.1, 0.9, 5)


@dataclass(frozen=True)
class CaptureTimes:
    """Regions of the imagery that do not overlap, each with its capture time. The oldest is first."""

    regions: Array = field(default_factory=lambda: np.zeros(0, object))
    """Polygons in WGS84."""
    times: tuple[datetime | None, ...] = ()
    """The time of each region, or None if it is unknown."""

    @classmethod
    def from_regions(cls, regions: Sequence[tuple[shapely.Geometry, datetime | None]]) -> Self:
        """Merge those of `regions`, each a polygon and a time, that have the same time. The oldest comes first."""
        polygons_by_time: dict[datetime | None, list[shapely.Geometry]] = {}
        for polygon, time in sorted(
            regions, key=lambda region: to_timestamp(region[1], region[0].bounds[0]) if region[1] else -np.inf
        ):
            polygons_by_time.setdefault(time, []).append(polygon)
        return cls(np.array([*map(shapely.union_all, polygons_by_time.values())], object), tuple(polygons_by_time))

    def _find_region_indices(self, shapes: Array) -> Array:
        """Return the index of the region at each of `shapes`, or -1. A line has that of its oldest part."""
        region_indices = self._locate_points(get_representative_points(shapes))
        if len(self.regions) > 1 and (is_line := shapely.get_type_id(shapes) == shapely.GeometryType.LINESTRING).any():
            points = shapely.line_interpolate_point(shapes[is_line, None], _LINE_FRACTIONS, normalized=True)
            line_indices = np.ma.masked_less(self._locate_points(points.ravel()), 0).reshape(points.shape)
            region_indices[is_line] = line_indices.min(axis=1).filled(-1)
        return region_indices

    def _locate_points(self, points: Array) -> Array:
        region_indices = np.full(len(points), -1)
        for region_index, region in enumerate(self.regions):
            shapely.prepare(region)
            region_indices[shapely.dwithin(region, points, _MAX_DISTANCE_DEGREES) & (region_indices < 0)] = region_index
            region_indices[shapely.intersects(region, points)] = region_index
        return region_indices

    def get_labels(self, shapes: Array) -> Array:
        """Return the `seen_at` of each of `shapes` (WGS84): ISO 8601 text, or None if unknown or outside."""
        labels = [time and time.isoformat(timespec="seconds") for time in self.times]
        return np.asarray(np.array([*labels, None], object)[self._find_region_indices(shapes)])

    def get_timestamps(self, shapes: Array) -> Array:
        """Return the capture time at each of `shapes` (WGS84) in seconds since the Unix epoch, or NaN."""
        timestamps = [
            to_timestamp(time, shapely.bounds(region)[0]) if time else np.nan
            for region, time in zip(self.regions, self.times, strict=True)
        ]
        return np.asarray(np.array([*timestamps, np.nan])[self._find_region_indices(shapes)])

    def split_polygons(self, table: Table) -> Table:
        """Return the polygons of `table` split by capture time, with the columns `area_m2` and `seen_at`."""
        if len(self.regions) < 2:
            return Table(table.shapes, table.columns | {"seen_at": self.get_labels(table.shapes)})
        parts, remainders = [], table.shapes
        for region, time in zip(self.regions, self.times, strict=True):
            padded_region = region.buffer(_OVERLAP_DEGREES, join_style="mitre")
            shapes = shapely.buffer(shapely.intersection(remainders, padded_region), 0)
            remainders = shapely.difference(remainders, padded_region)
            areas_m2 = (table["area_m2"] * shapely.area(shapes) / shapely.area(table.shapes)).round(2)
            label = np.array(time and time.isoformat(timespec="seconds"), object)
            parts.append(Table.from_columns(shapes, area_m2=areas_m2, seen_at=label).select_rows(areas_m2 > 0))
        return Table.from_tables(parts)

"""The user's buildings, roads and shelters."""

import re
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np
import shapely

from overflight.core.arrays import Array
from overflight.core.errors import InputError, prefix_input_errors
from overflight.core.files import hash_values
from overflight.data.feature_names import format_feature_name
from overflight.data.layer_report import LayerReport
from overflight.data.layer_selection import (
    LINES,
    POINTS,
    POLYGONS,
    LayerRequest,
    create_unknown_field_error,
    select_features,
)
from overflight.data.vector_features import Features
from overflight.situation.road_layer import find_motorways, split_roads

_PEOPLE_PATTERN = re.compile(r"\d{1,9}([.,]\d*)?")
_AMBIGUOUS_NUMBER_PATTERN = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")
"""Its separator may mark decimals or thousands."""
_THOUSANDS_SPACE_PATTERN = re.compile(r"(?<=\d)\s(?=\d{3}\b)")


@dataclass(frozen=True)
class UserLayer(Features):
    """The features that `map` takes from the file of one option. Buildings and roads have one part a row."""

    report: LayerReport
    bridges: Array = field(default_factory=lambda: np.zeros(0, bool))
    """For roads: a bool mask of the bridges."""
    tunnels: Array = field(default_factory=lambda: np.zeros(0, bool))
    """For roads: a bool mask of the tunnels."""
    levels: Array = field(default_factory=lambda: np.zeros(0, int))
    """For roads: the vertical order. Where the layer gives none, it is 1 for a bridge, -1 for a tunnel, or else 0."""
    motorways: Array = field(default_factory=lambda: np.zeros(0, bool))
    """For roads: a bool mask of the motorways and their ramps."""
    people: Array | None = None
    """For buildings with `--people`: the number of people, or NaN where it is unknown."""

    @classmethod
    def read_buildings(
        cls,
        path: Path,
        layer_name: str | None = None,
        attribute_filter: str | None = None,
        people_field: str | None = None,
    ) -> "UserLayer":
        """Read footprints and address points from `path`. A point inside a footprint gets that footprint's shape."""
        with prefix_input_errors(f"--buildings {path}"):
            request = LayerRequest("--buildings", path, layer_name, attribute_filter)
            features, report = select_features(request, "buildings", (POINTS, POLYGONS))
            people = _parse_people(features, people_field, report) if people_field else None
        parts, row_indices = features.split_parts()
        if len(row_indices) > report.taken:
            report.warnings.append(f"Each part of a multipart feature is a building, which gives {len(row_indices):,}.")
        shapes = parts.shapes.copy()
        is_point = shapely.get_dimensions(shapes) == POINTS
        point_indices, footprint_indices = shapely.STRtree(shapes[~is_point]).query(shapes[is_point], "intersects")
        shapes[np.flatnonzero(is_point)[point_indices]] = shapes[~is_point][footprint_indices]
        if people is not None:
            people = _divide_among_parts(people, parts.shapes, row_indices)
        return cls(shapes, parts.fields, report, people=people)

    @classmethod
    def read_roads(cls, path: Path, layer_name: str | None = None, attribute_filter: str | None = None) -> "UserLayer":
        """Read the drivable roads from `path`, as LineStrings that do not repeat each other."""
        with prefix_input_errors(f"--roads {path}"):
            request = LayerRequest("--roads", path, layer_name, attribute_filter)
            features, report = select_features(request, "roads", (LINES,))
            parts = split_roads(features, report)
            if not len(parts.shapes):
                raise InputError("the file contains no roads that are open to vehicles. Check its attributes in a GIS.")
        lines = features.select_rows(parts.row_indices)
        return cls(
            parts.shapes, lines.fields, report, parts.bridges, parts.tunnels, parts.levels, find_motorways(lines)
        )

    @classmethod
    def read_shelters(cls, path: Path) -> "UserLayer":
        """Read shapes of any geometry type from `path`."""
        with prefix_input_errors(f"--safe-places {path}"):
            request = LayerRequest("--safe-places", path)
            features, report = select_features(request, "safe places", (POINTS, LINES, POLYGONS))
        return cls(features.shapes, features.fields, report)

    @cached_property
    def tree(self) -> shapely.STRtree:
        return shapely.STRtree(self.shapes)

    @cached_property
    def hash(self) -> str:
        columns = {name: str(column.tolist()) for name, column in self.fields.items()}
        people = None if self.people is None else self.people.tolist()
        return hash_values(shapely.to_wkb(self.shapes, hex=True).tolist(), columns, people, self.report.to_dict())


def _parse_people(features: Features, field_name: str, report: LayerReport) -> Array:
    """Return the field `field_name` of `features` as numbers. Other values become NaN, and are named in `report`."""
    if not features.has_field(field_name):
        raise InputError(f"--people: {create_unknown_field_error(field_name, [features])}")
    texts = features.get_texts(field_name)
    numbers = [_THOUSANDS_SPACE_PATTERN.sub("", text) for text in texts]
    people = np.array(
        [float(text.replace(",", ".")) if _PEOPLE_PATTERN.fullmatch(text) else np.nan for text in numbers]
    )
    is_ambiguous = np.array([bool(_AMBIGUOUS_NUMBER_PATTERN.fullmatch(text)) for text in numbers])
    if not features.is_numeric(field_name):
        people[is_ambiguous] = np.nan
    invalid_indices = np.flatnonzero(np.isnan(people))
    examples = [
        f"{format_feature_name(features.get_attributes(index)) or f'feature {index + 1}'} has '{texts[index][:30]}'"
        for index in sorted(invalid_indices.tolist(), key=lambda index: not texts[index])[:10]
    ]
    description = "; ".join(examples) + (
        f"; and {more:,} more" if (more := len(invalid_indices) - len(examples)) else ""
    )
    if len(invalid_indices) == len(people):
        raise InputError(f"--people: the field '{field_name}' holds no numbers ({description}). Name another field.")
    if examples:
        report.warnings.append(
            f"Values of {field_name} that are not a number of people, and are not added up: "
            f"{len(invalid_indices):,} ({description})."
        )
    return people


def _divide_among_parts(people: Array, parts: Array, row_indices: Array) -> Array:
    """Divide each row's `people` among its `parts` in proportion to area. Whole numbers stay whole, and sums exact."""
    part_people = people[row_indices]
    starts = np.searchsorted(row_indices, np.arange(len(people) + 1))
    for row_index in np.flatnonzero(np.diff(starts) > 1):
        rows = slice(starts[row_index], starts[row_index + 1])
        weights = np.cumsum(shapely.area(parts[rows]).clip(np.finfo(float).eps ** 2))
        cumulative_people = np.minimum(np.rint(people[row_index] * weights[:-1] / weights[-1]), people[row_index])
        part_people[rows] = np.diff(cumulative_people, prepend=0, append=people[row_index])
    return np.asarray(part_people)

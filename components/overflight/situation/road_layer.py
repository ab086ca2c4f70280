"""Conversion of a road layer to distinct lines, each with a constant bridge flag, tunnel flag and level."""

import json
import re
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import shapely
from shapely.ops import substring

from overflight.core.arrays import Array
from overflight.core.errors import InputError, format_truncated_list
from overflight.data.layer_report import LayerReport
from overflight.data.vector_features import Features

_TRUE = "yes|y|true|t|-?1|x|ja|j|wahr|oui|vrai|s[ií]|sim"
_FALSE = "|no|n|false|f|0|none|nan|null|n/a|-+|nein|falsch|non|faux|nee|não|culvert|low_water_crossing"
_TRUE_PATTERNS = {
    "bridge": f"{_TRUE}|bridge|viaduct|aqueduct|boardwalk|cantilever|covered|movable|trestle|suspension|swing|pontoon",
    "tunnel": f"{_TRUE}|tunnel|building_passage|avalanche_protector|covered|passage|underpass|flooded",
}
_SURFACE_TUNNELS = "building_passage|avalanche_protector|covered|passage"
_MOTORWAY_PATTERN = "motorway(_link)?|s1100|s1630|ramp|interstate|freeway"
_CLASS_FIELDS = ("highway", "class", "fclass", "type", "mtfcc", "roadclass")
_LEVEL_PATTERN = re.compile(r"[-+]?[0-5]")
_OVERTURE_FIELDS = ("road_flags", "level_rules", "access_restrictions")
_UNUSABLE_FLAGS = ("is_under_construction", "is_abandoned", "is_indoor")
_MOTOR_MODES = frozenset({"vehicle", "motor_vehicle", "car"})
_VERTEX_TOLERANCE_DEGREES = 1e-7
_DUPLICATE_DISTANCE_DEGREES = 9e-6
"""At most 1 m."""
_MIN_DUPLICATE_LENGTH_DEGREES = 5 * _DUPLICATE_DISTANCE_DEGREES


class RoadParts(NamedTuple):
    """LineStrings, each with its row in the layer and its vertical position."""

    shapes: Array
    row_indices: Array
    bridges: Array
    tunnels: Array
    levels: Array


def split_roads(features: Features, report: LayerReport) -> RoadParts:
    """Split the road `features` into distinct LineStrings, and add what that omits to `report`."""
    lines, row_indices = features.split_parts()
    bridges, tunnels = (_parse_flags(lines, name, report) for name in _TRUE_PATTERNS)
    levels = np.array([int(text) if _LEVEL_PATTERN.fullmatch(text) else 0 for text in lines.get_texts("layer")], int)
    parts = RoadParts(lines.shapes, row_indices, bridges, tunnels, levels)
    if any(map(lines.has_field, _OVERTURE_FIELDS)):
        try:
            parts = _apply_overture_rules(parts, lines, report)
        except (AttributeError, TypeError, ValueError) as error:
            raise InputError(
                f"one of {', '.join(_OVERTURE_FIELDS)} does not follow Overture's schema ({error}). "
                "Download the layer again as GeoJSON or GeoParquet."
            ) from error
    is_underground = parts.tunnels & ~features.match_values("tunnel", _SURFACE_TUNNELS)[parts.row_indices]
    parts = parts._replace(levels=np.where(parts.levels != 0, parts.levels, parts.bridges.astype(int) - is_underground))
    row_count = len(np.unique(parts.row_indices))
    parts = _remove_near_duplicates(_remove_duplicate_segments(parts))
    report.taken = len(np.unique(parts.row_indices))
    report.omitted["duplicate"] += row_count - report.taken
    return parts


def find_motorways(features: Features) -> Array:
    """Return a bool mask of the road `features` that are motorways or their ramps."""
    return np.asarray(np.any([features.match_values(name, _MOTORWAY_PATTERN) for name in _CLASS_FIELDS], axis=0))


def _parse_flags(lines: Features, name: str, report: LayerReport) -> Array:
    """Return a bool mask of the `lines` whose field `name` is true. Values that are not recognised are reported."""
    flags = lines.match_values(name, _TRUE_PATTERNS[name])
    if lines.has_field(name) and (is_unknown := ~flags & ~lines.match_values(name, _FALSE)).any():
        values = format_truncated_list(sorted(set(lines.get_texts(name)[is_unknown])), 5)
        report.warnings.append(f"These values of {name} are read as no: {values}. Write yes for a {name}.")
    return flags


def _parse_rules(text: str) -> list[dict[str, Any]]:
    """Parse a list of Overture rules. Where an export mangled its JSON, the flags in it apply to the whole line."""
    try:
        return [rule for rule in json.loads(text or "[]") if isinstance(rule, dict)]
    except (ValueError, TypeError):
        return [{"values": re.findall(r"is_\w+", text)}]


def _is_closed_to_vehicles(restrictions: list[dict[str, Any]]) -> bool:
    """Return True if the last of Overture's `restrictions` that concerns motor vehicles denies them at all times."""
    is_closed = False
    for rule in restrictions:
        scope = {key: value for key, value in (rule.get("when") or {}).items() if value}
        modes = set(scope.pop("mode", _MOTOR_MODES))
        if rule.get("access_type") == "denied":
            is_closed |= bool(modes & _MOTOR_MODES) and not scope
        elif rule.get("access_type") and modes & {*_MOTOR_MODES, "emergency"}:
            is_closed = False
    return is_closed


def _apply_overture_rules(parts: RoadParts, lines: Features, report: LayerReport) -> RoadParts:
    """Cut `parts` where the Overture rules of `lines` start or end, and drop the pieces that are not drivable."""
    pieces = []
    omission_reasons = {}
    rule_texts = zip(*map(lines.get_texts, _OVERTURE_FIELDS), strict=True)
    for (line, row_index, is_bridge, is_tunnel, level), texts in zip(zip(*parts, strict=True), rule_texts, strict=True):
        rules: list[Any] = [(*(rule.get("between") or (0, 1)), rule) for text in texts for rule in _parse_rules(text)]
        for start, end in pairwise(sorted({0, 1, *(fraction for rule in rules for fraction in rule[:2])})):
            active_rules = [rule for rule_start, rule_end, rule in rules if rule_start <= start and end <= rule_end]
            flags = {flag for rule in active_rules for flag in rule.get("values") or ()}
            reason = next((flag for flag in _UNUSABLE_FLAGS if flag in flags), None)
            if reason or _is_closed_to_vehicles(active_rules):
                omission_reasons[row_index] = reason or "access denied"
                continue
            piece_level = next((rule["value"] for rule in active_rules if rule.get("value")), level)
            shape = line if (start, end) == (0, 1) else _cut_line(line, start, end)
            pieces.append(
                (shape, row_index, is_bridge or "is_bridge" in flags, is_tunnel or "is_tunnel" in flags, piece_level)
            )
    taken_rows = {piece[1] for piece in pieces}
    report.omitted.update(reason for row_index, reason in omission_reasons.items() if row_index not in taken_rows)
    if shortened_count := len(omission_reasons.keys() & taken_rows):
        report.warnings.append(f"Roads of which a closed or unbuilt part is omitted: {shortened_count:,}.")
    return RoadParts(
        *(np.array([piece[index] for piece in pieces], column.dtype) for index, column in enumerate(parts))
    )


def _cut_line(line: shapely.LineString, start: float, end: float) -> shapely.LineString:
    """Return the part of the WGS84 `line` between the fractions `start` and `end` of its length on the ground."""
    scale = np.cos(np.radians(line.coords[0][1])), 1
    part = substring(shapely.transform(line, lambda points: points * scale), start, end, normalized=True)
    return shapely.transform(part, lambda points: points / scale)


def _remove_duplicate_segments(parts: RoadParts) -> RoadParts:
    """Remove each segment whose two vertices and level equal those of an earlier one, in either direction."""
    shapes = shapely.remove_repeated_points(parts.shapes)
    points, line_indices = shapely.get_coordinates(shapes, return_index=True)
    starts = np.flatnonzero(np.diff(line_indices) == 0)
    if not len(starts):
        return parts
    vertex_ids = np.unique(np.rint(points / _VERTEX_TOLERANCE_DEGREES) @ (1, 1j), return_inverse=True)[1]
    endpoint_ids = np.sort(np.column_stack([vertex_ids[starts], vertex_ids[starts + 1]]))
    keys = endpoint_ids @ (len(points), 1) + 1j * parts.levels[line_indices[starts]]
    is_first = np.zeros(len(starts), bool)
    is_first[np.unique(keys, return_index=True)[1]] = True
    starts = starts[is_first]
    # Consecutive remaining segments form one line, which ends at the vertex after its last start.
    is_last = np.append(np.diff(starts) != 1, True)
    run_indices = np.cumsum(is_last) - is_last
    vertex_indices = np.append(starts, starts[is_last] + 1)
    order = np.argsort(vertex_indices)
    lines = shapely.linestrings(
        points[vertex_indices[order]], indices=np.append(run_indices, run_indices[is_last])[order]
    )
    source_indices = line_indices[starts[is_last]]
    return RoadParts(lines, *(column[source_indices] for column in parts[1:]))


def _remove_near_duplicates(parts: RoadParts) -> RoadParts:
    """Remove each line that lies wholly within `_DUPLICATE_DISTANCE_DEGREES` of a longer one on the same level."""
    lengths = shapely.length(parts.shapes)
    ranks = np.argsort(np.argsort(-lengths, kind="stable"))
    midpoints = shapely.line_interpolate_point(parts.shapes, 0.5, normalized=True)
    pairs = shapely.STRtree(parts.shapes).query(midpoints, "dwithin", _DUPLICATE_DISTANCE_DEGREES)
    shorter, longer = pairs
    shorter, longer = pairs[
        :,
        (ranks[longer] < ranks[shorter])
        & (parts.levels[longer] == parts.levels[shorter])
        & (lengths[shorter] > _MIN_DUPLICATE_LENGTH_DEGREES),
    ]
    is_covered = shapely.covers(
        shapely.buffer(parts.shapes[longer], _DUPLICATE_DISTANCE_DEGREES), parts.shapes[shorter]
    )
    return RoadParts(*(np.delete(column, shorter[is_covered]) for column in parts))

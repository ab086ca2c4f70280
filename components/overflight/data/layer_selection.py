"""Selection of the features of one kind from a vector file, with a report of what was taken and omitted."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import shapely

from overflight.core.arrays import Array
from overflight.core.errors import InputError, format_truncated_list
from overflight.data.layer_report import LayerReport
from overflight.data.layer_schemas import FeatureKind, FilterCondition, LayerSchema, load_feature_kind
from overflight.data.tables import normalise_field_name
from overflight.data.vector_features import Features
from overflight.data.vectors import Layer, read_layers

MAX_FEATURES = 1_000_000
POINTS, LINES, POLYGONS = range(3)
NO_POSITION = "no valid position"
_DIMENSION_NAMES = ("points", "lines", "polygons")
_RESULT_LAYERS = frozenset({"water", "coverage"})
"""The layers by which a result of `map` is recognised."""


@dataclass(frozen=True)
class LayerRequest:
    """The values of one layer option of `map`, and of its `-layer` and `-filter` options."""

    option: str
    path: Path
    layer_name: str | None = None
    """One layer name, or several separated by commas."""
    attribute_filter: str | None = None


class _Candidate(NamedTuple):
    layer: Layer
    features: Features
    schema: LayerSchema
    reasons: Array
    """The reason to omit each feature, or ""."""

    @property
    def accepted(self) -> Features:
        return self.features.select_rows(self.reasons == "")


def select_features(request: LayerRequest, kind: str, dimensions: Collection[int]) -> tuple[Features, LayerReport]:
    """Read the features of `kind` that have one of the geometry `dimensions` and meet `request`.

    Raises:
        InputError: The layer is ambiguous, or the features are all omitted. Only water may be absent from a file,
            if the file is empty or its schema shows that.
    """
    feature_kind = load_feature_kind(kind)
    conditions = FilterCondition.parse_filter(request.attribute_filter or "")
    layers = _read_requested_layers(request)
    if _RESULT_LAYERS | {kind} <= {layer.name for layer in layers}:
        layers = [layer for layer in layers if layer.name == kind]
    candidates = [_classify_features(layer, feature_kind, dimensions, conditions) for layer in layers]
    for condition in conditions:
        if not any(candidate.features.has_field(condition.field_name) for candidate in candidates):
            raise create_unknown_field_error(condition.field_name, [candidate.features for candidate in candidates])
    usable = [candidate for candidate in candidates if (candidate.reasons == "").any()]
    if usable and len(layers) > 1 and not request.layer_name:
        usable = _choose_layers(usable, feature_kind, kind, request.option)
    reported_ids = {id(candidate) for candidate in usable or candidates}
    report = LayerReport(request.option, request.path.name, [candidate.layer.name for candidate in usable])
    for candidate in candidates:
        layer = candidate.layer
        if id(candidate) not in reported_ids:
            report.omitted[f"layer {layer.name}"] += len(layer.geometries) + len(layer.omitted)
            continue
        report.schema = report.schema or candidate.schema.name
        report.omitted.update(filter(None, candidate.reasons))
        if layer.omitted:
            report.omitted[NO_POSITION] += len(layer.omitted)
            report.examples.setdefault(NO_POSITION, []).extend(layer.omitted)
    features = Features.from_parts([candidate.accepted for candidate in usable])
    report.taken = len(features.shapes)
    if not usable:
        _check_absence(report, kind, dimensions, has_filter=bool(conditions))
    return features, report


def create_unknown_field_error(name: str, layers: Sequence[Features]) -> InputError:
    """Return the error for the field `name`, which none of `layers` has."""
    names = list(dict.fromkeys(field_name for layer in layers for field_name in layer.fields))
    return InputError(f"there is no field '{name}'. The fields are: {format_truncated_list(names, 40) or 'none'}.")


def _read_requested_layers(request: LayerRequest) -> list[Layer]:
    if not request.layer_name:
        return read_layers(request.path, MAX_FEATURES)
    whole_name = request.layer_name.strip().casefold()
    requested_names = {name.strip() for name in whole_name.split(",")} - {""}
    available_names = []

    def is_selected(name: str) -> bool:
        available_names.append(name)
        return name.casefold() in (whole_name, *requested_names)

    layers = read_layers(request.path, MAX_FEATURES, is_selected)
    found_names = {layer.name.casefold() for layer in layers}
    if whole_name not in found_names and (missing_names := requested_names - found_names):
        raise InputError(
            f"there is no layer '{min(missing_names)}'. The layers are: {format_truncated_list(available_names, 40)}."
        )
    return layers


def _classify_features(
    layer: Layer, kind: FeatureKind, dimensions: Collection[int], conditions: Sequence[FilterCondition]
) -> _Candidate:
    features = Features.from_layer(layer)
    schema = kind.detect_schema(features)
    overridden_fields = {
        normalise_field_name(condition.field_name) for condition in conditions if not condition.is_negated
    }
    reasons = schema.find_omissions(features, overridden_fields)
    for condition in conditions:
        reasons[~condition.match_features(features) & (reasons == "")] = f"filter on {condition.field_name}"
    feature_dimensions = shapely.get_dimensions(features.shapes)
    for dimension, name in enumerate(_DIMENSION_NAMES):
        if dimension not in dimensions:
            reasons[feature_dimensions == dimension] = name
    return _Candidate(layer, features, schema, reasons)


def _choose_layers(candidates: list[_Candidate], feature_kind: FeatureKind, kind: str, option: str) -> list[_Candidate]:
    """Choose by schema, name and geometry type among `candidates`, the usable layers of a file with several."""

    def has_name(candidate: _Candidate, pattern: str) -> bool:
        return bool(re.search(pattern, candidate.layer.name, re.IGNORECASE))

    if all(candidate.schema.include for candidate in candidates):
        return candidates
    plausible = [candidate for candidate in candidates if not has_name(candidate, feature_kind.other_layer_names)]
    named = [candidate for candidate in plausible if has_name(candidate, feature_kind.layer_names)]
    if plausible and all(candidate.layer.is_kml_folder for candidate in plausible):
        return (named or plausible) if kind == "water" else plausible
    if named and kind == "water":
        return named
    # Polygons that are wrongly taken for water would hide a flood, so water is never chosen by elimination.
    chosen = [] if kind == "water" else named or plausible
    if kind == "buildings":
        chosen = [
            candidate for candidate in chosen if (shapely.get_dimensions(candidate.accepted.shapes) == POLYGONS).any()
        ] or chosen
    if len(chosen) == 1:
        return chosen
    names = format_truncated_list([candidate.layer.name for candidate in candidates], 40)
    remedy = "Export one to a separate file" if kind == "safe places" else f"Name one or several with {option}-layer"
    raise InputError(f"it is unclear which layer holds the {kind}: {names}. {remedy}.")


def _check_absence(report: LayerReport, kind: str, dimensions: Collection[int], *, has_filter: bool) -> None:
    """Raise `InputError` for a `report` that took nothing, or add a warning if the file shows that it has no water."""
    if kind == "water" and not has_filter and (report.schema or not report.omitted.total()):
        report.warnings.append("The file has no water polygons, so all water counts as flood water.")
        return
    details = f" (omitted are {report.format_omitted_counts()})" if report.omitted.total() else ""
    if report.omitted.keys() - {*_DIMENSION_NAMES, NO_POSITION}:
        raise InputError(f"the file contains no {kind}{details}. Choose the features with {report.option}-filter.")
    expected_types = " or ".join(_DIMENSION_NAMES[dimension] for dimension in sorted(dimensions, reverse=True))
    remedy = "Buffer its lines to the width of the water" if kind == "water" else "Check its layers in a GIS"
    raise InputError(f"the file contains no {expected_types}{details}. {remedy}.")

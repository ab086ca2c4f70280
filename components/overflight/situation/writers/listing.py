"""The features of a situation as rows sorted by urgency, and the CSV file of buildings."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import shapely
from shapely.affinity import translate

from overflight.analysis.states import State
from overflight.core.arrays import Array
from overflight.data.feature_names import format_attribute, format_feature_name
from overflight.data.tables import write_csv
from overflight.ops.lines import get_representative_points
from overflight.situation.access import Access
from overflight.situation.route_graph import SAFE_PLACES
from overflight.situation.site import BUILDINGS, REJECTED, ROADS, SURVEY
from overflight.situation.situation import Situation
from overflight.situation.writers.geopackage import get_output_fields, get_user_attributes

_MAX_DISTANCE_DEGREES = 0.003


@dataclass(frozen=True)
class Feature:
    """One building, road segment or safe place."""

    shape: shapely.Geometry
    fields: dict[str, Any]
    """The GeoPackage attributes, plus `latitude` and `longitude`."""
    user_fields: dict[str, Any]
    """The subset of `fields` that comes from the user's layer."""
    route_is_open: bool = False

    @cached_property
    def name(self) -> str:
        return format_feature_name(self.user_fields)

    @property
    def result_fields(self) -> dict[str, Any]:
        """The subset of `fields` that Overflight computed."""
        return {name: value for name, value in self.fields.items() if name not in self.user_fields}

    def select_user_fields(self, show_fields: Collection[str]) -> dict[str, str]:
        """Return the non-empty `user_fields` that `show_fields` names, as text. Case is ignored."""
        names = {prefix + name.casefold() for name in show_fields for prefix in ("", "user_")}
        texts = {name: format_attribute(value) for name, value in self.user_fields.items() if name.casefold() in names}
        return {name: text for name, text in texts.items() if text}


def wrap_longitude(longitude: Any) -> Any:
    """Return `longitude`, a number or an array in degrees, in the range from -180 to 180."""
    return (longitude + 180) % 360 - 180


def list_features(situation: Situation, layer_name: str) -> list[Feature]:
    """List the features of `layer_name`. Roads are in rank order.

    Flooded and cut-off buildings come first and, among equals, those with the most people.
    """
    if layer_name not in situation.tables:
        return []
    table = situation.tables[layer_name]
    columns = {name: _convert_to_list(column) for name, column in get_output_fields(situation, layer_name).items()}
    user_columns = list(get_user_attributes(situation, layer_name))
    coordinates = shapely.get_coordinates(get_representative_points(table.shapes)).tolist()
    order = np.arange(len(table))
    is_building_layer = layer_name in (BUILDINGS, REJECTED)
    if is_building_layer:
        people = np.nan_to_num(np.ma.filled(table.columns.get("people", np.zeros(len(table))), 0))
        cut_off = table["access"] == Access.CUT_OFF
        order = np.lexsort((-people, -table["state"], ~cut_off, table["state"] != State.FLOODED))
    features = []
    for index in order.tolist():
        fields = {name: column[index] for name, column in columns.items()}
        longitude, latitude = coordinates[index]
        position = {"latitude": round(latitude, 7), "longitude": round(wrap_longitude(longitude), 7)}
        is_open = is_building_layer and bool(table["route"][index] == Access.OPEN)
        features.append(
            Feature(table.shapes[index], fields | position, {name: fields[name] for name in user_columns}, is_open)
        )
    return features


def _convert_to_list(column: Array) -> list[Any]:
    """Return the values of `column` as Python objects, with None for masked values and NaN."""
    return [None if value != value else value for value in column.tolist()]


@dataclass(frozen=True)
class VisibleFeatures:
    """The features that the page and the KMZ show: those in or near the surveyed area, and the safe places."""

    buildings: list[Feature]
    """Including those that a review rejected."""
    roads: list[Feature]
    safe_places: list[Feature]

    @classmethod
    def from_situation(cls, situation: Situation, buildings: list[Feature]) -> Self:
        """Select from `buildings` and the other features of `situation`. A user's layer may cover a county."""
        envelopes = shapely.envelope(situation.tables[SURVEY].shapes)
        survey_tree = shapely.STRtree(
            [translate(envelope, offset) for envelope in envelopes for offset in (-360, 0, 360)]
        )

        def select_nearby(features: list[Feature]) -> list[Feature]:
            shapes = np.array([feature.shape for feature in features], object)
            return [
                features[index] for index in np.unique(survey_tree.query(shapes, "dwithin", _MAX_DISTANCE_DEGREES)[0])
            ]

        return cls(
            select_nearby(buildings + list_features(situation, REJECTED)),
            select_nearby(list_features(situation, ROADS)),
            list_features(situation, SAFE_PLACES),
        )


def write_buildings_csv(path: Path, situation: Situation, buildings: list[Feature]) -> None:
    """Write a row for each of `buildings` to `path`, starting with its ID, latitude and longitude."""
    columns = dict.fromkeys(("id", "latitude", "longitude", *get_output_fields(situation, BUILDINGS)))
    write_csv(path, list(columns), (building.fields for building in buildings))

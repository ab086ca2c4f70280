"""Writing a situation's layers as a GeoPackage that opens styled in QGIS."""

from pathlib import Path

import numpy as np
import shapely

from overflight.analysis.states import LabelledEnum, State
from overflight.core.arrays import Array
from overflight.data.crs import WGS84
from overflight.data.jinja import render_template
from overflight.data.vectors import LayerWriter
from overflight.situation.access import Access
from overflight.situation.colours import STATE_COLOURS, WATER_COLOURS
from overflight.situation.site import BUILDINGS, REJECTED, ROADS, SURVEY, WATER
from overflight.situation.situation import Situation
from overflight.situation.tables import NO_SOURCE

COVERAGE, PINS = "coverage", "pins"
_PIN_DTYPES = {"image": object, "heading": float, "flooded": bool, "unsure": bool, "seen_at": object}
_FLOOD_COLUMNS = {
    *("state", "access", "confidence", "review", "change"),
    *("homes_cut_off", "homes_unknown", "rank", "permanent", "unsure"),
}
_USER_LAYER_TABLES = (BUILDINGS, REJECTED, ROADS)
_RESERVED_COLUMNS = {"fid", "geom", "latitude", "longitude"}


def _to_labels(values: Array, enum_type: type[LabelledEnum]) -> Array:
    """Convert the integer `values` to the labels of `enum_type`."""
    return np.array([member.label for member in enum_type], object)[values]


def get_output_fields(situation: Situation, layer_name: str) -> dict[str, Array]:
    """Return the output attributes of the layer `layer_name` of `situation`, including the user's attributes.

    The column `route` and columns whose name starts with an underscore are internal, and are omitted.
    """
    table = situation.tables[layer_name]
    fields = {name: column for name, column in table.columns.items() if name != "route" and not name.startswith("_")}
    for column, enum_type in (("state", State), ("access", Access)):
        if column in fields:
            fields[column] = _to_labels(fields[column], enum_type)
    if not situation.has_flood_states:
        fields = {column: values for column, values in fields.items() if column not in _FLOOD_COLUMNS}
    if layer_name in _USER_LAYER_TABLES:
        fields["source"] = np.where(table["source"] == NO_SOURCE, "imagery", "layer").astype(object)
        fields |= get_user_attributes(situation, layer_name)
    return fields


def get_user_attributes(situation: Situation, layer_name: str) -> dict[str, Array]:
    """Return the user's attributes for each row of `layer_name`. A conflicting name gets the prefix `user_`."""
    if layer_name not in _USER_LAYER_TABLES:
        return {}
    table = situation.tables[layer_name]
    layer = situation.reference_layers.roads if layer_name == ROADS else situation.reference_layers.buildings
    used_names = {*table.columns, *_RESERVED_COLUMNS}
    sources = table["source"]
    fields: dict[str, Array] = {}
    for name, column in layer.fields.items() if layer else ():
        while name.lower() in used_names:
            name = f"user_{name}"
        used_names.add(name.lower())
        fields[name] = np.ma.masked_where(sources == NO_SOURCE, column[sources])
    return fields


def write_geopackage(path: Path, situation: Situation) -> LayerWriter:
    """Write the layers of `situation` to `path` in WGS84, with the table of default styles for QGIS."""
    writer = LayerWriter(path, WGS84)
    for name, table in situation.tables.items():
        is_polygonal = (shapely.get_dimensions(table.shapes) == 2).all()
        geometry_type = "LineString" if name == ROADS else "MultiPolygon" if is_polygonal else "Unknown"
        writer.append_features(name, geometry_type, table.shapes, get_output_fields(situation, name))
    coverage = situation.survey.footprints
    writer.append_features(COVERAGE, "Polygon", list(coverage.values()), {"image": list(coverage)})
    if pins := situation.survey.pins:
        pin_fields = {name: np.array([pin[name] for pin in pins], dtype) for name, dtype in _PIN_DTYPES.items()}
        points = shapely.points([(pin["longitude"], pin["latitude"]) for pin in pins])
        writer.append_features(PINS, "Point", points, pin_fields)
    water_expression = """if("permanent", 'permanent', if("unsure", 'unsure', 'flood'))"""
    categorised_styles = {
        BUILDINGS: ("state", STATE_COLOURS),
        ROADS: ("state", STATE_COLOURS),
        WATER: (water_expression, WATER_COLOURS),
    }
    fill_colours = {WATER: WATER_COLOURS["flood"], REJECTED: None, SURVEY: None, COVERAGE: None}
    names = [*situation.tables, COVERAGE]
    styles = []
    for name in names:
        single_colour_style = f"'{name}'", {name: fill_colours.get(name, STATE_COLOURS["dry"])}
        field, colours = (
            categorised_styles.get(name, single_colour_style) if situation.has_flood_states else single_colour_style
        )
        symbol_type = "line" if name == ROADS else "fill"
        styles.append(
            render_template(
                "overflight.situation", "style.xml", field=field, colours=colours, shape=symbol_type, name=name
            )
        )
    columns = {"f_table_catalog": "", "f_table_schema": "", "f_table_name": names, "f_geometry_column": "geom"}
    columns |= {"styleName": names, "styleQML": styles, "styleSLD": "", "description": "", "owner": "", "ui": ""}
    fields = {
        column: np.broadcast_to(np.array(values, object), len(names)).copy() for column, values in columns.items()
    }
    # QGIS sorts styles by update_time, and finds none if that column is missing.
    fields |= {"useAsDefault": np.ones(len(names), bool), "update_time": np.zeros(len(names), "datetime64[s]")}
    writer.add_table("layer_styles", fields)
    return writer

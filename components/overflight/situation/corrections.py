"""The reviews and manual edits of a situation, and their conversion to a label mask."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import shapely
from rasterio import Affine
from rasterio.features import rasterize

from overflight.core.arrays import IGNORE, Array, Mask
from overflight.core.errors import InputError, prefix_input_errors
from overflight.core.scheme import Kind, Scheme
from overflight.data.crs import reproject_to_wgs84
from overflight.data.feature_names import format_attribute
from overflight.data.situation_files import BUILDINGS_CSV, SITUATION_GPKG
from overflight.data.tables import read_csv
from overflight.data.vectors import Layer, read_layers
from overflight.ops.components import (
    dilate_region,
    fill_from_neighbours,
    label_connected_components,
    remove_small_components,
)
from overflight.ops.masks import create_class_mask
from overflight.ops.skeleton import compute_distance_transform
from overflight.situation.review import DRY, DRY_AREA, FLOODED, MISSED_BUILDING, NO_BUILDING, WATER_AREA, parse_review
from overflight.situation.review_store import ReviewStore
from overflight.situation.tables import Table

_MIN_CHANGE_M2, _MIN_HALF_WIDTH_M = 12, 1.2
"""Smaller differences between the water layer and the mask result from outline simplification, not from edits."""
_ROAD_HALF_WIDTH_M = 2
BUILDING, ROAD, DELETED, DRAWN, WATER_LAYER = "building", "road", "deleted", "drawn", "water layer"
"""The values of the column `kind` of the table that `read_corrections` returns."""


def read_corrections(result_directory: Path, scheme: Scheme) -> Table:
    """Return the WGS84 shapes that determine the labels of `result_directory`, with the columns `kind` and `label`.

    The `label` of an unreviewed building is "". `buildings.csv` serves as the unedited copy of the GeoPackage.
    """
    with prefix_input_errors(result_directory / SITUATION_GPKG):
        layers = {layer.name: layer for layer in read_layers(result_directory / SITUATION_GPKG)}
        if not {"buildings", "roads", "water"} <= layers.keys():
            raise InputError("the layer 'buildings', 'roads' or 'water' is missing. Restore the deleted layer.")
        shapes = {name: reproject_to_wgs84(layer.geometries, layer.crs) for name, layer in layers.items()}
        reviews = {name: [*map(parse_review, _get_texts(layer, "review"))] for name, layer in layers.items()}
    rows = [(shape, WATER_LAYER, "") for shape in shapes["water"]]
    rows += [(shape, ROAD, review) for shape, review in zip(shapes["roads"], reviews["roads"], strict=True) if review]
    rows += [(shape, BUILDING, NO_BUILDING) for shape in shapes.get("not_buildings", ())]
    decisions = ReviewStore(result_directory).read().drop_undone_drawings()
    drawings = list(zip(decisions.outlines, (decision.review for decision in decisions.decisions), strict=True))
    rows += [(shape, DRAWN, review) for shape, review in drawings if review in (WATER_AREA, DRY_AREA)]
    missed_tree = shapely.STRtree([shape.point_on_surface() for shape, review in drawings if review == MISSED_BUILDING])
    original_rows = _read_original_buildings(result_directory / BUILDINGS_CSV)
    ids, states, sources = (_get_texts(layers["buildings"], name) for name in ("id", "state", "source"))
    for shape, review, building_id, state, source in zip(
        shapes["buildings"], reviews["buildings"], ids, states, sources, strict=True
    ):
        is_edited = not building_id or original_rows.get(building_id, (state,))[0] != state
        is_confirmed = is_edited or len(missed_tree.query(shape, "contains"))
        if scheme.flooded_indices:
            label = review or (state.lower() if is_confirmed else "")
        else:  # A land-cover class has no state, so the user's footprint is a complete label.
            label = review or (DRY if is_confirmed or source == "layer" else "")
        rows.append((shape, BUILDING, label))
    rows += [(original_rows[key][1], DELETED, "") for key in sorted(original_rows.keys() - set(ids))]
    outlines, kinds, labels = np.array(rows, object).reshape(-1, 3).T
    return Table(outlines, {"kind": kinds, "label": labels})


def _get_texts(layer: Layer, name: str) -> list[str]:
    return [format_attribute(value) for value in layer.fields.get(name, [None] * len(layer.geometries))]


def _read_original_buildings(path: Path) -> dict[str, tuple[str, shapely.Geometry]]:
    """Return the state and the position of each building in the CSV file `path`, by ID. It may be missing."""
    try:
        columns = read_csv(path, {"id", "latitude"}).columns
        states = columns.get("state", [""] * len(columns["id"]))
        points = shapely.points(columns["longitude"].astype(float), columns["latitude"].astype(float))
    except (FileNotFoundError, KeyError, ValueError):
        return {}
    return {key: (state, point) for key, state, point in zip(columns["id"], states, points, strict=True)}


@dataclass(frozen=True)
class TileLabeller:
    """Labels the reviewed pixels of one tile."""

    predicted_mask: Mask
    corrections: Table
    """The rows of `read_corrections` on this tile, in the CRS of `transform`."""
    transform: Affine
    scheme: Scheme
    pixel_m: float

    def _rasterize_rows(self, kind: str, is_selected: Callable[[Array], Array] = np.ones_like) -> Array:
        """Return a bool mask of the corrections of `kind` whose labels satisfy `is_selected`."""
        selection = (self.corrections["kind"] == kind) & is_selected(self.corrections["label"]).astype(bool)
        if not selection.any():
            return np.zeros(self.predicted_mask.shape, bool)
        pixels = rasterize(self.corrections.shapes[selection], self.predicted_mask.shape, transform=self.transform)
        return np.asarray(pixels > 0)

    def _rasterize_label(self, kind: str, label: str) -> Array:
        return self._rasterize_rows(kind, lambda labels: labels == label)

    def _filter_edits(self, difference: Array) -> Array:
        radius = _MIN_HALF_WIDTH_M / self.pixel_m
        cores = compute_distance_transform(difference) > radius
        return remove_small_components(
            difference & dilate_region(cores, 2 * round(radius) + 3), round(_MIN_CHANGE_M2 / self.pixel_m**2)
        )

    def _find_class_index(self, kind: Kind, *, flooded: bool) -> int:
        """Return the index of the class of `kind` in the state `flooded`, or `IGNORE` if the scheme has none."""
        indices = self.scheme.get_kind_indices(kind)
        return next((index for index in indices if self.scheme.classes[index].flooded == flooded), IGNORE)

    def create_mask(self) -> Mask:
        """Return the class index of each pixel that was reviewed or edited, and `IGNORE` elsewhere."""
        predicted, scheme = self.predicted_mask, self.scheme
        roofs, roads = (create_class_mask(predicted, scheme.get_kind_indices(kind)) for kind in ("building", "road"))
        wet = create_class_mask(predicted, scheme.surface_water_indices)
        footprints = self._rasterize_rows(BUILDING, lambda labels: labels != NO_BUILDING)
        ground = ~roofs & ~footprints & ~create_class_mask(predicted, scheme.canopy_indices)
        water = self._rasterize_rows(WATER_LAYER)
        # A drawing that newer imagery has superseded is not reflected in the water layer.
        now_wet = ground & (
            self._filter_edits(water & ~wet & ground) | water & self._rasterize_label(DRAWN, WATER_AREA)
        )
        now_dry = wet & ~water & ~footprints
        now_dry = self._filter_edits(now_dry) | (now_dry & self._rasterize_label(DRAWN, DRY_AREA))
        roof_labels = label_connected_components(roofs & ~footprints)[1]
        deleted = np.isin(roof_labels, roof_labels[self._rasterize_rows(DELETED)]) & (roof_labels > 0)
        removed = now_dry | deleted | (roofs & ~footprints & self._rasterize_label(BUILDING, NO_BUILDING))
        filled = fill_from_neighbours(predicted, removed, ground & (water | ~wet), scheme, "majority")
        mask = np.where(removed & (filled != predicted), filled, np.uint8(IGNORE))
        mask[now_wet] = self._find_class_index("water", flooded=False)
        road_kernel_px = 2 * round(_ROAD_HALF_WIDTH_M / self.pixel_m) + 1
        for label, corrected in ((DRY, now_dry), (FLOODED, now_wet)):
            reviewed_roads = dilate_region(self._rasterize_label(ROAD, label), road_kernel_px) & ground
            if (road_index := self._find_class_index("road", flooded=label == FLOODED)) != IGNORE:
                mask[reviewed_roads | (corrected & roads)] = road_index
            mask[self._rasterize_label(BUILDING, label)] = self._find_class_index("building", flooded=label == FLOODED)
        return np.where(predicted != IGNORE, mask, np.uint8(IGNORE))

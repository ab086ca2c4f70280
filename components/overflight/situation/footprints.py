"""Conflation of the user's buildings with the predicted buildings. Shapes are in pixels."""

import numpy as np
import shapely

from overflight.core.arrays import Array
from overflight.core.scheme import Scheme
from overflight.situation.alignment import ShiftField
from overflight.vectorization.polygons import regularise_building_outline
from overflight.vectorization.prediction_raster import PredictionRaster

_MAX_ADDRESS_DISTANCE_M = 12
_MAX_EXTRA_ADDRESS_DISTANCE_M = 4
_PLACEHOLDER_SIZE_M = 9
"""The side length of the square that represents an address point with no predicted building nearby."""
_ROOF_OVERHANG_M = 2
_MIN_UNMAPPED_AREA_M2 = 30
_MIN_OVERLAP_FRACTION = 0.1


def merge_buildings(
    reference_shapes: Array, predicted_outlines: Array, prediction: PredictionRaster, scheme: Scheme
) -> tuple[Array, Array]:
    """Return an outline for each of `reference_shapes`, and the parts of `predicted_outlines` that they omit.

    `reference_shapes` are footprints, which are aligned with `prediction`, or address points. The addresses of one
    building get equal outlines.
    """
    pixel_m = prediction.pixel_m
    outlines = reference_shapes.copy()
    is_polygon = shapely.get_dimensions(reference_shapes) == 2
    if is_polygon.any():
        shift_field = ShiftField.fit(reference_shapes[is_polygon], prediction, scheme.get_kind_indices("building"))
        outlines[is_polygon] = shift_field.shift_polygons(reference_shapes[is_polygon])
    footprints = outlines[is_polygon]
    unmapped_outlines = _find_unmapped_outlines(predicted_outlines, footprints, pixel_m)
    candidates = np.append(footprints, unmapped_outlines)
    points = reference_shapes[~is_polygon]
    (point_indices, candidate_indices), distances = shapely.STRtree(candidates).query_nearest(
        points, _MAX_ADDRESS_DISTANCE_M / pixel_m, return_distance=True, all_matches=False
    )
    # A point well beyond a building's nearest one is a neighbour that the model missed, perhaps under water.
    min_distances = np.full(len(candidates), np.inf)
    min_distances[: len(footprints)] = 0
    np.minimum.at(min_distances, candidate_indices, distances)
    is_match = distances <= min_distances[candidate_indices] + _MAX_EXTRA_ADDRESS_DISTANCE_M / pixel_m
    point_outlines = create_squares(points, _PLACEHOLDER_SIZE_M / pixel_m)
    point_outlines[point_indices[is_match]] = candidates[candidate_indices[is_match]]
    outlines[~is_polygon] = point_outlines
    return outlines, unmapped_outlines[np.isinf(min_distances[len(footprints) :])]


def find_first_duplicates(outlines: Array) -> Array:
    """Return, for each of `outlines`, the index of the first one that has the same vertices."""
    first_indices: dict[bytes, int] = {}
    keys = shapely.to_wkb(shapely.normalize(outlines))
    return np.array([first_indices.setdefault(key, index) for index, key in enumerate(keys)], int)


def _find_unmapped_outlines(predicted_outlines: Array, outlines: Array, pixel_m: float) -> Array:
    """Return the parts of `predicted_outlines` that the user's footprints `outlines` do not account for."""
    tree = shapely.STRtree(outlines)
    unmapped_outlines = []
    for outline in predicted_outlines:
        mapped_union = shapely.union_all(outlines[tree.query(outline, "intersects")])
        if shapely.intersection(outline, mapped_union).area < _MIN_OVERLAP_FRACTION * outline.area:
            unmapped_outlines.append(outline)
            continue
        # The model may have merged a mapped house with its unmapped neighbour.
        overhang_px = _ROOF_OVERHANG_M / pixel_m
        remainder = (
            (outline - mapped_union.buffer(overhang_px))
            .buffer(-overhang_px, join_style="mitre")
            .buffer(overhang_px, join_style="mitre")
        )
        parts = [part for part in shapely.get_parts(remainder) if part.area * pixel_m**2 >= _MIN_UNMAPPED_AREA_M2]
        unmapped_outlines += [regularise_building_outline(part, pixel_m) for part in parts]
    return np.array(unmapped_outlines, object)


def create_squares(shapes: Array, size: float) -> Array:
    """Return a square of side length `size` around the centroid of each of `shapes`."""
    return np.asarray(shapely.buffer(shapely.centroid(shapes), size / 2, cap_style="square"))


def create_unobserved_outlines(shapes: Array) -> Array:
    """Return `shapes` (WGS84) with each address point replaced by a square. Footprints are unchanged."""
    return np.where(shapely.get_dimensions(shapes) == 2, shapes, create_squares(shapes, _PLACEHOLDER_SIZE_M / 111_000))

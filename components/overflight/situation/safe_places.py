"""The safe places of one site: which are usable, and how they connect to the roads. Shapes are in pixels."""

import numpy as np
import shapely

from overflight.analysis.states import State
from overflight.core.arrays import Array
from overflight.data.crs import find_intersecting_geometries
from overflight.data.feature_names import format_feature_name
from overflight.ops.lines import create_straight_lines, get_representative_points
from overflight.situation.access import Exit
from overflight.situation.site_review import SiteReview
from overflight.situation.streets import RoadNetwork
from overflight.situation.tables import Table
from overflight.situation.user_layers import UserLayer

_MAX_ROAD_DISTANCE_M = 100


def connect_safe_places(
    layer: UserLayer | None, review: SiteReview, network: RoadNetwork, buildings: Table
) -> tuple[Table, list[str]]:
    """Connect the safe places of `layer` and `review` to `network`, unless they are flooded.

    Args:
        layer: The layer of `--safe-places`.
        review: The site's reviews, which may add safe places and change states.
        network: The site's roads.
        buildings: The site's reviewed buildings. A safe place in a building has that building's state.

    Returns:
        The path from the nearest road to each usable place, with the columns `node`, `state`, `exit`, `name` and
        `shape` (WGS84); and a message for each place on the imagery that is not usable.
    """
    frame, classifier = review.frame, review.states.classifier
    layer_shapes = layer.shapes if layer else np.zeros(0, object)
    tree = shapely.STRtree(np.append(layer_shapes, review.list_safe_places()))
    row_indices, wgs84_shapes = find_intersecting_geometries(tree, frame.surroundings)
    names = np.array(
        [_format_name(layer, row, shape) for row, shape in zip(row_indices, wgs84_shapes, strict=True)], object
    )
    shapes = frame.to_pixels(wgs84_shapes)
    points = get_representative_points(shapes)
    coordinates = shapely.get_coordinates(points)
    probes = create_straight_lines(coordinates, coordinates + 1)
    states = review.review_paths(probes, classifier.classify_paths(probes))
    place_indices, building_indices = shapely.STRtree(buildings.shapes).query(points, "intersects")
    states[place_indices] = buildings["state"][building_indices]
    paths = network.find_paths(shapes, classifier, _MAX_ROAD_DISTANCE_M)
    order = np.argsort(shapely.length(paths.shapes), kind="stable")
    paths = paths.select_rows(order[np.unique(paths["origin"][order], return_index=True)[1]])
    paths = paths.select_rows(states[paths["origin"]] != State.FLOODED)
    origins = paths["origin"]
    is_isolated = shapely.intersects(frame.buffered_footprint, wgs84_shapes) & (states != State.FLOODED)
    is_isolated[origins] = False
    messages = [
        f"The safe place {name} is in flood water, so it is not used." for name in names[states == State.FLOODED]
    ]
    messages += [
        f"The safe place {name} has no road within {_MAX_ROAD_DISTANCE_M} m, so it is not used."
        for name in names[is_isolated]
    ]
    terminals = Table.from_columns(
        shapely.reverse(paths.shapes),
        node=paths["node"],
        state=np.maximum(review.review_paths(paths.shapes, paths["state"]), states[origins]),
        exit=Exit.SURE,
        name=names[origins],
        shape=wgs84_shapes[origins],
    )
    return terminals, messages


def _format_name(layer: UserLayer | None, row: int, shape: shapely.Geometry) -> str:
    """Return the name of `row` of `layer`, or else the position of its WGS84 `shape`. Later rows are not in `layer`."""
    attributes: dict[str, Array] = layer.fields if layer and row < len(layer.shapes) else {}
    name = format_feature_name(
        {key: column[row : row + 1].tolist()[0] for key, column in attributes.items()}, is_public=True
    )
    return name or f"at {shape.centroid.y:.5f}, {shape.centroid.x:.5f}"

"""The roads and water of all sites as lists to act on: complete, ranked, and with stable IDs."""

from collections.abc import Sequence

import numpy as np
import shapely
from shapely.affinity import translate

from overflight.analysis.states import State
from overflight.core.arrays import Array
from overflight.data.crs import compute_spherical_lengths
from overflight.situation.feature_ids import FeatureIds
from overflight.situation.road_lines import split_lines
from overflight.situation.tables import Table

_ROAD_PREFIX, _WATER_PREFIX = "R", "W"


def rank_roads(roads: Table, feature_ids: FeatureIds) -> Table:
    """Return `roads` in the order of urgency, with the columns `id`, from `feature_ids`, and `rank`.

    Flooded segments come first, and then those that are unsure or not seen, each by the number of homes that they
    affect. A dry segment has no rank, and neither has an unseen one that affects no home.
    """
    home_counts, states = roads["homes_cut_off"] + roads["homes_unknown"], roads["state"]
    roads = roads.select_rows(np.lexsort((-roads["length_m"], -states, -home_counts, states != State.FLOODED)))
    is_ranked = (roads["state"] >= State.UNSURE) | (roads["homes_unknown"] > 0)
    ranks = np.ma.array(np.arange(1, len(roads) + 1), mask=~is_ranked)
    ids = feature_ids.assign_ids(_ROAD_PREFIX, roads.shapes)
    return Table(roads.shapes, {"id": ids} | roads.columns | {"rank": ranks})


def rank_water(water: Table, feature_ids: FeatureIds) -> Table:
    """Return `water` in the order of urgency, with the columns `id`, from `feature_ids`, and `rank`.

    Only unsure water has a rank, by the number of homes that it affects and then by area. It comes first.
    """
    home_counts = water["homes_cut_off"] + water["homes_unknown"]
    water = water.select_rows(np.lexsort((-water["area_m2"], -home_counts, water["permanent"], ~water["unsure"])))
    ranks = np.ma.array(np.arange(1, len(water) + 1), mask=~water["unsure"])
    ids = feature_ids.assign_ids(_WATER_PREFIX, water.shapes)
    return Table(water.shapes, {"id": ids} | water.columns | {"rank": ranks})


def find_unobserved_roads(shapes: Array, footprints: Sequence[shapely.Geometry]) -> Table:
    """Return the parts of the road `shapes` outside `footprints`, on either side of the antimeridian."""
    surveyed = shapely.union_all(
        [translate(footprint, offset) for footprint in footprints for offset in (0, -360, 360)]
    )
    parts, row_indices = shapely.get_parts(split_lines(shapes, surveyed)[1], return_index=True)
    keep_mask = shapely.length(parts) > 0
    return Table.from_columns(
        parts[keep_mask],
        state=State.NOT_SEEN,
        length_m=compute_spherical_lengths(parts[keep_mask]).round(2),
        confidence=0.0,
        review=None,
        homes_cut_off=0,
        homes_unknown=0,
        source=row_indices[keep_mask],
    )

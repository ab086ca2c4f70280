"""The user's layer of lakes and rivers. Water outside it is flood water."""

from pathlib import Path

import numpy as np
import shapely

from overflight.core.arrays import Array
from overflight.core.errors import prefix_input_errors
from overflight.core.files import hash_values
from overflight.data.crs import (
    compute_footprint,
    find_intersecting_geometries,
    reproject_from_wgs84,
)
from overflight.data.layer_selection import POLYGONS, LayerRequest, select_features
from overflight.data.rasters import Raster
from overflight.data.vectors import make_polygons_valid

SHORE_TOLERANCE_PX = 8
"""The typical distance between a mapped and a predicted shoreline when there is no flood."""


class PermanentWater:
    """Water polygons from a vector file in any CRS, or from the situation of a survey without flooding."""

    def __init__(self, path: Path, layer_name: str | None = None, attribute_filter: str | None = None) -> None:
        self.path = path
        with prefix_input_errors(f"--permanent-water {path}"):
            request = LayerRequest("--permanent-water", path, layer_name, attribute_filter)
            features, self.report = select_features(request, "water", (POLYGONS,))
        self.tree = shapely.STRtree(make_polygons_valid(features.split_parts()[0].shapes))
        self.hash = hash_values([body.wkb_hex for body in self.tree.geometries])

    def clip_to_raster(self, raster: Raster) -> shapely.STRtree:
        """Return the water on and near `raster`, in the raster's CRS."""
        outline = compute_footprint(raster)
        margin = outline.length / 100
        buffered_bounds = outline.envelope.buffer(margin, join_style="mitre")
        clipped = shapely.intersection(find_intersecting_geometries(self.tree, buffered_bounds)[1], buffered_bounds)
        clipped = shapely.segmentize(clipped[shapely.area(clipped) > 0], margin)
        return shapely.STRtree(make_polygons_valid(reproject_from_wgs84(clipped, raster)))


def subtract_permanent_water(water_bodies: Array, permanent_water: shapely.STRtree) -> Array:
    """Return the non-empty polygons that remain of `water_bodies` after subtracting `permanent_water`."""
    nearby_unions = [
        shapely.union_all(permanent_water.geometries[permanent_water.query(body)]) for body in water_bodies
    ]
    remainder = shapely.get_parts(shapely.difference(water_bodies, np.array(nearby_unions, object)))
    return np.asarray(remainder[shapely.area(remainder) > 0])

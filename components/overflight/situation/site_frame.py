"""Conversion between the pixel coordinates of one site's prediction raster and WGS84."""

from functools import cached_property

import numpy as np
import shapely

from overflight.core.arrays import Array
from overflight.data.crs import (
    compute_footprint,
    find_intersecting_geometries,
    reproject_from_wgs84,
    reproject_to_wgs84,
)
from overflight.data.vectors import make_polygons_valid
from overflight.situation.tables import Table
from overflight.vectorization.prediction_raster import PredictionRaster

_SITE_BUFFER_DEGREES = 0.0002
"""The user's features are selected up to about 20 m beyond a site, since alignment may shift them into it."""
SURROUNDINGS_M = 2000
"""Roads are followed this far beyond a site. One that gets so far leads somewhere."""
_METRES_PER_DEGREE = 111_000


class SiteFrame:
    """The coordinate frame of `prediction`. Shapes in pixels are (column, row) from its top left corner."""

    def __init__(self, prediction: PredictionRaster) -> None:
        self.prediction = prediction

    @cached_property
    def buffered_footprint(self) -> shapely.Geometry:
        """The raster's footprint, buffered by `_SITE_BUFFER_DEGREES`, in WGS84."""
        return compute_footprint(self.prediction.raster).buffer(_SITE_BUFFER_DEGREES, join_style="mitre")

    @cached_property
    def surroundings(self) -> shapely.Geometry:
        """The bounding box of the site, extended by `SURROUNDINGS_M`, in WGS84."""
        cosine = max(np.cos(np.radians(self.buffered_footprint.centroid.y)), 0.1)
        margin = SURROUNDINGS_M / _METRES_PER_DEGREE / np.array([cosine, 1])
        return shapely.box(*(self.buffered_footprint.bounds + np.append(-margin, margin)))

    def to_degrees(self, shapes: Array) -> Array:
        """Transform `shapes` from pixels to WGS84."""
        return reproject_to_wgs84(self.prediction.to_map_coordinates(shapes), self.prediction.raster.crs)

    def convert_points(self, points: Array) -> Array:
        """Transform the coordinates `points`, (points, 2), from pixels to longitude and latitude."""
        # One line is much faster to transform than many points. It needs two vertices.
        line = shapely.linestrings(np.vstack([points, np.zeros((2, 2))]))
        return np.asarray(shapely.get_coordinates(self.to_degrees(np.array([line])))[:-2])

    def to_pixels(self, shapes: Array) -> Array:
        """Transform `shapes` from WGS84 to pixels."""
        return self.prediction.to_pixel_coordinates(reproject_from_wgs84(shapes, self.prediction.raster))

    def select_features(self, tree: shapely.STRtree) -> tuple[Array, Array]:
        """Return the indices of the WGS84 geometries in `tree` that lie on this site, and their shapes in pixels."""
        row_indices, shapes = find_intersecting_geometries(tree, self.buffered_footprint)
        return row_indices, self.to_pixels(shapes)

    def create_polygon_table(self, shapes: Array, **columns: Array | bool | int) -> Table:
        """Return a WGS84 table of the polygons `shapes`, which are in pixels, with `columns` and `area_m2`."""
        areas = self.prediction.measure_in_metres(shapely.area, self.prediction.to_map_coordinates(shapes))
        return Table.from_columns(make_polygons_valid(self.to_degrees(shapes)), **columns, area_m2=areas)

    def create_line_table(self, shapes: Array, **columns: Array | bool | int) -> Table:
        """Return a WGS84 table of the lines `shapes`, which are in pixels, with `columns` and `length_m`."""
        lengths = self.prediction.measure_in_metres(shapely.length, self.prediction.to_map_coordinates(shapes))
        return Table.from_columns(self.to_degrees(shapes), **columns, length_m=lengths)

import json

import numpy as np
import pyogrio
import rasterio
import shapely

from overflight.data.crs import reproject_geometry
from support.stub_bundle import UTM_GEOREFERENCE


def write_utm_layer(path, geometries, crs, **fields):
    """Reproject `geometries` from the tests' UTM zone to `crs`, and write them to `path` with the columns `fields`."""
    reprojected = reproject_geometry(
        np.array(geometries), rasterio.CRS.from_string(UTM_GEOREFERENCE["crs"]), rasterio.CRS.from_string(crs)
    )
    columns = [np.array(values, object) for values in fields.values()]
    pyogrio.raw.write(
        path, shapely.to_wkb(reprojected), columns, list(fields), crs=crs, geometry_type=geometries[0].geom_type
    )


def write_geojson(path, features):
    """Write `features`, pairs of a WGS84 shape and its properties, to `path`."""
    records = [
        {"type": "Feature", "properties": properties, "geometry": shape and shape.__geo_interface__}
        for shape, properties in features
    ]
    path.write_text(json.dumps({"type": "FeatureCollection", "features": records}), "utf-8")
    return path


def create_footprint(index):
    """Return the WGS84 square of the house `index` in a row of houses."""
    return shapely.box(8.1 + index / 1000, 49.5, 8.1001 + index / 1000, 49.5001).reverse()


def create_line(index):
    """Return the WGS84 line `index` of a set of parallel lines."""
    return shapely.LineString([(8.1, 49.5 + index / 1000), (8.11, 49.5 + index / 1000)])

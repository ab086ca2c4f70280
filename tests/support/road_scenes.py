"""Scenes of 600 × 520 pixels of 0.5 m that are drawn from road lines, and their `Site` without a model run."""

from itertools import count

import numpy as np
import rasterio
import shapely
from rasterio.features import rasterize

from overflight.analysis.states import State
from overflight.data.crs import WGS84, reproject_geometry
from overflight.inference.bands import PredictionBands
from overflight.situation.access import Access
from overflight.situation.reference_layers import ReferenceLayers
from overflight.situation.site import Site
from overflight.situation.user_layers import UserLayer
from overflight.vectorization.prediction_raster import PredictionRaster
from support.samples import FLOOD_SCHEME
from support.stub_bundle import UTM_GEOREFERENCE
from support.synthetic_town import CLASS_INDICES, UTM_CRS, create_house_polygon, transform_to_utm, write_layer

SHAPE = (520, 600)


def create_line(*points):
    return shapely.LineString(points)


def to_wgs84(shapes):
    return reproject_geometry(transform_to_utm(np.array(shapes, object)), UTM_CRS, WGS84)


def draw_mask(roads=(), water=(), houses=(), decks=(), trees=()):
    """Draw the `roads`, then `water` over them, and the bridge `decks`, `trees` and `houses` (centres) over that."""
    layers = [
        (shapely.buffer(list(roads), 7, cap_style="flat"), "road non-flooded"),
        (water, "water"),
        (shapely.buffer(list(decks), 7, cap_style="flat"), "road non-flooded"),
        (trees, "tree"),
        (map(create_house_polygon, houses), "building non-flooded"),
    ]
    shapes = [(shape, CLASS_INDICES[name]) for layer_shapes, name in layers for shape in layer_shapes]
    return rasterize(shapes, SHAPE, fill=CLASS_INDICES["grass"], dtype="uint8")


class SiteFactory:
    """Creates a `Site` for a mask, with its files in `directory`."""

    def __init__(self, directory, manifest, exit_stack):
        self.paths = (directory / f"file{index}" for index in count())
        self.manifest, self.exit_stack = manifest, exit_stack

    def read_roads(self, roads):
        """Return the layer of `roads`, each a line or a pair of a line and its OpenStreetMap tags."""
        pairs = [road if isinstance(road, tuple) else (road, {}) for road in roads]
        defaults = {"highway": "residential", "bridge": None, "tunnel": None, "layer": None, "ford": None, "name": None}
        fields = {key: [tags.get(key, default) for _, tags in pairs] for key, default in defaults.items()}
        return UserLayer.read_roads(
            write_layer(next(self.paths).with_suffix(".gpkg"), [line for line, _ in pairs], **fields)
        )

    def create_site(self, mask, roads=None, safe_places=None, cache_path=None, **layers):
        bands = PredictionBands.from_mask(mask, FLOOD_SCHEME).to_array(mask != 255)
        path = next(self.paths).with_suffix(".tif")
        grid = {"count": len(bands), "height": mask.shape[0], "width": mask.shape[1], **UTM_GEOREFERENCE}
        with rasterio.open(path, "w", dtype="uint8", tiled=True, **grid) as raster:
            raster.write(bands)
        if safe_places:
            names = [f"Shelter {index}" for index in range(len(safe_places))]
            layers["safe_places"] = UserLayer.read_shelters(
                write_layer(path.with_suffix(".gpkg"), safe_places, name=names)
            )
        roads = self.read_roads(roads) if isinstance(roads, list) else roads
        prediction = PredictionRaster(self.exit_stack.enter_context(rasterio.open(path)))
        return Site(prediction, self.manifest, ReferenceLayers(roads=roads, **layers), cache_path)


def get_access(site, centre):
    """Return the access label of the building of `site` at the pixel `centre`."""
    buildings = site.build_tables()["buildings"]
    [access] = buildings["access"][shapely.intersects(buildings.shapes, to_wgs84([shapely.Point(centre)]))]
    return Access(access).label


def measure_roads(site):
    """Return the road length of `site` in metres, by state label."""
    roads = site.build_tables()["roads"]
    return {state.label: roads["length_m"][roads["state"] == state].sum() for state in State}

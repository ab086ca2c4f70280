"""A synthetic town with known ground truth, and readers of the situation that `map` writes for it."""

import json
from datetime import datetime

import cv2
import numpy as np
import pyogrio
import rasterio
import shapely
from rasterio.crs import CRS

from overflight.data.crs import WGS84, reproject_geometry, reproject_to_wgs84
from overflight.data.vectors import LayerWriter
from support.samples import FLOOD_SCHEME
from support.stub_bundle import UTM_GEOREFERENCE, render_mask, write_raster

UTM_CRS = CRS.from_user_input(UTM_GEOREFERENCE["crs"])
CLASS_INDICES = {name: FLOOD_SCHEME.names.index(name) for name in FLOOD_SCHEME.names}
MAIN_STREET, SIDE_STREET = shapely.LineString([(-20, 200), (620, 200)]), shapely.LineString([(400, 200), (400, 470)])
"""In pixels of 0.5 m. The side street leaves the main street, crosses a flood and ends beyond it."""
HOUSES = {
    **{(x, 165): ("dry", "open") for x in (60, 130, 200, 270, 340, 470, 540)},
    **{(x, 300): ("flooded", "cut off") for x in (365, 435)},
    **{(x, y): ("dry", "cut off") for x in (365, 435) for y in (400, 450)},
}
"""The expected (state, access) of each house, by its centre in pixels."""


def create_house_polygon(centre):
    return shapely.Point(centre).buffer(12, cap_style="square")


def create_town_mask():
    mask = np.full((520, 600), CLASS_INDICES["grass"], np.uint8)
    mask[255:345, 320:480] = CLASS_INDICES["water"]
    mask[193:207] = mask[200:470, 393:407] = CLASS_INDICES["road non-flooded"]
    mask[255:345, 393:407] = CLASS_INDICES["road flooded"]
    for (x, y), (state, _) in HOUSES.items():
        mask[y - 12 : y + 12, x - 12 : x + 12] = CLASS_INDICES[
            "building flooded" if state == "flooded" else "building non-flooded"
        ]
    return mask


def create_dry_town_mask():
    """Return the mask of `create_town_mask` on a day without a flood."""
    dry_classes = np.arange(len(CLASS_INDICES), dtype=np.uint8)
    for wet, dry in {
        "water": "grass",
        "road flooded": "road non-flooded",
        "building flooded": "building non-flooded",
    }.items():
        dry_classes[CLASS_INDICES[wet]] = CLASS_INDICES[dry]
    return dry_classes[create_town_mask()]


def render_textured_image(mask, seed=0):
    """Render `mask` with noise that gives keypoints but is too faint to change a class. Water has no texture."""
    noise = cv2.GaussianBlur(np.random.default_rng(seed).normal(size=mask.shape), (0, 0), 1.6)
    texture = (noise / noise.std() * 11).clip(-20, 20) * ~np.isin(mask, FLOOD_SCHEME.surface_water_indices)
    return (render_mask(mask) + texture[..., None]).clip(0, 255).astype(np.uint8)


def transform_to_utm(geometries):
    return shapely.transform(geometries, lambda xy: np.column_stack(UTM_GEOREFERENCE["transform"] @ (*xy.T,)))


def write_layer(path, geometries, **fields):
    path.unlink(missing_ok=True)
    LayerWriter(path, UTM_CRS).append_features(
        "mine", "Unknown", transform_to_utm(np.array(geometries, object)), fields
    )
    return path


def write_mosaic(path, mask, time=None, *, is_grey=False, **georeference):
    pixels = render_mask(mask)
    write_raster(path, pixels[..., :1].repeat(3, axis=2) if is_grey else pixels, **georeference)
    if time:
        with rasterio.open(path, "r+") as raster:
            raster.update_tags(TIFFTAG_DATETIME=f"{datetime.fromisoformat(time):%Y:%m:%d %H:%M:%S}")
    return path


def write_review(path, centre, review, **properties):
    [outline] = reproject_to_wgs84(transform_to_utm(np.array([create_house_polygon(centre)])), UTM_CRS)
    feature = {"type": "Feature", "geometry": outline.__geo_interface__, "properties": {"review": review} | properties}
    path.write_text(json.dumps({"type": "FeatureCollection", "features": [feature]}))
    return path


def read_features(output_directory, layer):
    """Return the rows of `layer` in `output_directory`'s GeoPackage, each with its `shape` in the town's pixels."""
    meta, _, shapes, columns = pyogrio.raw.read(output_directory / "situation.gpkg", layer=layer)
    utm_geometries = reproject_geometry(shapely.from_wkb(shapes), WGS84, UTM_CRS)
    pixels = shapely.transform(utm_geometries, lambda xy: np.column_stack(~UTM_GEOREFERENCE["transform"] @ (*xy.T,)))
    return [dict(zip(["shape", *meta["fields"]], row, strict=True)) for row in zip(pixels, *columns, strict=True)]


def read_totals(output_directory):
    return json.loads((output_directory / "situation.json").read_text())


def read_house_states(output_directory):
    """Return the (state, access) of the building in `output_directory` nearest to each centre of `HOUSES`."""
    buildings = read_features(output_directory, "buildings")
    assert len(buildings) == len(HOUSES)
    nearest = {
        centre: min(buildings, key=lambda row: row["shape"].distance(shapely.Point(centre))) for centre in HOUSES
    }
    return {centre: (row["state"], row["access"]) for centre, row in nearest.items()}


def create_shifted_georeference(columns, rows):
    return {"transform": UTM_GEOREFERENCE["transform"] @ rasterio.Affine.translation(columns, rows)}


UNCERTAIN_HOUSES = [(60, 165), (200, 165), (365, 450)]
"""The centres of the houses whose state is uncertain in `create_uncertain_town_mask`."""


def create_uncertain_town_mask():
    """Return the town's mask with water along the northern wall of each of `UNCERTAIN_HOUSES`."""
    mask = create_town_mask()
    for x, y in UNCERTAIN_HOUSES:
        mask[y - 22 : y - 12, x - 14 : x + 14] = CLASS_INDICES["water"]
    return mask

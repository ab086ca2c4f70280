"""Synthetic sample data: a flight over a flooded town to map, and labelled tiles to train on."""

from itertools import count, islice
from pathlib import Path
from typing import Any, Literal

import cv2
import numpy as np
import rasterio
import shapely
from rasterio import Affine
from rasterio.crs import CRS

from overflight.core.files import write_text
from overflight.core.output_manifest import stage_output
from overflight.core.scheme import load_scheme
from overflight.data.image_decoding import write_image
from overflight.data.masks import write_mask
from overflight.data.vectors import LayerWriter
from overflight.demo.flight import FlightPlan, write_flight
from overflight.demo.scenes import generate_land_scene
from overflight.demo.town import PIXEL_M, SIZE_M, STREETS, Town, draw_town
from overflight.demo.video import VideoPlan, write_video_flight

_CRS = CRS.from_epsg(32625)
_LOCAL_TO_UTM = Affine(1, 0, 500_000, 0, -1, 3_300_000)
"""The origin is in the middle of the Atlantic, so that the town cannot be mistaken for a real one."""
_WATER_LEVEL_M, _MAX_DEPTH_M = 20, 1.2
_HOUSEHOLD_SIZES = 2, 4, 1, 3, 5
_TILE_COUNT = 60
SYNTHETIC_DATA_NOTE = "This data is generated. It shows how Overflight works, and says nothing about its accuracy."


def write_sample(kind: Literal["flight", "tiles"], output_directory: Path) -> str:
    """Write the sample data of `kind` to `output_directory`, and return a description of the files."""
    with stage_output(output_directory, f"sample-{kind}") as staging_directory:
        write_text(staging_directory / "README.txt", f"{SYNTHETIC_DATA_NOTE}\n")
        return _write_flight_sample(staging_directory) if kind == "flight" else _write_tile_sample(staging_directory)


def _write_flight_sample(output_directory: Path) -> str:
    town = draw_town()
    plan = FlightPlan(overlap=0.6, gps_error_m=1, max_noise=4)
    transform = _LOCAL_TO_UTM @ Affine.scale(PIXEL_M)
    cameras = write_flight(output_directory / "photos", town.pixels, transform, _CRS, plan)
    write_video_flight(output_directory / "video.mp4", town.pixels, transform, _CRS, VideoPlan())
    _write_terrain_model(output_directory / "terrain.tif", town)
    residents = np.resize(_HOUSEHOLD_SIZES, len(town.houses))
    layers: dict[str, tuple[str, list[shapely.Geometry], dict[str, Any]]] = {
        "homes": ("Polygon", list(town.houses.values()), {"address": list(town.houses), "residents": residents}),
        "roads": ("LineString", list(map(shapely.LineString, STREETS.values())), {"name": list(STREETS)}),
    }
    for name, (geometry_type, local_shapes, fields) in layers.items():
        shapes = shapely.transform(local_shapes, lambda points: np.column_stack(_LOCAL_TO_UTM @ (*points.T,)))
        LayerWriter(output_directory / f"{name}.gpkg", _CRS).append_features(name, geometry_type, shapes, fields)
    return f"{len(cameras)} photos, video.mp4, homes.gpkg, roads.gpkg and terrain.tif"


def _write_terrain_model(path: Path, town: Town) -> None:
    """Write to `path` a hollow that the flood of `town` fills to `_WATER_LEVEL_M`, with pixels of 1 m."""
    depths = cv2.resize(town.depth, SIZE_M, interpolation=cv2.INTER_AREA)
    elevations = (_WATER_LEVEL_M - _MAX_DEPTH_M * depths).astype(np.float32)
    grid = {"width": SIZE_M[0], "height": SIZE_M[1], "crs": _CRS, "transform": _LOCAL_TO_UTM}
    with rasterio.open(path, "w", driver="GTiff", count=1, dtype="float32", **grid) as raster:
        raster.write(elevations, 1)
        raster.units = ("metre",)


def _write_tile_sample(output_directory: Path) -> str:
    scheme = load_scheme("bdci")
    rng = np.random.default_rng(0)
    scenes = (generate_land_scene(scheme, rng) for _ in count())
    road_scenes = (scene for scene in scenes if scheme.names.index("road") in scene[1])
    for index, (image, mask) in enumerate(islice(road_scenes, _TILE_COUNT)):
        write_image(output_directory / f"images/{index:03}.jpg", image)
        write_mask(output_directory / f"masks/{index:03}.png", mask, scheme)
    rows = (
        f'  - {{name: {class_spec.name}, colour: "{class_spec.colour}", kind: {class_spec.kind}}}\n'
        for class_spec in scheme.classes
    )
    write_text(output_directory / "classes.yaml", f"name: land\nclasses:\n{''.join(rows)}")
    return f"{_TILE_COUNT} images, their masks and classes.yaml"

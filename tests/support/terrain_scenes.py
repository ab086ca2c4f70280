"""Generated floods on valleys and slopes, with their true depths."""

from dataclasses import dataclass

import numpy as np
import rasterio
import shapely
from rasterio import Affine
from rasterio.crs import CRS
from rasterio.features import shapes as trace_shapes
from scipy import ndimage

from overflight.analysis.states import State
from overflight.data.crs import WGS84, reproject_geometry
from overflight.situation.depth import add_depths
from overflight.situation.tables import Table
from support.samples import FLOOD_SCHEME

SIZE_M = 300
UTM_CRS, TRANSFORM = CRS.from_epsg(32633), Affine(1, 0, 400_000, 0, -1, 5_600_000)


def write_grid(path, values, transform=TRANSFORM, crs=UTM_CRS, unit=None, **options):
    with rasterio.open(path, "w", "GTiff", *values.shape[::-1], 1, crs, transform, values.dtype, **options) as raster:
        raster.write(values, 1)
        if unit:
            raster.units = [unit]
    return path


def transform_to_wgs84(shapes):
    utm_shapes = shapely.transform(np.array(shapes, object), lambda xy: np.column_stack(TRANSFORM @ (*xy.T,)))
    return reproject_geometry(utm_shapes, UTM_CRS, WGS84)


@dataclass
class FloodScene:
    """Arrays have 1 m cells. `classes` and `terrain` contain the errors, and `true_depth` does not."""

    classes: np.ndarray
    terrain: np.ndarray
    true_depth: np.ndarray
    house_centres: np.ndarray
    road_rows: tuple = (60, 150, 240)

    def compute_depths(self, directory, terrain_path=None, permanent_water=()):
        """Run `add_depths`. Return the tables and the messages. The depth raster is `directory`/depth.tif."""
        is_water = self.classes == FLOOD_SCHEME.names.index("water")
        bodies = [shapely.geometry.shape(shape) for shape, _ in trace_shapes(is_water.view(np.uint8), is_water)]
        houses = shapely.buffer(shapely.points(self.house_centres + 0.5), 5, cap_style="square")
        roads = [shapely.LineString([(0.5, row + 0.5), (SIZE_M - 0.5, row + 0.5)]) for row in self.road_rows]
        bodies = [body - shapely.union_all([*houses, *permanent_water]) for body in bodies]
        tables = {
            "buildings": Table.from_columns(transform_to_wgs84(houses), state=State.FLOODED),
            "roads": Table.from_columns(transform_to_wgs84(roads), state=State.FLOODED),
            "water": Table.from_columns(
                transform_to_wgs84([*bodies, *permanent_water]),
                permanent=np.arange(len(bodies) + len(permanent_water)) >= len(bodies),
            ),
        }
        terrain_path = terrain_path or write_grid(directory / "terrain.tif", self.terrain, unit="m")
        class_path = write_grid(directory / "classes.tif", self.classes, nodata=255)
        return tables, add_depths(tables, [class_path], FLOOD_SCHEME, terrain_path, [directory / "depth.tif"])

    @property
    def true_house_depths(self):
        return self.true_depth[self.house_centres[:, 1], self.house_centres[:, 0]]

    @property
    def true_road_depths(self):
        return self.true_depth[list(self.road_rows)].max(axis=1)


def create_flood_scene(seed, *, noise_m=0.15, edge_error_m=2):
    """Return a meandering valley for an even `seed`, and a slope with one shore for an odd one.

    The terrain has a standard error of `noise_m`, which is independent by cell or correlated over about 10 m. The
    mapped edge is `edge_error_m` too far out, too far in, or shifted sideways.
    """
    generator = np.random.default_rng(seed)
    y, x = np.indices((SIZE_M, SIZE_M))
    across = x - SIZE_M / 2 - generator.uniform(0, 25) * np.sin(y / generator.uniform(30, 80))
    half_width, edge_slope = generator.uniform(40, 100), generator.uniform(0.01, 0.1)
    if seed % 2:
        true_depth = -edge_slope * across
    else:
        power = generator.uniform(1, 2)
        true_depth = edge_slope * half_width / power * (1 - np.abs(across / half_width) ** power)
    true_depth += _create_noise(generator, 20) * generator.uniform(0, 0.2)
    surface = 120 + generator.uniform(0, 0.005) * y
    terrain = surface - true_depth + noise_m * _create_noise(generator, generator.choice([0, 5]))
    is_water = true_depth > 0
    is_water = [
        ndimage.distance_transform_edt(~is_water) <= edge_error_m,
        ndimage.distance_transform_edt(is_water) > edge_error_m,
        ndimage.shift(is_water, (0, edge_error_m), order=0, mode="nearest"),
    ][generator.integers(3)]
    classes = np.where(is_water, FLOOD_SCHEME.names.index("water"), FLOOD_SCHEME.names.index("grass")).astype(np.uint8)
    classes[_create_noise(generator, 6) > 1.3] = FLOOD_SCHEME.names.index("tree")
    centres = np.stack(np.meshgrid(*[np.arange(20, SIZE_M, 37)] * 2), axis=-1).reshape(-1, 2)
    centres = centres[(true_depth > 0.1)[centres[:, 1], centres[:, 0]] & is_water[centres[:, 1], centres[:, 0]]]
    return FloodScene(classes, terrain.astype(np.float32), true_depth, centres)


def _create_noise(generator, sigma_cells):
    noise = ndimage.gaussian_filter(generator.normal(size=(SIZE_M, SIZE_M)), sigma_cells)
    return (noise - noise.mean()) / noise.std()


def measure_depth_errors(seeds, directory):
    """Return the absolute error, whether the range holds the truth, and the range's width, for each flooded feature."""
    rows = []
    for seed in seeds:
        scene = create_flood_scene(seed)
        tables = scene.compute_depths(directory)[0]
        for table, truth in ((tables["buildings"], scene.true_house_depths), (tables["roads"], scene.true_road_depths)):
            low, high = table["depth_low_m"], table["depth_high_m"]
            rows += zip(np.abs(table["depth_m"] - truth), (low <= truth) & (truth <= high), high - low, strict=True)
    return np.array(rows).T

"""Time a site's analysis, its update after a review, and a route, on a generated street grid.

    python benchmarks/access.py [--homes 2000] [--roads 100000]

The prediction is drawn, so no model runs. The road layer continues the grid beyond the imagery. Times are CPU seconds.
"""

import argparse
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import rasterio
import shapely
from rasterio.features import rasterize

from overflight import Bundle
from overflight.core.scheme import Scheme
from overflight.data.crs import reproject_to_wgs84
from overflight.data.vectors import LayerWriter
from overflight.inference.bands import PredictionBands
from overflight.situation.feature_ids import FeatureIds
from overflight.situation.reference_layers import ReferenceLayers
from overflight.situation.review import Decision, Reviews
from overflight.situation.road_tables import find_unobserved_roads, rank_roads
from overflight.situation.route_graph import RouteGraph
from overflight.situation.site import ROADS, Site
from overflight.situation.tables import Table
from overflight.situation.user_layers import UserLayer
from overflight.vectorization.prediction_raster import PredictionRaster

CRS = rasterio.CRS.from_epsg(32615)
ORIGIN = np.array([500_000, 3_300_000])
PIXEL_M, BLOCK_M, HOMES_PER_BLOCK = 0.4, 100, 8


@contextmanager
def print_cpu_time(label: str) -> Iterator[None]:
    """Print `label` and the CPU time of the context."""
    start = time.process_time()
    yield
    print(f"{label}: {time.process_time() - start:.2f} s", flush=True)


def create_grid_lines(line_count: int, centre_m: float) -> np.ndarray:
    """Return about `line_count` streets of one block each, in a square grid around `centre_m` from `ORIGIN`."""
    size = int((line_count / 2) ** 0.5)
    corners = (np.indices((size, size)).reshape(2, -1).T - size // 2 + centre_m // BLOCK_M + 0.02) * BLOCK_M + ORIGIN
    ends = np.vstack([corners + step for step in BLOCK_M * np.eye(2)])
    return np.asarray(shapely.linestrings(np.stack([np.vstack([corners, corners]), ends], axis=1)))


def write_prediction(path: Path, block_count: int, streets: np.ndarray, scheme: Scheme) -> np.ndarray:
    """Draw `block_count` × `block_count` blocks with homes and ponds of flood water. Return the homes."""
    size_m = block_count * BLOCK_M
    offsets = [(x, y) for x in (20, 40, 60, 80) for y in (20, 84)]
    centres = np.indices((block_count,) * 2).reshape(2, -1).T[:, None] * BLOCK_M + offsets + ORIGIN
    homes = shapely.buffer(shapely.points(centres.reshape(-1, 2)), 6, cap_style="square")
    rng = np.random.default_rng(0)
    water = shapely.buffer(shapely.points(rng.uniform(0, size_m, (block_count**2 // 5, 2)) + ORIGIN), 60)
    paving = shapely.buffer(streets[shapely.intersects(streets, shapely.box(*ORIGIN, *ORIGIN + size_m))], 3.5)
    layers = {"road non-flooded": paving, "water": water, "building non-flooded": homes}
    shapes = [(shape, scheme.names.index(name)) for name, layer in layers.items() for shape in layer]
    size_px = round(size_m / PIXEL_M)
    transform = rasterio.Affine(PIXEL_M, 0, ORIGIN[0], 0, -PIXEL_M, ORIGIN[1] + size_m)
    mask = rasterize(shapes, (size_px, size_px), fill=scheme.names.index("grass"), transform=transform, dtype="uint8")
    bands = PredictionBands.from_mask(mask, scheme).to_array(np.ones_like(mask))
    profile = {"width": size_px, "height": size_px, "count": len(bands), "crs": CRS, "transform": transform}
    with rasterio.open(path, "w", dtype="uint8", tiled=True, compress="zstd", **profile) as raster:
        raster.write(bands)
    return np.asarray(homes)


def main() -> None:
    """Print the time of each step."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--homes", type=int, default=2000)
    parser.add_argument("--roads", type=int, default=100_000)
    options = parser.parse_args()
    manifest = Bundle().manifest
    block_count = round((options.homes / HOMES_PER_BLOCK) ** 0.5)
    streets = create_grid_lines(options.roads, block_count * BLOCK_M / 2)
    with TemporaryDirectory() as scratch:
        directory = Path(scratch)
        homes = write_prediction(directory / "prediction.tif", block_count, streets, manifest.scheme)
        LayerWriter(directory / "roads.gpkg", CRS).append_features("roads", "LineString", streets, {})
        with print_cpu_time(f"Read {len(streets):,} roads"):
            roads = UserLayer.read_roads(directory / "roads.gpkg")
        decisions = [Decision(review="flooded", outline=shape.wkt) for shape in reproject_to_wgs84(homes[:20], CRS)]
        feature_ids = FeatureIds()
        for label, reviews in (("Analyse", Reviews()), ("Review", Reviews(decisions=decisions))):
            with rasterio.open(directory / "prediction.tif") as raster:
                layers = ReferenceLayers(roads=roads, review=reviews)
                with print_cpu_time(f"{label} {len(homes):,} homes"):
                    site = Site(PredictionRaster(raster), manifest, layers, directory / "site.npz")
                    tables = site.build_tables()
                with print_cpu_time("  Build the route graph"):
                    graph = RouteGraph.from_sites([site.build_route_graph()])
            with print_cpu_time("  List and rank all roads"):
                unobserved_roads = find_unobserved_roads(roads.shapes, [site.buffered_footprint])
                rank_roads(Table.from_tables([tables[ROADS], unobserved_roads]), feature_ids)
        graph.save_file(directory)
        with print_cpu_time(f"Load {len(graph.nodes):,} nodes and search them"):
            RouteGraph.from_directory(directory).road_graph.search_exit_routes()


if __name__ == "__main__":
    main()

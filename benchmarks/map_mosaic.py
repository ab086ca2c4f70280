"""Time and peak memory of `overflight map` on a mosaic, and on one with a tenth of its pixels.

    python benchmarks/map_mosaic.py PHOTOS [--side 40000] [--metres 0.03]

The mosaic is a patchwork of the real photos in PHOTOS, each 60 m wide, inside a black collar.
"""

import argparse
from functools import lru_cache
from itertools import product
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory

import cv2
import numpy as np
import rasterio
from rasterio.windows import Window

from measuring import measure_command
from overflight.core.arrays import Array
from overflight.data.images import read_photo
from overflight.data.paths import find_files

PATCH_COUNT = 24


def write_mosaic(source: Path, path: Path, size_px: int, pixel_size_m: float) -> None:
    """Write a tiled GeoTIFF with JPEG compression, as photogrammetry tools do."""
    photos, width, height = (
        find_files(source, frozenset({".jpg"})),
        *(round(m / pixel_size_m / 256) * 256 for m in (60, 45)),
    )

    @lru_cache(PATCH_COUNT)
    def read_patch(index: int) -> Array:
        return np.moveaxis(
            cv2.resize(read_photo(source / photos[index * len(photos) // PATCH_COUNT]), (width, height)), -1, 0
        )

    georeference = {
        "crs": "EPSG:32615",
        "transform": rasterio.Affine(pixel_size_m, 0, 250_000, 0, -pixel_size_m, 3_290_000),
    }
    storage = {"tiled": True, "compress": "jpeg", "photometric": "ycbcr", "bigtiff": "yes", "num_threads": "all_cpus"}
    with rasterio.open(path, "w", "GTiff", size_px, size_px, 3, dtype="uint8", **georeference, **storage) as mosaic:
        for index, (top, left) in enumerate(product(range(0, size_px, height), range(0, size_px, width))):
            pixels = read_patch(index % PATCH_COUNT)[:, : size_px - top, : size_px - left].copy()
            pixels[:, :, : max(size_px // 50 - left, 0)] = 0
            mosaic.write(pixels, window=Window(left, top, pixels.shape[2], pixels.shape[1]))


def main() -> None:
    """Print a line for each size."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("photos", type=Path)
    parser.add_argument("--side", type=int, default=40_000)
    parser.add_argument("--metres", type=float, default=0.03)
    options = parser.parse_args()
    times = []
    for size_px in (round(options.side / 10**0.5), options.side):
        with TemporaryDirectory() as scratch:
            path = Path(scratch, "mosaic.tif")
            # In a process of its own, since a child's peak memory starts at its parent's.
            with get_context("spawn").Pool(1) as pool:
                pool.apply(write_mosaic, (options.photos, path, size_px, options.metres))
            seconds, gigabytes = measure_command("map", path, "--out", Path(scratch, "out"))
        times.append(seconds)
        print(
            f"{size_px}×{size_px}: {seconds:.0f} processor s, "
            f"{gigabytes:.2f} GB, {seconds / times[0]:.1f} times the first",
            flush=True,
        )


if __name__ == "__main__":
    main()

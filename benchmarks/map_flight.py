"""Time `overflight map` from a folder of 12-megapixel photos to the situation, against the stock loop in the same run.

    python benchmarks/map_flight.py TOWNS [--counts 200 2000]

The flights are simulated over the real orthophotos in the folder TOWNS, which are laid side by side and repeated.
The stock loop makes masks alone, and is timed on a sample of the photos. 2,000 photos take 7 GB of disk.
"""

import argparse
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import rasterio
import segmentation_models_pytorch as smp

from map_photos import run_stock_loop
from measuring import measure_command
from overflight.core.arrays import ImageArray
from overflight.core.files import read_json
from overflight.demo.flight import FlightPlan, write_flight
from situation import TOWN_GRID, UTM_CRS

PLAN = FlightPlan(width_px=4000, max_noise=9)
STOCK_PHOTO_COUNT = 20


def create_orthophoto(towns: Path, photo_count: int) -> ImageArray:
    """Return an orthophoto tiled from `towns`, over which `PLAN` takes about `photo_count` photos."""
    with rasterio.open(towns / "zanzibar0.tif") as zanzibar, rasterio.open(towns / "nairobi1.tif") as nairobi:
        strip = np.hstack([np.dstack([*raster.read([1, 2, 3])]) for raster in (nairobi, zanzibar)])
    line_count = round((0.75 * photo_count) ** 0.5)
    frame = PLAN.altitude_m / 24 * 34.616 * np.array([0.75, 1]) / TOWN_GRID.a
    shape = (
        frame * (1 + (1 - PLAN.overlap) * (np.array([round(photo_count / line_count), line_count]) - 1.01))
    ).astype(int)
    return np.pad(
        strip,
        [
            (0, max(0, size_px - current_size_px))
            for size_px, current_size_px in zip([*shape, 0], strip.shape, strict=True)
        ],
        "symmetric",
    )[: shape[0], : shape[1]].copy()


def main() -> None:
    """Print the time and the memory of each flight."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("towns", type=Path)
    parser.add_argument("--counts", type=int, nargs="+", default=[200, 2000])
    options = parser.parse_args()
    network = smp.Unet("resnet18", encoder_weights=None, classes=10).eval()
    for count in options.counts:
        with TemporaryDirectory() as scratch:
            directory = Path(scratch)
            names = write_flight(directory / "in", create_orthophoto(options.towns, count), TOWN_GRID, UTM_CRS, PLAN)
            start = time.perf_counter()
            run_stock_loop(network, [directory / "in" / name for name in names][:STOCK_PHOTO_COUNT], directory)
            stock = (time.perf_counter() - start) / STOCK_PHOTO_COUNT
            start = time.perf_counter()
            _, gigabytes = measure_command("map", directory / "in", "--out", directory / "out")
            seconds = time.perf_counter() - start
            totals = read_json(directory / "out/situation.json")
            print(
                f"Simulated flight of {len(names)} photos: {seconds:.0f} s, {seconds / len(names):.3f} s a photo, "
                f"{stock * len(names) / seconds:.2f} times as fast as the stock loop, {gigabytes:.2f} GB; "
                f"{totals['inputs']['placed']} placed, {totals['counts']['buildings']} buildings",
                flush=True,
            )


if __name__ == "__main__":
    main()

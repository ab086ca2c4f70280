"""Time how long the app takes from a review or a drawing to updated totals and access.

    python benchmarks/app_edit.py TOWNS [--homes 2000]

The homes and streets are a generated grid over a real orthophoto from the directory TOWNS. It needs Chromium on PATH.
"""

import argparse
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import rasterio
import shapely
from playwright.sync_api import Page, sync_playwright

import overflight
from overflight.data.vectors import LayerWriter

_EDIT_SCRIPTS = {
    "review": "index => pageHooks.storeReview(situation.features.filter(isBuilding).at(-1 - index), 'flooded')",
    "drawing": """index => {
      selectTool(findTool("water"));
      vertices = [[1, 1], [1, 2], [2, 2]].map(([x, y]) => map.containerPointToLatLng([40 * (index + x + 4), 80 * y]));
      finishDrawing();
    }""",
}


def write_grid_layers(mosaic: Path, directory: Path, home_count: int) -> dict[str, Path]:
    """Write about `home_count` homes and a street beside every other row into `directory`, over `mosaic`."""
    with rasterio.open(mosaic) as raster:
        (west, south, east, north), crs = raster.bounds, raster.crs
    size = round(home_count**0.5)
    xs, ys = np.linspace(west, east, size + 2)[1:-1], np.linspace(south, north, size + 2)[1:-1]
    homes = shapely.buffer(shapely.points(*np.meshgrid(xs, ys)).ravel(), (xs[1] - xs[0]) / 4, cap_style="square")
    streets = [shapely.LineString([(west - 30, y), (east + 30, y)]) for y in ys[::2] + (ys[1] - ys[0]) / 2]
    paths = {"buildings": directory / "homes.gpkg", "roads": directory / "roads.gpkg"}
    LayerWriter(paths["buildings"], crs).append_features("homes", "Polygon", homes, {})
    LayerWriter(paths["roads"], crs).append_features("roads", "LineString", streets, {})
    return paths


def measure_edit_seconds(page: Page, script: str) -> float:
    """Return the median time from an edit by `script` until `page` shows the situation that includes it."""
    times = []
    for index in range(5):
        edit_count = page.evaluate("situation.edits.length")
        start = time.perf_counter()
        page.evaluate(script, index)
        while page.evaluate("situation.edits.length") == edit_count:
            time.sleep(0.02)
        times.append(time.perf_counter() - start)
    return float(np.median(times))


def main() -> None:
    """Print the time of each kind of edit."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("towns", type=Path)
    parser.add_argument("--homes", type=int, default=2000)
    options = parser.parse_args()
    mosaic = options.towns / "zanzibar0.tif"
    with TemporaryDirectory() as directory, sync_playwright() as playwright:
        paths = write_grid_layers(mosaic, Path(directory), options.homes)
        overflight.map_imagery(mosaic, Path(directory, "out"), buildings=paths["buildings"], roads=paths["roads"])
        command = [sys.executable, "-m", "overflight", "app", "--no-browser", str(Path(directory, "out"))]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=os.environ | {"HOME": directory}) as app:
            try:
                assert app.stdout
                page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
                page.goto(app.stdout.readline().strip())
                page.wait_for_selector("#totals strong", timeout=0)
                home_count = page.evaluate("situation.features.filter(isBuilding).length")
                for name, script in _EDIT_SCRIPTS.items():
                    print(f"A {name} among {home_count} homes takes {measure_edit_seconds(page, script):.2f} s")
            finally:
                app.kill()


if __name__ == "__main__":
    main()

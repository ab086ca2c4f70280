"""Measure how true the situation of `overflight map` is, on real flights and on flights simulated over real imagery.

    python benchmarks/situation.py DATA [PART ...] [--model M] [--keep DIR]

DATA holds `flights/sheffield`, `towns`, `floodnet` and `geo/spacenet`. Each line says whether its flight is simulated.
"""

import argparse
import csv
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import cv2
import numpy as np
import rasterio
import shapely
from rasterio import Affine
from rasterio.crs import CRS
from rasterio.features import shapes
from shapely.affinity import translate

import overflight
from overflight.core.arrays import Array, ImageArray
from overflight.core.files import read_json
from overflight.core.scheme import load_scheme
from overflight.data.crs import WGS84, reproject_geometry
from overflight.data.masks import read_mask
from overflight.data.vectors import Layer, LayerWriter, read_layers
from overflight.demo.flight import FlightPlan, write_flight
from overflight.ops.components import find_connected_components
from overflight.ops.lines import find_endpoint_nodes
from overflight.ops.windows import split_by_count

UTM_CRS = CRS.from_epsg(32737)
TOWN_GRID = Affine(0.0746, 0, 500_000, 0, -0.0746, 9_800_000)
MUDDY_WATER_RGB = (139, 119, 91)
FRAME_WIDTH_M = {True: 149, False: 81}
"""The ground that a FloodNet photo spans, by whether it shows a flooded building."""


def write_mosaic(path: Path, pixels: ImageArray, transform: Affine) -> Path:
    """Write the RGB `pixels` to `path` as a GeoTIFF in `UTM_CRS`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with rasterio.open(path, "w", "GTiff", *pixels.shape[1::-1], 3, UTM_CRS, transform, "uint8", tiled=True) as raster:
        raster.write(np.moveaxis(pixels, -1, 0))
    return path


def read_layer(output_directory: Path, name: str) -> Layer:
    """Read one layer of a situation."""
    return next(layer for layer in read_layers(output_directory / "situation.gpkg") if layer.name == name)


def compute_control_point_offsets(flight: Path, output_directory: Path) -> list[Array]:
    """Return, for each control point, the metres east and north by which each of its views lies off."""
    coverage = read_layer(output_directory, "coverage")
    frames = dict(
        zip(coverage.fields["image"], reproject_geometry(coverage.geometries, WGS84, CRS.from_epsg(32617)), strict=True)
    )
    views = defaultdict(list)
    for row in csv.DictReader((flight / "control-points.csv").read_text().splitlines()):
        true_position = float(row["easting"]), float(row["northing"])
        corners = (shapely.get_coordinates(frames[row["image"]])[:4] - true_position).astype(np.float32)
        matrix = cv2.getPerspectiveTransform(np.array([[0, 0], [800, 0], [800, 600], [0, 600]], np.float32), corners)
        views[true_position].append(
            cv2.perspectiveTransform(np.array([[[row["column"], row["row"]]]], float), matrix)[0, 0]
        )
    return [np.array(offsets) for offsets in views.values()]


@dataclass(frozen=True)
class Benchmark:
    """Each public method is a PART of the command line, and yields its output lines."""

    data: Path
    scratch: Path
    model: str

    def _run_map(self, source: Path, name: str, **options: Any) -> tuple[dict[str, Any], list[dict[str, Any]]]:
        rows = overflight.map_imagery(source, self.scratch / name, self.model, **options)
        return read_json(self.scratch / name / "situation.json"), rows

    def _read_town(self, name: str) -> ImageArray:
        with rasterio.open(self.data / f"towns/{name}.tif") as raster:
            return np.dstack([*raster.read([1, 2, 3])])

    def sheffield(self) -> Iterator[str]:
        """Check the control points of a real flight."""
        flight = self.data / "flights/sheffield"
        totals, rows = self._run_map(flight / "images", "sheffield")
        points = compute_control_point_offsets(flight, self.scratch / "sheffield")
        error = max(np.linalg.norm(offsets, axis=1).max() for offsets in points)
        scatter = max(np.linalg.norm(offsets[:, None] - offsets, axis=2).max() for offsets in points)
        yield f"Real flight: control points within {error:.2f} m, and a point's views within {scatter:.2f} m"
        in_photos = sum(row["vehicles"] for row in rows)
        yield f"Real flight: {totals['counts']['vehicles']} vehicles, and {in_photos} in its photos"

    def flights(self) -> Iterator[str]:
        """Compare the building total of a simulated flight with that of its orthophoto."""
        for town in ("nairobi1", "kampala1"):
            for name in (town, f"{town} under water"):
                pixels = self._read_town(town)
                if name != town:
                    pixels[:, -pixels.shape[1] // 3 :] = MUDDY_WATER_RGB
                write_flight(self.scratch / f"{name} photos", pixels, TOWN_GRID, UTM_CRS, FlightPlan(width_px=1024))
                flight_totals, rows = self._run_map(self.scratch / f"{name} photos", f"{name} flown")
                mosaic_totals = self._run_map(write_mosaic(self.scratch / f"{name}.tif", pixels, TOWN_GRID), name)[0]
                flight_count, mosaic_count = (
                    totals["counts"]["buildings"] for totals in (flight_totals, mosaic_totals)
                )
                placed = f"{flight_totals['inputs']['placed']} of {len(rows)} photos placed"
                yield (
                    f"Simulated flight, {name}: {flight_count} buildings for "
                    f"{mosaic_count} ({flight_count / mosaic_count - 1:+.1%}), {placed}"
                )

    def tiles(self) -> Iterator[str]:
        """Compare twelve tiles with their mosaic."""
        pixels = self._read_town("kampala1")
        for rows in split_by_count(len(pixels), 3):
            for columns in split_by_count(pixels.shape[1], 4):
                transform = TOWN_GRID @ Affine.translation(columns.start, rows.start)
                write_mosaic(self.scratch / f"tiles/{rows.start} {columns.start}.tif", pixels[rows, columns], transform)
        tile_totals, summary = self._run_map(self.scratch / "tiles", "joined")
        mosaic_totals = self._run_map(write_mosaic(self.scratch / "kampala1.tif", pixels, TOWN_GRID), "kampala1")[0]
        per_tile_count = sum(row["buildings_flooded"] + row["buildings_dry"] for row in summary)
        same = tile_totals | {"inputs": None} == mosaic_totals | {"inputs": None}
        yield (
            f"Tiles: {tile_totals['counts']['buildings']} buildings, "
            f"{per_tile_count} tile by tile; all totals the mosaic's: {same}"
        )

    def footprints(self) -> Iterator[str]:
        """Judge the true buildings of FloodNet's val photos as a user's layer, in place and shifted by 3 m."""
        scheme = load_scheme("floodnet")
        rng = np.random.default_rng(0)
        true_footprints, shifted_footprints, flooded = [], [], []
        for index, path in enumerate(sorted((self.data / "floodnet/val/val-org-img").iterdir())):
            mask = read_mask(self.data / f"floodnet/val/val-label-img/{path.stem}_lab.png", scheme)
            size = FRAME_WIDTH_M[scheme.names.index("building flooded") in mask] / mask.shape[1]
            transform = Affine(size, 0, TOWN_GRID.c + 1000 * index, 0, -size, TOWN_GRID.f)
            roofs = shapes(mask, np.isin(mask, scheme.get_kind_indices("building")), transform=transform)
            houses = [
                (house, value) for outline, value in roofs if (house := shapely.geometry.shape(outline)).area > 30
            ]
            if houses:
                write_mosaic(self.scratch / f"streets/{path.stem}.tif", overflight.read_photo(path), transform)
            shift = 3 * np.exp(2j * np.pi * rng.random())
            true_footprints += [house for house, _ in houses]
            shifted_footprints += [translate(house, shift.real, shift.imag) for house, _ in houses]
            flooded += [value in scheme.flooded_indices for _, value in houses]
        states = []
        for name, layer in (("true", true_footprints), ("moved", shifted_footprints)):
            (file := self.scratch / f"{name}.gpkg").unlink(missing_ok=True)
            LayerWriter(file, UTM_CRS).append_features("buildings", "Polygon", layer, {})
            self._run_map(self.scratch / "streets", "streets mapped", buildings=file)
            states.append(
                read_layer(self.scratch / "streets mapped", "buildings").fields["state"][: len(true_footprints)]
            )
        same = np.mean(states[0] == states[1])
        yield f"Real photos, footprints shifted by 3 m: {same:.1%} of {len(true_footprints)} keep their state"
        for name, rows in (("flooded", np.array(flooded)), ("dry", ~np.array(flooded))):
            yield f"Real photos, footprints labelled {name}: {dict(Counter(states[0][rows]))}"

    def roads(self) -> Iterator[str]:
        """Compare the streets of Las Vegas with their labels."""
        directory = self.data / "geo/spacenet"
        totals = self._run_map(directory / "RGB-PanSharpen_AOI_2_Vegas_img0.tif", "vegas")[0]
        lines = read_layer(self.scratch / "vegas", "roads").geometries
        nodes, ends = find_endpoint_nodes(shapely.set_precision(lines, 1e-7))
        [labels] = read_layers(directory / "AOI_2_Vegas_img0.geojson")
        true_length_m = shapely.length(reproject_geometry(labels.geometries, labels.crs, CRS.from_epsg(32611))).sum()
        pieces = f"{len(lines)} lines in {len(set(find_connected_components(len(nodes), ends)))} pieces"
        yield (
            "Real mosaic, Las Vegas: "
            f"{sum(totals['road_m'].values()):.0f} m of road for {true_length_m:.0f}, as {pieces}"
        )


def main() -> None:
    """Print the lines of the chosen parts."""
    parts = [name for name in vars(Benchmark) if not name.startswith("_")]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(parts)}; by default all")
    parser.add_argument("--model", default="default")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="keep the results there, to look at them")
    options = parser.parse_args()
    with TemporaryDirectory() as scratch:
        benchmark = Benchmark(options.data, options.keep or Path(scratch), options.model)
        for part in options.parts or parts:
            for line in getattr(benchmark, part)():
                print(line, flush=True)


if __name__ == "__main__":
    main()

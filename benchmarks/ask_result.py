"""Time `overflight ask`, from process start to exit, on a result with a large building layer.

    python benchmarks/ask_result.py [--buildings N] [--keep DIR]

The imagery is the generated flight of `overflight sample flight`. The layer adds generated addresses around it.
"""

import argparse
import resource
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import shapely

import overflight
from overflight.data.crs import WGS84, reproject_to_wgs84
from overflight.data.vectors import LayerWriter, read_layers
from overflight.demo.samples import write_sample

HOUSES_PER_STREET, SPACING_DEGREES = 200, 0.0003
QUESTIONS = (
    "How many homes are flooded?",
    "Which homes are cut off?",
    "Is 1 Mill Lane flooded?",
    "Is 120 Elm7 Street dry?",
    "How many houses on Mill Lane are flooded?",
    "Which roads are cut?",
    "Which buildings are not seen?",
    "Give me a summary",
    "How do I get to 5 Mill Lane?",
)


def create_result(directory: Path, building_count: int) -> None:
    """Map the sample flight into `directory`/result, with a layer of `building_count` further buildings."""
    flight = directory / "flight"
    write_sample("flight", flight)
    homes = read_layers(flight / "homes.gpkg")[0]
    outlines = reproject_to_wgs84(homes.geometries, homes.crs)
    streets, numbers = np.divmod(np.arange(building_count), HOUSES_PER_STREET)
    corners = shapely.total_bounds(outlines)[2:] + 0.002 + SPACING_DEGREES * np.column_stack([numbers, streets])
    boxes = shapely.box(*corners.T, *(corners + SPACING_DEGREES / 3).T)
    addresses = [f"{number + 1} Elm{street} Street" for street, number in zip(streets, numbers, strict=True)]
    LayerWriter(directory / "county.gpkg", WGS84).append_features(
        "buildings", "MultiPolygon", [*outlines, *boxes], {"address": [*homes.fields["address"], *addresses]}
    )
    overflight.map_imagery(
        flight / "photos", directory / "result", buildings=directory / "county.gpkg", roads=flight / "roads.gpkg"
    )


def main() -> None:
    """Print the wall time and the CPU time of each of `QUESTIONS`."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--buildings", type=int, default=100_000)
    parser.add_argument("--keep", type=Path, help="a directory in which to keep the result, and to reuse it from")
    options = parser.parse_args()
    with TemporaryDirectory() as temporary_directory:
        directory = options.keep or Path(temporary_directory)
        if not (directory / "result").exists():
            create_result(directory, options.buildings)
        for question in QUESTIONS:
            start_s, start_cpu_s = time.perf_counter(), sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
            command = [sys.executable, "-m", "overflight", "ask", str(directory / "result"), question]
            answer = subprocess.run(command, capture_output=True, text=True, check=True).stdout
            cpu_s = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - start_cpu_s
            print(f"{time.perf_counter() - start_s:5.2f} s, {cpu_s:5.2f} s CPU  {question}  {answer.strip()[:40]}")


if __name__ == "__main__":
    main()

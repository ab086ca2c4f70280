"""Measure how well a flood model holds on other floods, towns and scales, through `map`.

    python benchmarks/flood_model.py DATA WORKSPACE [--split test] [--model M] [--baseline M]

DATA and WORKSPACE are those of `scripts/make_flood_model.py`. Choose on the validation set, which is the default.
"""

import argparse
import json
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import shapely
from rasterio.crs import CRS

import overflight
from overflight.bundle.bundle import Bundle
from overflight.core.arrays import Array
from overflight.core.class_map import ClassMap
from overflight.core.progress import map_with_progress
from overflight.data.crs import reproject_geometry
from overflight.data.images import read_image
from overflight.data.masks import read_mask
from overflight.data.vectors import read_layers
from overflight.datasets.dataset import Dataset, Sample, load_dataset
from overflight.metrics.confusion import compute_confusion, compute_miou, compute_partial_confusion, compute_partial_iou
from overflight.vqa.scoring import try_parse_question

DRY_DATASETS = {"val": ("namie-sagamihara", "dry", "dubai", "towns"), "test": ("dry", "dubai", "towns")}
"""Their images of that split come from sites that are not in the training set."""
DRY_MOSAICS = {
    "val": ("towns/catanduanes0.tif", "towns/catanduanes1.tif"),
    "test": ("towns/kampala0.tif", "towns/kampala1.tif"),
}
DRY_FLIGHTS = ("flights/sheffield", "flights/brighton")
VEGAS_MOSAIC, VEGAS_ROADS = "geo/spacenet/RGB-PanSharpen_AOI_2_Vegas_img0.tif", "geo/spacenet/AOI_2_Vegas_img0.geojson"
ROAD_TOLERANCE_M = 4

Row = dict[str, Any]


@dataclass(frozen=True)
class MappedSample:
    """A labelled image, with its row of `summary.csv` and its predicted and true masks."""

    sample: Sample
    row: Row
    predicted: Array
    truth: Array


def format_verdicts(rows: list[Row]) -> str:
    """Return how many of `rows` are surely flooded, surely dry and unsure."""
    counts = Counter("unsure" if row["unsure"] else row["flooded"] for row in rows)
    return f"{counts[True]} flooded, {counts[False]} dry, {counts['unsure']} unsure"


class Benchmark:
    """The figures of `options.model` on `options.split`. Results are written under `output_directory`."""

    def __init__(self, options: argparse.Namespace, output_directory: Path) -> None:
        self.options = options
        self.output_directory = output_directory
        self.bundle = Bundle(options.model, threads=1)
        self.get_mapped_samples = cache(self._map_samples)

    def _load_dataset(self, name: str) -> Dataset:
        return load_dataset(self.options.workspace / "data" / name)

    def _map_input(self, path: Path) -> tuple[list[Row], Path]:
        result_directory = self.output_directory / f"result-{path.stem}"
        return overflight.map_imagery(path, result_directory, model=self.options.model), result_directory

    def _map_samples(self, name: str) -> list[MappedSample]:
        dataset = self._load_dataset(name)
        samples = [sample for sample in dataset.samples if sample.split == self.options.split and sample.mask]
        directory = self.output_directory / f"{name}-{self.options.split}"
        directory.mkdir(parents=True, exist_ok=True)
        for index, sample in enumerate(samples):
            image_path = dataset.directory / sample.image
            (directory / f"{index:04}{image_path.suffix}").write_bytes(image_path.read_bytes())
        rows, result_directory = self._map_input(directory)
        return [
            MappedSample(
                sample,
                row,
                read_mask(result_directory / row["mask"], self.bundle.scheme),
                read_mask(dataset.directory / str(sample.mask), dataset.scheme),
            )
            for sample, row in zip(samples, sorted(rows, key=lambda row: row["image"]), strict=True)
        ]

    def measure_verdicts(self) -> Iterator[str]:
        """Yield the verdicts on floods and on dry sites, and the totals of dry mosaics and flights."""
        for name in ("flood-area", *DRY_DATASETS[self.options.split]):
            yield f"Verdicts, {name} | {format_verdicts([mapped.row for mapped in self.get_mapped_samples(name)])}"
        floodnet = self.get_mapped_samples("floodnet")
        for label in sorted({str(mapped.sample.label) for mapped in floodnet}):
            rows = [mapped.row for mapped in floodnet if mapped.sample.label == label]
            yield f"Verdicts, FloodNet's {label} photos | {format_verdicts(rows)}"
        unseen_sites = (VEGAS_MOSAIC, *DRY_FLIGHTS) if self.options.split == "test" else ()
        for site in (*DRY_MOSAICS[self.options.split], *unseen_sites):
            rows, result_directory = self._map_input(self.options.data / site)
            totals = json.loads((result_directory / "situation.json").read_bytes())
            yield f"Dry site, {site} | {format_verdicts(rows)}; {totals['buildings']}; metres {totals['road_m']}"

    def measure_ious(self) -> Iterator[str]:
        """Yield the IoU of water in other floods and of buildings in an unseen town, and FloodNet's mIoU."""
        scheme = self.bundle.scheme
        for name in ("flood-area", "towns"):
            class_map = ClassMap.from_schemes(self._load_dataset(name).scheme, scheme)
            matrices = [
                compute_partial_confusion(mapped.predicted, mapped.truth, class_map)
                for mapped in self.get_mapped_samples(name)
            ]
            iou = compute_partial_iou(np.sum(matrices, axis=0))[1]
            yield f"IoU of {class_map.source.names[1]}, {name} | {100 * iou:.1f}"
        matrices = [
            compute_confusion(mapped.predicted, mapped.truth, len(scheme.classes))
            for mapped in self.get_mapped_samples("floodnet")
        ]
        yield f"FloodNet mIoU | {100 * float(compute_miou(np.sum(matrices, axis=0), scheme)):.1f}"

    def measure_counts(self) -> Iterator[str]:
        """Yield the exactness of answers to FloodNet's counts, and the building total at two other resolutions."""
        dataset = self._load_dataset("floodnet")
        samples = [sample for sample in dataset.samples if sample.split == self.options.split]

        def count_buildings(sample: Sample) -> list[tuple[int, int]]:
            image = read_image(dataset.directory / sample.image, max_side=self.bundle.manifest.max_side)
            height, width = image.pixels.shape[:2]
            images = (image.resize_pixels((round(height * scale), round(width * scale))) for scale in (1, 0.5, 2))
            states = [self.bundle.analyse_image(scaled).analysis.building_estimates.likely_flooded for scaled in images]
            return [(int((~flooded).sum()), int(flooded.sum())) for flooded in states]

        counts = np.array(map_with_progress(count_buildings, samples, "Counting"))
        counts_by_id = {sample.id: count for sample, count in zip(samples, counts[:, 0], strict=True)}
        is_exact = []
        for question in dataset.read_questions():
            query = try_parse_question(question, self.bundle.scheme)
            if question.sample in counts_by_id and query and query.intent == "count":
                dry, flooded = counts_by_id[question.sample]
                count = {None: dry + flooded, True: flooded, False: dry}[query.flooded]
                is_exact.append(count == int(str(question.answer)))
        yield f"Exact building counts | {np.mean(is_exact):.1%} of {len(is_exact)}"
        total, half_total, double_total = counts.sum(axis=(0, 2))
        yield f"Buildings at half; twice the scale | {half_total / total - 1:+.0%}; {double_total / total - 1:+.0%}"

    def measure_roads(self) -> Iterator[str]:
        """Yield the fraction of the labelled roads of Las Vegas that lies near a road of the situation."""
        if self.options.split != "test":
            return
        result_directory = self._map_input(self.options.data / VEGAS_MOSAIC)[1]
        [traced] = [layer for layer in read_layers(result_directory / "situation.gpkg") if layer.name == "roads"]
        [labels] = read_layers(self.options.data / VEGAS_ROADS)
        traced_roads, true_roads = (
            shapely.union_all(reproject_geometry(layer.geometries, layer.crs, CRS.from_epsg(32611)))
            for layer in (traced, labels)
        )
        matched_m = true_roads.intersection(traced_roads.buffer(ROAD_TOLERANCE_M)).length
        yield f"Roads of Las Vegas | {matched_m / true_roads.length:.0%} matched, {traced_roads.length:.0f} m traced"

    def measure_time(self) -> Iterator[str]:
        """Yield the network's time for one tile, relative to that of `options.baseline`."""
        if not self.options.baseline:
            return
        models = [
            bundle.segmenter.student_network.create_tile_model()
            for bundle in (self.bundle, Bundle(self.options.baseline, threads=1))
        ]
        tiles = np.zeros((1, *models[0].tile_shape, 3), np.uint8)
        seconds = np.zeros((10, len(models)))
        for repeat, model_index in np.ndindex(seconds.shape):
            start = time.process_time()
            models[model_index].score_tiles(tiles)
            seconds[repeat, model_index] = time.process_time() - start
        yield f"Time for a tile, relative to the baseline | {np.divide(*seconds.min(axis=0)):.2f}"


def main() -> None:
    """Print the table."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("workspace", type=Path)
    parser.add_argument("--split", choices=("val", "test"), default="val")
    parser.add_argument("--model", default="default")
    parser.add_argument("--baseline", metavar="M", help="a bundle with the same tile size, to compare the time with")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="keep the results there, to look at them")
    options = parser.parse_args()
    with TemporaryDirectory() as scratch_directory:
        benchmark = Benchmark(options, options.keep or Path(scratch_directory))
        measurements = benchmark.measure_ious, benchmark.measure_verdicts, benchmark.measure_roads
        for measure in (*measurements, benchmark.measure_counts, benchmark.measure_time):
            for line in measure():
                print(f"| {line} |", flush=True)


if __name__ == "__main__":
    main()

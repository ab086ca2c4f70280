"""Train the two baselines on a workspace's dataset, and score them on test beside the pipeline's models.

    python benchmarks/baselines.py WORKSPACE NAME --out DIR [--core-minutes N]

Run `dvc repro` first. `--core-minutes` adds the tuned baseline with so much processor time: give the user and system
time of `time dvc repro train-NAME`. Trained baselines stay in DIR, so a second call only scores.
"""

import argparse
from pathlib import Path

import numpy as np
from safetensors.torch import load_file, save_file
from torch import nn

from overflight.bundle.manifest import read_manifest
from overflight.core.arrays import Array, ImageArray, Mask
from overflight.core.files import read_json, write_json
from overflight.core.memory import disable_malloc_trim
from overflight.core.progress import map_with_progress
from overflight.data.images import read_photo
from overflight.data.masks import read_mask
from overflight.datasets.dataset import Dataset, Sample, load_dataset
from overflight.evaluation.report_files import RESAMPLES_FILENAME
from overflight.evaluation.segmentation import ENSEMBLE_ROW
from overflight.metrics.bootstrap import GroupBootstrap
from overflight.metrics.stats import GroundTruth, SegmentationStats
from overflight.ops.resize import resize_nearest, upsample_mask
from overflight_flows.workspace import Workspace
from plain_recipes import MEAN, PlainRecipe, predict_mask

TEN_MINUTE_RECIPES = {"Stock": PlainRecipe(tuned=False, steps=280), "Tuned": PlainRecipe(tuned=True, steps=1000)}
"""The steps that two cores of a 2.6 GHz Xeon take in ten minutes."""


class BaselineBenchmark:
    """A dataset at the pipeline's working resolution."""

    def __init__(self, dataset: Dataset, max_side: int | None) -> None:
        self.dataset = dataset
        self.max_side = max_side
        self.classes = len(dataset.scheme.classes)
        self.bootstrap = GroupBootstrap([sample.group for sample in self._get_labelled_samples("test")])

    def load_or_train(self, recipe: PlainRecipe, stem: Path) -> tuple[nn.Module, dict[str, float]]:
        """Train a baseline, unless that has been done. Return it with its steps and processor seconds."""
        weights = stem.with_suffix(".safetensors")
        record = stem.with_suffix(".json")
        if not record.exists():
            pairs = [
                (image, resize_nearest(mask, image.shape))
                for image, mask in map(self._read_sample, self._get_labelled_samples("train"))
            ]
            network, steps, seconds = recipe.train(pairs, self.classes)
            save_file({name: value.contiguous() for name, value in network.state_dict().items()}, weights)
            write_json(record, {"steps": steps, "seconds": seconds})
        network = recipe.build_network(self.classes, pretrained=False)
        network.load_state_dict(load_file(weights))
        return network.eval(), read_json(record)

    def score_network(self, network: nn.Module) -> dict[str, Array]:
        """Score `network` on the test set, with the same bootstrap resamples as the `evaluate` stage."""
        test_samples = self._get_labelled_samples("test")
        scheme = self.dataset.scheme
        bootstrap = self.bootstrap

        def compute_image_stats(sample: Sample) -> SegmentationStats:
            image, mask = self._read_sample(sample)
            return GroundTruth(mask, scheme, bootstrap.grid).compare_mask(
                upsample_mask(predict_mask(network, image), mask.shape)
            )

        return bootstrap.compute_scores(
            SegmentationStats.concatenate_units(
                map_with_progress(compute_image_stats, test_samples, "Scoring", use_threads=False)
            ),
            scheme,
        )

    def _get_labelled_samples(self, split: str) -> list[Sample]:
        return [sample for sample in self.dataset.samples if sample.split == split and sample.mask]

    def _read_sample(self, sample: Sample) -> tuple[ImageArray, Mask]:
        mask = read_mask(self.dataset.directory / str(sample.mask), self.dataset.scheme)
        return read_photo(self.dataset.directory / sample.image, self.dataset.bands, self.max_side), mask


def format_score(bootstrap: GroupBootstrap, scores: Array, sign: str = "") -> str:
    """Write a score in percent, with its interval."""
    interval = bootstrap.interval(scores, -1 if sign else 0)
    return f"{100 * scores[0]:{sign}.1f} ({100 * interval[0]:.1f} to {100 * interval[1]:.1f})" if interval else ""


def main() -> None:
    """Print a Markdown table."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workspace", type=Path)
    parser.add_argument("name")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--core-minutes", type=int)
    parser.add_argument("--without", choices=("stock", "tuned"), action="append", default=[], help="leave it out")
    options = parser.parse_args()
    paths = Workspace(options.workspace).get_dataset_paths(options.name)
    benchmark = BaselineBenchmark(load_dataset(paths.data), read_manifest(paths.bundle).max_side)
    if benchmark.dataset.bands.count != len(MEAN):
        parser.error("the baselines take three bands")
    recipes = {name: recipe for name, recipe in TEN_MINUTE_RECIPES.items() if name.lower() not in options.without}
    if options.core_minutes:
        recipes[f"Tuned-{options.core_minutes}"] = PlainRecipe(tuned=True, seconds=60 * options.core_minutes)
    options.out.mkdir(parents=True, exist_ok=True)
    disable_malloc_trim()
    rows = {}
    for name, recipe in recipes.items():
        network, cost = benchmark.load_or_train(recipe, options.out / f"{options.name}-{name.lower()}")
        rows[f"{name}: {cost['steps']} steps, {cost['seconds'] / 60:.0f} core-minutes"] = benchmark.score_network(
            network
        )
    for name, scores in read_json(paths.reports / RESAMPLES_FILENAME).items():
        rows[name] = {key: np.array(values, float) for key, values in scores.items()}

    scheme = benchmark.dataset.scheme
    columns = ["miou", *(f"iou {scheme.names[index]}" for index in scheme.get_kind_indices("road")), "cldice road"]
    print("| |", " | ".join(columns), "| the ensemble's gain in miou |\n" + "|---" * (len(columns) + 2) + "|")
    for name, row in rows.items():
        gain = (
            format_score(benchmark.bootstrap, rows[ENSEMBLE_ROW]["miou"] - row["miou"], "+")
            if name != ENSEMBLE_ROW
            else ""
        )
        print(
            "|", " | ".join([name, *(format_score(benchmark.bootstrap, row[column]) for column in columns), gain]), "|"
        )


if __name__ == "__main__":
    main()

"""Measure on val what each part of the BDCI winner's recipe, OCR and GINet's unit add to a head on frozen tokens.

    python benchmarks/recipe.py WORKSPACE NAME --out DIR [--seeds 0 1 2] [--lines OCR ...]

Run `dvc repro prepare-NAME` first. The set needs a road and a water class. Predictions stay in DIR, so a second call
trains only what is new. Test is never read.
"""

import argparse
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np

from overflight.core.arrays import Mask
from overflight.datasets.prepared import PreparedSplit
from overflight.inference.fusion import EnsembleMember, fuse_predictions
from overflight.inference.onnx_model import OnnxNetwork, open_session
from overflight.inference.settings import FuseSettings, TTASettings
from overflight.inference.tta import MemberPrediction, predict_tta
from overflight.metrics.stats import GroundTruth, SegmentationStats
from overflight.models.class_embeddings import compute_class_embeddings
from overflight.models.export import export_onnx
from overflight.postprocessing.mask import repair_mask
from overflight.postprocessing.settings import CONTEST_REPAIR, KindRepair, RepairSettings
from overflight.training.dataset import CropDataset
from overflight.training.fit import fit_member
from overflight.training.samplers import sample_class_locations
from overflight.training.settings import MemberSettings
from overflight_flows.workspace import Workspace

TOKENS = {"stored": 100, "cnn": "mobilenet-short"}
HEAD = {"family": "vit", "tokens": TOKENS, "crop": 96, "steps": 400, "epochs": 1}
HEAD |= {"learning_rate": 0.003, "encoder_rate": 0.5, "weight_decay": 0.05}
CENTRE_LINES = {"loss": {"cross_entropy": 1, "dice": 1, "skeleton_recall": 0.3}}
FINE = {"zoom": 2, "crop": 64, "batch": 6}
ROWS: dict[str, dict[str, Any]] = {
    "Class-balanced crops": {},
    "Fine decoder": FINE,
    "Uniform crops": {"resample": {"rare_share": 0}},
    "Resampled road tiles": {"tiles": {"classes": "road"}},
    "Curriculum": {"tiles": {"classes": "road", "curriculum": [{"negatives": 0.5, "length": 2}, {"negatives": 1}]}},
    "Centre-line loss": CENTRE_LINES,
    "OCR": {"tokens": TOKENS | {"context": "ocr"}},
    "GINet's unit": {"tokens": TOKENS | {"context": "ginet"}},
    "road": {"class": "road"} | FINE | CENTRE_LINES,
    "water": {"class": "water"} | FINE | CENTRE_LINES,
}
ENSEMBLE_ROWS = ["Class-balanced crops", "Fine decoder", "Resampled road tiles", "Curriculum"]
BRIDGING = RepairSettings(road=KindRepair(bridge=8, min_area=32, keep_length=20))
LINES: dict[str, dict[str, Any]] = {
    **{row: {"rows": [row], "flips": False} for row in ROWS if "class" not in ROWS[row]},
    "Four flips": {"rows": ENSEMBLE_ROWS[:1]},
    "Soft vote": {"rows": ENSEMBLE_ROWS},
    "Hard vote": {"rows": ENSEMBLE_ROWS, "voting": "hard"},
    "Road specialist": {"rows": [*ENSEMBLE_ROWS, "road"], "thresholds": {"road": 0.75}},
    "Water specialist": {"rows": [*ENSEMBLE_ROWS, "water"], "thresholds": {"water": 0.75}},
    "The contest's repair": {"rows": ENSEMBLE_ROWS, "repair": CONTEST_REPAIR},
    "Bridging": {"rows": ENSEMBLE_ROWS, "repair": BRIDGING},
}
"""The arguments of `Trials.predict_masks` for each line of the table."""


class Trials:
    """The rows of one seed."""

    def __init__(self, prepared: Path, out: Path, seed: int) -> None:
        self.train, self.val = (PreparedSplit(prepared / split) for split in ("train", "val"))
        self.scheme = self.val.scheme
        self.out = out
        self.seed = seed

    def load_predictions(self, row: str, *, flips: bool = True) -> list[MemberPrediction]:
        """Return a row's predictions of val, after training it if DIR lacks them."""
        file = self.out / f"{row} {self.seed}.npz"
        if not file.exists():
            self._train_row(row, file)
        with np.load(file) as stored:
            views = 4 if flips else 1
            images = range(len(self.val))
            return [
                MemberPrediction(stored[f"{views} {index} labels"], stored[f"{views} {index} probabilities"])
                for index in images
            ]

    def _train_row(self, row: str, file: Path) -> None:
        settings = MemberSettings(**HEAD | ROWS[row])
        seed = 100 * self.seed + list(ROWS).index(row)
        names = settings.get_class_names(self.scheme)
        vectors = compute_class_embeddings(names, settings.graph, seed) if settings.needs_class_embeddings else None
        crops = CropDataset(self.train, sample_class_locations(self.train, seed), settings, seed)
        checkpoint, model = file.with_suffix(".ckpt"), file.with_suffix(".onnx")
        start = time.process_time()
        network, _ = fit_member(crops, self.val, checkpoint, vectors, token_cache_directory=self.out / "tokens")
        print(f"{row}, seed {self.seed}: {time.process_time() - start:.0f} core-seconds", flush=True)
        checkpoint.unlink()
        export_onnx(network, self.val.sample_tiles(1), model)
        tile_model = OnnxNetwork(open_session(model), network.backbone).create_tile_model()
        arrays: dict[str, Any] = {}
        for index in range(len(self.val)):
            for views in (TTASettings(views=("identity",)), TTASettings()):
                prediction = predict_tta(tile_model, self.val.read_pixels(index), views)
                outputs = {"labels": prediction.labels, "probabilities": prediction.probabilities}
                arrays |= {f"{views.passes} {index} {name}": value for name, value in outputs.items()}
        np.savez(file, **arrays)

    def predict_masks(
        self, rows: list[str], repair: RepairSettings | None = None, flips: bool = True, **vote: Any
    ) -> list[Mask]:
        """Fuse some rows, by default with a soft vote, and repair the result."""
        predictions = {row: self.load_predictions(row, flips=flips) for row in rows}
        all_classes = tuple(range(len(self.scheme.classes)))
        members = [
            EnsembleMember(row, tuple(self.scheme.resolve_class_names(row)), row)
            if "class" in ROWS[row]
            else EnsembleMember(row, all_classes)
            for row in rows
        ]
        masks = []
        for image_predictions in zip(*predictions.values(), strict=True):
            predictions_by_member = dict(zip(members, image_predictions, strict=True))
            fused = fuse_predictions(
                members, predictions_by_member.__getitem__, self.scheme, FuseSettings(**{"voting": "soft"} | vote)
            )
            masks.append(repair_mask(fused.mask, self.scheme, repair or RepairSettings(), fused.probabilities).mask)
        return masks


def main() -> None:
    """Print a Markdown table."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workspace", type=Path)
    parser.add_argument("name")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--lines", nargs="+", choices=LINES, default=list(LINES))
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    prepared = Workspace(options.workspace).get_dataset_paths(options.name).prepared
    val = PreparedSplit(prepared / "val")
    truths = [GroundTruth(np.array(val.read_mask(index)), val.scheme) for index in range(len(val))]
    table = defaultdict(list)
    for seed in options.seeds:
        trials = Trials(prepared, options.out, seed)
        for line in options.lines:
            masks = trials.predict_masks(**LINES[line])
            scores = SegmentationStats.concatenate_units(
                list(map(GroundTruth.compare_mask, truths, masks))
            ).summarise_scores(val.scheme)
            road = scores["connectivity"]["road"]
            table[line].append(100 * np.array([scores["miou"], road["cldice"], road["path"]]))
            print(f"{line}, seed {seed}: {table[line][-1].round(1)}", flush=True)
    print("| | Val mIoU, mean and range | Road clDice | Road paths |\n|---|---|---|---|")
    for line, values in table.items():
        mean, low, high = np.mean(values, axis=0), np.min(values, axis=0), np.max(values, axis=0)
        print(f"| {line} | {mean[0]:.1f} ({low[0]:.1f} to {high[0]:.1f}) | {mean[1]:.1f} | {mean[2]:.1f} |")


if __name__ == "__main__":
    main()

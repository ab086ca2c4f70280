"""Cross-validation: out-of-fold predictions, their metrics, and the report of likely label errors."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from overflight.core.arrays import Mask
from overflight.core.files import read_json, write_json, write_text
from overflight.core.progress import map_with_progress
from overflight.data.jinja import render_template
from overflight.data.masks import read_mask, write_mask
from overflight.data.tables import write_csv
from overflight.datasets.dataset import Dataset
from overflight.datasets.prepared import PreparedSplit
from overflight.evaluation.label_audit import SUSPECT_THRESHOLD, LabelEvidence, compute_label_evidence, score_labels
from overflight.evaluation.panels import render_mask_panels
from overflight.importers.split_table import EXCLUDE
from overflight.inference.tta import MemberFunction
from overflight.inference.vote import select_top_class
from overflight.metrics.bootstrap import GroupBootstrap
from overflight.metrics.stats import GroundTruth, SegmentationStats

_EVIDENCE_FILENAME = "evidence.json"


def predict_fold(held_out_split: PreparedSplit, predict: MemberFunction, output_directory: Path) -> None:
    """Run `predict` on `held_out_split`, and write each mask and its `LabelEvidence` to `output_directory`."""

    def predict_image(index: int) -> dict[str, Any]:
        probabilities = predict(held_out_split.read_pixels(index)).probabilities
        write_mask(
            output_directory / f"{index}.png",
            select_top_class(probabilities, held_out_split.scheme.indices_by_name),
            held_out_split.scheme,
        )
        return asdict(compute_label_evidence(held_out_split.read_mask(index), probabilities))

    write_json(
        output_directory / _EVIDENCE_FILENAME,
        map_with_progress(predict_image, range(len(held_out_split)), "Predicting the fold"),
    )


@dataclass(frozen=True)
class HeldOutImage:
    """Image `index` of `split`, with the prediction in `directory` of the fold that did not train on it."""

    fold: int
    split: PreparedSplit
    index: int
    directory: Path
    evidence: LabelEvidence

    @property
    def sample(self) -> dict[str, Any]:
        return self.split.samples[self.index]

    def read_predicted_mask(self) -> Mask:
        """Read the predicted mask, at the working resolution."""
        return read_mask(self.directory / f"{self.index}.png", self.split.scheme, "indices")


def read_fold(fold: int, held_out_split: PreparedSplit, directory: Path) -> list[HeldOutImage]:
    """Read the output that `predict_fold` wrote to `directory` for `held_out_split`. `fold` is the fold's index."""
    rows = read_json(directory / _EVIDENCE_FILENAME)
    return [
        HeldOutImage(fold, held_out_split, index, directory, LabelEvidence(**row)) for index, row in enumerate(rows)
    ]


def compute_cross_validation_metrics(images: list[HeldOutImage]) -> dict[str, Any]:
    """Return the pooled metrics of all out-of-fold `images`, with the 95% interval of the mIoU and each fold's mIoU."""
    scheme = images[0].split.scheme
    bootstrap = GroupBootstrap([image.sample["group"] for image in images])

    def compute_image_stats(image: HeldOutImage) -> SegmentationStats:
        return GroundTruth(np.array(image.split.read_mask(image.index)), scheme, bootstrap.grid).compare_mask(
            image.read_predicted_mask()
        )

    image_stats = map_with_progress(compute_image_stats, images, "Scoring the folds")
    unit_stats = SegmentationStats.concatenate_units(image_stats)
    fold_stats = [
        SegmentationStats.concatenate_units(
            [stats for stats, image in zip(image_stats, images, strict=True) if image.fold == fold]
        )
        for fold in sorted({image.fold for image in images})
    ]
    return unit_stats.summarise_scores(scheme) | {
        "miou_interval": bootstrap.describe_interval(bootstrap.compute_scores(unit_stats, scheme)["miou"]),
        "fold_miou": [fold.summarise_scores(scheme)["miou"] for fold in fold_stats],
    }


AUDIT_PAGE = "audit.html"
_MIN_GALLERY_SIZE, _MAX_GALLERY_SIZE = 12, 100


def write_audit_report(output_directory: Path, dataset: Dataset, images: list[HeldOutImage]) -> dict[str, Any]:
    """Write the label audit of the out-of-fold `images` of `dataset` to `output_directory`.

    Return the cross-validation metrics, with the number of likely label errors under the key `suspects`.
    """
    metrics = compute_cross_validation_metrics(images)
    write_json(output_directory / "metrics.json", metrics)
    write_json(output_directory / "headline.json", {"cv": {"miou": metrics["miou"]}})

    scores = score_labels([image.evidence for image in images], dataset.scheme)
    ranked = sorted(zip(scores, images, strict=True), key=lambda pair: -pair[0][0])
    splits = {sample.id: sample.split for sample in dataset.samples}
    rows: list[dict[str, Any]] = [
        {"rank": rank, "id": image.sample["id"], "split": splits[image.sample["id"]], "score": round(score, 2)}
        | {"reason": reason}
        for rank, ((score, reason), image) in enumerate(ranked, 1)
    ]
    write_csv(output_directory / "audit.csv", list(rows[0]), rows)
    suspects = dict.fromkeys((row["id"] for row in rows if row["score"] > SUSPECT_THRESHOLD), EXCLUDE)
    write_csv(output_directory / "exclude.csv", ["id", "split"], ({"id": name, "split": EXCLUDE} for name in suspects))
    split_rows = (
        {"id": sample.id, "split": suspects.get(sample.id, sample.split), "group": sample.group, "label": sample.label}
        for sample in dataset.samples
    )
    write_csv(output_directory / "splits.csv", ["id", "split", "group", "label"], split_rows)

    gallery_size = min(max(2 * len(suspects), _MIN_GALLERY_SIZE), _MAX_GALLERY_SIZE)
    gallery = [
        row | {"panels": _render_image_panels(image)}
        for row, (_, image) in zip(rows[:gallery_size], ranked, strict=False)
    ]
    page = render_template(
        "overflight.evaluation",
        AUDIT_PAGE,
        name=dataset.directory.name,
        scheme=dataset.scheme,
        metrics=metrics,
        images=len(images),
        suspects=suspects,
        gallery=gallery,
    )
    write_text(output_directory / AUDIT_PAGE, page)
    return metrics | {"suspects": len(suspects)}


def _render_image_panels(image: HeldOutImage) -> dict[str, str]:
    masks = {"label": image.split.read_mask(image.index), "out-of-fold prediction": image.read_predicted_mask()}
    return render_mask_panels(image.split.read_pixels(image.index), masks, image.split.scheme)

"""The training report: an HTML page, metrics, plots and sample overlays."""

import json
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from overflight.analysis.thresholds import Calibration
from overflight.bundle.layout import STUDENT
from overflight.calibration.scoring import ASK_COMMAND, ScoreTable
from overflight.calibration.search import SearchStep
from overflight.core.arrays import IGNORE
from overflight.core.files import write_json, write_text
from overflight.data.image_decoding import encode_data_url, write_image
from overflight.data.jinja import render_template
from overflight.datasets.prepared import PreparedSplit
from overflight.evaluation.auxiliary_scores import AuxiliaryResults
from overflight.evaluation.panels import render_mask_panels
from overflight.evaluation.plots import draw_curves, draw_search_steps, render_svg
from overflight.evaluation.report_files import (
    CURVES_PLOT_FILENAME,
    HEADLINE_FILENAME,
    IOU_PLOT_FILENAME,
    METRICS_FILENAME,
    OVERLAYS_DIRECTORY,
    REGISTRATION_PLACEHOLDER,
    REPORT_FILENAME,
    RESAMPLES_FILENAME,
    SCORES_FILENAME,
    UNREGISTERED_REPORT_FILENAME,
)
from overflight.evaluation.segmentation import (
    CONTEST_BASELINE_ROW,
    ENSEMBLE_ROW,
    FUSION_ROW,
    ComparedModels,
    Predictor,
    SplitEvaluation,
)
from overflight.inference.member import MemberRecord
from overflight.metrics.confusion import serialise_confusion, to_optional_float
from overflight.ops.draw import create_image_grid, create_preview, draw_overlay

_WORST_IMAGE_COUNT = 6
_OVERLAY_COUNT = 4


@dataclass(frozen=True)
class TrainingResults:
    """Everything that the training report shows."""

    name: str
    compared_models: ComparedModels
    records: dict[str, MemberRecord]
    best_member: str
    steps: list[SearchStep]
    val: SplitEvaluation
    test: SplitEvaluation
    calibration: Calibration
    labels: dict[str, ScoreTable]
    """The metrics of each flood classification method, by split name."""
    answers: dict[str, ScoreTable]
    auxiliary_results: dict[str, AuxiliaryResults] = field(default_factory=dict)

    @property
    def metrics(self) -> dict[str, Any]:
        """The metrics of the student, which `map` and `ask` use by default, and the mIoU of the ensemble."""
        reference_rows = {"best_member": self.best_member, "fusion": FUSION_ROW, "ensemble": ENSEMBLE_ROW}
        test_metrics = self.test.rows[STUDENT] | {
            f"{key}_miou": self.test.rows[row]["miou"] for key, row in reference_rows.items()
        }
        test_metrics["miou_interval"] = self.test.bootstrap.describe_interval(self.test.resamples[STUDENT]["miou"])
        if self.labels["test"] and self.calibration.flood:
            test_metrics["flood_label"] = self.labels["test"][self.calibration.flood.method]
        if self.answers["test"]:
            test_metrics["answers"] = self.answers["test"][ASK_COMMAND]
        val_metrics = {key: self.val.rows[STUDENT][key] for key in ("miou", "iou")}
        metrics = {"test": test_metrics, "val": val_metrics | {"ensemble_miou": self.val.rows[ENSEMBLE_ROW]["miou"]}}
        for name, auxiliary in self.auxiliary_results.items():
            for split, scores in metrics.items():
                label = {"flood_label": auxiliary.labels[split]} if auxiliary.labels[split] else {}
                scores.setdefault("sets", {})[name] = auxiliary.scores[split][STUDENT] | label
        return metrics

    @property
    def headline(self) -> dict[str, Any]:
        """The subset of `metrics` that `dvc metrics show` and `dvc exp show` print."""
        keys = {"test": ("miou", "ensemble_miou"), "val": ("miou",)}
        return {split: {key: self.metrics[split][key] for key in keys[split]} for split in keys}


def write_report(
    output_directory: Path, results: TrainingResults, val_split: PreparedSplit, predict: Predictor
) -> None:
    """Write the report of `results` to `output_directory`.

    Example images come from `val_split` through `predict`, so that inspecting them does not leak the test set.
    """
    write_json(output_directory / METRICS_FILENAME, results.metrics)
    write_json(output_directory / HEADLINE_FILENAME, results.headline)
    rows = {"val": results.val.rows, "test": results.test.rows, "labels": results.labels, "answers": results.answers}
    auxiliary_scores = {name: auxiliary.scores for name, auxiliary in results.auxiliary_results.items()}
    write_json(
        output_directory / SCORES_FILENAME,
        {"best_member": results.best_member, **rows} | ({"sets": auxiliary_scores} if auxiliary_scores else {}),
    )
    resamples = {
        row: {name: [to_optional_float(value) for value in values.round(4)] for name, values in scores.items()}
        for row, scores in results.test.resamples.items()
    }
    write_text(output_directory / RESAMPLES_FILENAME, json.dumps(resamples))
    iou = results.test.rows[STUDENT]["iou"]
    write_json(
        output_directory / IOU_PLOT_FILENAME,
        [{"class": name, "iou": value} for name, value in iou.items() if value is not None],
    )
    curves = [
        {"member": name} | {key: epoch[key] for key in ("step", "train_loss", "val_miou")}
        for name, record in results.records.items()
        for epoch in record.history
    ]
    write_json(output_directory / CURVES_PLOT_FILENAME, curves)
    _write_overlays(output_directory / OVERLAYS_DIRECTORY, results.compared_models, val_split, predict)

    page = render_template(
        "overflight.evaluation",
        "report.html",
        results=results,
        registration=REGISTRATION_PLACEHOLDER,
        scheme=results.compared_models.scheme,
        confusion=serialise_confusion(results.test.matrix, results.compared_models.scheme),
        charts={
            "loss": render_svg(partial(draw_curves, results.records, "loss")),
            "val": render_svg(partial(draw_curves, results.records, "val")),
            "steps": render_svg(partial(draw_search_steps, results.steps)),
        },
        fusion=FUSION_ROW,
        final=ENSEMBLE_ROW,
        contest_baseline=CONTEST_BASELINE_ROW,
        worst=_render_worst_images(results, val_split, predict),
    )
    for filename in (REPORT_FILENAME, UNREGISTERED_REPORT_FILENAME):
        write_text(output_directory / filename, page)


def _write_overlays(
    output_directory: Path, models: ComparedModels, val_split: PreparedSplit, predict: Predictor
) -> None:
    """Write (image, truth, prediction) sheets of the same few images of `val_split` for each of `models`."""
    for index in val_split.select_evenly_spaced(_OVERLAY_COUNT):
        thumbnail = create_preview(val_split.read_pixels(index))
        truth = draw_overlay(thumbnail, val_split.read_mask(index), models.scheme.palette)
        masks = models.predict_masks(predict, index, val_split.read_image(index))
        for model_name in (*(member.name for member in models.members), ENSEMBLE_ROW, STUDENT):
            contact_sheet = create_image_grid(
                [[thumbnail, truth, draw_overlay(thumbnail, masks[model_name], models.scheme.palette)]]
            )
            write_image(output_directory / model_name / f"val-{index}.jpg", contact_sheet)


def _render_worst_images(
    results: TrainingResults, val_split: PreparedSplit, predict: Predictor
) -> list[dict[str, Any]]:
    scheme = results.compared_models.scheme
    worst_images = []
    for index in np.argsort(results.val.error_rates, kind="stable")[::-1][:_WORST_IMAGE_COUNT].tolist():
        thumbnail = create_preview(val_split.read_pixels(index))
        masks = results.compared_models.predict_masks(predict, index, val_split.read_image(index))
        changed = np.where(masks[ENSEMBLE_ROW] != masks[FUSION_ROW], masks[ENSEMBLE_ROW], np.uint8(IGNORE))
        masks_by_caption = {
            "truth": val_split.read_mask(index),
            STUDENT: masks[STUDENT],
            f"best member: {results.best_member}": masks[results.best_member],
            "ensemble": masks[ENSEMBLE_ROW],
        }
        panels = render_mask_panels(thumbnail, masks_by_caption, scheme)
        panels["what repair changed in the ensemble"] = encode_data_url(
            draw_overlay(thumbnail // 3, changed, scheme.palette)
        )
        worst_images.append(
            {"id": val_split.samples[index]["id"], "error_rate": results.val.error_rates[index], "panels": panels}
        )
    return worst_images

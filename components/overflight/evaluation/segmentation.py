"""Evaluation of each member, the fusion, the repair and the student on a split, at full mask resolution."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import numpy as np

from overflight.bundle.layout import STUDENT
from overflight.core.arrays import IGNORE, Array, Mask
from overflight.core.errors import prefix_input_errors
from overflight.core.progress import map_with_progress
from overflight.core.scheme import Scheme
from overflight.data.images import LoadedImage
from overflight.data.masks import read_mask
from overflight.datasets.prepared import PreparedSplit
from overflight.inference.blocks import stitch_blocks
from overflight.inference.ensemble import EnsembleSpec
from overflight.inference.fusion import EnsembleMember, create_single_member_settings, fuse_predictions
from overflight.inference.settings import FuseSettings
from overflight.inference.tta import MemberFunction, MemberPrediction
from overflight.metrics.bootstrap import GroupBootstrap
from overflight.metrics.confusion import compute_class_iou, compute_error_rate, to_optional_float
from overflight.metrics.stats import GroundTruth, SegmentationStats
from overflight.ops.windows import PixelWindow, create_full_window
from overflight.postprocessing.settings import CONTEST_REPAIR, RepairSettings

# Each name contains a space, so it cannot collide with a member's name.
FUSION_ROW, ENSEMBLE_ROW, CONTEST_BASELINE_ROW = "fusion alone", "fusion and repair", "contest settings"

Predictor = Callable[[EnsembleMember, int, PixelWindow], MemberPrediction]
"""Maps (member, image index in the split, window) to the member's prediction."""


def create_member_predictor(
    split: PreparedSplit,
    models: Mapping[str, MemberFunction],
    get_cached: Callable[[EnsembleMember, int], MemberPrediction | None] = lambda member, index: None,
) -> Predictor:
    """Return a predictor for `split` that runs `models[member.name]`, unless `get_cached` has the whole image."""

    def predict(member: EnsembleMember, index: int, window: PixelWindow) -> MemberPrediction:
        image = split.read_pixels(index)
        if window == create_full_window(image.shape) and (prediction := get_cached(member, index)):
            return prediction
        return models[member.name](image[window])

    return predict


@dataclass(frozen=True)
class ComparedModels:
    """The models that the report compares: members, fusion, repair, the contest baseline and the student."""

    scheme: Scheme
    ensemble: EnsembleSpec
    """Includes the members that have zero weight."""
    contest_fusion: FuseSettings
    student: EnsembleSpec

    @cached_property
    def members(self) -> list[EnsembleMember]:
        return self.ensemble.describe_members(self.scheme)

    def predict_masks(self, predict: Predictor, index: int, image: LoadedImage) -> dict[str, Mask]:
        """Return each model's mask of `image` at working resolution, with the blocks and nodata that `map` uses.

        `index` is the image's index in the split, and is passed to `predict`. A specialist leaves other classes as
        `IGNORE`.
        """
        specs = {
            FUSION_ROW: self.ensemble.model_copy(update={"repair": RepairSettings()}),
            ENSEMBLE_ROW: self.ensemble,
            CONTEST_BASELINE_ROW: self.ensemble.model_copy(
                update={"fuse": self.contest_fusion, "repair": CONTEST_REPAIR}
            ),
            STUDENT: self.student,
        }

        def predict_window(window: PixelWindow) -> dict[str, Mask]:
            predict_cached = cache(lambda member: predict(member, index, window))
            masks = {member.name: self._predict_member_mask(member, predict_cached) for member in self.members}
            valid = image.crop_valid_mask(window)
            return masks | {
                row: spec.fuse_and_repair(predict_cached, self.scheme, valid).mask for row, spec in specs.items()
            }

        tile = self.student.members[STUDENT].record.tile
        return stitch_blocks(image.pixels.shape, tile, len(self.scheme.classes), predict_window)

    def _predict_member_mask(
        self, member: EnsembleMember, predict: Callable[[EnsembleMember], MemberPrediction]
    ) -> Mask:
        if member.specialty:
            return np.where(predict(member).probabilities[0] > 127, np.uint8(member.classes[0]), np.uint8(IGNORE))
        return fuse_predictions([member], predict, self.scheme, create_single_member_settings(member, [member])).mask


@dataclass(frozen=True)
class SplitEvaluation:
    """The scores of one split."""

    rows: dict[str, dict[str, Any]]
    """`miou`, `iou` and `connectivity` by model name: each member, the three `*_ROW` names and `STUDENT`."""
    error_rates: list[float]
    """For each image, the fraction of labelled pixels that the student misclassifies."""
    resamples: dict[str, dict[str, Array]]
    """Bootstrap resamples by model name and then by metric. Specialists have none."""
    bootstrap: GroupBootstrap
    matrix: Array
    """The student's confusion matrix."""

    def estimate_gain(self, row: str, baseline_row: str, metric: str = "miou") -> dict[str, Any]:
        """Return the paired difference in `metric` between `row` and `baseline_row`, with its 95% interval."""
        return self.bootstrap.summarise_estimate(self.resamples[row][metric] - self.resamples[baseline_row][metric], -1)


def evaluate_split(
    models: ComparedModels, split: PreparedSplit, dataset_directory: Path, predict: Predictor
) -> SplitEvaluation:
    """Score each of `models` on `split` from one confusion matrix. True masks are read from `dataset_directory`."""
    bootstrap = GroupBootstrap([sample["group"] for sample in split.samples])

    def score_image(index: int) -> dict[str, SegmentationStats]:
        path = dataset_directory / split.samples[index]["mask"]
        with prefix_input_errors(path):
            truth = GroundTruth(read_mask(path, models.scheme), models.scheme, bootstrap.grid)
        image = split.read_image(index)
        masks = models.predict_masks(predict, index, image)
        return {row: truth.compare_mask(image.upsample_to_source(mask)) for row, mask in masks.items()}

    image_stats = map_with_progress(score_image, range(len(split)), f"Scoring {split.directory.name}")
    rows = {}
    resamples = {}
    specialists = {member.name: member for member in models.members if member.specialty}
    for row in image_stats[0]:
        unit_stats = SegmentationStats.concatenate_units([stats_by_model[row] for stats_by_model in image_stats])
        rows[row] = unit_stats.summarise_scores(models.scheme)
        if row in specialists:
            rows[row] = _compute_specialist_scores(
                rows[row], unit_stats.sum_units().matrix[0], specialists[row], models.scheme
            )
        else:
            resamples[row] = bootstrap.compute_scores(unit_stats, models.scheme)
    error_rates = [compute_error_rate(stats_by_model[STUDENT].sum_units().matrix[0]) for stats_by_model in image_stats]
    matrix = sum(stats_by_model[STUDENT].sum_units().matrix[0] for stats_by_model in image_stats)
    return SplitEvaluation(rows, error_rates, resamples, bootstrap, np.asarray(matrix))


def _compute_specialist_scores(
    row: dict[str, Any], matrix: Array, member: EnsembleMember, scheme: Scheme
) -> dict[str, Any]:
    """Reduce `row` to the scores of the binary model `member`: the joint IoU of its classes, and their connectivity."""
    is_positive = np.isin(np.arange(len(matrix)), member.classes)
    predicted_positive = matrix[:, member.classes[0]]
    true_positives = predicted_positive[is_positive].sum()
    false_positives = predicted_positive[~is_positive].sum()
    iou = compute_class_iou(
        np.array([[true_positives, 0, matrix[is_positive].sum() - true_positives], [false_positives, 0, 0]])
    )[0]
    connectivity = {
        kind: scores
        for kind, scores in row["connectivity"].items()
        if {*scheme.get_kind_indices(kind)} == {*member.classes}
    }
    return {"miou": None, "iou": {member.specialty: to_optional_float(iou)}, "connectivity": connectivity}

"""The metrics of one or more models on the same images, with confidence intervals and paired differences."""

from dataclasses import dataclass
from functools import cached_property
from math import floor, log10
from typing import Any

from overflight.core.arrays import Array
from overflight.core.scheme import Scheme
from overflight.metrics.bootstrap import GroupBootstrap
from overflight.metrics.confusion import compute_error_rate, compute_iou_scores
from overflight.metrics.stats import SegmentationStats

_METRIC_NAMES = {"miou": "mIoU", "iou": "IoU of ", "cldice": "clDice of ", "path": "path score of "}
_MAX_DECIMALS = 4


@dataclass(frozen=True)
class ModelScores:
    """The results of one model in a `Comparison`."""

    origin: dict[str, Any]
    """The model's provenance: its hashes and its registry entry."""
    images: list[SegmentationStats]
    resamples: dict[str, Array]
    """Bootstrap resamples by metric name. Element 0 is the point estimate."""

    @cached_property
    def total(self) -> SegmentationStats:
        return SegmentationStats.concatenate_units(self.images).sum_units()

    @property
    def matrix(self) -> Array:
        """The confusion matrix, true classes by predicted classes. The last column counts unclassified pixels."""
        return self.total.matrix[0]  # type: ignore[no-any-return]


@dataclass(frozen=True)
class Comparison:
    """The result of `evaluate`. Scores range from 0 to 1, and are None for a class absent from truth and prediction."""

    scheme: Scheme
    images: list[str]
    groups: list[str]
    bootstrap: GroupBootstrap
    models: dict[str, ModelScores]
    data_hash: str
    notes: list[str]
    """How the images were grouped, and how classes were matched."""
    errors: list[str]
    """One error message for each image that was skipped for all models."""

    @property
    def metrics(self) -> dict[str, dict[str, Any]]:
        """By model: `miou`, `iou` by class, `connectivity` and the number of `images`."""
        return {
            name: model.total.summarise_scores(self.scheme) | {"images": len(self.images)}
            for name, model in self.models.items()
        }

    @property
    def intervals(self) -> dict[str, dict[str, dict[str, Any]]]:
        """By model, and then by `miou`, `iou CLASS`, `cldice KIND` or `path KIND`: `value` and 95% `interval`."""
        return {
            name: {key: self.bootstrap.summarise_estimate(values) for key, values in model.resamples.items()}
            for name, model in self.models.items()
        }

    @property
    def differences(self) -> dict[str, dict[str, dict[str, Any]]]:
        """Like `intervals`, for the paired difference between each later model and the first."""
        baseline_name, *other_names = self.models
        baseline = self.models[baseline_name].resamples
        return {
            name: {
                key: self.bootstrap.summarise_estimate(self.models[name].resamples[key] - baseline[key], -1)
                for key in baseline
            }
            for name in other_names
        }

    @property
    def verdicts(self) -> dict[str, str]:
        """For each later model: sentences that say whether it is better than the first, by mIoU and by other scores."""
        baseline_name = next(iter(self.models))
        verdicts = {}
        for name, differences in self.differences.items():
            signs = {key: _get_significant_sign(estimate) for key, estimate in differences.items()}
            relation = {1: "better than", -1: "worse than", 0: "not measurably better or worse than"}[signs.pop("miou")]
            sentences = [f"By mIoU, {name} is {relation} {baseline_name}."]
            for sign, word in ((1, "better"), (-1, "worse")):
                if metric_names := [format_metric_name(key) for key in signs if signs[key] == sign]:
                    sentences.append(f"It is {word} in: {', '.join(metric_names)}.")
            if self.bootstrap.groups == 1:
                sentences.append("The images form one group, so this may not hold elsewhere.")
            verdicts[name] = " ".join(sentences)
        return verdicts

    @property
    def image_rows(self) -> list[dict[str, Any]]:
        """A row for each image and model: `image`, `group`, `model`, `miou`, `error_rate` and `iou_CLASS`."""
        rows = []
        for index, (image, group) in enumerate(zip(self.images, self.groups, strict=True)):
            for name, model in self.models.items():
                matrix = model.images[index].matrix.sum(axis=0)
                image_scores = compute_iou_scores(matrix, self.scheme)
                row = {
                    "image": image,
                    "group": group,
                    "model": name,
                    "miou": image_scores.miou,
                    "error_rate": compute_error_rate(matrix),
                }
                rows.append(row | {f"iou_{key}": value for key, value in image_scores.iou.items()})
        return rows


def _get_significant_sign(estimate: dict[str, Any]) -> int:
    """Return 1 or -1 if the whole interval of the difference `estimate` is above or below 0, and 0 otherwise."""
    low, high = estimate["interval"] if estimate["value"] is not None and estimate["interval"] else (0, 0)
    return 1 if low > 0 else -1 if high < 0 else 0


def format_metric_name(key: str) -> str:
    """Return the display name of `key`, a key of `Comparison.intervals` such as `path road`."""
    metric, _, subject = key.partition(" ")
    return _METRIC_NAMES[metric] + subject


def format_estimate(estimate: dict[str, Any], *, is_difference: bool = False) -> str:
    """Format `estimate` and its interval as percentages. A small difference gets the decimals that show its sign."""
    if estimate["value"] is None or not estimate["interval"]:
        return "unknown"
    percentages = [100 * value for value in (estimate["value"], *estimate["interval"])]
    if is_difference and not any(percentages):
        return "no difference"
    decimals = min(max(1, -floor(log10(abs(percentages[0]) or 1))), _MAX_DECIMALS) if is_difference else 1
    return "{} ({} to {})".format(*(f"{value:{'+' * is_difference}.{decimals}f}" for value in percentages))

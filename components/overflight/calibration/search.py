"""Greedy search over settings, which accepts a step only if a bootstrap of the validation set confirms its gain."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import numpy as np
from pydantic import Field

from overflight.core.arrays import Array, Mask
from overflight.core.class_map import ClassMap
from overflight.core.progress import map_with_progress
from overflight.core.scheme import Scheme
from overflight.core.settings import Settings
from overflight.metrics.bootstrap import GroupBootstrap, draw_resample_counts
from overflight.metrics.confusion import compute_miou, compute_partial_confusion, compute_partial_miou
from overflight.metrics.stats import GroundTruth, SegmentationStats

Candidate = TypeVar("Candidate")
MaskFactory = Callable[[int], Callable[[Candidate], Mask]]
"""Loads an image by index, and returns a function from a candidate to that image's mask."""

_MIN_GAIN = 0.0005


class SelectSettings(Settings):
    """The objective of the search on the validation set, and the confidence that a step needs."""

    connectivity_weight: float = Field(default=0.5, ge=0, le=100)
    """The objective is mIoU plus this weight times connectivity, which is the mean of clDice and path score over road
    and water."""
    confidence: float = Field(default=0.9, ge=0, le=1)
    """The fraction of bootstrap resamples of the validation set in which a step must improve the objective."""


@dataclass(frozen=True)
class SearchStep:
    """The best variant of one attempted step. Scores are on the validation set, at the working resolution."""

    name: str
    kept: bool
    miou: float
    connectivity: float
    miou_gain: float
    connectivity_gain: float
    confidence: float | None
    """None for a starting point."""
    milliseconds: float
    """CPU time per image, excluding the members' inference."""
    passes: int
    """The total number of TTA passes per image."""


@dataclass(frozen=True)
class Trial:
    """The validation scores of one candidate."""

    miou: float
    connectivity: float
    objective: float
    bootstrap_objectives: Array
    """The objective on each bootstrap resample."""
    jackknife_objectives: Array
    """The objective with each group left out in turn. Empty if the validation set is a single group."""
    confusion_matrix: Array
    milliseconds: float


@dataclass(frozen=True)
class AuxiliaryValidationSet:
    """The true masks of an auxiliary dataset's validation set, in that dataset's scheme."""

    masks: Sequence[Mask]
    class_map: ClassMap
    weight: float


class ValidationScorer:
    """Scores all candidates on the validation set and on the same bootstrap resamples.

    Image indices cover the primary dataset first, then each auxiliary dataset. The mIoU is a weighted mean over the
    datasets. Connectivity is measured on the primary dataset only.
    """

    def __init__(
        self,
        masks: Sequence[Mask],
        groups: Sequence[str],
        scheme: Scheme,
        settings: SelectSettings,
        seed: int,
        auxiliary_sets: Sequence[AuxiliaryValidationSet] = (),
    ) -> None:
        self._auxiliary_sets = auxiliary_sets
        self._seed = seed
        self._partial_labels = [
            (mask, auxiliary_set.class_map) for auxiliary_set in auxiliary_sets for mask in auxiliary_set.masks
        ]
        self.image_count = len(masks) + len(self._partial_labels)
        self.scheme = scheme
        self.settings = settings
        self._bootstrap = GroupBootstrap(groups, seed)
        self.ground_truths = map_with_progress(
            lambda mask: GroundTruth(mask, scheme, self._bootstrap.grid), masks, "Reading val"
        )

    def score_candidates(
        self, candidates: Sequence[Candidate], mask_factory: MaskFactory[Candidate], progress_label: str
    ) -> list[Trial]:
        """Score `candidates` on the masks from `mask_factory`, loading each image once."""

        def score_image(image_index: int) -> list[tuple[Any, float]]:
            create_mask = mask_factory(image_index)
            results = []
            for candidate in candidates:
                start = time.thread_time()
                mask = create_mask(candidate)
                seconds = time.thread_time() - start
                results.append((self._compare_mask(image_index, mask), seconds))
            return results

        trials = []
        for results in zip(*map_with_progress(score_image, range(self.image_count), progress_label), strict=True):
            image_stats, seconds = zip(*results, strict=True)
            unit_stats = SegmentationStats.concatenate_units(image_stats[: len(self.ground_truths)])
            total_stats = unit_stats.sum_units()
            auxiliary_scores = self._score_auxiliary_sets(image_stats[len(self.ground_truths) :])
            miou, connectivity, objective = (
                float(value[0]) for value in self._compute_scores(total_stats, auxiliary_scores[0])
            )
            bootstrap_objectives = self._compute_scores(
                self._bootstrap.resample_stats(unit_stats), auxiliary_scores[1]
            )[2]
            jackknife_objectives = self._compute_scores(
                self._bootstrap.compute_jackknife(unit_stats), auxiliary_scores[0]
            )[2]
            milliseconds = 1000 * float(np.mean(seconds))
            trials.append(
                Trial(
                    miou,
                    connectivity,
                    objective,
                    bootstrap_objectives,
                    jackknife_objectives,
                    total_stats.matrix[0],
                    milliseconds,
                )
            )
        return trials

    def _compare_mask(self, image_index: int, mask: Mask) -> SegmentationStats | Array:
        if image_index < len(self.ground_truths):
            return self.ground_truths[image_index].compare_mask(mask)
        return compute_partial_confusion(mask, *self._partial_labels[image_index - len(self.ground_truths)])

    def _score_auxiliary_sets(self, matrices: Sequence[Array]) -> tuple[Array, Array]:
        """Return the auxiliary datasets' weighted mIoU term from per-image `matrices`: overall, and per resample."""
        total, resampled = np.zeros(1), np.zeros(1)
        for auxiliary_set in self._auxiliary_sets:
            set_matrices, matrices = (
                np.array(matrices[: len(auxiliary_set.masks)]),
                matrices[len(auxiliary_set.masks) :],
            )
            resampled_matrices = np.tensordot(draw_resample_counts(len(set_matrices), self._seed), set_matrices, 1)
            total = total + auxiliary_set.weight * np.nan_to_num(compute_partial_miou(set_matrices.sum(axis=0)))
            resampled = resampled + auxiliary_set.weight * np.nan_to_num(compute_partial_miou(resampled_matrices))
        return total, resampled

    def _compute_scores(self, stats: SegmentationStats, auxiliary_miou: Array) -> tuple[Array, Array, Array]:
        primary_weight = 1 - sum(auxiliary_set.weight for auxiliary_set in self._auxiliary_sets)
        miou = primary_weight * np.nan_to_num(compute_miou(stats.matrix, self.scheme)) + auxiliary_miou
        connectivity = stats.compute_connectivity_score()
        return miou, connectivity, miou + self.settings.connectivity_weight * connectivity


class GreedySearch(Generic[Candidate]):
    """A greedy search that records each attempted step."""

    def __init__(
        self, scorer: ValidationScorer, mask_factory: MaskFactory[Candidate], count_passes: Callable[[Candidate], int]
    ) -> None:
        self.scorer = scorer
        self.mask_factory = mask_factory
        self.count_passes = count_passes
        self.steps: list[SearchStep] = []

    def set_baseline(self, name: str, candidate: Candidate, trial: Trial | None = None) -> None:
        """Accept `candidate` unconditionally, and record it as `name`. It is scored unless `trial` is passed."""
        trial = trial or self.scorer.score_candidates([candidate], self.mask_factory, name)[0]
        self._record_step(name, candidate, trial, self.current_trial if self.steps else trial, None)
        self.current: Candidate = candidate
        self.current_trial: Trial = trial

    def try_step(self, variants: dict[str, Candidate], *, trusted: bool = False, required: bool = False) -> None:
        """Accept the best of `variants` whose gain is significant, if any.

        A gain is significant if enough bootstrap resamples show it and it does not depend on a single group, such as
        one mislabelled photo or one scene. A `trusted` step can hardly overfit, so any gain above `_MIN_GAIN` suffices.
        For a `required` step the best variant is accepted even if the objective decreases.
        """
        variants = {name: candidate for name, candidate in variants.items() if candidate != self.current}
        if not variants:
            return
        trials = self.scorer.score_candidates(list(variants.values()), self.mask_factory, next(iter(variants)))
        ranked = []
        for name, trial in zip(variants, trials, strict=True):
            gain = trial.objective - self.current_trial.objective
            confidence = float(np.mean(trial.bootstrap_objectives > self.current_trial.bootstrap_objectives))
            is_significant = confidence >= self.scorer.settings.confidence and bool(
                np.all(trial.jackknife_objectives > self.current_trial.jackknife_objectives)
            )
            ranked.append(
                (required or (gain > _MIN_GAIN and (trusted or is_significant)), gain, name, trial, confidence)
            )
        accepted, _, name, trial, confidence = max(ranked, key=lambda entry: entry[:2])
        self._record_step(name, variants[name], trial, self.current_trial, confidence, accepted=accepted)
        if accepted:
            self.current = variants[name]
            self.current_trial = trial

    def _record_step(
        self,
        name: str,
        candidate: Candidate,
        trial: Trial,
        previous_trial: Trial,
        confidence: float | None,
        *,
        accepted: bool = True,
    ) -> None:
        scores = (
            trial.miou,
            trial.connectivity,
            trial.miou - previous_trial.miou,
            trial.connectivity - previous_trial.connectivity,
        )
        self.steps.append(
            SearchStep(name, accepted, *scores, confidence, trial.milliseconds, self.count_passes(candidate))
        )

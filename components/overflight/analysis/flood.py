"""Image-level flood scores for models without the `flood_water` output. A score of 0.5 or more means flooded.

`ImageVerdict` takes the larger of the selected method's score and the score of the image's flooded buildings and
roads. `CONTENTS` adds nothing to the latter. The other methods can also detect floods that cover neither.
"""

from collections.abc import Mapping
from typing import Literal

import numpy as np
from pydantic import BaseModel
from scipy.special import expit

from overflight.core.arrays import IGNORE, Array, Mask
from overflight.core.scheme import Scheme
from overflight.ops.components import select_seeded_components
from overflight.ops.masks import count_class_pixels, create_class_mask

FLOOD_SCORE_THRESHOLD = 0.5
# These names contain a space, so they cannot collide with a classifier's name.
CONTENTS, PAPER_RULE, MASK_THRESHOLD, PROBE = "mask contents", "30% rule", "mask threshold", "student probe"
FLOOD_OUTPUT = "flood output"
"""The method of every model that has the `flood_water` output. `ImageVerdict` scores it."""


def compute_class_fractions(mask: Mask, scheme: Scheme) -> Array:
    """Return each class's fraction of the non-ignored pixels of `mask`, (classes,) float64."""
    counts = count_class_pixels(mask, len(scheme.classes))
    return counts / max(counts.sum(), 1)


def compute_flood_cover(mask: Mask, scheme: Scheme) -> tuple[Array, float]:
    """Return the flooded classes of `mask` plus adjacent water, (height, width) bool, and their pixel fraction.

    Ignored pixels are not counted. Adjacency is the only way to distinguish flood water from a lake in the labels.
    """
    region = select_seeded_components(
        create_class_mask(mask, scheme.flood_and_water_indices), create_class_mask(mask, scheme.flooded_indices)
    )
    return region, float(np.count_nonzero(region) / (np.count_nonzero(mask != IGNORE) or 1))


class CoverRule(BaseModel):
    """A threshold on the flooded fraction of a mask. The default is FloodNet's: more than 30% flood cover."""

    measure: Literal["cover", "classes"] = "cover"
    """`classes` is the fraction of the flooded classes. `cover` also counts adjacent water."""
    threshold: float = 0.3

    def compute_fraction(self, mask: Mask, scheme: Scheme) -> float:
        """Return the fraction of the non-ignored pixels of `mask` that `measure` counts, in [0, 1]."""
        flooded_fraction = compute_class_fractions(mask, scheme)[scheme.flooded_indices].sum()
        return (
            compute_flood_cover(mask, scheme)[1]
            if self.measure == "cover" and flooded_fraction
            else float(flooded_fraction)
        )

    def compute_score(self, mask: Mask, scheme: Scheme) -> float:
        """Return a score that increases with the flooded fraction of `mask`, and is 0.5 at `threshold`."""
        fraction = self.compute_fraction(mask, scheme)
        return fraction / (fraction + self.threshold + 1e-9)


class LinearProbe(BaseModel):
    """A logistic regression on the student's embedding that distinguishes floods from permanent water."""

    weights: list[float]
    bias: float
    min_water: float = 0
    """Below this fraction of wet pixels the score is 0, so that appearance alone never yields a flood label."""

    @staticmethod
    def build_features(embedding: Array, mask: Mask, scheme: Scheme) -> Array:
        """Concatenate `embedding`, (features,), with the square roots of `mask`'s class fractions, sorted by name."""
        return np.concatenate([embedding, np.sqrt(compute_class_fractions(mask, scheme)[scheme.indices_by_name])])

    def compute_score(self, embedding: Array, mask: Mask, scheme: Scheme) -> float:
        """Return the flood probability of an image from its mean `embedding`, (features,), and predicted `mask`."""
        if compute_class_fractions(mask, scheme)[scheme.flood_and_water_indices].sum() < self.min_water:
            return 0
        return float(expit(self.build_features(embedding, mask, scheme) @ np.array(self.weights) + self.bias))


class FloodRules(BaseModel):
    """The fitted flood classification methods, and the selected one."""

    method: str = MASK_THRESHOLD
    """`CONTENTS`, `PAPER_RULE`, `MASK_THRESHOLD`, `PROBE`, `FLOOD_OUTPUT`, or the name of a classifier."""
    mask: CoverRule
    probe: LinearProbe | None = None

    @property
    def builtin_methods(self) -> list[str]:
        """The methods that need no auxiliary network, simplest first."""
        if self.method == FLOOD_OUTPUT:
            return [FLOOD_OUTPUT]
        return [CONTENTS, PAPER_RULE, MASK_THRESHOLD, *([PROBE] if self.probe else [])]

    @property
    def uses_classifier(self) -> bool:
        return self.method not in self.builtin_methods


def compute_method_score(
    rules: FloodRules,
    method: str,
    mask: Mask,
    embeddings: Array,
    classifier_scores: Mapping[str, float],
    scheme: Scheme,
) -> float:
    """Return the flood score of `method`, in [0, 1].

    Args:
        rules: The fitted methods.
        method: One of `rules.builtin_methods`, or a key of `classifier_scores`.
        mask: The predicted mask.
        embeddings: The student's embeddings, (tiles, features).
        classifier_scores: The image's flood score by classifier name.
        scheme: The class scheme of `mask`.
    """
    if method in (CONTENTS, FLOOD_OUTPUT):
        return 0
    if method in classifier_scores:
        return classifier_scores[method]
    if method == PROBE and rules.probe:
        return rules.probe.compute_score(embeddings.mean(axis=0), mask, scheme)
    return (CoverRule() if method == PAPER_RULE else rules.mask).compute_score(mask, scheme)

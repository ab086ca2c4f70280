"""Detection of label errors, by comparing each true mask with an out-of-fold prediction.

A hard image also has many misclassified pixels, but the model is then uncertain. So each measure tests how much better
another label would explain the probabilities: any other label, one with a class replaced, or a shifted one.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np
from scipy.signal import fftconvolve

from overflight.core.arrays import Array, Mask
from overflight.core.scheme import Scheme
from overflight.ops.resize import compute_downscaled_shape, resize_nearest

SUSPECT_THRESHOLD = 4
"""The score above which an image is proposed for exclusion."""
_MAX_SIZE_PX = 256
_MAX_SHIFT_FRACTION = 0.2
"""As a fraction of the image's longer side."""
_PROBABILITY_EPSILON = 0.01
"""Added to each probability, so that a few pixels cannot dominate the loss."""
_MIN_SPREADS = np.array([0.1, 0.2, 0.01])


@dataclass(frozen=True)
class LabelEvidence:
    """Indicators that one mask is mislabelled. Losses are mean cross-entropies."""

    excess_loss: float
    """The log ratio of the mask's loss to the expected loss, which is the prediction's entropy."""
    relabel_gain: float
    """The largest loss reduction from relabelling one class, weighted by the square root of its pixel fraction."""
    relabel: tuple[int, int]
    """The class indices (labelled, proposed) of that relabelling."""
    shift_gain: float
    """The fraction of the loss that the best shift of the mask removes, beyond what any maximal shift does."""
    shift: tuple[int, int]
    """That shift as (down, right), in mask pixels."""


def compute_label_evidence(truth: Mask, probabilities: Array) -> LabelEvidence:
    """Compare `truth`, (height, width), with the out-of-fold `probabilities`, (classes, height, width) uint8."""
    shape = compute_downscaled_shape(truth.shape, min(_MAX_SIZE_PX, max(max(truth.shape) // 2, 1)))
    channels = np.array([cv2.resize(channel, shape[::-1], interpolation=cv2.INTER_AREA) for channel in probabilities])
    channels = channels.astype(np.float32) / 255
    one_hot = (resize_nearest(np.asarray(truth), shape) == np.arange(len(channels))[:, None, None]).astype(np.float32)
    pixel_counts = one_hot.sum(axis=(1, 2))
    if not pixel_counts.any():
        return LabelEvidence(0, 0, (0, 0), 0, (0, 0))
    losses = -np.log(channels + _PROBABILITY_EPSILON)
    pixel_losses = (one_hot * losses).sum(axis=0)
    labelled = one_hot.sum(axis=0)
    loss = pixel_losses.sum() / pixel_counts.sum()
    entropy = (channels * losses * labelled).sum() / pixel_counts.sum()

    loss_matrix = np.tensordot(one_hot, losses, ((1, 2), (1, 2)))
    loss_reductions = (loss_matrix.diagonal()[:, None] - loss_matrix) / np.sqrt(
        np.maximum(pixel_counts, 1) * pixel_counts.sum()
    )[:, None]
    best_relabel = np.unravel_index(loss_reductions.argmax(), loss_reductions.shape)

    max_shift_px = int(_MAX_SHIFT_FRACTION * max(shape))

    def compute_cross_correlation(moving: Array, fixed: Array) -> Array:
        padded = np.pad(fixed, ((0, 0), (max_shift_px, max_shift_px), (max_shift_px, max_shift_px)))
        return np.asarray(fftconvolve(padded, moving[:, ::-1, ::-1], "valid", axes=(1, 2)).sum(axis=0))

    # Both masks are scored on the same pixels of the prediction, so a single-class mask gains nothing.
    overlap = compute_cross_correlation(labelled[None], labelled[None])
    gains = compute_cross_correlation(labelled[None], pixel_losses[None]) - compute_cross_correlation(
        one_hot, losses * labelled
    )
    gains /= np.maximum(overlap, pixel_counts.sum() / 2)
    # A misregistered mask gives a peak. For a region of a wrong class, the gain only grows with the shift.
    peak = gains.max() - max(gains[[0, -1]].max(), gains[:, [0, -1]].max(), 0)
    down, right = (
        round((peak_index - max_shift_px) * len(truth) / shape[0])
        for peak_index in np.unravel_index(gains.argmax(), gains.shape)
    )
    return LabelEvidence(
        excess_loss=float(np.log((loss + 0.1) / (entropy + 0.1))),
        relabel_gain=float(loss_reductions.max()),
        relabel=(int(best_relabel[0]), int(best_relabel[1])),
        shift_gain=float(max(peak, 0) / (loss + 0.3)),
        shift=(down, right),
    )


def score_labels(evidence: Sequence[LabelEvidence], scheme: Scheme) -> list[tuple[float, str]]:
    """Return (score, reason) for each element of `evidence`. A score of 1 is about a measure's 85th percentile."""
    measures = np.array(
        [
            (image_evidence.excess_loss, image_evidence.relabel_gain, image_evidence.shift_gain)
            for image_evidence in evidence
        ]
    )
    median, percentile_85 = np.percentile(measures, [50, 85], axis=0)
    scores = (measures - median.clip(0)) / np.maximum(percentile_85 - median, _MIN_SPREADS)

    def describe_reason(image_evidence: LabelEvidence, image_scores: Array) -> str:
        # A mask of another image also gains a little from a shift, but a shifted mask loses most of its excess loss.
        if image_scores.argmax() == 2 and image_evidence.shift_gain > (1 - np.exp(-image_evidence.excess_loss)) / 3:
            return f"the mask fits better {_format_shift(*image_evidence.shift)}"
        if image_scores[1] >= min(image_scores[0], SUSPECT_THRESHOLD) / 2 and image_evidence.relabel_gain > 0:
            return f"its {scheme.names[image_evidence.relabel[0]]} looks like {scheme.names[image_evidence.relabel[1]]}"
        return "the model is sure of other classes"

    return [
        (float(image_scores.max()), describe_reason(image_evidence, image_scores))
        for image_evidence, image_scores in zip(evidence, scores, strict=True)
    ]


def _format_shift(down: int, right: int) -> str:
    parts = ((down, "down" if down > 0 else "up"), (right, "right" if right > 0 else "left"))
    return " and ".join(f"{abs(pixels)} pixels {direction}" for pixels, direction in parts if pixels)

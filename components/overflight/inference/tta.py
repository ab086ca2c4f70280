"""Test-time augmentation (TTA): predicting a flipped, rotated or scaled image, and inverting that on the logits."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import product

import cv2
import numpy as np

from overflight.core.arrays import Array, ImageArray
from overflight.inference.settings import TTASettings, View
from overflight.inference.sliding_window import TileModel, convert_logits_to_labels, predict_channels
from overflight.ops.resize import resize_image

_FLIPPED_AXES: dict[View, tuple[int, ...]] = {"hflip": (1,), "vflip": (0,), "rot180": (0, 1)}
_QUARTER_TURNS: dict[View, int] = {"rot90": 1, "rot270": 3}


@dataclass(frozen=True)
class MemberPrediction:
    """One member's prediction for one image, under TTA."""

    labels: Array
    """The argmax of each view, (views, height, width) uint8. For a specialist, 1 is positive."""
    probabilities: Array
    """Each output's probability, averaged over the views, (outputs, height, width) uint8 from 0 to 255."""
    binary_outputs: dict[str, Array] = field(default_factory=dict)
    """Each named binary output's probability, averaged over the views, (height, width) uint8 in percent."""


MemberFunction = Callable[[ImageArray], MemberPrediction]


def predict_tta(model: TileModel, image: ImageArray, settings: TTASettings) -> MemberPrediction:
    """Predict each view and scale of `settings`, and map the results back to the orientation and size of `image`."""
    labels = []
    total = None
    binary_totals: dict[str, Array] = {}
    for scale, view in product(settings.scales, settings.views):
        logits, binary_logits = model.split_channels(_predict_view(model, image, view, scale))
        for name, channel in binary_logits.items():
            probability = _compute_probabilities(channel[None], 100 / settings.passes)[0]
            binary_totals[name] = binary_totals.get(name, 0) + probability
        labels.append(convert_logits_to_labels(logits))
        probabilities = _compute_probabilities(logits, 255 / settings.passes)
        total = probabilities if total is None else np.add(total, probabilities, out=total)
    assert total is not None
    binary_outputs = {name: np.rint(percent).astype(np.uint8) for name, percent in binary_totals.items()}
    return MemberPrediction(np.array(labels), np.rint(total, out=total).astype(np.uint8), binary_outputs)


def _compute_probabilities(logits: Array, scale: float) -> Array:
    """Return the softmax of `logits`, computed in place, or the sigmoid of a single output, times `scale`."""
    if len(logits) == 1:
        return (1 + np.tanh(logits / 2)) * np.float32(scale / 2)  # type: ignore[no-any-return]
    logits -= logits.max(axis=0)
    np.exp(logits, out=logits)
    logits *= np.float32(scale) / logits.sum(axis=0)
    return logits


def _predict_view(model: TileModel, image: ImageArray, view: View, scale: float) -> Array:
    height, width = image.shape[:2]
    if scale != 1:
        image = resize_image(image, (max(1, round(height * scale)), max(1, round(width * scale))))
    axes = _FLIPPED_AXES.get(view, ())
    if axes and model.score_flipped:
        model = replace(model, score_tiles=partial(model.score_flipped, axes))
        axes = ()
    turns = _QUARTER_TURNS.get(view, 0)
    logits = predict_channels(model, np.rot90(np.flip(image, axes), turns))
    logits = np.ascontiguousarray(np.flip(np.rot90(logits, -turns, (1, 2)), tuple(axis + 1 for axis in axes)))
    return logits if scale == 1 else np.array([cv2.resize(channel, (width, height)) for channel in logits])

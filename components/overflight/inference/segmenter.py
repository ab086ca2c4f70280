"""Segmentation of an image, shared by `map`, `ask`, `calibrate` and `evaluate`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

import cv2
import numpy as np

from overflight.core.arrays import IGNORE, Array, ImageArray, Mask
from overflight.core.scheme import Scheme
from overflight.core.uncertainty import affects_every_pixel
from overflight.data.images import LoadedImage
from overflight.inference.bands import UNCERTAINTY, WATER_PROBABILITY, PredictionBands
from overflight.inference.blocks import stitch_blocks
from overflight.inference.ensemble import EnsembleSpec, MemberSpec, Prediction
from overflight.inference.onnx_model import OnnxNetwork
from overflight.inference.sliding_window import compute_tile_windows
from overflight.inference.tta import MemberPrediction, predict_tta
from overflight.ops.windows import PixelWindow, get_window_shape

_MIN_TILE_COVERAGE = 0.8
"""A tile with less valid imagery than this fraction of the best-covered tile's has no reliable embedding."""


@dataclass(frozen=True)
class Segmentation:
    """The prediction for one image, with the inputs of its analysis."""

    prediction: Prediction
    bands: PredictionBands
    """The prediction's bands, with `IGNORE` in the mask where the image has no data."""
    embeddings: Array
    """The student's embeddings, (tiles, features)."""

    @property
    def mask(self) -> Mask:
        return self.bands.mask

    @cached_property
    def confidence(self) -> float:
        """The mean confidence over the valid pixels, in percent."""
        return cv2.mean(self.prediction.confidence, (self.bands.mask != IGNORE).view(np.uint8))[0]


@dataclass(frozen=True)
class Segmenter:
    """A student, and optionally an ensemble that predicts the classes instead. It is thread-safe.

    Binary outputs and embeddings always come from the student, on which the thresholds were calibrated.
    """

    scheme: Scheme
    student: EnsembleSpec
    student_network: OnnxNetwork
    ensemble: EnsembleSpec | None = None
    member_networks: Mapping[str, OnnxNetwork] = field(default_factory=dict)
    compute_ood_ratios: Callable[[Array], Array] = lambda embeddings: np.zeros(len(embeddings))
    """Maps embeddings, (tiles, features), to their relative distances. A tile above 1 is out of distribution."""

    @property
    def _student_member(self) -> MemberSpec:
        return next(iter(self.student.members.values()))

    @property
    def tile_shape(self) -> tuple[int, int]:
        return self._student_member.record.tile

    def predict_student(self, image: ImageArray) -> tuple[MemberPrediction, Array]:
        """Return the student's prediction for `image`, before class weights and repair, and its tile embeddings."""
        embeddings: list[Array] = []
        prediction = predict_tta(self.student_network.create_tile_model(embeddings), image, self._student_member.views)
        return prediction, np.array(embeddings)

    def predict_block(
        self,
        image: ImageArray,
        valid_mask: Array | None,
        embeddings: list[Array] | None = None,
        *,
        is_uncertain: bool = False,
    ) -> Prediction:
        """Predict `image` in one pass, with unbounded memory.

        Args:
            image: (height, width, bands) uint8, at the working resolution.
            valid_mask: The pixels that have imagery, (height, width) bool, or None for all.
            embeddings: A list to which the embedding of each tile is appended.
            is_uncertain: Whether to mark every pixel as uncertain, and not only out-of-distribution tiles.
        """
        student_prediction, tile_embeddings = self.predict_student(image)
        if embeddings is not None:
            embeddings.extend(tile_embeddings)
        prediction = (
            self.ensemble.predict(
                lambda name: self.member_networks[name].create_tile_model(), image, self.scheme, valid_mask
            )
            if self.ensemble
            else self.student.fuse_and_repair(lambda member: student_prediction, self.scheme, valid_mask)
        )
        assert prediction.probabilities is not None
        water_probability = prediction.probabilities[self.scheme.flood_and_water_indices].sum(axis=0)
        uncertain = np.full(image.shape[:2], is_uncertain)
        if not is_uncertain:
            windows = compute_tile_windows(image.shape, self.tile_shape)
            is_ood = self.compute_ood_ratios(tile_embeddings[: len(windows)]) > 1
            uncertain = _create_ood_mask(windows, is_ood, ~uncertain if valid_mask is None else valid_mask)
        scores = {
            WATER_PROBABILITY: (100 * water_probability + 0.5).astype(np.uint8),
            UNCERTAINTY: uncertain * np.uint8(100),
        }
        return replace(prediction, scores=student_prediction.binary_outputs | scores)

    def predict(self, image: LoadedImage, embeddings: list[Array] | None = None) -> Prediction:
        """Predict `image`, of any size at the working resolution, block by block."""

        def predict_window(window: PixelWindow) -> dict[str, Array]:
            prediction = self.predict_block(
                image.pixels[window],
                image.crop_valid_mask(window),
                embeddings,
                is_uncertain=affects_every_pixel(image.uncertainty_reasons),
            )
            layers = {"mask": prediction.mask, "added": prediction.added, "confidence": prediction.confidence}
            if prediction.probabilities is not None and get_window_shape(window) == image.pixels.shape[:2]:
                layers["probabilities"] = prediction.probabilities
            return layers | prediction.scores

        layers = stitch_blocks(image.pixels.shape, self.tile_shape, len(self.scheme.classes), predict_window)
        mask, added, confidence = (layers.pop(name) for name in ("mask", "added", "confidence"))
        return Prediction(mask, added, confidence, layers.pop("probabilities", None), layers)

    def segment_image(self, image: LoadedImage) -> Segmentation:
        """Predict `image`, and return the result with the student's embeddings."""
        embeddings: list[Array] = []
        prediction = self.predict(image, embeddings)
        return Segmentation(prediction, prediction.to_bands(image.valid), np.array(embeddings))


def _create_ood_mask(windows: list[PixelWindow], is_ood: Array, valid_mask: Array) -> Array:
    """Return the pixels of the `windows` for which `is_ood` is set, (height, width) bool.

    Nodata distorts an embedding, so a window that is poorly covered by `valid_mask` is flagged only if the nearest
    well-covered window is flagged too.
    """
    coverage = np.array([np.count_nonzero(valid_mask[window]) for window in windows])
    reliable_indices = np.flatnonzero(coverage >= _MIN_TILE_COVERAGE * coverage.max())
    origins = np.array([(rows.start, columns.start) for rows, columns in windows])
    ood_mask = np.zeros_like(valid_mask)
    for index in np.flatnonzero(is_ood).tolist():
        distances = np.linalg.norm(origins[reliable_indices] - origins[index], axis=1)
        ood_mask[windows[index]] |= is_ood[reliable_indices[distances.argmin()]]
    return ood_mask

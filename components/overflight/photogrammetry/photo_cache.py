"""The cached prediction, pixels and keypoints of a photo with a position, so that inference is not repeated."""

from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
import simplejpeg

from overflight.core.arrays import Array, ImageArray
from overflight.core.scheme import Scheme
from overflight.data.camera_tags import CameraTags
from overflight.data.images import LoadedImage
from overflight.inference.bands import SCORE_BANDS, UNCERTAINTY, WATER_PROBABILITY, PredictionBands
from overflight.inference.ensemble import Prediction
from overflight.ops.components import dilate_region
from overflight.ops.draw import convert_to_rgb
from overflight.ops.masks import create_class_mask
from overflight.photogrammetry.features import Features, detect_features

PROBABILITY_STRIDE = 2
"""The downsampling factor at which probabilities are cached and blended. The networks' output is no finer."""


def approximate_probabilities(mask: Array, confidence: Array, class_count: int) -> Array:
    """Approximate (`class_count`, height, width) float32 probabilities from `mask` and `confidence` in percent."""
    return np.asarray((mask == np.arange(class_count)[:, None, None]) * (confidence / np.float32(100)), np.float32)


def save_photo_cache(path: Path, image: LoadedImage, prediction: Prediction, tags: CameraTags, scheme: Scheme) -> None:
    """Save `tags`, the keypoints and pixels of `image`, and the bands of `prediction` as an NPZ at `path`.

    All probabilities are 0 at invalid pixels. No keypoints are detected on the wet classes of `scheme`.
    """
    probabilities = prediction.probabilities
    if probabilities is None:
        probabilities = approximate_probabilities(prediction.mask, prediction.confidence, len(scheme.classes))
    if image.valid is not None:
        probabilities = probabilities * image.valid
    size = [-(-size_px // PROBABILITY_STRIDE) for size_px in prediction.mask.shape[::-1]]
    channels = [
        cv2.convertScaleAbs(cv2.resize(channel, size, interpolation=cv2.INTER_AREA), alpha=255)
        for channel in probabilities
    ]
    bands = prediction.to_bands()
    scores = [cv2.resize(getattr(bands, name), size, interpolation=cv2.INTER_AREA) for name in SCORE_BANDS]
    rgb_image = convert_to_rgb(image.pixels)
    features = detect_features(
        rgb_image if image.detailed_pixels is None else convert_to_rgb(image.detailed_pixels),
        ~dilate_region(create_class_mask(prediction.mask, scheme.surface_water_indices), 5),
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    np.savez(
        path,
        tags=tags.model_dump_json(),
        shape=image.source_shape[:2],
        working_side=max(rgb_image.shape),
        points=features.points,
        descriptors=features.descriptors,
        picture=np.frombuffer(simplejpeg.encode_jpeg(rgb_image, 90), np.uint8),
        classes=len(channels),
        probabilities=cv2.imencode(".png", np.vstack(channels))[1],
        scores=cv2.imencode(".png", np.vstack(scores))[1],
    )


@dataclass(frozen=True)
class PhotoCache:
    """A lazy reader of the cache file of one photo."""

    path: Path

    def _read_arrays(self, *names: str) -> list[Array]:
        with np.load(self.path) as arrays:
            return [arrays[name] for name in names]

    def read_header(self) -> tuple[CameraTags, tuple[int, ...], int]:
        """Return the camera tags, the original (height, width), and the longer side in working pixels."""
        tags, shape, working_size_px = self._read_arrays("tags", "shape", "working_side")
        return CameraTags.model_validate_json(str(tags)), tuple(shape.tolist()), int(working_size_px)

    def read_features(self) -> Features:
        """Return the keypoints, none of which lies on water."""
        return Features(*self._read_arrays("points", "descriptors"))

    def read_image(self) -> ImageArray:
        """Return the photo as (height, width, 3) uint8 RGB, at the working resolution."""
        return np.asarray(simplejpeg.decode_jpeg(self._read_arrays("picture")[0].tobytes()))

    def read_probabilities(self) -> Array:
        """Return the class probabilities as (classes, height, width) uint8, scaled to the range 0 to 255."""
        class_count, encoded = self._read_arrays("classes", "probabilities")
        stacked = np.asarray(cv2.imdecode(encoded, cv2.IMREAD_GRAYSCALE))
        return stacked.reshape(int(class_count), -1, stacked.shape[1])

    def read_scores(self, probabilities: Array, scheme: Scheme, *, is_unsuitable: bool) -> Array:
        """Return `SCORE_BANDS` as (bands, height, width) uint8, in percent.

        A cache of format 1 has none. They are then derived from its `probabilities` for the classes of `scheme`, and
        every pixel is uncertain if the photo `is_unsuitable`.
        """
        with np.load(self.path) as arrays:
            if "scores" in arrays:
                stacked = np.asarray(cv2.imdecode(arrays["scores"], cv2.IMREAD_GRAYSCALE))
                return stacked.reshape(-1, *probabilities.shape[1:])
        water = (probabilities[scheme.flood_and_water_indices].sum(axis=0) * (100 / 255)).round().astype(np.uint8)
        scores = {WATER_PROBABILITY: water, UNCERTAINTY: np.full_like(water, 100 * is_unsuitable)}
        return np.array(PredictionBands.from_scores(water, water, water, scores)[-len(SCORE_BANDS) :])

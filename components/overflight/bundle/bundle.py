"""Inference with a model bundle."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import shapely

from overflight.analysis.image_analysis import ImageAnalysis
from overflight.analysis.ood import OODDetector
from overflight.analysis.thresholds import OOD_DETECTOR_FILENAME
from overflight.bundle.layout import (
    DEFAULT_MODEL,
    MANIFEST_FILENAME,
    MEMBERS,
    STUDENT,
    get_backbone_relative_path,
    get_origin_path,
    resolve_bundle_directory,
)
from overflight.bundle.manifest import RESTORE_ADVICE, read_manifest
from overflight.core.arrays import Array, ImageArray, Mask
from overflight.core.errors import InputError
from overflight.core.files import hash_file, read_json
from overflight.data.images import LoadedImage
from overflight.inference.auxiliary import CLASSIFIERS, OnnxImageModel
from overflight.inference.bands import DEFAULT_PIXEL_M, InMemoryPrediction
from overflight.inference.blocks import stitch_blocks
from overflight.inference.ensemble import MemberSpec, Prediction
from overflight.inference.member import ONNX_FILENAME
from overflight.inference.onnx_model import NetworkLoader, OnnxNetwork
from overflight.inference.segmenter import Segmenter
from overflight.ops.resize import downscale_image
from overflight.ops.windows import PixelWindow


@dataclass(frozen=True)
class ImagePrediction:
    """A bundle's prediction for one image, with its analysis."""

    prediction: Prediction
    analysis: ImageAnalysis
    ood_ratio: float
    """The median OOD distance of the image's tiles, divided by `max_distance`."""

    @property
    def uncertainty_reasons(self) -> tuple[str, ...]:
        return self.analysis.verdict.uncertainty_reasons

    @property
    def unsure(self) -> bool:
        return bool(self.uncertainty_reasons)


class Bundle:
    """A loaded model bundle. It is thread-safe."""

    def __init__(self, folder: str | Path = DEFAULT_MODEL, *, ensemble: bool = False, threads: int = 0) -> None:
        """Open a bundle, and verify the checksum of each file that it needs.

        Args:
            folder: The bundle's directory. The default is the packaged flood model.
            ensemble: Predict masks with the full ensemble instead of the student.
            threads: The number of threads for one prediction. 0 uses all cores.
        """
        self.directory = resolve_bundle_directory(folder)
        self.manifest = manifest = read_manifest(self.directory)
        self.scheme = manifest.scheme
        self.uses_ensemble = ensemble
        if ensemble and not manifest.ensemble:
            raise InputError(
                f"{self.directory} holds only its student network. "
                "Omit --ensemble, or specify a bundle with an ensemble."
            )
        for name in manifest.files if ensemble else manifest.student_files:
            path = self.directory / name
            if not path.is_file() or hash_file(path) != manifest.files[name]:
                raise InputError(f"{path} is damaged or missing. {RESTORE_ADVICE}")
        loader = NetworkLoader(threads)

        def open_network(network_directory: str, member: MemberSpec) -> OnnxNetwork:
            record = member.record
            backbone = self.get_listed_path(get_backbone_relative_path(record)) if record.backbone else self.directory
            return loader.open_network(record, self.get_listed_path(f"{network_directory}/{ONNX_FILENAME}"), backbone)

        ensemble_spec = manifest.ensemble if ensemble else None
        members = ensemble_spec.members if ensemble_spec else {}
        ood_detector = OODDetector.from_npz(self.get_listed_path(OOD_DETECTOR_FILENAME))
        self.segmenter = Segmenter(
            self.scheme,
            manifest.student,
            open_network(STUDENT, manifest.student.members[STUDENT]),
            ensemble_spec,
            {name: open_network(f"{MEMBERS}/{name}", member) for name, member in members.items()},
            lambda embeddings: ood_detector.compute_distances(embeddings) / manifest.calibration.max_distance,
        )
        flood = manifest.calibration.flood
        self._classifiers = {}
        if flood and flood.uses_classifier:
            folder = self.get_listed_path(f"{CLASSIFIERS}/{flood.method}/{ONNX_FILENAME}").parent
            self._classifiers[flood.method] = OnnxImageModel(folder, threads)

    def get_listed_path(self, name: str) -> Path:
        """Return the path of the file `name`. Raise `InputError` if the manifest does not list it."""
        if name not in self.manifest.files:
            raise InputError(
                f"{self.directory / MANIFEST_FILENAME} is damaged: it does not list {name}. {RESTORE_ADVICE}"
            )
        return self.directory / name

    def origin(self) -> dict[str, Any]:
        """Return the model's provenance: its name, its hashes and, if it is registered, its registry entry."""
        manifest = self.manifest
        origin_path = get_origin_path(self.directory)
        provenance = {
            "name": manifest.name,
            "network": "ensemble" if self.uses_ensemble else "student",
            "bundle": hash_file(self.directory / MANIFEST_FILENAME),
            "data_hash": manifest.data_hash,
            "code_version": manifest.code_version,
        }
        registered = read_json(origin_path) if origin_path.is_file() else {}
        registered.pop("card", None)
        return provenance | registered if registered.get("bundle") == provenance["bundle"] else provenance

    def predict(self, photo: ImageArray) -> Mask:
        """Return scheme indices, (height, width) uint8, for `photo`, an array as `read_photo` returns it.

        Raises:
            InputError: `photo` is not (height, width, bands) uint8 with the model's number of bands.
        """
        image = self._to_working_resolution(photo)
        return image.upsample_to_source(self.segmenter.predict(image).mask)

    def predict_probabilities(self, photo: ImageArray) -> Array:
        """Return class probabilities for `photo`, (classes, height, width) float32, in the order of `scheme.names`.

        They precede repair, so the mask of `predict` differs from their argmax at repaired pixels.

        Raises:
            InputError: As for `predict`.
        """
        image = self._to_working_resolution(photo)

        def predict_window(window: PixelWindow) -> dict[str, Array]:
            probabilities = self.segmenter.predict_block(image.pixels[window], None).probabilities
            assert probabilities is not None
            return dict(zip(self.scheme.names, probabilities, strict=True))

        channels = stitch_blocks(
            image.pixels.shape, self.segmenter.tile_shape, len(self.scheme.classes), predict_window
        )
        return np.array([cv2.resize(channel, photo.shape[1::-1]) for channel in channels.values()])

    def _to_working_resolution(self, photo: ImageArray) -> LoadedImage:
        if photo.dtype != np.uint8 or photo.shape[2:] != (self.manifest.bands.count,):
            raise InputError(
                f"the model takes uint8 pixels of shape (height, width, {self.manifest.bands.count}), "
                f"but `photo` is {photo.dtype} of shape {photo.shape}. Load the image with `read_photo`."
            )
        return LoadedImage(downscale_image(photo, self.manifest.max_side), photo.shape[:2])

    def analyse_image(self, image: LoadedImage, permanent_water: shapely.Geometry | None = None) -> ImagePrediction:
        """Predict and analyse `image`, which must be at the working resolution.

        `permanent_water` is in its pixels, as `FloodStateClassifier` takes it.
        """
        segmentation = self.segmenter.segment_image(image)
        classifiers = {} if image.is_mosaic else self._classifiers
        analysis = ImageAnalysis(
            InMemoryPrediction(segmentation.bands, self.manifest.ground_resolution or DEFAULT_PIXEL_M),
            self.scheme,
            self.manifest.calibration,
            image.uncertainty_reasons,
            permanent_water,
            None if image.is_mosaic else segmentation.embeddings,
            {name: model.predict_flood_score(image.pixels) for name, model in classifiers.items()},
        )
        ood_ratio = float(np.median(self.segmenter.compute_ood_ratios(segmentation.embeddings)))
        return ImagePrediction(segmentation.prediction, analysis, ood_ratio)

"""A dataset's student and auxiliary models, for the stages that run them."""

from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from overflight.calibration.samples import AuxiliaryModels, SamplePrediction, predict_auxiliary_split, predict_split
from overflight.core.arrays import Array, ImageArray
from overflight.core.files import hash_array, hash_file, hash_values, read_json, write_file_atomically
from overflight.datasets.auxiliary import AuxiliaryDataset
from overflight.datasets.full_split import FullSplit
from overflight.datasets.prepared import RESOLUTION_FILENAME, PreparedSplit
from overflight.inference.bands import DEFAULT_PIXEL_M
from overflight.inference.ensemble import EnsembleSpec
from overflight.inference.member import ONNX_FILENAME
from overflight.inference.onnx_model import NetworkLoader
from overflight.inference.segmenter import Segmenter
from overflight.inference.tta import MemberPrediction
from overflight_flows.workspace import DatasetPaths

_MAX_CACHE_BYTES = 2_000_000_000


@dataclass(frozen=True, kw_only=True)
class CachingSegmenter(Segmenter):
    """Caches the student's predictions on disk, so that `tune`, `calibrate` and `evaluate` compute each once."""

    cache_directory: Path
    entry_sizes: list[int] = field(default_factory=list)
    """The size in bytes of each prediction that this process has cached."""

    @classmethod
    def from_paths(
        cls, paths: DatasetPaths, student: EnsembleSpec, loader: NetworkLoader | None = None
    ) -> "CachingSegmenter":
        """Load the trained student of `paths` with the specification `student`."""
        network = (loader or NetworkLoader(1, paths.token_cache)).open_directory(paths.student)
        code_hash = paths.workspace.get_fingerprint_path("tune").read_text()
        key = hash_values(
            hash_file(paths.student / ONNX_FILENAME), network.backbone and network.backbone.hash, code_hash
        )
        scheme = PreparedSplit(paths.prepared / "val").scheme
        return cls(scheme, student, network, cache_directory=paths.scratch / f"predictions-{key[:16]}")

    def predict_student(self, image: ImageArray) -> tuple[MemberPrediction, Array]:
        path = self.cache_directory / f"{hash_array(image)}.npz"
        with suppress(FileNotFoundError), np.load(path) as archive:
            binary_outputs = {name: archive[name] for name in self.student_network.binary_outputs}
            return MemberPrediction(archive["labels"], archive["probabilities"], binary_outputs), archive["embeddings"]
        prediction, embeddings = super().predict_student(image)
        if sum(self.entry_sizes) < _MAX_CACHE_BYTES:
            arrays = {"labels": prediction.labels, "probabilities": prediction.probabilities, "embeddings": embeddings}
            arrays |= prediction.binary_outputs
            self.entry_sizes.append(sum(array.nbytes for array in arrays.values()))
            with suppress(FileNotFoundError), write_file_atomically(path) as temporary_path:
                np.savez(temporary_path, allow_pickle=False, **arrays)
        return prediction, embeddings


class StudentRunner:
    """Runs the exported networks, as `map` and `ask` will."""

    def __init__(self, paths: DatasetPaths, loader: NetworkLoader | None = None) -> None:
        self.student = EnsembleSpec.model_validate_json(paths.student_spec.read_bytes())
        self.segmenter = CachingSegmenter.from_paths(paths, self.student, loader)
        self._uncached_segmenter = Segmenter(self.segmenter.scheme, self.student, self.segmenter.student_network)
        self._pixel_m = read_json(paths.prepared / RESOLUTION_FILENAME) or DEFAULT_PIXEL_M
        self.auxiliary_models = AuxiliaryModels(
            paths.get_model_directories("classifiers"), paths.get_model_directories("answerers"), paths.features
        )

    def predict_split(self, full_split: FullSplit, *, scored: bool, rescales: bool = False) -> list[SamplePrediction]:
        """Predict `full_split`. The cache, the auxiliary models and `rescales` are used only if `scored` is set."""
        if not scored:
            return predict_split(full_split, self._uncached_segmenter, self._pixel_m)
        return predict_split(full_split, self.segmenter, self._pixel_m, self.auxiliary_models, rescales=rescales)

    def predict_auxiliary_split(
        self, auxiliary_dataset: AuxiliaryDataset, split: str, *, rescales: bool = False
    ) -> list[SamplePrediction]:
        """Predict `split` of `auxiliary_dataset`. Train uses neither the cache, the auxiliary models nor `rescales`."""
        if split == "train":
            return predict_auxiliary_split(auxiliary_dataset, split, self._uncached_segmenter, self._pixel_m)
        return predict_auxiliary_split(
            auxiliary_dataset, split, self.segmenter, self._pixel_m, self.auxiliary_models, rescales=rescales
        )

"""The cached predictions on the validation set, which `fuse`, `repair`, `distil` and `evaluate` read."""

import logging
from collections.abc import Sequence

from pydantic import BaseModel

from overflight.calibration.fusion_search import FusionSearchResult
from overflight.calibration.prediction_cache import SelectionImages
from overflight.calibration.search import SearchStep, SelectSettings, ValidationScorer
from overflight.datasets.prepared import PreparedSplit
from overflight.inference.fusion import EnsembleMember
from overflight.inference.member import read_member_record
from overflight.inference.settings import FuseSettings, PredictSettings
from overflight.inference.tta import MemberPrediction
from overflight.postprocessing.settings import RepairSettings
from overflight_flows.stages.common.auxiliary_datasets import load_auxiliary_datasets
from overflight_flows.workspace import DatasetPaths

log = logging.getLogger(__name__)


class RepairFile(BaseModel):
    """The output of `repair`."""

    settings: RepairSettings
    steps: list[SearchStep]


class ValPredictions:
    """The val split, with each member's cached predictions."""

    def __init__(self, paths: DatasetPaths) -> None:
        self.paths = paths
        self.split = PreparedSplit(paths.prepared / "val")
        self.images = SelectionImages(self.split, load_auxiliary_datasets(paths))
        self.predict_settings = paths.load_section(PredictSettings, "predict")
        self.records = {name: read_member_record(paths.val_predictions / name) for name in paths.member_directories}
        self.members = [
            EnsembleMember.from_record(name, record, self.split.scheme, self.predict_settings.get_member_settings(name))
            for name, record in self.records.items()
        ]

    def load_prediction(self, member: EnsembleMember, index: int) -> MemberPrediction:
        """Return the prediction of `member` for `images[index]`."""
        return self.images.load_prediction(self.paths.val_predictions / member.name, index)

    def find_cached_prediction(self, member: EnsembleMember, sample_index: int) -> MemberPrediction | None:
        """Return the prediction of `member` for sample `sample_index` of the split, or None if it is not cached."""
        is_cached = member.name in self.records and sample_index in self.images.primary_indices
        return self.load_prediction(member, self.images.primary_indices.index(sample_index)) if is_cached else None

    def read_fusion_settings(self) -> FuseSettings:
        """Read the settings that `fuse` selected."""
        return FuseSettings.model_validate_json(self.paths.fusion_settings.read_bytes())

    def read_fusion_result(self) -> FusionSearchResult:
        """Read the settings that `fuse` selected, with every step of its search."""
        return FusionSearchResult.model_validate_json(self.paths.fusion.read_bytes())


def create_val_scorer(paths: DatasetPaths, images: SelectionImages) -> ValidationScorer:
    """Return a scorer for the ground truth of `images`, with the `select` settings of `paths`."""
    return images.create_scorer(paths.load_section(SelectSettings, "select"), paths.seed)


def log_search_steps(steps: Sequence[SearchStep]) -> None:
    """Log the scores of each of `steps`, and whether the search accepted it."""
    for step in steps:
        verdict = "kept" if step.kept else "dropped"
        log.info("%-8s mIoU %.1f  connectivity %.1f  %s", verdict, 100 * step.miou, 100 * step.connectivity, step.name)

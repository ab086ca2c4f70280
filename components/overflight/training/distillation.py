"""Knowledge distillation: the ensemble as teacher, and the choice of the member that initialises the student."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from overflight.core.arrays import Array, ImageArray, Mask
from overflight.datasets.auxiliary import AuxiliaryDataset
from overflight.datasets.full_split import FullSplit
from overflight.inference.fusion import EnsembleMember, fuse_with_probabilities
from overflight.inference.member import MemberRecord
from overflight.inference.settings import FuseSettings, PredictSettings, TTASettings
from overflight.inference.sliding_window import TileModel
from overflight.inference.tta import predict_tta
from overflight.models.settings import NetworkSettings
from overflight.training.pseudo_labels import (
    AUXILIARY_DIRECTORY_NAME,
    PseudoLabelledSplit,
    write_disambiguated_labels,
    write_pseudo_labels,
)
from overflight.training.samplers import sample_class_locations
from overflight.training.settings import StudentSettings

CLASS_LOCATIONS_FILENAME = "anchors.npy"


@dataclass(frozen=True)
class Teacher:
    """The fused ensemble without postprocessing, so that a change to `repair` retrains nothing."""

    members: Sequence[EnsembleMember]
    fusion: FuseSettings
    predict: PredictSettings

    def get_tta_settings(self, member: EnsembleMember) -> TTASettings:
        """Return single-pass settings for `member`. On a whole training set, more passes cost much and add little."""
        return TTASettings(views=("identity",), scales=self.predict.get_member_settings(member.name).scales[:1])

    def write_labels(
        self,
        train: FullSplit,
        auxiliary_datasets: Sequence[AuxiliaryDataset],
        load_member: Callable[[str], TileModel],
        student: StudentSettings,
        seed: int,
        output_directory: Path,
    ) -> None:
        """Write pseudo-labels and class locations into `output_directory`. `load_member` opens a member by name."""
        networks = {member: load_member(member.name) for member in self.members}

        def predict_fused(photo: ImageArray) -> tuple[Mask, Array]:
            fused, probabilities = fuse_with_probabilities(
                self.members,
                lambda member: predict_tta(networks[member], photo, self.get_tta_settings(member)),
                train.labelled.scheme,
                self.fusion,
            )
            return fused.mask, probabilities

        write_pseudo_labels(train, predict_fused, student.truth_share, 1e6 * student.megapixels, seed, output_directory)
        for auxiliary_dataset in auxiliary_datasets:
            write_disambiguated_labels(
                auxiliary_dataset,
                predict_fused,
                output_directory / AUXILIARY_DIRECTORY_NAME / auxiliary_dataset.name,
                auxiliary_dataset.compute_zoom(train.labelled),
            )
        np.save(
            output_directory / CLASS_LOCATIONS_FILENAME,
            sample_class_locations(PseudoLabelledSplit(train.labelled.directory, output_directory), seed),
        )


def select_initial_member(records: Mapping[str, MemberRecord], student: StudentSettings) -> str | None:
    """Return the multi-class member in `records` with the architecture of `student` and the best validation mIoU.

    Return None if no member has that architecture.
    """
    candidate_scores = {
        name: max(epoch["val_miou"] for epoch in record.history)
        for name, record in records.items()
        if not record.specialty and NetworkSettings.from_record(record.settings).architecture == student.architecture
    }
    return max(candidate_scores, key=candidate_scores.__getitem__, default=None)

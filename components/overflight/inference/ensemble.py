"""An ensemble: its members, and the fusion and repair that turn their predictions into one mask."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Annotated

import numpy as np
from pydantic import BaseModel, Field

from overflight.core.arrays import IGNORE, Array, ImageArray, Mask
from overflight.core.scheme import Scheme
from overflight.inference.bands import PredictionBands
from overflight.inference.fusion import EnsembleMember, fuse_with_probabilities
from overflight.inference.member import MemberRecord
from overflight.inference.settings import FuseSettings, TTASettings
from overflight.inference.sliding_window import TileModel
from overflight.inference.tta import MemberPrediction, predict_tta
from overflight.postprocessing.mask import repair_mask
from overflight.postprocessing.settings import RepairSettings

ModelGetter = Callable[[str], TileModel]
"""Returns a member's network by name."""


@dataclass(frozen=True)
class Prediction:
    """An ensemble's output for one image. All arrays are (height, width), at the working resolution."""

    mask: Mask
    added: Array
    """The pixels that repair changed to road or water, bool."""
    confidence: Array
    """The maximum class probability in percent, uint8."""
    probabilities: Array | None = None
    """The fused probabilities, (classes, height, width) float32. None for an image that is predicted in blocks."""
    scores: dict[str, Array] = field(default_factory=dict)
    """The score bands of `PredictionBands` that the model provides, by name. `Segmenter` fills them."""

    def to_bands(self, valid_mask: Array | None = None) -> PredictionBands:
        """Return all bands, with `IGNORE` in the mask outside the bool `valid_mask`."""
        mask = self.mask if valid_mask is None else np.where(valid_mask, self.mask, np.uint8(IGNORE))
        return PredictionBands.from_scores(mask, self.confidence, self.added, self.scores)


class MemberSpec(BaseModel):
    """One member of an ensemble, with its test-time augmentation."""

    record: MemberRecord
    views: TTASettings


class EnsembleSpec(BaseModel):
    """An ensemble, or a student as an ensemble of one."""

    members: dict[Annotated[str, Field(pattern=r"^[\w-]+$")], MemberSpec]
    fuse: FuseSettings
    repair: RepairSettings = RepairSettings()

    def describe_members(self, scheme: Scheme) -> list[EnsembleMember]:
        """Return the fusion metadata of each member, with class indices in `scheme`."""
        return [
            EnsembleMember.from_record(name, member.record, scheme, member.views)
            for name, member in self.members.items()
        ]

    def predict(
        self, get_model: ModelGetter, image: ImageArray, scheme: Scheme, valid_mask: Array | None = None
    ) -> Prediction:
        """Predict `image` with each active member's network from `get_model`, then fuse and repair."""
        return self.fuse_and_repair(
            lambda member: predict_tta(get_model(member.name), image, self.members[member.name].views),
            scheme,
            valid_mask,
        )

    def fuse_and_repair(
        self, predict: Callable[[EnsembleMember], MemberPrediction], scheme: Scheme, valid_mask: Array | None = None
    ) -> Prediction:
        """Fuse the results of `predict` and repair the mask. Repair ignores pixels outside `valid_mask`."""
        fused, probabilities = fuse_with_probabilities(self.describe_members(scheme), predict, scheme, self.fuse)
        masked_labels = fused.mask if valid_mask is None else np.where(valid_mask, fused.mask, np.uint8(IGNORE))
        repaired = repair_mask(masked_labels, scheme, self.repair, fused.probabilities)
        mask = repaired.mask if valid_mask is None else np.where(valid_mask, repaired.mask, fused.mask)
        return Prediction(mask, repaired.added, (100 * probabilities.max(axis=0) + 0.5).astype(np.uint8), probabilities)

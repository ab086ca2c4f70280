"""The thresholds of the analysis, which the `calibrate` stage fits. The defaults serve bundles that lack one."""

from pathlib import Path

from pydantic import BaseModel

from overflight.analysis.flood import FloodRules
from overflight.analysis.instances import InstanceThresholds

CALIBRATION_FILENAME, OOD_DETECTOR_FILENAME = "calibration.json", "familiar.npz"


class FloodAreaThresholds(BaseModel):
    """The limits on the `flood_water` output, as fractions of the most flooded photo-sized part of an image."""

    max_dry_fraction: float = 0.002
    """A surely dry image has at most this much possible flood water."""
    flooded_fraction: float = 0.02
    """An image with this much probable flood water is flooded, though perhaps not surely."""
    min_sure_fraction: float = 0.04
    """A surely flooded image has at least this much sure flood water."""


class StateThresholds(BaseModel):
    """The parameters of `FloodStateClassifier`."""

    min_flooded_probability: float = 0.65
    """The probability of flood water from which a building, a road or a pixel is surely flooded."""
    max_dry_probability: float = 0.25
    """The probability of any water below which it is surely dry."""
    wall_fraction: float = 1
    """A building's flood probability is the mean over this fraction of the ground along its walls, wettest first."""
    min_flooded_road_m: float = 3
    """A shorter flooded stretch of road is unsure."""
    flood_area: FloodAreaThresholds | None = None
    """None for a model without the `flood_water` output, which cannot tell a lake from a flood by pixel."""
    is_scale_robust: bool = False
    """Whether the thresholds were also fitted at half and twice the scale, so that they hold at an unknown one."""


class RoadThresholds(BaseModel):
    """The threshold between a partly and a wholly flooded road."""

    flooded_above: float = 0.95
    """The flooded fraction of the length above which the whole road is flooded."""


class UncertaintyThresholds(BaseModel):
    """The thresholds beyond which an image's verdict is unsure."""

    min_confidence: float = 0
    """The minimum mean confidence, in percent, for an image that is not classified as flooded."""
    min_confidence_flooded: float = 0
    """The minimum for a flooded image, whose classes are harder to distinguish."""
    min_confidence_waterless: float = 0
    """The minimum for a dry image without water, where confusing grass with trees does not affect the flood label."""
    max_water: float = 0.1
    """The maximum water fraction of a surely dry image. A flood over open land resembles a lake."""


class Calibration(BaseModel):
    """The fitted thresholds and selected methods. The arrays of `OODDetector` are stored in a separate file."""

    things: dict[str, InstanceThresholds]
    """The instance thresholds of each countable category."""
    states: StateThresholds = StateThresholds()
    road: RoadThresholds
    flood: FloodRules | None
    """None for a scheme with no flooded class."""
    max_distance: float
    """A tile with a larger OOD distance is uncertain."""
    doubt: UncertaintyThresholds = UncertaintyThresholds()
    images: int = 0
    """The number of images that the count, road and flood thresholds were fitted on."""
    answerers: dict[str, str]
    """The VQA model for each question type on which it beats the mask-based answer on the validation set."""


def read_calibration(directory: Path) -> Calibration:
    """Read the thresholds from `directory`, the output of the `calibrate` stage."""
    return Calibration.model_validate_json((directory / CALIBRATION_FILENAME).read_bytes())

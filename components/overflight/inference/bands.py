"""The per-pixel bands of a prediction, in the form that photos, mosaics and blended flights share."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol, Self

import numpy as np

from overflight.core.arrays import IGNORE, Array, Mask
from overflight.core.scheme import Scheme
from overflight.ops.masks import create_class_mask
from overflight.ops.windows import PixelWindow

WATER_PROBABILITY, FLOOD_WATER, BUILDING_BORDER, UNCERTAINTY = (
    "water_probability",
    "flood_water",
    "building_border",
    "uncertainty",
)
MIN_UNCERTAINTY = 50
"""The value of the `uncertainty` band from which a pixel supports no sure state."""
DEFAULT_PIXEL_M = 0.25
"""The pixel size for thresholds in metres if neither the imagery nor the model has a scale."""
_VALIDITY_INDEX = 4
"""The index of the validity band in a stored raster. Rasters of result directory format 2 end with it."""


class PredictionBands(NamedTuple):
    """The values of a prediction in a window or at sample points. All bands have the same shape.

    The fields from `water_probability` on are the score bands, uint8 in percent. To carry a new binary network output
    to the prediction raster, append a field with the output's name.
    """

    mask: Mask
    """Class indices, with `IGNORE` where there is no imagery."""
    confidence: Array
    """The probability of the top class, in percent."""
    added_by_repair: Array
    """Whether mask repair assigned the class."""
    water_probability: Array
    """The probability of water or a flooded class."""
    flood_water: Array
    """The probability of flood water, which is undefined on roofs. Without that output, `water_probability`."""
    building_border: Array
    """The probability of a building's outline. Without that output, 0."""
    uncertainty: Array
    """100 where the imagery is out of distribution or otherwise unsuitable, else 0. Blending gives values between."""

    @classmethod
    def from_scores(cls, mask: Mask, confidence: Array, added_by_repair: Array, scores: dict[str, Array]) -> Self:
        """Build the bands from `scores` by band name. It must contain `water_probability`; the others have defaults."""
        defaults = dict.fromkeys(SCORE_BANDS, np.zeros_like(mask)) | {FLOOD_WATER: scores[WATER_PROBABILITY]}
        return cls(mask, confidence, added_by_repair, *((defaults | scores)[name] for name in SCORE_BANDS))

    @classmethod
    def from_mask(cls, mask: Mask, scheme: Scheme) -> Self:
        """Build the bands of a fully confident prediction of `mask`, such as a true mask."""
        water_probability = create_class_mask(mask, scheme.flood_and_water_indices) * np.uint8(100)
        added_by_repair = np.zeros(mask.shape, bool)
        return cls.from_scores(mask, np.full_like(mask, 100), added_by_repair, {WATER_PROBABILITY: water_probability})

    @classmethod
    def from_array(cls, bands: Array, min_uncertainty: int = 0) -> Self:
        """Unpack stored `bands`, (bands, ...), and clip `uncertainty` to at least `min_uncertainty`."""
        mask, confidence, added, *scores = (*bands[:_VALIDITY_INDEX], *bands[_VALIDITY_INDEX + 1 :])
        valid = bands[_VALIDITY_INDEX] == 1
        unpacked = cls.from_scores(
            np.where(valid, mask, np.uint8(IGNORE)),
            confidence,
            (added == 1) & valid,
            dict(zip(SCORE_BANDS, scores, strict=False)),
        )
        return unpacked._replace(uncertainty=unpacked.uncertainty.clip(min_uncertainty))

    def to_array(self, valid_mask: Array) -> Array:
        """Return the `STORED_BAND_COUNT` bands to store, (bands, ...) uint8, including the bool `valid_mask`."""
        return np.array([*self[:_VALIDITY_INDEX], valid_mask, *self[_VALIDITY_INDEX:]], np.uint8)

    def crop_window(self, window: PixelWindow) -> Self:
        """Return views of `window` of every band."""
        return type(self)(*(band[window] for band in self))


SCORE_BANDS = PredictionBands._fields[PredictionBands._fields.index(WATER_PROBABILITY) :]
STORED_BAND_COUNT = len(PredictionBands._fields) + 1


class PredictionSource(Protocol):
    """Read access to a prediction's bands, on disk or in memory. Points are (column, row) in pixels."""

    @property
    def shape(self) -> tuple[int, ...]:
        """The (height, width) in pixels."""

    @property
    def pixel_m(self) -> float:
        """The pixel size in metres."""

    def read_window(self, window: PixelWindow) -> PredictionBands:
        """Read `window`, which must lie within `shape`."""

    def sample_points(self, points: Array) -> PredictionBands:
        """Return the values at `points`, (rows, points, 2), each as (rows, points). Outside, the mask is `IGNORE`."""


@dataclass(frozen=True)
class InMemoryPrediction:
    """The `PredictionSource` of one image whose `bands` are in memory."""

    bands: PredictionBands
    pixel_m: float

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.bands.mask.shape)

    def read_window(self, window: PixelWindow) -> PredictionBands:
        """Return views of `window` of every band."""
        return self.bands.crop_window(window)

    def sample_points(self, points: Array) -> PredictionBands:
        """Return the values at `points`, (rows, points, 2), each as (rows, points)."""
        pixels = np.floor(points).astype(int)
        clipped = pixels.clip(0, np.array(self.shape[::-1]) - 1)
        values = PredictionBands._make(band[clipped[..., 1], clipped[..., 0]] for band in self.bands)
        return values._replace(mask=np.where((pixels == clipped).all(axis=-1), values.mask, np.uint8(IGNORE)))

"""The band specification of imagery, and the scaling of its values to the 8-bit input of the networks."""

from typing import Any, Self

import numpy as np
from pydantic import Field, model_serializer, model_validator

from overflight.core.arrays import Array, ImageArray
from overflight.core.settings import Settings

MAX_BANDS = 8
_GREYSCALE_TOLERANCE = 3
_MIN_HIGHLIGHT_LEVEL, _MAX_SHADOW_LEVEL = 40, 190
_CLIP_PERCENT = 0.2
"""The percentage of values that a fitted scaling clips at each end of the range."""


class Bands(Settings):
    """The band count, dtype and value range of imagery. By default, 8-bit RGB."""

    count: int = Field(default=3, ge=1, le=MAX_BANDS)
    dtype: str = "uint8"
    limits: tuple[tuple[float, float], ...] | None = None
    """For each band, the values that map to 0 and 255. None leaves 8-bit values unchanged."""

    rgb_first: bool = False
    """Whether bands described as red, green and blue come first. `RGB` implies it. Models of 0.1.0 lack it."""

    @model_serializer(mode="wrap")
    def _omit_default_band_order(self, handler: Any) -> Any:
        return {key: value for key, value in handler(self).items() if key != "rgb_first" or value}

    @model_validator(mode="after")
    def _validate_limits(self) -> Self:
        if self.limits is not None and (
            len(self.limits) != self.count or any(low >= high for low, high in self.limits)
        ):
            raise ValueError(f"limits must have one (low, high) pair with low < high for each of {self.count} bands")
        return self

    def __str__(self) -> str:
        return f"{self.count} band{'s' if self.count > 1 else ''} of {self.dtype}"

    @classmethod
    def from_pixels(cls, values: Array) -> Self:
        """Fit the specification to `values`, a sample of the imagery's pixels, (pixels, bands)."""
        if values.dtype == np.uint8:
            return cls(count=values.shape[1])
        lows, highs = np.percentile(values, [_CLIP_PERCENT, 100 - _CLIP_PERCENT], axis=0).tolist()
        limits = tuple((low, high if high > low else low + 1) for low, high in zip(lows, highs, strict=True))
        return cls(count=values.shape[1], dtype=values.dtype.name, limits=limits)

    def scale_to_uint8(self, values: Array) -> ImageArray:
        """Scale `values`, (height, width, count), from `limits` to uint8."""
        if self.limits is None:
            return np.ascontiguousarray(values)
        low, high = np.array(self.limits, np.float32).T
        scaled = np.nan_to_num((values - low) * (255 / (high - low)), copy=False)
        return np.ascontiguousarray(np.rint(scaled.clip(0, 255)), np.uint8)


RGB = Bands()

NODATA_FILL_VALUE = 116
"""The model's input at nodata pixels. Input normalisation maps it to about zero."""


def fill_nodata(pixels: ImageArray, valid: Array | None) -> ImageArray:
    """Set `pixels`, (height, width, bands), to `NODATA_FILL_VALUE` where the (height, width) `valid` is False."""
    return pixels if valid is None or valid.all() else np.where(valid[..., None], pixels, np.uint8(NODATA_FILL_VALUE))


def is_greyscale(pixels: Array) -> bool:
    """Return True if `pixels`, (..., 3) uint8, have no colour beyond compression noise."""
    return bool(pixels.size and np.mean(np.ptp(pixels, axis=-1) > _GREYSCALE_TOLERANCE) < 0.005)


def is_badly_exposed(pixels: Array) -> bool:
    """Return True if nearly all `pixels`, (..., 3) uint8, are dark or nearly all are bright, as at night or in fog."""
    if not pixels.size:
        return False
    darkest, brightest = np.percentile(pixels, (0.5, 99.5))
    return bool(brightest < _MIN_HIGHLIGHT_LEVEL or darkest > _MAX_SHADOW_LEVEL)

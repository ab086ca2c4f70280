"""Options for reading imagery for a model: band selection, value scaling and resampling."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np

from overflight.core.arrays import Array
from overflight.core.errors import InputError
from overflight.core.uncertainty import UncertaintyReason
from overflight.data.bands import RGB, Bands

MAX_UPSCALE_FACTOR, MAX_DOWNSCALE_FACTOR = 4, 32
"""The largest factors by which imagery is resampled to the model's ground resolution."""
_RESOLUTION_TOLERANCE = 0.05


class BandsError(InputError):
    """A file's band count or dtype differs from the model's. The `remedy` names an option of `map`."""

    def __init__(self, problem: str, remedy: str = "") -> None:
        super().__init__(f"{problem} {remedy}".strip())
        self.problem = problem


@dataclass(frozen=True)
class ReadOptions:
    """The user's band selection, value range and ground resolution, for imagery that differs from the model's."""

    bands: tuple[int, ...] | None = None
    """The file's bands to use as the model's input, numbered from 1."""
    scale: tuple[float, float] | Literal["auto"] | None = None
    """The values that map to 0 and 255. `auto` estimates them from each file."""
    resolution: float | Literal["native"] | None = None
    """Metres per pixel, overriding the file's metadata. `native` disables resampling."""

    def check_compatibility(self, model_bands: Bands, model_resolution_m: float | None) -> None:
        """Raise `InputError` if no file could be read with these options for `model_bands` and `model_resolution_m`."""
        if self.bands and (len(self.bands) != model_bands.count or min(self.bands) < 1):
            raise InputError(
                f"--bands needs {model_bands.count} band numbers of at least 1, since the model takes {model_bands}."
            )
        if self.scale not in (None, "auto") and not -np.inf < self.scale[0] < self.scale[1] < np.inf:
            raise InputError(f"--scale must be auto, or finite LOW,HIGH with LOW < HIGH, not {self.scale}.")
        if self.resolution not in (None, "native"):
            if not 0 < self.resolution < np.inf:
                raise InputError(f"--resolution must be native, or metres per pixel above 0, not {self.resolution}.")
            if model_resolution_m is None:
                raise InputError("the model has no recorded ground resolution, so --resolution can only be native.")

    def select_bands(self, image_bands: tuple[int, ...], band_count: int, model_bands: Bands) -> tuple[int, ...]:
        """Return the band numbers to read for `model_bands`, from a file's `image_bands` and total `band_count`."""
        if self.bands:
            if max(self.bands) > band_count:
                raise InputError(
                    f"band {max(self.bands)} exceeds the file's band count of {band_count}. Correct --bands."
                )
            return self.bands
        # A fourth band that is not alpha is infrared, which a three-band model does not use.
        if len(image_bands) == model_bands.count or (len(image_bands), model_bands.count) == (4, 3):
            return image_bands[: model_bands.count]
        example = ",".join(str(min(band + 1, len(image_bands))) for band in range(model_bands.count))
        raise BandsError(
            f"band count mismatch: it has {len(image_bands)} "
            f"band{'' if len(image_bands) == 1 else 's'}, and the model takes "
            f"{'red, green and blue' if model_bands == RGB else model_bands}.",
            f"Select the bands, for example with --bands {example}.",
        )

    def resolve_scaling(self, dtype: str, model_bands: Bands, sample_pixels: Callable[[], Array]) -> Bands:
        """Return the scaling of a file's `dtype` values to uint8 for `model_bands`.

        `sample_pixels` returns a sample of the file's pixels, (pixels, bands), and is called only for `scale="auto"`.
        """
        if self.scale == "auto":
            values = sample_pixels().astype(np.float32)
            return Bands.from_pixels(values if len(values) else np.zeros((1, model_bands.count)))
        if self.scale:
            return Bands(count=model_bands.count, dtype=dtype, limits=(self.scale,) * model_bands.count)
        if dtype != model_bands.dtype:
            raise BandsError(
                f"dtype mismatch: its values are {dtype}, and the model takes {model_bands.dtype}.",
                "Set the value range with --scale LOW,HIGH or --scale auto.",
            )
        return model_bands

    def compute_downscale_factors(
        self, pixel_size_m: tuple[float, float] | None, model_resolution_m: float | None
    ) -> tuple[float, float] | None:
        """Return the (row, column) factors that resample `pixel_size_m` to `model_resolution_m`.

        Return None if either resolution is unknown. Raise `InputError` if a factor exceeds its limit.
        """
        if self.resolution == "native":
            return 1, 1
        pixel_size_m = (self.resolution,) * 2 if self.resolution else pixel_size_m
        if not pixel_size_m or not model_resolution_m:
            return None
        if not is_resolution_supported(pixel_size_m, model_resolution_m):
            raise InputError(
                f"resolution mismatch: its pixels are {max(pixel_size_m):.3g} "
                f"m, and the model's are {model_resolution_m:.3g} m. "
                "Use a model trained on such imagery. To use this model anyway, pass --resolution native, "
                "or the true pixel size in metres."
            )
        row_factor, column_factor = (
            model_resolution_m / size if abs(model_resolution_m / size - 1) > _RESOLUTION_TOLERANCE else 1
            for size in pixel_size_m
        )
        return row_factor, column_factor

    def get_scale_uncertainty_reasons(
        self, pixel_size_m: tuple[float, float] | None, model_resolution_m: float | None
    ) -> tuple[str, ...]:
        """Return the reasons why `pixel_size_m`, (height, width) or None, may not match `model_resolution_m`."""
        if not model_resolution_m or self.resolution not in (None, "native"):
            return ()
        if not pixel_size_m:
            return (UncertaintyReason.UNKNOWN_SCALE,)
        return () if is_resolution_supported(pixel_size_m, model_resolution_m) else (UncertaintyReason.SCALE_MISMATCH,)


DEFAULT_READ_OPTIONS = ReadOptions()


def is_resolution_supported(pixel_size_m: tuple[float, float], model_resolution_m: float) -> bool:
    """Return True if `pixel_size_m`, (height, width), is within the resampling limits of `model_resolution_m`."""
    return (
        max(pixel_size_m) <= MAX_UPSCALE_FACTOR * model_resolution_m
        and min(pixel_size_m) >= model_resolution_m / MAX_DOWNSCALE_FACTOR
    )


@dataclass(frozen=True)
class InputSpec:
    """The specification of a model's input imagery."""

    bands: Bands
    max_side: int | None
    """The longer side, in pixels, to which a photo is downscaled."""
    ground_resolution: float | None
    """Metres per pixel at the working resolution."""
    detects_floods: bool
    """Whether the model detects floods. Such a model would misclassify a blank or thermal frame as water."""

"""Reading a raster for a model: its band layout, its pixel values and its valid mask."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from rasterio.enums import ColorInterp, MaskFlags
from rasterio.windows import Window

from overflight.core.arrays import Array
from overflight.core.errors import InputError
from overflight.data.bands import RGB, Bands
from overflight.data.rasters import Raster, convert_read_errors, get_sample_windows
from overflight.data.read_options import DEFAULT_READ_OPTIONS, ReadOptions
from overflight.ops.windows import PixelWindow

_MIN_OPAQUE_FRACTION = 0.5
"""The minimum fraction of an alpha band's nonzero values that are fully opaque. Infrared rarely saturates."""
_COLOURS = ("red", "green", "blue")
_NON_VISIBLE_BAND_WORDS = {"edge", "infra", "near", "ir", "nir", "coastal"}


@dataclass(frozen=True)
class BandLayout:
    """The roles of a raster's bands, which are numbered from 1."""

    image_bands: tuple[int, ...]
    """The bands other than alpha. Red, green and blue come first, if the file identifies them."""
    alpha_band: int | None

    @classmethod
    def from_raster(cls, raster: Raster, *, may_have_alpha: bool = True, by_description: bool = True) -> Self:
        """Detect the layout of `raster`. `may_have_alpha=False` treats every band as imagery.

        Alpha is distinguished from infrared by its values, since tools tag a fourth band as alpha by default. With
        `by_description`, band descriptions take precedence over the colour interpretation.
        """
        last_band = raster.count
        alpha_band = None
        is_tagged_alpha = last_band > 1 and raster.colorinterp[-1] == ColorInterp.alpha
        if (
            may_have_alpha
            and (is_tagged_alpha or last_band == 4)
            and not _tokenise_description(raster.descriptions[-1]) & _NON_VISIBLE_BAND_WORDS
        ):
            values = np.concatenate(
                [
                    raster.read(last_band, window=Window.from_slices(*window)).ravel()
                    for window in get_sample_windows(raster)
                ]
            )
            opaque = np.isin(values[values > 0], (255, 65535))
            if (is_tagged_alpha and not opaque.size) or (
                opaque.size and opaque.mean() >= (_MIN_OPAQUE_FRACTION if is_tagged_alpha else 0.98)
            ):
                alpha_band = last_band
        described_colours = [_parse_band_colour(text) for text in raster.descriptions] if by_description else []
        names = (
            described_colours if set(_COLOURS) <= set(described_colours) else [tag.name for tag in raster.colorinterp]
        )
        rgb_bands = [names.index(colour) + 1 for colour in _COLOURS] if set(_COLOURS) <= set(names) else []
        return cls(
            (*rgb_bands, *(band for band in raster.indexes if band != alpha_band and band not in rgb_bands)), alpha_band
        )

    @classmethod
    def detect_for_model(cls, raster: Raster, model_bands: Bands, selected_bands: Sequence[int] | None = None) -> Self:
        """Detect the layout of `raster`, in which a band needed by `model_bands` or `selected_bands` is never alpha."""
        needs_last_band = raster.count in selected_bands if selected_bands else raster.count == model_bands.count
        return cls.from_raster(
            raster, may_have_alpha=not needs_last_band, by_description=model_bands == RGB or model_bands.rgb_first
        )

    def read_bands(
        self, raster: Raster, bands: Sequence[int], window: PixelWindow | None = None
    ) -> tuple[Array, Array]:
        """Read `bands` of `raster` in `window`. Return (height, width, bands) values and their bool valid mask."""
        rasterio_window = window and Window.from_slices(*window)
        with convert_read_errors():
            values = raster.read(list(bands), window=rasterio_window)
            valid = np.ones(values.shape[1:], bool)
            if self.alpha_band:
                valid &= raster.read(self.alpha_band, window=rasterio_window) > 0
            if raster.mask_flag_enums[0] == [MaskFlags.per_dataset]:
                valid &= raster.read_masks(1, window=rasterio_window) > 0
        if raster.nodata is not None:
            # A single band can equal the nodata value at a valid pixel, such as red in deep water.
            valid &= (values != raster.nodata).any(axis=0)
        if values.dtype.kind == "f":
            valid &= np.isfinite(values).all(axis=0)
        return np.moveaxis(values, 0, -1), valid


def _tokenise_description(description: str | None) -> set[str]:
    return set(re.findall(r"[a-z]+", (description or "").casefold()))


def _parse_band_colour(description: str | None) -> str | None:
    """Return the colour in a band's `description`, such as "Red" or "B4 (red)", but not "red edge"."""
    words = _tokenise_description(description)
    matches = [colour for colour in _COLOURS if colour in words or (description or "").strip().casefold() == colour[0]]
    return matches[0] if len(matches) == 1 and not words & _NON_VISIBLE_BAND_WORDS else None


def read_palette(raster: Raster) -> Array | None:
    """Return the colour table of `raster` as RGBA by value, (values, 4) uint8, or None if it has none."""
    if raster.colorinterp[0] != ColorInterp.palette:
        return None
    entries = raster.colormap(1)
    palette = np.zeros((max(len(entries), 256 if raster.dtypes[0] == "uint8" else 65536), 4), np.uint8)
    palette[list(entries)] = list(entries.values())
    return palette


class RasterReader:
    """Reads windows of an open raster as a model's bands. For an RGB model, 8-bit grey and palettes are expanded."""

    def __init__(self, raster: Raster, model_bands: Bands, options: ReadOptions = DEFAULT_READ_OPTIONS) -> None:
        if not raster.count:
            raise InputError("the file has subdatasets and no bands. Convert one of them to a GeoTIFF.")
        self.raster = raster
        self._layout = BandLayout.detect_for_model(raster, model_bands, options.bands)
        self._palette = read_palette(raster) if model_bands == RGB else None
        dtype = raster.dtypes[0] if self._palette is None else "uint8"
        self.is_single_band = self._palette is None and len(self._layout.image_bands) == 1
        if self._palette is not None:
            self._bands = options.select_bands((1, 2, 3), 3, model_bands)
        elif self.is_single_band and model_bands == RGB and dtype == "uint8" and not options.bands:
            self._bands = (1, 1, 1)
        else:
            self._bands = options.select_bands(self._layout.image_bands, raster.count, model_bands)
        self.scaling = options.resolve_scaling(dtype, model_bands, self.sample_pixels)

    def read_window(self, window: PixelWindow) -> tuple[Array, Array]:
        """Return the unscaled values of `window`, (height, width, bands), and its declared valid mask."""
        if self._palette is None:
            return self._layout.read_bands(self.raster, self._bands, window)
        indices, valid = self._layout.read_bands(self.raster, (1,), window)
        colours = self._palette[indices[..., 0]]
        return colours[..., [band - 1 for band in self._bands]], valid & (colours[..., 3] > 0)

    def sample_pixels(self) -> Array:
        """Return unscaled pixels from across the raster that are valid and not black, (pixels, bands)."""
        samples = map(self.read_window, get_sample_windows(self.raster))
        return np.concatenate([values[valid & values.any(axis=-1)] for values, valid in samples])

"""Image loading for training, `map` and `ask`. GDAL is imported only for files that Pillow cannot read."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np

from overflight.core.arrays import IGNORE, Array, ImageArray, Mask
from overflight.core.errors import InputError
from overflight.core.uncertainty import UncertaintyReason
from overflight.data.bands import RGB, Bands, fill_nodata, is_badly_exposed, is_greyscale
from overflight.data.camera_tags import THERMAL_SHAPES, has_multispectral_name, has_thermal_metadata, read_camera_tags
from overflight.data.image_decoding import (
    MAX_PIXELS,
    PILLOW_SUFFIXES,
    ImageTooLargeError,
    apply_exif_orientation,
    decode_rgb,
    has_high_bit_depth,
    open_image,
    read_exif_orientation,
)
from overflight.data.paths import find_sidecars, resolve_gdal_path
from overflight.data.read_options import (
    DEFAULT_READ_OPTIONS,
    InputSpec,
    ReadOptions,
)
from overflight.ops.resize import compute_downscaled_shape, resize_image, resize_nearest, upsample_mask
from overflight.ops.windows import TILE_OVERLAP, PixelWindow, create_full_window


@dataclass(frozen=True)
class LoadedImage:
    """An image at the working resolution."""

    pixels: ImageArray
    """(height, width, bands) uint8, with `NODATA_FILL_VALUE` at nodata pixels."""
    source_shape: tuple[int, ...]
    """The file's full (height, width), after EXIF orientation."""
    source_valid: Array | None = None
    """The bool mask of the file's valid pixels, at any resolution. None if all are valid."""
    uncertainty_reasons: tuple[str, ...] = ()
    """The reasons for which a result is unsure regardless of the image's content, such as an unknown scale."""
    is_mosaic: bool = False
    """Whether the image is a mosaic, which is classified from its mask and not by a method fitted on photos."""
    detailed_pixels: ImageArray | None = None
    """The image at the model's `max_side`, if `pixels` is smaller. Keypoints must not depend on a wrong height tag."""

    @cached_property
    def valid(self) -> Array | None:
        """The (height, width) bool mask of the `pixels` that are entirely valid. None if all are valid."""
        if self.source_valid is None:
            return None
        coverage = resize_image(self.source_valid[..., None] * np.uint8(255), self.pixels.shape)
        return np.asarray(coverage[..., 0] == 255)

    def crop_valid_mask(self, window: PixelWindow) -> Array | None:
        """Return `valid` cropped to `window`, or None if all pixels are valid."""
        return None if self.valid is None else self.valid[window]

    def resize_pixels(self, shape: tuple[int, int]) -> Self:
        """Return a copy whose `pixels` are resized to `shape`, (height, width)."""
        return replace(self, pixels=resize_image(self.pixels, shape))

    def upsample_to_source(self, mask: Mask) -> Mask:
        """Upsample `mask` from the working resolution to `source_shape`, with `IGNORE` at invalid pixels."""
        mask = upsample_mask(mask, self.source_shape)
        if self.source_valid is None:
            return mask
        return np.where(resize_nearest(self.source_valid.view(np.uint8), self.source_shape), mask, np.uint8(IGNORE))


def read_image(
    path: Path, bands: Bands = RGB, max_side: int | None = None, options: ReadOptions = DEFAULT_READ_OPTIONS
) -> LoadedImage:
    """Read an image as uint8, with its EXIF orientation applied.

    Args:
        path: An image or a raster of at most `MAX_PIXELS`.
        bands: The model's input bands.
        max_side: The longer side, in pixels, to which a larger image is downscaled.
        options: The user's band selection and value scaling.

    Raises:
        InputError: The file is unreadable or too large, or does not match `bands`. The message omits `path`.
    """
    if bands == RGB and not options.bands and not options.scale and _is_pillow_decodable(path):
        pixels, valid, shape = decode_rgb(path, max_side)
    else:
        pixels, valid = _decode_raster(path, bands, options)
        shape = pixels.shape[0], pixels.shape[1]
    if valid is not None and valid.all():
        valid = None
    return LoadedImage(fill_nodata(pixels, valid), shape, valid).resize_pixels(
        compute_downscaled_shape(shape, max_side)
    )


def read_photo(path: Path, bands: Bands = RGB, max_side: int | None = None) -> ImageArray:
    """Read the image at `path` as (height, width, bands) uint8, with its EXIF orientation applied.

    `bands` describes the model's input. An image whose longer side exceeds `max_side` pixels is downscaled to it.
    """
    return read_image(Path(path), bands, max_side).pixels


def _is_pillow_decodable(path: Path) -> bool:
    if path.suffix.lower() in PILLOW_SUFFIXES:
        with open_image(path) as image:
            return not has_high_bit_depth(image)
    from overflight.data.rasters import open_raster

    with open_raster(path) as raster:
        return bool(raster.count and raster.colorinterp[0].name == "cyan")


def _decode_raster(path: Path, bands: Bands, options: ReadOptions) -> tuple[ImageArray, Array]:
    from overflight.data.collar import CollarReader
    from overflight.data.raster_reader import RasterReader
    from overflight.data.rasters import is_georeferenced, open_raster

    with open_raster(path) as raster:
        if raster.width * raster.height > MAX_PIXELS:
            raise ImageTooLargeError
        reader = RasterReader(raster, bands, options)
        window = create_full_window(raster.shape)
        if is_georeferenced(raster):
            values, valid = CollarReader(reader, [window]).read_cell(window)
            return reader.scaling.scale_to_uint8(values), valid
        values, valid = reader.read_window(window)
    orientation = read_exif_orientation(path)
    return apply_exif_orientation(reader.scaling.scale_to_uint8(values), orientation), apply_exif_orientation(
        valid, orientation
    )


_MAX_IN_MEMORY_MOSAIC_PIXELS = 25_000_000
_MAX_BLACK_LEVEL, _MIN_WHITE_LEVEL = 24, 240
"""More tolerant than for a collar, since a covered lens or an overexposed frame has sensor noise."""
_SCALE_TOLERANCE, _MAX_SCALE_FACTOR = 1.3, 4
"""Training varies the scale by more than the first ratio. Beyond the second, the tags are probably wrong."""
_MIN_PANORAMA_ASPECT_RATIO = 1.95
"""No camera's single frame has this aspect ratio."""


class ThermalFrameError(InputError):
    """The input is a thermal or multispectral frame, which drones store next to their colour photos."""

    def __init__(self, kind: str = "thermal") -> None:
        super().__init__(f"the image is a {kind} frame, and the model takes RGB. Use the matching colour photo.")


def is_mosaic_file(path: Path, options: ReadOptions) -> bool:
    """Return True if `path` needs windowed processing.

    It does if it is georeferenced, or if it exceeds `MAX_PIXELS` and `options.resolution` is set.
    """
    if path.suffix.lower() in PILLOW_SUFFIXES and not options.resolution and not find_sidecars(resolve_gdal_path(path)):
        return False
    from overflight.data.rasters import is_georeferenced, open_raster  # GDAL is slow to load.

    with open_raster(path) as raster:
        return is_georeferenced(raster) or (bool(options.resolution) and raster.width * raster.height > MAX_PIXELS)


def load_photo(
    path: Path, input_spec: InputSpec, options: ReadOptions = DEFAULT_READ_OPTIONS, ground_extent_m: float | None = None
) -> LoadedImage:
    """Read the photo at `path` at the working resolution of `input_spec`.

    The scale is taken from `options.resolution`, from `ground_extent_m` along the longer side, or from the camera tags,
    in that order. Without any, the photo is downscaled to `input_spec.max_side`, as the training images were.
    """
    rejects_thermal = input_spec.detects_floods and input_spec.bands == RGB
    if rejects_thermal and has_thermal_metadata(path):
        raise ThermalFrameError
    if rejects_thermal and has_multispectral_name(path):
        raise ThermalFrameError("multispectral or false-colour")
    downscale_factors = options.compute_downscale_factors(None, input_spec.ground_resolution)
    ground_extent_m = ground_extent_m or read_camera_tags(path).ground_extent_m
    max_side = None if downscale_factors else compute_working_size(ground_extent_m, input_spec)
    try:
        image = read_image(path, input_spec.bands, max_side and max(max_side, input_spec.max_side or 0), options)
    except ImageTooLargeError as error:
        raise InputError(f"{error} Or give --resolution, to map it as a mosaic.") from None
    if image.source_valid is not None and not image.source_valid.any():
        raise InputError("all pixels are transparent. Remove the file.")
    if max_side and max_side < max(image.pixels.shape[:2]):
        image = replace(image, detailed_pixels=image.pixels)
        image = image.resize_pixels(compute_downscaled_shape(image.source_shape, max_side))
    if downscale_factors:
        working_shape = (
            max(1, round(image.source_shape[0] / downscale_factors[0])),
            max(1, round(image.source_shape[1] / downscale_factors[1])),
        )
        if working_shape[0] * working_shape[1] > MAX_PIXELS:
            raise InputError(
                f"at this --resolution the photo has {working_shape[1]}×{working_shape[0]} pixels, "
                f"over the limit of {MAX_PIXELS:,}. Georeference it."
            )
        image = image.resize_pixels(working_shape)
    if input_spec.detects_floods and (image.pixels.max() <= _MAX_BLACK_LEVEL or image.pixels.min() >= _MIN_WHITE_LEVEL):
        raise InputError("the image is entirely black or white, and shows no ground. Remove the file.")
    uncertainty_reasons = []
    if input_spec.bands == RGB and is_greyscale(image.pixels[::4, ::4]):
        if rejects_thermal and image.source_shape in THERMAL_SHAPES:
            raise ThermalFrameError
        uncertainty_reasons.append(UncertaintyReason.GREYSCALE)
    if input_spec.detects_floods and input_spec.bands == RGB and is_badly_exposed(image.pixels[::4, ::4]):
        uncertainty_reasons.append(UncertaintyReason.BAD_EXPOSURE)
    if (
        input_spec.max_side
        and not downscale_factors
        and max(image.source_shape) >= _MIN_PANORAMA_ASPECT_RATIO * min(image.source_shape)
    ):
        uncertainty_reasons.append(UncertaintyReason.PANORAMA)
    elif input_spec.ground_resolution and not ground_extent_m and options.resolution in (None, "native"):
        uncertainty_reasons.append(UncertaintyReason.UNKNOWN_SCALE)
    return replace(image, uncertainty_reasons=tuple(uncertainty_reasons))


def compute_working_size(ground_extent_m: float | None, input_spec: InputSpec) -> int | None:
    """Return the longer side, in pixels, at which a photo of `ground_extent_m` has the resolution of `input_spec`."""
    if not (input_spec.max_side and input_spec.ground_resolution and ground_extent_m):
        return input_spec.max_side
    ratio = ground_extent_m / input_spec.ground_resolution / input_spec.max_side
    ratio = float(np.clip(ratio, 1 / _MAX_SCALE_FACTOR, _MAX_SCALE_FACTOR))
    # Rounding down to a whole number of tiles avoids an extra row and column of tiles for a few pixels.
    tile_aligned_ratio = 1 + max(0, (ratio - 1) // (1 - TILE_OVERLAP)) * (1 - TILE_OVERLAP)
    return round(
        input_spec.max_side
        * (tile_aligned_ratio if 1 / _SCALE_TOLERANCE <= ratio / tile_aligned_ratio <= _SCALE_TOLERANCE else ratio)
    )


def load_full_image(path: Path, input_spec: InputSpec, options: ReadOptions = DEFAULT_READ_OPTIONS) -> LoadedImage:
    """Read the photo or small mosaic at `path` into memory for `input_spec`, with `options` as in `map`."""
    if not is_mosaic_file(path, options):
        return load_photo(path, input_spec, options)
    from overflight.data.mosaic import open_mosaic  # GDAL is slow to load.

    with open_mosaic(path, input_spec, options) as mosaic:
        if mosaic.shape[0] * mosaic.shape[1] > _MAX_IN_MEMORY_MOSAIC_PIXELS:
            raise InputError(
                f"{mosaic.shape[1]}×{mosaic.shape[0]} pixels at the working resolution exceed the in-memory limit of "
                f"{_MAX_IN_MEMORY_MOSAIC_PIXELS:,}. Run `overflight map`, and pass its output to `ask` or `score`."
            )
        bands = np.zeros((*mosaic.shape, input_spec.bands.count + 1), np.uint8)
        for cell in mosaic.cells:
            bands[cell.working] = mosaic.read_resampled_cell(cell)
        if not bands[..., -1].any():
            raise InputError("all pixels are nodata. Check the file in a GIS.")
        valid = bands[..., -1] == 255
        return LoadedImage(
            bands[..., :-1],
            mosaic.raster.shape,
            None if valid.all() else valid,
            mosaic.uncertainty_reasons,
            is_mosaic=True,
        )

"""Mask files: decoding them into their unique values, independent of any scheme, and checking their grid."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
from PIL import ExifTags

from overflight.core.arrays import Array
from overflight.core.errors import InputError
from overflight.data.image_decoding import (
    MAX_PIXELS,
    PILLOW_SUFFIXES,
    ImageTooLargeError,
    apply_exif_orientation,
    format_image_size,
    open_image,
    read_exif_orientation,
)
from overflight.data.paths import find_sidecars, resolve_gdal_path
from overflight.ops.masks import count_class_pixels

_MAX_OFFSET_PX = 0.5
"""The maximum offset between the grids of a mask and its image."""


def check_same_grid(mask_path: Path, reference_path: Path, *, same_size: bool = False) -> None:
    """Raise `InputError` if `mask_path` and `reference_path` are georeferenced and on different grids.

    With `same_size`, their sizes are compared even if one is not georeferenced. The message omits `mask_path`.
    """
    is_plain_image = (
        path.suffix.lower() in PILLOW_SUFFIXES and not find_sidecars(resolve_gdal_path(path))
        for path in (mask_path, reference_path)
    )
    if not same_size and any(is_plain_image):
        return
    import shapely  # Like GDAL, it is slow to load, and most masks are PNG.

    from overflight.data.crs import create_metric_projection, has_geodetic_crs, reproject_geometry
    from overflight.data.rasters import is_georeferenced, open_raster

    with open_raster(mask_path) as mask_raster, open_raster(reference_path) as reference_raster:
        both_georeferenced = is_georeferenced(mask_raster) and is_georeferenced(reference_raster)
        remedy = "Warp it onto that grid, for example with gdalwarp -r near."
        if (both_georeferenced or same_size) and mask_raster.shape != reference_raster.shape:
            raise InputError(
                f"size mismatch: the mask is {format_image_size(mask_raster.shape)} "
                f"and {reference_path.name} is {format_image_size(reference_raster.shape)}. {remedy}"
            )
        if not both_georeferenced:
            return
        corners = np.array(
            [(0, 0), (mask_raster.width, 0), (0, mask_raster.height), (mask_raster.width, mask_raster.height)]
        )
        points = shapely.points(*(mask_raster.transform @ tuple(corners.T)))
        if has_geodetic_crs(mask_raster) and has_geodetic_crs(reference_raster):
            points = reproject_geometry(points, mask_raster.crs, reference_raster.crs)
        transformed_corners = np.column_stack(~reference_raster.transform @ tuple(shapely.get_coordinates(points).T))
        offset = float(np.linalg.norm(transformed_corners - corners, axis=1).max())
        if offset > _MAX_OFFSET_PX * 2**0.5:
            offset_text = ""
            with suppress(InputError):
                if projection := create_metric_projection(reference_raster):
                    offset_text = f" ({offset * np.mean(projection.pixel_size_m):.4g} m)"
            raise InputError(
                f"it lies {offset:.5g} pixels{offset_text} off the grid of {reference_path.name}. {remedy}"
            )


MaskValue = int | str
"""An integer, or a colour as "#RRGGBB"."""


@dataclass(frozen=True)
class MaskFile:
    """A decoded mask. The 1D fields have one entry per unique value, excluding transparent and nodata pixels."""

    codes: Array
    """(height, width) integers, with the EXIF orientation applied."""
    unique_codes: Array
    """The code of each unique value, in ascending order."""
    counts: Array
    """The pixel count of each unique value."""
    colours: Array
    """The RGB colour of each unique value, (values, 3) uint8."""
    integer_values: list[int] | None
    """Each unique value as an integer. None for an RGB image."""
    palette: Array | None
    """(entries, 3) uint8."""
    transparent: Array | None
    nodata: Array | None

    def remap_values(self, values: Array) -> Array:
        """Return a (height, width) uint8 array with each of `unique_codes` replaced by its entry in `values`."""
        if self.codes.dtype == np.uint8:
            lookup_table = np.zeros(256, np.uint8)
            lookup_table[self.unique_codes] = values
            return cv2.LUT(self.codes, lookup_table)
        return np.append(values, np.uint8(0))[np.searchsorted(self.unique_codes, self.codes)]


def decode_mask(path: Path) -> MaskFile:
    """Decode the image or raster at `path`. The message of an `InputError` omits `path`."""
    is_plain_image = path.suffix.lower() in PILLOW_SUFFIXES
    pixels, palette, transparent, nodata = _decode_image_mask(path) if is_plain_image else _decode_raster_mask(path)
    transparent, nodata = (None if layer is None or not layer.any() else layer for layer in (transparent, nodata))
    invalid = transparent if nodata is None else nodata
    is_rgb = pixels.ndim == 3
    if is_rgb:
        codes = pixels[..., 0].astype(np.int64) << 16 | pixels[..., 1].astype(np.int64) << 8 | pixels[..., 2]
    else:
        codes = _convert_to_integers(pixels if invalid is None else np.where(invalid, 0, pixels))
    unique_codes, counts = _count_unique_values(codes.ravel() if invalid is None else codes[~invalid])
    if is_rgb:
        colours = np.column_stack([unique_codes >> 16, unique_codes >> 8, unique_codes]).astype(np.uint8)
    elif palette is not None and unique_codes.max(initial=0) < len(palette):
        colours = palette[unique_codes]
    else:
        colours = unique_codes.clip(0, 255).astype(np.uint8)[:, None].repeat(3, axis=1)
    return MaskFile(
        codes, unique_codes, counts, colours, None if is_rgb else unique_codes.tolist(), palette, transparent, nodata
    )


def _convert_to_integers(pixels: Array) -> Array:
    if pixels.dtype == np.uint8:
        return np.ascontiguousarray(pixels)
    if pixels.dtype.kind not in "biu" and not ((np.abs(pixels) < 2**31) & (pixels == np.rint(pixels))).all():
        raise InputError("unknown mask values: some are not integers. Resize the mask by nearest neighbour.")
    fits_uint8 = pixels.min() >= 0 and pixels.max() <= 255
    return np.ascontiguousarray(pixels, np.uint8 if fits_uint8 else np.int64)


def _count_unique_values(codes: Array) -> tuple[Array, Array]:
    """Return the unique values of the 1D array `codes` in ascending order, and the count of each."""
    if not len(codes):
        return np.zeros(0, np.int64), np.zeros(0, np.int64)
    if codes.dtype == np.uint8:
        counts = count_class_pixels(codes[None], 256)
        return np.flatnonzero(counts), counts[counts > 0]
    # Masks are long runs of one value, so sorting only the pixels that begin a run is quick.
    run_starts = np.append(0, np.flatnonzero(codes[1:] != codes[:-1]) + 1)
    unique_codes, inverse_indices = np.unique(codes[run_starts], return_inverse=True)
    return unique_codes, np.bincount(inverse_indices, np.diff(run_starts, append=len(codes))).astype(np.int64)


def _decode_image_mask(path: Path) -> tuple[Array, Array | None, Array | None, None]:
    with open_image(path) as image:
        transparent = palette = None
        if image.mode in ("RGB", "RGBA", "CMYK"):
            pixels = np.asarray(image.convert("RGB"))
        elif image.mode == "1":
            pixels = np.asarray(image).astype(bool).astype(np.uint8)
            palette = np.array([[0, 0, 0], [255, 255, 255]], np.uint8)
        else:
            pixels = np.asarray(image.getchannel(0) if image.mode in ("LA", "PA") else image)
        # In a palette or greyscale image, a transparent entry is still a class value.
        if image.mode in ("RGBA", "LA"):
            alpha = np.asarray(image.getchannel("A"))
            transparent = alpha <= alpha.max() // 2 if alpha.any() else alpha == 0
        if image.mode == "P":
            palette = np.array(image.getpalette(), np.uint8).reshape(-1, 3)
        orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
    return (
        apply_exif_orientation(pixels, orientation),
        palette,
        None if transparent is None else apply_exif_orientation(transparent, orientation),
        None,
    )


def _decode_raster_mask(path: Path) -> tuple[Array, Array | None, Array | None, Array | None]:
    from overflight.data.raster_reader import BandLayout, read_palette  # GDAL is slow to load, and most masks are PNG.
    from overflight.data.rasters import is_georeferenced, open_raster

    with open_raster(path) as raster:
        if raster.width * raster.height > MAX_PIXELS:
            raise ImageTooLargeError
        layout = BandLayout.from_raster(raster)
        pixels, valid = layout.read_bands(raster, layout.image_bands)
        palette = read_palette(raster)
        georeferenced = is_georeferenced(raster)
    if pixels.shape[2] != 3 or pixels.dtype != np.uint8:
        if (pixels[valid] != pixels[valid][:, :1]).any():
            raise InputError(
                f"the mask has {pixels.shape[2]} bands of {pixels.dtype}. Give a mask of one band, or of 8-bit RGB."
            )
        pixels = pixels[..., 0]
    orientation = 1 if georeferenced else read_exif_orientation(path)
    invalid = apply_exif_orientation(~valid, orientation)
    alpha_is_transparency = bool(layout.alpha_band) and not georeferenced
    return (
        apply_exif_orientation(pixels, orientation),
        None if palette is None else palette[:, :3],
        invalid if alpha_is_transparency else None,
        None if alpha_is_transparency else invalid,
    )

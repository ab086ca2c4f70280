"""Windowed reading of a mosaic: each cell is read, masked and resampled to the working resolution separately."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise, product
from pathlib import Path

import cv2
import numpy as np
import rasterio
from rasterio.windows import Window

from overflight.core.arrays import Array
from overflight.core.errors import InputError
from overflight.core.uncertainty import UncertaintyReason
from overflight.data.bands import RGB, fill_nodata, is_badly_exposed, is_greyscale
from overflight.data.collar import CollarReader
from overflight.data.crs import create_metric_projection
from overflight.data.image_decoding import format_image_size
from overflight.data.raster_reader import RasterReader
from overflight.data.rasters import Raster, convert_read_errors, get_sample_windows, open_raster
from overflight.data.read_options import InputSpec, ReadOptions
from overflight.ops.resize import resize_image
from overflight.ops.windows import PixelWindow, get_window_shape, split_by_size

MAX_PIXELS = 10_000_000_000
MAX_SIDE = 200_000

_CELL_SHAPE = (512, 2048)
"""(height, width). The height is small, so that a row of cells of a striped file fits GDAL's cache."""
_MAX_SINGLE_CELL_PX = 4096
_CACHE_BYTES = 320 * 2**20
_MAX_BLOCK_BYTES = 2**30


@dataclass(frozen=True)
class Cell:
    """The same ground area as a window of the source grid and as a window of the working grid."""

    source: PixelWindow
    working: PixelWindow


def create_gdal_environment() -> rasterio.Env:
    """Return the GDAL environment that uses every core and a bounded block cache."""
    return rasterio.Env(GDAL_CACHEMAX=_CACHE_BYTES, GDAL_NUM_THREADS="ALL_CPUS")


@contextmanager
def open_mosaic(path: Path, input_spec: InputSpec, options: ReadOptions) -> Iterator["Mosaic"]:
    """Open and validate the raster at `path` for `input_spec` and `options`. An `InputError` omits `path`."""
    with create_gdal_environment(), open_raster(path, writes_outputs=True) as raster:
        with convert_read_errors():
            mosaic = Mosaic(raster, input_spec, options)
        yield mosaic


class Mosaic:
    """An open raster that is partitioned into cells. It is not thread-safe."""

    def __init__(self, raster: Raster, input_spec: InputSpec, options: ReadOptions) -> None:
        _check_size_limit(raster.shape, "the raster has")
        if raster.count and np.prod(raster.block_shapes[0], dtype=np.int64) * raster.count > _MAX_BLOCK_BYTES:
            raise InputError(
                f"a block of {format_image_size(raster.block_shapes[0])} pixels exceeds {_MAX_BLOCK_BYTES:,} bytes. "
                "Tile it, for example with gdal_translate -co TILED=YES."
            )
        self.raster = raster
        self.band_count = input_spec.bands.count
        self._reader = RasterReader(raster, input_spec.bands, options)
        if self._reader.is_single_band:  # Unlike a grey photo, this is as likely heights, radar or a mask.
            options.select_bands((1,), raster.count, input_spec.bands)
        self.projection = create_metric_projection(raster)
        pixel_size_m = self.projection.pixel_size_m if self.projection else None
        downscale_factors = options.compute_downscale_factors(pixel_size_m, input_spec.ground_resolution) or (1, 1)
        _check_size_limit(
            [round(length / factor) for length, factor in zip(raster.shape, downscale_factors, strict=True)],
            "resampled, the raster has",
        )
        _check_not_truncated(raster)
        checks = {}
        if input_spec.bands == RGB:
            sample = self._reader.scaling.scale_to_uint8(self._reader.sample_pixels())
            checks[UncertaintyReason.GREYSCALE] = is_greyscale(sample)
            checks[UncertaintyReason.BAD_EXPOSURE] = input_spec.detects_floods and is_badly_exposed(sample)
        self.uncertainty_reasons = tuple(
            reason for reason, applies in checks.items() if applies
        ) + options.get_scale_uncertainty_reasons(pixel_size_m, input_spec.ground_resolution)
        """The same as `LoadedImage.uncertainty_reasons`."""

        is_single_cell = max(raster.shape) <= _MAX_SINGLE_CELL_PX * min(1, *downscale_factors)
        cell_shape = raster.shape if is_single_cell else _CELL_SHAPE
        rows, columns = (
            _compute_cell_spans(*axis_arguments)
            for axis_arguments in zip(raster.shape, cell_shape, downscale_factors, strict=True)
        )
        self.cells = [
            Cell((row_spans[0], column_spans[0]), (row_spans[1], column_spans[1]))
            for row_spans, column_spans in product(rows, columns)
        ]
        self.shape = rows[-1][1].stop, columns[-1][1].stop
        """Height and width at the working resolution."""
        first_cell = self.cells[0]
        row_scale, column_scale = np.divide(
            get_window_shape(first_cell.source), get_window_shape(first_cell.working)
        ).tolist()
        self.transform = raster.transform @ rasterio.Affine.scale(column_scale, row_scale)
        """The geotransform of the working grid."""

    @cached_property
    def _collar_reader(self) -> CollarReader:
        return CollarReader(self._reader, [cell.source for cell in self.cells])

    def read_valid_mask(self, cell: Cell) -> Array | None:
        """Return the bool mask of the valid pixels of `cell` on the source grid, or None if all are valid."""
        return (
            self._collar_reader.read_cell(cell.source)[1] if self._collar_reader.may_have_nodata(cell.source) else None
        )

    def read_resampled_cell(self, cell: Cell) -> Array:
        """Return `cell` on the working grid, (height, width, bands + 1) uint8.

        The last band is the valid fraction of each pixel, from 0 to 255.
        """
        values, valid = self._collar_reader.read_cell(cell.source)
        scaling = self._reader.scaling
        pixels = fill_nodata(scaling.scale_to_uint8(values) if scaling.limits else values, valid)
        bands = [*np.moveaxis(pixels, -1, 0), valid.view(np.uint8) * np.uint8(255)]
        return resize_image(np.dstack([cv2.merge(bands)]), get_window_shape(cell.working))


def _compute_cell_spans(length: int, cell_size: int, downscale_factor: float) -> list[tuple[slice, slice]]:
    source_spans = split_by_size(length, cell_size)
    ends = accumulate((max(1, round((span.stop - span.start) / downscale_factor)) for span in source_spans), initial=0)
    return [(span, slice(*working)) for span, working in zip(source_spans, pairwise(ends), strict=True)]


def _check_size_limit(shape: Sequence[int], message_prefix: str) -> None:
    if shape[0] * shape[1] > MAX_PIXELS or max(shape) > MAX_SIDE:
        raise InputError(
            f"{message_prefix} {format_image_size(tuple(shape))} pixels. "
            f"The limit is {MAX_PIXELS // 10**9} gigapixels, and {MAX_SIDE} "
            "per side. Map it in parts, or correct the file if its header is wrong."
        )


def _check_not_truncated(raster: Raster) -> None:
    """Read the first and last corner of `raster`, so that a truncated file fails early."""
    windows = get_sample_windows(raster)
    try:
        for window in (windows[0], windows[-1]):
            raster.read(window=Window.from_slices(*window))
    except rasterio.RasterioIOError as error:
        raise InputError(
            f"the file is truncated: the header declares {format_image_size(raster.shape)} pixels, "
            "but they are not all there. Copy or export it again."
        ) from error

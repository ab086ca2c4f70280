"""Detection of the collar: a black or white border around a mosaic's imagery that is not declared as nodata."""

from collections.abc import Callable
from functools import cache
from itertools import product

import cv2
import numpy as np

from overflight.core.arrays import Array
from overflight.core.progress import create_progress_bar
from overflight.data.raster_reader import RasterReader
from overflight.ops.components import dilate_region, select_seeded_components
from overflight.ops.windows import PixelWindow

_MAX_GRID_SIZE = 4096
_JPEG_BLUR_PX = 4
"""The distance over which JPEG compression blurs a collar's edge."""
_JPEG_TOLERANCE = 8
_CORNER_SIZE_PX = 8


class CollarColour:
    """The colour of a raster's collar. White is included only if it fills a corner, which roofs rarely do."""

    def __init__(
        self, shape: tuple[int, int], read_window: Callable[[PixelWindow], tuple[Array, Array]], *, lossy: bool
    ) -> None:
        """Inspect the corners of a raster of `shape`. `lossy` allows for compression noise.

        `read_window` returns a window's values, (height, width, bands), and its declared valid mask.
        """
        self.tolerance = _JPEG_TOLERANCE if lossy else 0
        corner_spans = [
            (slice(0, min(_CORNER_SIZE_PX, length)), slice(max(length - _CORNER_SIZE_PX, 0), length))
            for length in shape
        ]
        corners = (read_window((rows, columns)) for rows, columns in product(*corner_spans))
        self.has_white = any((self._find_white_pixels(values) & valid).all() for values, valid in corners)

    def _find_white_pixels(self, values: Array) -> Array:
        return np.asarray((np.moveaxis(values, -1, 0).min(axis=0) >= 255 - self.tolerance) & (values.dtype == np.uint8))

    def find_blank_pixels(self, values: Array) -> Array:
        """Return the (height, width) mask of the pixels of `values` that have the collar's colour, at any position."""
        bands = np.moveaxis(values, -1, 0)
        black = np.asarray(bands.max(axis=0) <= self.tolerance if self.tolerance else ~bands.any(axis=0))
        return black | self._find_white_pixels(values) if self.has_white else black


class Collar:
    """The blank pixels connected to the raster's edge or to declared nodata, unlike a black roof or a shadow."""

    def __init__(
        self,
        shape: tuple[int, int],
        cells: list[PixelWindow],
        read_window: Callable[[PixelWindow], tuple[Array, Array]],
    ) -> None:
        """Scan a raster on a grid of square blocks, which are single pixels for a small raster.

        Args:
            shape: The raster's height and width.
            cells: Windows that partition the raster, and start at multiples of 512.
            read_window: Returns a cell's mask of blank pixels, and its declared valid mask.
        """
        self.block_size = block_size = min(2 ** int(np.ceil(np.log2(max(max(shape) / _MAX_GRID_SIZE, 1)))), 512)
        empty = np.zeros([-(-length // block_size) for length in shape], bool)
        seeds = np.pad(np.zeros_like(empty), 1, constant_values=True)
        with create_progress_bar("Finding nodata", len(cells), unit="window") as bar:
            for cell in cells:
                blank, valid = read_window(cell)
                block_window = self._get_block_window(cell)
                empty[block_window] = self._find_full_blocks(blank | ~valid)
                seeds[1:-1, 1:-1][block_window] = self._find_full_blocks(~valid)
                bar.update()
        outside = select_seeded_components(np.pad(empty, 1, constant_values=True), seeds)
        # A partly blank block is adjacent to an entirely blank one, or to the edge.
        self.candidate_blocks: Array = dilate_region(outside, 3 if block_size == 1 else 5)[1:-1, 1:-1]

    def _get_block_window(self, cell: PixelWindow) -> PixelWindow:
        rows, columns = (slice(span.start // self.block_size, -(-span.stop // self.block_size)) for span in cell)
        return rows, columns

    def _find_full_blocks(self, mask: Array) -> Array:
        if self.block_size == 1 or not mask.any():
            return mask[:: self.block_size, :: self.block_size]
        kernel = np.ones((self.block_size, self.block_size), np.uint8)
        return cv2.erode(mask.view(np.uint8), kernel, anchor=(0, 0))[:: self.block_size, :: self.block_size] > 0

    def intersects_cell(self, cell: PixelWindow) -> bool:
        """Return True if `cell` may contain collar pixels."""
        return bool(self.candidate_blocks[self._get_block_window(cell)].any())

    def create_cell_mask(self, cell: PixelWindow, blank: Array, *, blurred: bool) -> Array:
        """Return the pixels of `blank`, a mask of `cell`, that are collar. `blurred` dilates by `_JPEG_BLUR_PX`."""
        candidates = (
            self.candidate_blocks[self._get_block_window(cell)]
            .repeat(self.block_size, axis=0)
            .repeat(self.block_size, axis=1)
        )
        collar: Array = blank & candidates[: blank.shape[0], : blank.shape[1]]
        return dilate_region(collar, 2 * _JPEG_BLUR_PX + 1) if blurred else collar


class CollarReader:
    """Reads the cells of a georeferenced raster with its collar as nodata."""

    def __init__(self, reader: RasterReader, cells: list[PixelWindow]) -> None:
        """Detect the collar in one pass of `reader` over `cells`, which must meet the requirements of `Collar`."""
        raster = reader.raster
        compression = raster.tags(ns="IMAGE_STRUCTURE").get("COMPRESSION", "") + raster.driver
        # A single cell is cached, since it is read for the scan and again for its pixels.
        self._read_cached_cell = cache(lambda: reader.read_window(cells[0])) if len(cells) == 1 else None
        self._reader = reader
        self._colour = CollarColour(
            raster.shape, reader.read_window, lossy="JPEG" in compression or "WEBP" in compression
        )
        self._origins_with_nodata: set[tuple[int, int]] = set()
        self._collar = Collar(raster.shape, cells, self._scan_cell)

    def _read_raw_cell(self, cell: PixelWindow) -> tuple[Array, Array]:
        return self._read_cached_cell() if self._read_cached_cell else self._reader.read_window(cell)

    def _scan_cell(self, cell: PixelWindow) -> tuple[Array, Array]:
        values, valid = self._read_raw_cell(cell)
        blank = self._colour.find_blank_pixels(values)
        if blank.any() or not valid.all():
            self._origins_with_nodata.add((cell[0].start, cell[1].start))
        return blank, valid

    def may_have_nodata(self, cell: PixelWindow) -> bool:
        """Return True if `cell` has a pixel that is nodata or has the collar's colour."""
        return (cell[0].start, cell[1].start) in self._origins_with_nodata

    def read_cell(self, cell: PixelWindow) -> tuple[Array, Array]:
        """Return the unscaled values of `cell`, (height, width, bands), and its valid mask, (height, width) bool."""
        values, valid = self._read_raw_cell(cell)
        if self.may_have_nodata(cell) and self._collar.intersects_cell(cell):
            valid = valid & ~self._collar.create_cell_mask(
                cell, self._colour.find_blank_pixels(values), blurred=self._colour.tolerance > 0
            )
        return values, valid

"""Cutting large georeferenced rasters into tiles, grouped by spatial block."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import product
from pathlib import Path

import numpy as np
import rasterio
from rasterio.enums import ColorInterp
from rasterio.windows import Window

from overflight.core.errors import InputError
from overflight.data.bands import Bands
from overflight.data.crs import create_metric_projection
from overflight.data.raster_reader import BandLayout
from overflight.data.rasters import convert_read_errors, is_georeferenced, open_raster
from overflight.importers.formats.base import Entry
from overflight.importers.split_history import SplitRecord
from overflight.ops.windows import PixelWindow, split_by_max_size

_TILE_SIZE_PX = 512
_MIN_TILE_SIZE_PX = 128
_MAX_UNTILED_SIZE_PX = 2048
_MIN_GROUP_COUNT = 20
"""With fewer labelled rasters than this, small ones are tiled too, so that there are blocks for three splits."""
_MAX_BLOCK_SIZE = 4
_TILE_SUFFIX_PATTERN = re.compile(r"/\d{3}_\d{3}$")


def tile_entries(
    entries: list[Entry],
    root: Path,
    working_resolution_m: float | None = None,
    previous_records: Sequence[SplitRecord] = (),
) -> list[Entry]:
    """Replace each large raster in `entries` by its tiles. Adjacent tiles form a group, unless the raster has one.

    Paths are relative to `root`. Tiles of imagery that will be downsampled to `working_resolution_m` metres per pixel
    are larger by the downsampling factor. A raster in `previous_records` keeps its tiles and their groups.
    """
    shapes = {}
    downsampling_factors = []
    for entry in entries:
        if entry.image.suffix.lower() in (".tif", ".tiff"):
            with suppress(InputError), open_raster(root / entry.image) as raster:  # The conversion reports errors.
                if is_georeferenced(raster):
                    shapes[entry.id] = raster.shape
                if working_resolution_m and (projection := create_metric_projection(raster)):
                    downsampling_factors.append(working_resolution_m / max(projection.pixel_size_m))
    max_tile_size_px = int(
        np.clip(_TILE_SIZE_PX * np.median(downsampling_factors or [1]), _TILE_SIZE_PX, _MAX_UNTILED_SIZE_PX)
    )
    labelled = [entry for entry in entries if entry.mask]
    has_few_rasters = len(labelled) < _MIN_GROUP_COUNT and not all(entry.split for entry in labelled)
    large_shapes = {
        name: shape
        for name, shape in shapes.items()
        if max(shape) > (max_tile_size_px if has_few_rasters or downsampling_factors else _MAX_UNTILED_SIZE_PX)
    }
    pixel_count = sum(height * width for height, width in large_shapes.values())
    tile_size_px = (
        int(np.clip(np.sqrt(pixel_count / _MIN_GROUP_COUNT), _MIN_TILE_SIZE_PX, max_tile_size_px))
        if has_few_rasters
        else max_tile_size_px
    )
    block_size = int(np.clip(np.sqrt(pixel_count / tile_size_px**2 / _MIN_GROUP_COUNT), 1, _MAX_BLOCK_SIZE))
    previous_sizes: dict[str, int] = {}
    for record in previous_records:
        name = _TILE_SUFFIX_PATTERN.sub("", record.id)
        previous_sizes[name] = max(previous_sizes.get(name, _MIN_TILE_SIZE_PX // 2), record.size_px)
    previous_groups = {record.id: record.group for record in previous_records}
    output_entries: list[Entry] = []
    for entry in entries:
        size_px = previous_sizes.get(entry.id, tile_size_px if entry.id in large_shapes else None)
        if size_px and entry.id in shapes and max(shapes[entry.id]) > size_px:
            output_entries += _iter_tiles(entry, shapes[entry.id], size_px, block_size, previous_groups)
        else:
            output_entries.append(entry)
    return output_entries


def _iter_tiles(
    entry: Entry, shape: tuple[int, int], tile_size_px: int, block_size: int, previous_groups: dict[str, str]
) -> Iterator[Entry]:
    spans = (enumerate(split_by_max_size(length, tile_size_px)) for length in shape)
    for (row, rows), (column, columns) in product(*spans):
        tile_id = f"{entry.id}/{row:03}_{column:03}"
        block = previous_groups.get(tile_id, f"{entry.id}/block {row // block_size}_{column // block_size}")
        yield replace(entry, id=tile_id, window=(rows, columns), group=entry.group or block)


def write_tile(source_path: Path, window: PixelWindow, output_path: Path, bands: Bands | None = None) -> bool:
    """Copy `window` of a raster to a GeoTIFF with its nodata. Return True if it has any valid pixel.

    Args:
        source_path: An image or a mask.
        window: The tile's row and column slices.
        output_path: The GeoTIFF to write.
        bands: For an image, the bands of its dataset.
    """
    with open_raster(source_path, writes_outputs=True) as raster:
        with convert_read_errors():
            layout = BandLayout.detect_for_model(raster, bands) if bands else BandLayout.from_raster(raster)
        values, valid_mask = layout.read_bands(raster, layout.image_bands, window)
        profile = {"count": values.shape[2], "dtype": values.dtype, "width": values.shape[1], "height": values.shape[0]}
        photometric = "rgb" if values.shape[2] == 3 and values.dtype == np.uint8 else "minisblack"
        transform = raster.window_transform(Window.from_slices(*window))
        georeference = {"crs": raster.crs, "transform": transform, "nodata": raster.nodata}
        output_path.parent.mkdir(parents=True, exist_ok=True)
        with (
            rasterio.Env(GDAL_TIFF_INTERNAL_MASK=True),
            rasterio.open(
                output_path, "w", "GTiff", compress="deflate", photometric=photometric, **profile, **georeference
            ) as tile,
        ):
            tile.write(np.moveaxis(values, -1, 0))
            if raster.colorinterp[0] == ColorInterp.palette:
                tile.write_colormap(1, raster.colormap(1))
            if not valid_mask.all():
                tile.write_mask(valid_mask)
    return bool(valid_mask.any())

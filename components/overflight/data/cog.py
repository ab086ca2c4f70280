"""Writing rasters: tiled scratch files, and cloud-optimised GeoTIFFs (COG)."""

import json
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import rasterio
import rasterio.shutil
from rasterio.enums import ColorInterp
from rasterio.windows import Window

from overflight.core.arrays import Array
from overflight.core.files import write_file_atomically
from overflight.core.scheme import Scheme
from overflight.data.rasters import Raster
from overflight.ops.draw import convert_to_rgb
from overflight.ops.resize import resize_image
from overflight.ops.windows import PixelWindow, create_window_grid, get_window_shape, split_by_size

_BLOCK_SIZE_PX = 512
_MAX_ORTHOPHOTO_PIXELS = 150_000_000


def create_scratch_raster(path: Path, shape: tuple[int, ...], band_count: int, **options: Any) -> Raster:
    """Create a tiled uint8 raster of `shape` and `band_count` at `path`, open for windowed reads and writes.

    Unlike a memory-mapped array, it needs little memory. `options` are passed to `rasterio.open`.
    """
    profile = {"height": shape[0], "width": shape[1], "count": band_count, "dtype": "uint8", "bigtiff": "yes"}
    creation_options = {
        "tiled": True,
        "blockxsize": _BLOCK_SIZE_PX,
        "blockysize": _BLOCK_SIZE_PX,
        "compress": "zstd",
        "zstd_level": 1,
        "sparse_ok": True,
    }
    if band_count > 1:  # GDAL's compression threads print errors for band-interleaved files.
        creation_options["num_threads"] = 1
    return rasterio.open(
        path, "w+", "GTiff", interleave="band", photometric="minisblack", **profile | creation_options | options
    )


def write_class_metadata(raster: Raster, scheme: Scheme) -> None:
    """Write the palette of `scheme` as the colour table of `raster`, and its class names as a tag."""
    raster.write_colormap(1, {index: (*colour, 255) for index, colour in enumerate(scheme.palette.tolist())})
    raster.update_tags(classes=json.dumps(scheme.names))


def write_window(raster: Raster, window: PixelWindow, bands: Any) -> None:
    """Write `bands`, (bands, height, width), into `window` of `raster` as uint8."""
    raster.write(np.asarray(bands, np.uint8), window=Window.from_slices(*window))


def read_window(raster: Raster, window: PixelWindow) -> Array:
    """Read `window` of `raster` as (bands, height, width)."""
    return raster.read(window=Window.from_slices(*window))  # type: ignore[no-any-return]


def is_window_unwritten(raster: Raster, window: PixelWindow) -> bool:
    """Return True if no block of `window` was written. `raster` is a scratch raster, reopened after writing."""
    rows, columns = (range(span.start // _BLOCK_SIZE_PX, -(-span.stop // _BLOCK_SIZE_PX)) for span in window)
    return not any(raster.get_tag_item(f"BLOCK_OFFSET_{x}_{y}", "TIFF", bidx=1) for y in rows for x in columns)


def write_cog(scratch_path: Path, output_path: Path) -> None:
    """Copy the finished raster at `scratch_path` to `output_path` as a COG with overviews."""
    with write_file_atomically(output_path) as temporary_path:
        options = {"compress": "deflate", "level": 3, "resampling": "nearest", "bigtiff": "if_safer"}
        rasterio.shutil.copy(scratch_path, temporary_path, driver="COG", **options)


def write_orthophoto(imagery: Raster, output_path: Path) -> None:
    """Copy the scratch raster `imagery` to `output_path` as a JPEG-compressed COG.

    The last band of `imagery` is 255 at valid pixels. The resolution is halved until the output has at most
    `_MAX_ORTHOPHOTO_PIXELS`.
    """
    downscale_factor = 1
    while imagery.width * imagery.height > _MAX_ORTHOPHOTO_PIXELS * downscale_factor**2:
        downscale_factor *= 2
    shape = tuple(-(-length // downscale_factor) for length in imagery.shape)
    grid = {"crs": imagery.crs, "transform": imagery.transform @ rasterio.Affine.scale(downscale_factor)}
    with (
        write_file_atomically(output_path) as temporary_path,
        TemporaryDirectory(prefix=".partial-", dir=output_path.parent) as scratch_directory,
    ):
        with create_scratch_raster(Path(scratch_directory, "rgba.tif"), shape, 4, **grid) as rgba:
            rgba.colorinterp = [ColorInterp.red, ColorInterp.green, ColorInterp.blue, ColorInterp.alpha]
            for window in create_window_grid(imagery.shape, 4 * _BLOCK_SIZE_PX, split_by_size):
                if not is_window_unwritten(imagery, window):
                    *bands, alpha = read_window(imagery, window)
                    pixels = np.dstack([convert_to_rgb(np.dstack(bands)), alpha])
                    rows, columns = (
                        slice(span.start // downscale_factor, -(-span.stop // downscale_factor)) for span in window
                    )
                    pixels = resize_image(pixels, get_window_shape((rows, columns)))
                    pixels[..., 3] = (pixels[..., 3] == 255) * np.uint8(255)
                    write_window(rgba, (rows, columns), np.moveaxis(pixels, -1, 0))
        options = {"compress": "jpeg", "quality": 85, "resampling": "average", "bigtiff": "if_safer"}
        rasterio.shutil.copy(rgba.name, temporary_path, driver="COG", **options)

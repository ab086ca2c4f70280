"""Export of a reviewed or edited situation as training images and masks."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import count, cycle
from pathlib import Path

import rasterio
import shapely
from rasterio.windows import Window

from overflight.core.arrays import IGNORE, Mask
from overflight.core.errors import InputError
from overflight.core.files import read_json
from overflight.core.scheme import Scheme
from overflight.core.settings import validate_model
from overflight.data.cog import read_window
from overflight.data.crs import LocalProjection, compute_footprint, find_intersecting_geometries, reproject_from_wgs84
from overflight.data.masks import write_mask
from overflight.data.rasters import Raster
from overflight.data.situation_files import SITUATION_JSON, get_site_filename
from overflight.importers.formats.base import Source
from overflight.importers.formats.mask_directories import read_mask_directories
from overflight.ops.windows import PixelWindow, create_window_grid, get_window_shape, split_by_max_size
from overflight.situation.corrections import TileLabeller, read_corrections
from overflight.situation.tables import Table

_TILE_SIZE_PX = 512
_SPLITS = ("train", "val", "train", "test", "train", "train")
_MIN_TILE_COUNT = _SPLITS.index("test") + 1


def read_situation_scheme(result_directory: Path) -> Scheme:
    """Return the class scheme of the model that produced the situation in `result_directory`."""
    if not (result_directory / SITUATION_JSON).is_file():
        raise InputError(
            f"{result_directory} contains no {SITUATION_JSON}. Pass the --out directory of `overflight map` "
            "on georeferenced mosaics or photos with GPS."
        )
    return validate_model(
        Scheme, read_json(result_directory / SITUATION_JSON)["scheme"], result_directory / SITUATION_JSON
    )


def write_labels(result_directory: Path, dataset_directory: Path, min_tile_count: int = _MIN_TILE_COUNT) -> None:
    """Write `SPLIT/images` and `SPLIT/masks` to `dataset_directory`, from the situation in `result_directory`.

    Only the pixels that were reviewed or edited are labelled, and only tiles that have such pixels are written.
    Fewer than `min_tile_count` tiles raise `InputError`.
    """
    scheme = read_situation_scheme(result_directory)
    corrections = read_corrections(result_directory, scheme)
    splits = cycle(_SPLITS)
    tile_count = 0
    for site_index in count():
        if not (result_directory / get_site_filename("classes", site_index)).exists():
            break
        with (
            rasterio.open(result_directory / get_site_filename("classes", site_index)) as class_raster,
            rasterio.open(result_directory / get_site_filename("orthophoto", site_index)) as orthophoto,
        ):
            if orthophoto.shape != class_raster.shape:
                raise InputError(
                    f"{orthophoto.name} was downsampled to {orthophoto.width}×{orthophoto.height} pixels because the "
                    f"site is large, but the class raster has {class_raster.width}×{class_raster.height}. "
                    "Map a smaller area."
                )
            for slices, mask in _iter_labelled_tiles(class_raster, corrections, scheme):
                name = f"site {site_index + 1} at {slices[0].start} {slices[1].start}"
                split_directory = dataset_directory / next(splits)
                write_mask(split_directory / f"masks/{name}.png", mask, scheme)
                _write_image_tile(split_directory / f"images/{name}.tif", orthophoto, slices)
                tile_count += 1
    if tile_count < min_tile_count:
        purpose = " to fill the train, val and test splits" if min_tile_count == _MIN_TILE_COUNT else ""
        raise InputError(
            f"{result_directory}: corrections lie in {tile_count} tiles, but the minimum{purpose} is "
            f"{min_tile_count}. Review more of the map."
        )


def read_labels(dataset_directory: Path) -> Source:
    """Return the import source for a `dataset_directory` that `write_labels` wrote."""
    description = "A map that an analyst corrected. Only the reviewed buildings, roads and areas are labelled."
    return replace(read_mask_directories(dataset_directory), about=description)


def _iter_labelled_tiles(
    class_raster: Raster, corrections: Table, scheme: Scheme
) -> Iterator[tuple[PixelWindow, Mask]]:
    """Yield the window and the label mask of each tile of `class_raster` in which `corrections` label a pixel."""
    row_indices, shapes = find_intersecting_geometries(
        shapely.STRtree(corrections.shapes), compute_footprint(class_raster)
    )
    corrections = Table(reproject_from_wgs84(shapes, class_raster), corrections.select_rows(row_indices).columns)
    tree = shapely.STRtree(corrections.shapes)
    pixel_m = max(LocalProjection(class_raster).pixel_size_m)
    for slices in create_window_grid(class_raster.shape, _TILE_SIZE_PX, split_by_max_size):
        window = Window.from_slices(*slices)
        tile_corrections = corrections.select_rows(tree.query(shapely.box(*class_raster.window_bounds(window))))
        predicted_mask, transform = read_window(class_raster, slices)[0], class_raster.window_transform(window)
        mask = TileLabeller(predicted_mask, tile_corrections, transform, scheme, pixel_m).create_mask()
        if (mask != IGNORE).any():
            yield slices, mask


def _write_image_tile(path: Path, orthophoto: Raster, slices: PixelWindow) -> None:
    path.parent.mkdir(exist_ok=True)
    height, width = get_window_shape(slices)
    transform = orthophoto.window_transform(Window.from_slices(*slices))
    with rasterio.open(path, "w", "GTiff", width, height, 3, orthophoto.crs, transform, "uint8") as tile:
        tile.write(read_window(orthophoto, slices))

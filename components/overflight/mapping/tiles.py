"""Joining of adjacent raster tiles into one virtual mosaic, so that the model has context across tile edges."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element, SubElement, tostring

import numpy as np
import shapely
from rasterio import Affine
from rasterio.dtypes import dtype_rev, typename_fwd
from rasterio.windows import Window

from overflight.core.errors import InputError
from overflight.core.files import write_text
from overflight.data.paths import resolve_gdal_path
from overflight.data.rasters import open_raster
from overflight.ops.components import find_connected_components

_GRID_TOLERANCE_PX = 0.05
"""The maximum offset in pixels between the pixel grids of two adjacent tiles."""
_MAX_OVERLAP_RATIO = 1.9
"""The ratio of total area to union area from which rasters are repeated surveys, and not tiles."""
_MAX_COMPARED_PX = 1024
_MAX_RELATIVE_DIFFERENCE, _MAX_DIFFERENT_FRACTION = 0.1, 0.002
"""Overlaps may differ by compression noise: by a tenth of the value range, or by more in this fraction of pixels."""


@dataclass(frozen=True)
class Tile:
    """The header of one raster."""

    path: Path
    transform: Affine
    shape: tuple[int, int]
    signature: tuple[Any, ...]
    """The properties that all tiles of one mosaic have in common: CRS, pixel size and bands."""

    def get_pixel_bounds(self, reference_tile: "Tile") -> list[float]:
        """Return left, top, right and bottom in the pixels of `reference_tile`, which has the same `signature`."""
        left, top = ~reference_tile.transform @ (self.transform @ (0, 0))
        return [left, top, left + self.shape[1], top + self.shape[0]]


def group_adjacent_tiles(paths: Sequence[Path]) -> list[list[Tile]]:
    """Return each group of two or more rasters in `paths` that touch on one pixel grid. Skip unreadable files."""
    tiles_by_signature = defaultdict(list)
    for path in paths:
        with suppress(InputError), open_raster(path) as raster:
            a, b, _, d, e, _ = raster.transform[:6]
            bands = raster.dtypes, raster.colorinterp, raster.descriptions, str(raster.nodata)
            signature = raster.crs.to_wkt(), *(f"{step:.5e}" for step in (a, b, d, e)), *bands
            if not raster.gcps[0]:
                tiles_by_signature[signature].append(Tile(path, raster.transform, raster.shape, signature))
    groups = []
    for tiles in tiles_by_signature.values():
        bounds = np.array([tile.get_pixel_bounds(tiles[0]) for tile in tiles])
        boxes = shapely.box(*bounds.T)
        pairs = shapely.STRtree(boxes).query(boxes, "dwithin", 0.5).T
        offsets = bounds[pairs[:, 0], :2] - bounds[pairs[:, 1], :2]
        group_labels = find_connected_components(
            len(tiles), pairs[np.abs(offsets - offsets.round()).max(axis=1) < _GRID_TOLERANCE_PX]
        )
        for group_label in np.flatnonzero(np.bincount(group_labels) > 1):
            tile_indices = np.flatnonzero(group_labels == group_label)
            if (
                shapely.area(boxes[tile_indices]).sum()
                < _MAX_OVERLAP_RATIO * shapely.union_all(boxes[tile_indices]).area
            ):
                groups.append([tiles[tile_index] for tile_index in tile_indices])
    return groups


def have_equal_overlaps(tiles: Sequence[Tile]) -> bool:
    """Return True if the adjacent `tiles` show the same pixels wherever they overlap, unlike two surveys."""
    bounds = np.rint([tile.get_pixel_bounds(tiles[0]) for tile in tiles]).astype(int)
    boxes = shapely.box(*bounds.T)
    for pair in shapely.STRtree(boxes).query(boxes).T.tolist():
        start, stop = bounds[pair, :2].max(axis=0), bounds[pair, 2:].min(axis=0)
        if pair[0] >= pair[1] or (stop <= start).any():
            continue
        samples = []
        for index in pair:
            with open_raster(tiles[index].path) as raster:
                window = Window(*(start - bounds[index, :2]), *(stop - start))
                shape = (raster.count, *np.minimum(stop - start, _MAX_COMPARED_PX)[::-1].tolist())
                samples.append(raster.read(window=window, out_shape=shape, masked=True).astype(np.float32))
        differences = np.abs(samples[0] - samples[1]).max(axis=0).filled(0)
        if np.mean(differences > _MAX_RELATIVE_DIFFERENCE * samples[0].filled(0).max()) > _MAX_DIFFERENT_FRACTION:
            return False
    return True


def write_virtual_raster(path: Path, tiles: Sequence[Tile]) -> None:
    """Write a VRT of the adjacent `tiles` to `path`. Pixels that no tile covers are masked."""
    boxes = np.rint([tile.get_pixel_bounds(tiles[0]) for tile in tiles]).astype(int)
    origin = boxes[:, :2].min(axis=0)
    width, height = (boxes[:, 2:].max(axis=0) - origin).tolist()
    root = Element("VRTDataset", rasterXSize=str(width), rasterYSize=str(height))
    transform = tiles[0].transform @ Affine.translation(*origin.tolist())
    SubElement(root, "GeoTransform").text = ",".join(map(repr, transform.to_gdal()))

    def add_sources(band: Element, band_index: str) -> None:
        for tile, (left, top) in zip(tiles, (boxes[:, :2] - origin).tolist(), strict=True):
            source = SubElement(band, "SimpleSource")
            SubElement(source, "SourceFilename").text = str(resolve_gdal_path(tile.path))
            SubElement(source, "SourceBand").text = band_index
            size = {"xSize": str(tile.shape[1]), "ySize": str(tile.shape[0])}
            SubElement(source, "SrcRect", size, xOff="0", yOff="0")
            SubElement(source, "DstRect", size, xOff=str(left), yOff=str(top))

    with open_raster(tiles[0].path) as raster:
        SubElement(root, "SRS").text = raster.crs.to_wkt()
        for band_index, dtype in enumerate(raster.dtypes, 1):
            band = SubElement(root, "VRTRasterBand", dataType=typename_fwd[dtype_rev[dtype]], band=str(band_index))
            SubElement(band, "ColorInterp").text = raster.colorinterp[band_index - 1].name
            SubElement(band, "Description").text = raster.descriptions[band_index - 1]
            if raster.nodata is not None:
                SubElement(band, "NoDataValue").text = str(raster.nodata)
            add_sources(band, str(band_index))
        # Nodata or an alpha band already masks the gaps. The reader detects infrared that is tagged as alpha.
        if raster.nodata is None and "alpha" not in [band.name for band in raster.colorinterp]:
            add_sources(SubElement(SubElement(root, "MaskBand"), "VRTRasterBand", dataType="Byte"), "mask,1")
    write_text(path, tostring(root, "unicode"))

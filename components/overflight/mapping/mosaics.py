"""Mapping of one mosaic in bounded memory: resample, predict, write rasters on the input's grid, vectorize."""

import json
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import rasterio
from rasterio.vrt import WarpedVRT

from overflight.bundle.bundle import Bundle
from overflight.core.arrays import IGNORE, Array
from overflight.core.cpu import get_cpu_count
from overflight.core.errors import InputError
from overflight.core.progress import create_progress_bar
from overflight.core.uncertainty import affects_every_pixel
from overflight.data.cog import (
    create_scratch_raster,
    read_window,
    write_class_metadata,
    write_cog,
    write_orthophoto,
    write_window,
)
from overflight.data.crs import LocalProjection, has_geodetic_crs
from overflight.data.mosaic import Mosaic, open_mosaic
from overflight.data.rasters import Raster
from overflight.data.read_options import ReadOptions
from overflight.data.vectors import LayerWriter
from overflight.inference.bands import MIN_UNCERTAINTY, PredictionBands
from overflight.inference.blocks import Block, split_into_blocks
from overflight.mapping.inputs import CONFIDENCE, LAYERS, MASKS, InputFile
from overflight.mapping.mosaic_layers import MosaicVectorizer
from overflight.mapping.output import get_result_path
from overflight.mapping.photo import write_overlay_and_preview
from overflight.mapping.prediction_cache import ORTHOPHOTO_SUFFIX, PREDICTION_SUFFIX, get_cache_path
from overflight.mapping.summary import Row, build_position_columns
from overflight.ops.masks import count_class_pixels
from overflight.ops.resize import compute_downscaled_shape, resize_nearest, upsample_mask
from overflight.ops.windows import get_window_shape
from overflight.vectorization.permanent_water import PermanentWater
from overflight.vectorization.prediction_raster import PredictionRaster, create_prediction_raster

MAX_CONCURRENT_BLOCKS = 2
_PREVIEW_SIZE_PX = 1600
_COPY_SIZE_PX = 2048


def map_mosaic(
    input_file: InputFile,
    bundle: Bundle,
    output_directory: Path,
    read_options: ReadOptions,
    permanent_water: PermanentWater | None,
    *,
    geojson: bool,
) -> Row:
    """Write the rasters, layers and previews of `input_file` under `output_directory`, and return its summary row.

    Water outside `permanent_water` is flood water. With `geojson`, the layers are also exported as GeoJSON.
    """
    with open_mosaic(input_file.path, bundle.manifest.input_spec, read_options) as source, ExitStack() as stack:
        if (permanent_water or geojson) and not has_geodetic_crs(source.raster):
            raise InputError(
                "--permanent-water and --geojson need a CRS that converts to WGS84. Georeference the mosaic."
            )
        scratch_directory = Path(stack.enter_context(TemporaryDirectory(prefix=".partial-", dir=output_directory)))
        prediction_path = (
            get_cache_path(output_directory, input_file.name, PREDICTION_SUFFIX)
            if has_geodetic_crs(source.raster)
            else scratch_directory / "ground.tif"
        )
        ood_ratio = predict_mosaic(source, bundle, scratch_directory / "imagery.tif", prediction_path)
        imagery_raster, prediction_raster = (
            stack.enter_context(rasterio.open(path)) for path in (scratch_directory / "imagery.tif", prediction_path)
        )
        output_paths = [
            get_result_path(output_directory, subdirectory, input_file, ".tif") for subdirectory in (MASKS, CONFIDENCE)
        ]
        area_columns = _write_rasters(source, bundle, prediction_raster, scratch_directory, output_paths)
        writer = LayerWriter(get_result_path(output_directory, LAYERS, input_file, ".gpkg"), source.raster.crs)
        vectorizer = MosaicVectorizer(
            source, PredictionRaster(prediction_raster), bundle.manifest, writer, permanent_water
        )
        row = vectorizer.write_layers(ood_ratio) | area_columns
        if geojson:
            writer.export_geojson()
        if has_geodetic_crs(source.raster):
            write_orthophoto(imagery_raster, get_cache_path(output_directory, input_file.name, ORTHOPHOTO_SUFFIX))
        preview_shape = compute_downscaled_shape(source.shape, _PREVIEW_SIZE_PX)
        imagery_bands, prediction_bands = (
            raster.read(out_shape=(raster.count, *preview_shape)) for raster in (imagery_raster, prediction_raster)
        )
        write_overlay_and_preview(
            input_file,
            output_directory,
            np.moveaxis(imagery_bands[:-1], 0, -1),
            PredictionBands.from_array(prediction_bands).mask,
            bundle.scheme,
            _PREVIEW_SIZE_PX,
        )
    if isinstance(source.projection, LocalProjection):
        row |= build_position_columns(source.projection.latitude, source.projection.longitude)
    return row


def predict_mosaic(
    source: Mosaic,
    bundle: Bundle,
    imagery_path: Path,
    prediction_path: Path,
    tile_prediction_paths: Sequence[Path] = (),
) -> float:
    """Write `source` on the working grid to `imagery_path`, and the prediction of `bundle` to `prediction_path`.

    If `source` joins tiles, a pixel that is uncertain in one of `tile_prediction_paths` stays uncertain.

    Returns:
        The median OOD distance of the network's tiles, divided by `max_distance`.
    """
    crs = source.raster.crs
    prediction_path.parent.mkdir(parents=True, exist_ok=True)
    with (
        create_scratch_raster(
            imagery_path, source.shape, source.band_count + 1, crs=crs, transform=source.transform
        ) as imagery_raster,
        create_prediction_raster(prediction_path, source.shape, crs, source.transform) as prediction_raster,
    ):
        _resample_mosaic(source, imagery_raster)
        is_uncertain = affects_every_pixel(source.uncertainty_reasons)
        ood_ratio = _predict_blocks(bundle, imagery_raster, prediction_raster, is_uncertain=is_uncertain)
        for path in tile_prediction_paths:
            _copy_uncertainty(path, prediction_raster)
    return ood_ratio


def _copy_uncertainty(tile_path: Path, prediction_raster: Raster) -> None:
    """Mark the pixels of `prediction_raster` that are uncertain in the prediction raster at `tile_path`."""
    grid = {name: getattr(prediction_raster, name) for name in ("crs", "transform", "width", "height")}
    with rasterio.open(tile_path) as tile, WarpedVRT(tile, **grid) as warped:
        corners = np.array(
            [~prediction_raster.transform @ (tile.transform @ corner) for corner in ((0, 0), tile.shape[::-1])]
        )
        starts, stops = np.floor(corners.min(axis=0)).clip(0), np.ceil(corners.max(axis=0)).clip(0, warped.shape[::-1])
        for top, left in product(*(range(int(starts[axis]), int(stops[axis]), _COPY_SIZE_PX) for axis in (1, 0))):
            window = (
                slice(top, min(top + _COPY_SIZE_PX, int(stops[1]))),
                slice(left, min(left + _COPY_SIZE_PX, int(stops[0]))),
            )
            tile_bands = PredictionBands.from_array(read_window(warped, window))
            if (uncertain := (tile_bands.mask != IGNORE) & (tile_bands.uncertainty >= MIN_UNCERTAINTY)).any():
                bands = PredictionBands.from_array(read_window(prediction_raster, window))
                bands.uncertainty[uncertain] = 100
                write_window(prediction_raster, window, bands.to_array(bands.mask != IGNORE))


def _resample_mosaic(source: Mosaic, imagery_raster: Raster) -> None:
    has_valid_pixels = False
    with create_progress_bar("Resampling", len(source.cells), unit="window") as progress:
        for cell in source.cells:
            pixels = source.read_resampled_cell(cell)
            has_valid_pixels = has_valid_pixels or bool(pixels[..., -1].any())
            write_window(imagery_raster, cell.working, np.moveaxis(pixels, -1, 0))
            progress.update()
    if not has_valid_pixels:
        raise InputError("every pixel of the mosaic is nodata, black or white. Check the file in a GIS.")


def _predict_blocks(bundle: Bundle, imagery_raster: Raster, prediction_raster: Raster, *, is_uncertain: bool) -> float:
    """Predict `imagery_raster` into `prediction_raster`, and return the median OOD ratio of its tiles."""
    blocks = split_into_blocks(imagery_raster.shape, bundle.segmenter.tile_shape, len(bundle.scheme.classes))
    raster_lock = threading.Lock()
    ood_ratios: list[float] = []

    def predict_block(block: Block) -> None:
        with raster_lock:
            imagery_bands = read_window(imagery_raster, block.window)
        if imagery_bands[-1][block.relative_core].any():
            valid_mask = imagery_bands[-1] == 255
            embeddings: list[Array] = []
            result = bundle.segmenter.predict_block(
                np.dstack([*imagery_bands[:-1]]),
                None if valid_mask.all() else valid_mask,
                embeddings,
                is_uncertain=is_uncertain,
            )
            with raster_lock:
                ood_ratios.extend(bundle.segmenter.compute_ood_ratios(np.array(embeddings)))
                bands = result.to_bands().to_array(valid_mask)
                write_window(prediction_raster, block.core, [band[block.relative_core] for band in bands])

    worker_count = min(MAX_CONCURRENT_BLOCKS, get_cpu_count())
    with (
        create_progress_bar("Predicting", len(blocks), unit="window") as progress,
        ThreadPoolExecutor(worker_count) as pool,
    ):
        for _ in pool.map(predict_block, blocks):
            progress.update()
    return float(np.median(ood_ratios))


def _write_rasters(
    source: Mosaic, bundle: Bundle, prediction_raster: Raster, scratch_directory: Path, output_paths: list[Path]
) -> Row:
    """Write the mask and the confidence of `prediction_raster` to the two `output_paths`, on the input's grid.

    Return each class's area in m² as summary columns.
    """
    raster = source.raster
    scheme = bundle.scheme
    grid = {"crs": raster.crs, "transform": raster.transform, "nodata": IGNORE}
    areas_m2 = np.zeros(len(scheme.classes))
    scratch_paths = scratch_directory / "mask.tif", scratch_directory / "confidence.tif"
    with (
        create_scratch_raster(scratch_paths[0], raster.shape, 1, **grid) as mask_raster,
        create_scratch_raster(scratch_paths[1], raster.shape, 1, **grid) as confidence_raster,
        create_progress_bar("Writing rasters", len(source.cells) + 2, unit="window") as progress,
    ):
        write_class_metadata(mask_raster, scheme)
        mask_raster.update_tags(model=json.dumps(bundle.origin()))
        for cell in source.cells:
            mask, confidence = read_window(prediction_raster, cell.working)[:2]
            mask = upsample_mask(mask, get_window_shape(cell.source))
            confidence = resize_nearest(confidence, get_window_shape(cell.source))
            if (valid_mask := source.read_valid_mask(cell)) is not None:
                mask, confidence = (np.where(valid_mask, band, np.uint8(IGNORE)) for band in (mask, confidence))
            write_window(mask_raster, cell.source, mask[None])
            write_window(confidence_raster, cell.source, confidence[None])
            if source.projection:
                counts = count_class_pixels(mask, len(areas_m2))
                row, column = ((span.start + span.stop) / 2 for span in cell.source)
                areas_m2 += counts * source.projection.get_pixel_area_m2(column, row)
            progress.update()
        for scratch_raster, path, output_path in zip(
            (mask_raster, confidence_raster), scratch_paths, output_paths, strict=True
        ):
            scratch_raster.close()
            write_cog(path, output_path)
            progress.update()
    row = {f"area_m2_{name}": round(area, 1) for name, area in zip(scheme.names, areas_m2.tolist(), strict=True)}
    return row if source.projection else {}

"""Repair of a directory of mask files from any tool."""

from functools import partial
from pathlib import Path

import numpy as np

from overflight.core.arrays import IGNORE
from overflight.core.errors import InputError
from overflight.core.output_manifest import stage_output
from overflight.core.progress import map_with_progress
from overflight.core.scheme import Scheme
from overflight.data.mask_coding import detect_and_log_encoding
from overflight.data.masks import ADDED_DIRECTORY, MaskEncoding, find_masks, read_mask, write_mask
from overflight.postprocessing.mask import repair_mask
from overflight.postprocessing.settings import RepairSettings

_LOSSLESS_SUFFIXES = (".png", ".tif", ".tiff", ".bmp")


def repair_directory(
    mask_directory: Path,
    output_directory: Path,
    scheme: Scheme,
    settings: RepairSettings,
    values: MaskEncoding | None = None,
) -> tuple[int, list[str]]:
    """Repair each mask in `mask_directory`, and write it under the same name to `output_directory`.

    The added pixels are written under `added/`. If `values` is None, the mask coding is detected.

    Returns:
        The number of masks written, and an error message for each mask that failed.
    """
    files = find_masks(mask_directory)
    inputs = {path.resolve() for path in files.values()}
    targets = {
        (output_directory / subdirectory / name).resolve() for name in files for subdirectory in ("", ADDED_DIRECTORY)
    }
    if inputs & targets or output_directory.resolve().is_relative_to(mask_directory.resolve()):
        raise InputError(
            f"--out {output_directory} would overwrite or mix with "
            f"the masks in {mask_directory}. Specify another directory."
        )

    coding = values or detect_and_log_encoding(mask_directory, list(files.values()), scheme, may_be_indices=True)

    def repair_file(staging_directory: Path, name: Path) -> str | None:
        if name.suffix.lower() not in _LOSSLESS_SUFFIXES:
            return (
                f"{files[name]}: this format is lossy, so it cannot hold class values exactly. Export the masks as PNG."
            )
        try:
            mask = read_mask(files[name], scheme, coding)
        except InputError as error:
            return f"{files[name]}: {error}"
        repaired = repair_mask(mask, scheme, settings)
        added = np.where(repaired.added, repaired.mask, np.uint8(IGNORE))
        for target, layer in (
            (staging_directory / ADDED_DIRECTORY / name, added),
            (staging_directory / name, repaired.mask),
        ):
            write_mask(target, layer, scheme)
            if name.suffix.lower() in (".tif", ".tiff"):
                _copy_georeferencing(files[name], target)
        return None

    with stage_output(output_directory, "repair", keep_previous=True) as staging_directory:
        results = map_with_progress(partial(repair_file, staging_directory), list(files), "Repairing")
    error_messages = [message for message in results if message]
    return len(files) - len(error_messages), error_messages


def _copy_georeferencing(source: Path, target: Path) -> None:
    import rasterio  # GDAL is slow to load, and most masks are PNG.

    from overflight.data.rasters import is_georeferenced, open_raster

    with open_raster(source) as source_raster:
        if is_georeferenced(source_raster):
            with rasterio.open(target, "r+") as target_raster:
                target_raster.transform = source_raster.transform
                target_raster.nodata = IGNORE
                if source_raster.crs:
                    target_raster.crs = source_raster.crs

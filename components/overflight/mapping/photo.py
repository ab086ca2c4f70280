"""Mapping of one photo: prediction, output files and the summary row."""

from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from overflight.bundle.bundle import Bundle
from overflight.core.arrays import IGNORE, ImageArray, Mask
from overflight.core.categories import get_countable_categories
from overflight.core.scheme import Scheme
from overflight.data.image_decoding import write_image
from overflight.data.masks import write_mask
from overflight.mapping.analysis_columns import build_analysis_columns
from overflight.mapping.inputs import ADDED, MASKS, OVERLAYS, PREVIEWS, InputFile
from overflight.mapping.output import get_result_path
from overflight.mapping.prediction_cache import PHOTO_SUFFIX, get_cache_path
from overflight.mapping.summary import Row, build_position_columns
from overflight.ops.draw import PREVIEW_SIZE_PX, create_preview, draw_overlay
from overflight.photogrammetry.photo_cache import save_photo_cache
from overflight.situation.colours import build_overlay_palette

if TYPE_CHECKING:
    from overflight.vectorization.permanent_water import PermanentWater


def map_photo(
    input_file: InputFile,
    bundle: Bundle,
    output_directory: Path,
    permanent_water: "PermanentWater | None" = None,
) -> Row:
    """Write the mask, overlay and preview of `input_file` under `output_directory`, and return its summary row.

    `permanent_water` applies only if the photo's tags give its pose.
    """
    image = input_file.image.load_image(bundle.manifest.input_spec)
    tags = input_file.image.tags
    projected_water = None
    if permanent_water and tags.position:
        from overflight.mapping.photo_water import project_permanent_water  # GDAL is slow to load.

        projected_water = project_permanent_water(permanent_water, tags, image)
    result = bundle.analyse_image(image, projected_water)
    prediction = result.prediction
    write_mask(
        get_result_path(output_directory, MASKS, input_file, ".png"),
        image.upsample_to_source(prediction.mask),
        bundle.scheme,
    )
    if prediction.added.any():
        added_mask = np.where(prediction.added, prediction.mask, np.uint8(IGNORE))
        write_mask(get_result_path(output_directory, ADDED, input_file, ".png"), added_mask, bundle.scheme)
    write_overlay_and_preview(input_file, output_directory, image.pixels, result.analysis.mask, bundle.scheme)
    counts = {name: result.analysis.get_instances(name).count for name in get_countable_categories(bundle.scheme)}
    row = build_analysis_columns(result.analysis.verdict, counts, result.ood_ratio)
    if tags.position:
        row |= build_position_columns(*tags.position)
        save_photo_cache(
            get_cache_path(output_directory, input_file.name, PHOTO_SUFFIX), image, prediction, tags, bundle.scheme
        )
    return row


def write_overlay_and_preview(
    input_file: InputFile,
    output_directory: Path,
    image: ImageArray,
    mask: Mask,
    scheme: Scheme,
    size_px: int = PREVIEW_SIZE_PX,
) -> None:
    """Write the overlay of `mask` on `image`, and the preview that the report shows beneath it.

    `size_px` limits the longer side of both JPEG files.
    """
    preview_image = create_preview(image, size_px)
    write_image(
        get_result_path(output_directory, OVERLAYS, input_file, ".jpg"),
        draw_overlay(preview_image, mask, build_overlay_palette(scheme), size_px),
    )
    write_image(get_result_path(output_directory, PREVIEWS, input_file, ".jpg"), preview_image)

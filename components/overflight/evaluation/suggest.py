"""Active learning: ranking unlabelled images by uncertainty and diversity, and exporting predictions to LabelMe."""

import shutil
import warnings
from collections.abc import Sequence
from itertools import zip_longest
from pathlib import Path
from typing import Any

import numpy as np
import shapely
from rasterio.errors import NotGeoreferencedWarning
from rasterio.features import shapes, sieve
from scipy.spatial.distance import cdist

from overflight.bundle.bundle import Bundle
from overflight.core.arrays import IGNORE, Array, Mask
from overflight.core.errors import InputError
from overflight.core.files import write_json
from overflight.core.output_manifest import stage_output
from overflight.core.progress import map_with_progress
from overflight.core.scheme import Scheme
from overflight.data.images import load_full_image
from overflight.data.read_options import ReadOptions
from overflight.data.tables import write_csv
from overflight.datasets.dataset import HEADER_FILENAME, load_dataset
from overflight.mapping.inputs import InputFile, find_inputs
from overflight.ops.components import NOISE_AREA_PX

_MAX_CANDIDATES = 3000
_MAX_MEDOIDS = 500


def rank_for_labelling(uncertainty: Array, embeddings: Array) -> list[int]:
    """Return all image indices, the most useful to label first.

    This is greedy k-medoids, weighted by uncertainty: the next image is the one that most reduces the distance from
    the uncertain images to their nearest selected one. So duplicates of a selected image and isolated outliers
    rank late. Only the most uncertain images are candidates, and the rest follow by uncertainty alone.

    Args:
        uncertainty: (images,), from 0 to 1.
        embeddings: (images, features).
    """
    by_uncertainty = np.argsort(-uncertainty, kind="stable")
    candidates = by_uncertainty[:_MAX_CANDIDATES]
    standardised = embeddings[candidates] / (embeddings.std(axis=0) + 1e-6)
    distances = cdist(standardised, standardised, "sqeuclidean").astype(np.float32)
    weights = uncertainty[candidates].astype(np.float32) ** 2
    nearest_distances = np.full(len(candidates), distances.mean())
    selected_indices: dict[int, None] = {}
    while (
        len(selected_indices) < _MAX_MEDOIDS and (gains := np.maximum(nearest_distances - distances, 0) @ weights).any()
    ):
        selected_indices[int(candidates[gains.argmax()])] = None
        nearest_distances = np.minimum(nearest_distances, distances[gains.argmax()])
    return list(selected_indices | dict.fromkeys(by_uncertainty.tolist()))


_SIMPLIFY_TOLERANCE_PX = 0.8
"""The tolerance of polygon simplification, in mask pixels."""

warnings.simplefilter("ignore", NotGeoreferencedWarning)


def build_labelme_document(mask: Mask, scheme: Scheme, image_name: str, image_shape: tuple[int, ...]) -> dict[str, Any]:
    """Return `mask` as a LabelMe document for the file `image_name`, scaled to `image_shape` (height, width).

    LabelMe's polygons have no holes. They are sorted by descending area, so that enclosed ones are drawn on top, as
    `overflight import` also draws them.
    """
    sieved_mask = sieve(mask, NOISE_AREA_PX) if mask.size > NOISE_AREA_PX else mask
    class_polygons = [
        (shapely.Polygon(outline["coordinates"][0]), int(value)) for outline, value in shapes(sieved_mask)
    ]
    scale = np.divide(image_shape[1::-1], mask.shape[::-1])
    polygons = [
        {
            "label": "ignore" if index == IGNORE else scheme.names[index],
            "points": (scale * shapely.get_coordinates(polygon.simplify(_SIMPLIFY_TOLERANCE_PX))[:-1])
            .round(1)
            .tolist(),
            "group_id": None,
            "description": "model-labelled",
            "shape_type": "polygon",
            "flags": {},
        }
        for polygon, index in sorted(class_polygons, key=lambda pair: -pair[0].area)
    ]
    size = {"imageHeight": image_shape[0], "imageWidth": image_shape[1]}
    return {"version": "5.0.1", "flags": {}, "shapes": polygons, "imagePath": image_name, "imageData": None, **size}


SUGGESTIONS_FILENAME = "suggestions.csv"
TO_LABEL_DIRECTORY = "to-label"


def suggest_images(
    input_paths: Sequence[Path], output_directory: Path, bundle: Bundle, count: int, options: ReadOptions
) -> tuple[int, list[str]]:
    """Rank the images in `input_paths`, and export the first `count` with LabelMe files to `output_directory`.

    Returns:
        The number of ranked images, and an error message for each unreadable one.
    """
    options.check_compatibility(bundle.manifest.bands, bundle.manifest.ground_resolution)
    if any(output_directory.resolve().is_relative_to(path.resolve()) for path in input_paths):
        raise InputError(
            f"--out {output_directory} is inside an input directory. Choose an output directory outside the inputs."
        )
    inputs = find_inputs([file for path in input_paths for file in _find_unlabelled_paths(path)])
    errors = {image_input: image_input.rejection[1] for image_input in inputs if image_input.rejection}

    def measure_uncertainty(image_input: InputFile) -> tuple[InputFile, float, Array] | None:
        try:
            segmentation = bundle.segmenter.segment_image(
                load_full_image(image_input.path, bundle.manifest.input_spec, options)
            )
        except InputError as error:
            errors[image_input] = str(error)
            return None
        return image_input, 1 - segmentation.confidence / 100, segmentation.embeddings.mean(axis=0)

    with stage_output(output_directory, "suggest", [SUGGESTIONS_FILENAME]) as staging_directory:
        measurements = list(
            filter(
                None,
                map_with_progress(
                    measure_uncertainty, [image_input for image_input in inputs if image_input not in errors], "Ranking"
                ),
            )
        )
        if not measurements:
            raise InputError(f"no image could be read. {inputs[0].source}: {errors[inputs[0]]}")
        ranked_inputs, uncertainty, embeddings = zip(*measurements, strict=True)
        order = rank_for_labelling(np.array(uncertainty), np.array(embeddings))
        selected_inputs = [ranked_inputs[index] for index in order[:count]]
        files = map_with_progress(
            lambda image_input: _export_labelme(image_input, bundle, options, staging_directory),
            selected_inputs,
            "Exporting",
        )
        rows: list[dict[str, Any]] = [
            {
                "rank": rank,
                "image": ranked_inputs[index].display_name,
                "uncertainty": round(uncertainty[index], 4),
                "labelme": file,
            }
            for rank, (index, file) in enumerate(zip_longest(order, files), 1)
        ]
        write_csv(staging_directory / SUGGESTIONS_FILENAME, list(rows[0]), rows)
    return len(measurements), [
        f"{image_input.source}: {errors[image_input]}" for image_input in inputs if image_input in errors
    ]


def _find_unlabelled_paths(path: Path) -> list[Path]:
    """Return the training images without a mask if `path` is an imported dataset, and otherwise `[path]`."""
    if not (path / HEADER_FILENAME).is_file():
        return [path]
    files = [
        path / sample.image for sample in load_dataset(path).samples if sample.split == "train" and not sample.mask
    ]
    if not files:
        raise InputError(f"{path} has no unlabelled image in its training set. Pass a directory of new images.")
    return files


def _export_labelme(image_input: InputFile, bundle: Bundle, options: ReadOptions, staging_directory: Path) -> str:
    copy_path = staging_directory / TO_LABEL_DIRECTORY / f"{image_input.name}{image_input.path.suffix}"
    copy_path.parent.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(image_input.path, copy_path)
    image = load_full_image(image_input.path, bundle.manifest.input_spec, options)
    document = build_labelme_document(
        bundle.segmenter.segment_image(image).mask, bundle.scheme, copy_path.name, image.source_shape
    )
    write_json(staging_directory / TO_LABEL_DIRECTORY / f"{image_input.name}.json", document)
    return f"{TO_LABEL_DIRECTORY}/{image_input.name}.json"

"""The COCO and LabelMe label formats: polygons, run-length encodings and embedded masks."""

import base64
import io
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import shapely
from PIL import Image
from rasterio.features import shapes as trace
from rasterio.transform import Affine
from shapely.geometry import shape as from_geojson

from overflight.core.arrays import Array
from overflight.core.errors import InputError
from overflight.core.files import read_json
from overflight.data.image_decoding import MAX_PIXELS
from overflight.data.paths import FilenameIndex, find_files
from overflight.importers.formats.annotations import (
    Annotation,
    LabelOptions,
    convert_box_to_shapes,
    create_annotated_source,
    create_polygon,
)
from overflight.importers.formats.base import Source

_CROWD_LABEL = "ignore"


def read_coco_or_labelme(root: Path, files: list[Path], label_options: LabelOptions) -> Source | None:
    """Pair the images below `root` with the shapes in the JSON `files`. Return None if none is COCO or LabelMe."""
    image_paths = find_files(root)
    index = FilenameIndex(image_paths)
    annotations: dict[Path, Annotation] = {}
    errors = []
    notes: list[str] = []
    for file in files:
        try:
            for name, annotation in _parse_annotations(file, read_json(root / file), label_options.line_width, notes):
                matches = index.resolve_name(name, file)
                if len(matches) != 1 or matches[0] in annotations:
                    problem = "matches no image" if not matches else "matches several images, or is labelled twice"
                    errors.append(f"{file}: '{name}' {problem}. Correct its path.")
                else:
                    annotations[matches[0]] = annotation
        except InputError as error:
            raise InputError(f"{file}: {error}") from error
        except (AttributeError, LookupError, OSError, TypeError, ValueError) as error:
            errors.append(f"{file}: the labels are unreadable ({error!r}). Export them again.")
    if not annotations:
        return Source([], errors) if errors and len(errors) >= len(image_paths) else None
    source = create_annotated_source(image_paths, annotations, label_options, errors)
    source.notes += notes
    return source


def _parse_annotations(
    file: Path, content: Any, line_width: float | None, notes: list[str]
) -> Iterator[tuple[str, Annotation]]:
    """Yield the name and annotation of each image in `content`, the parsed JSON of `file`.

    `line_width` is in pixels. Warnings are appended to `notes`.
    """
    if isinstance(content, dict) and "shapes" in content and "imagePath" in content:
        shapes = [(str(shape["label"]), _parse_labelme_shape(shape, line_width)) for shape in content["shapes"]]
        yield content["imagePath"], Annotation(file, shapes, (content["imageHeight"], content["imageWidth"]))
    elif isinstance(content, dict) and {"images", "annotations", "categories"} <= content.keys():
        category_names = {category["id"]: str(category["name"]) for category in content["categories"]}
        shapes_by_image: dict[Any, list[tuple[str, shapely.Geometry]]] = defaultdict(list)
        for record in content["annotations"]:
            name = _CROWD_LABEL if record.get("iscrowd") else category_names[record["category_id"]]
            if record.get("segmentation"):
                shapes_by_image[record["image_id"]] += [(name, shape) for shape in _parse_coco_shapes(record)]
            else:
                shapes_by_image[record["image_id"]] += convert_box_to_shapes(name, *record["bbox"])
        if crowd_count := sum(bool(record.get("iscrowd")) for record in content["annotations"]):
            notes.append(
                f"{file}: {crowd_count} annotations are crowds, and their pixels are ignored. "
                "To use them, set iscrowd to 0."
            )
        for image in content["images"]:
            yield image["file_name"], Annotation(file, shapes_by_image[image["id"]], (image["height"], image["width"]))


def _parse_coco_shapes(record: dict[str, Any]) -> list[shapely.Geometry]:
    segmentation = record["segmentation"]
    if isinstance(segmentation, list):
        return [create_polygon(ring) for ring in segmentation]
    from pycocotools import mask as run_lengths

    height, width = segmentation["size"]
    if isinstance(segmentation["counts"], list):
        segmentation = run_lengths.frPyObjects(segmentation, height, width)
    if height * width > MAX_PIXELS or run_lengths.area(segmentation) > height * width:
        raise ValueError(f"the run lengths of annotation {record.get('id')} do not fit its size")
    left, top, box_width, box_height = run_lengths.toBbox(segmentation).astype(int).tolist()
    return [
        _polygonize_region(
            run_lengths.decode(segmentation)[top : top + box_height, left : left + box_width] > 0, np.array([left, top])
        )
    ]


def _polygonize_region(region: Array, offset: Array) -> shapely.Geometry:
    """Return the exact outline of `region`, (height, width) bool, whose top left is at the (x, y) `offset`."""
    if not region.any():
        return shapely.Polygon()
    region = np.ascontiguousarray(region)
    polygons = trace(region.astype(np.uint8), region, transform=Affine.translation(*offset.tolist()))
    return shapely.MultiPolygon([from_geojson(outline) for outline, _ in polygons])


def _parse_labelme_shape(shape: dict[str, Any], line_width: float | None) -> shapely.Geometry:
    shape_type = shape.get("shape_type") or "polygon"
    points = np.array(shape["points"], float)
    if shape_type == "polygon" or (shape_type.endswith("rectangle") and len(points) == 4):
        return create_polygon(points)
    if shape_type == "mask":
        with Image.open(io.BytesIO(base64.b64decode(shape["mask"]))) as pil_image:
            return _polygonize_region(np.asarray(pil_image.convert("L")) > 0, points.min(axis=0).astype(int))
    if shape_type == "rectangle":
        return shapely.box(*points.min(axis=0), *points.max(axis=0))
    if shape_type == "circle":
        return shapely.Point(points[0]).buffer(float(np.linalg.norm(points[1] - points[0])))
    if shape_type not in ("line", "linestrip"):
        raise InputError(f"'{shape['label']}' is a {shape_type}, which has no outline. Draw it as a polygon.")
    if line_width is None:
        raise InputError(f"'{shape['label']}' is a {shape_type}. Pass its width in pixels with --line-width.")
    return shapely.LineString(points).buffer(line_width / 2, cap_style="flat")

"""Shape labels in any format: resolving their classes, rasterising them, and building a source from them."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np
import shapely
from rasterio.features import rasterize
from rasterio.transform import IDENTITY, Affine
from shapely.affinity import scale

from overflight.core.arrays import IGNORE, Mask
from overflight.core.errors import InputError
from overflight.core.scheme import Scheme
from overflight.data.image_decoding import format_image_size, read_oriented_shape
from overflight.data.paths import tokenise_filename
from overflight.importers.formats.base import Entry, Source, infer_split


@dataclass(frozen=True)
class LabelOptions:
    """The user's options for a source whose labels are shapes."""

    scheme: Scheme
    file: Path | None = None
    """A file or directory of labels. By default the source directory is searched."""
    field: str | None = None
    """The attribute that holds a feature's class."""
    line_width: float | None = None
    """In metres for vector layers, and in pixels for LabelMe."""
    background: str | None = None
    """The class of the pixels that no shape covers, or `ignore`."""
    unannotated: Literal["background", "unlabelled"] | None = None
    """How to import an image that the labels list without any shape. By default it is all background."""


def resolve_class_index(label: str, scheme: Scheme) -> int | None:
    """Return the index in `scheme` of `label`, `IGNORE` for an ignore label, or None if it is unknown.

    `label` is a class name or a source value. Case and a plural "s" are ignored.
    """
    text = " ".join(tokenise_filename(label.removesuffix(".0")))
    index_by_name = {
        " ".join(tokenise_filename(word)): index
        for index, class_spec in enumerate(scheme.classes)
        for word in (*class_spec.words, class_spec.name)
    }
    for spelling in (text, text.removesuffix("s"), f"{text}s"):
        if spelling in index_by_name:
            return index_by_name[spelling]
    if text.isdecimal():
        return scheme.value_to_index.get(int(text))
    return IGNORE if text in ("ignore", "unlabeled", "unlabelled") else None


class LabelMap:
    """The class index of each label that a source uses, and of the pixels that no shape covers."""

    def __init__(self, label_options: LabelOptions, used_labels: Collection[str]) -> None:
        scheme = label_options.scheme
        self.index_by_label: dict[str, int] = {}
        for name in sorted({*used_labels, *filter(None, [label_options.background])}):
            if (index := resolve_class_index(name, scheme)) is None:
                raise InputError(
                    f"the label '{name}' is not a class of {scheme.name}. Add it to the scheme, as a class or to a "
                    f"class's 'words'. The classes are: {', '.join(scheme.names)}."
                )
            self.index_by_label[name] = index
        unused_indices = [
            index
            for index in range(len(scheme.classes))
            if index not in {self.index_by_label[name] for name in used_labels}
        ]
        if len(unused_indices) > 1 and resolve_class_index("background", scheme) in unused_indices:
            unused_indices = [index for index in unused_indices if index == resolve_class_index("background", scheme)]
        if label_options.background:
            self.background = self.index_by_label[label_options.background]
        elif len(unused_indices) > 1:
            raise InputError(
                f"no shape is {' or '.join(scheme.names[index] for index in unused_indices)}, so the background class "
                "is ambiguous. Pass --background CLASS, or --background ignore."
            )
        else:
            self.background = unused_indices[0] if unused_indices else IGNORE
        description = "ignored" if self.background == IGNORE else f"'{scheme.names[self.background]}'"
        self.background_description = description
        self.note = f"Ground that no shape covers is {description}."


def rasterize_shapes(
    shapes: Sequence[tuple[shapely.Geometry, int]], size: tuple[int, int], background: int, transform: Affine = IDENTITY
) -> Mask:
    """Return a uint8 mask of `size`, (height, width), from the (geometry, class index) pairs in `shapes`.

    A pixel takes the smallest shape that covers its centre, so that a road does not hide a car, or else `background`.
    `transform` maps pixels to the coordinates of the shapes.
    """
    # The area of a self-intersecting polygon is wrong until it is made valid.
    valid_shapes = [
        (shapely.make_valid(shape, method="structure", keep_collapsed=False), index) for shape, index in shapes
    ]
    sorted_shapes = sorted((shape for shape in valid_shapes if not shape[0].is_empty), key=lambda shape: -shape[0].area)
    mask = np.full(size, background, np.uint8)
    return rasterize(sorted_shapes, out=mask, transform=transform) if sorted_shapes else mask


_BOX_CORE_FRACTION = 0.7
_BOX_MARGIN_LABEL = "unlabelled"


@dataclass(frozen=True)
class Annotation:
    """The labelled shapes of one image."""

    file: Path
    """The label file that contains the shapes."""
    shapes: list[tuple[str, shapely.Geometry]]
    size: tuple[int, int] | None
    """The image's height and width when it was labelled. None if coordinates are normalised to the range 0 to 1."""


def create_polygon(points: Any) -> shapely.Geometry:
    """Return the polygon through the (x, y) `points`. It is empty for fewer than three points."""
    corners = np.array(points, float).reshape(-1, 2)
    return shapely.Polygon(corners if len(corners) > 2 else None)


def convert_box_to_shapes(
    class_name: str, left: float, top: float, width: float, height: float
) -> list[tuple[str, shapely.Geometry]]:
    """Return the labelled shapes of a bounding box: a central ellipse of `class_name`, and an ignored margin."""
    core = shapely.Point(left + width / 2, top + height / 2).buffer(_BOX_CORE_FRACTION / 2)
    return [
        (class_name, scale(core, width, height)),
        (_BOX_MARGIN_LABEL, shapely.box(left, top, left + width, top + height)),
    ]


def create_annotated_source(
    image_paths: list[Path], annotations: dict[Path, Annotation], label_options: LabelOptions, errors: list[str]
) -> Source:
    """Return a source with `errors` and an entry for each of `image_paths`.

    An image that is not in `annotations` is unlabelled.
    """
    legend = LabelMap(label_options, {name for annotation in annotations.values() for name, _ in annotation.shapes})
    source = Source([], errors, notes=[legend.note])
    if any(name == _BOX_MARGIN_LABEL for annotation in annotations.values() for name, _ in annotation.shapes):
        source.notes.append("The middle of a bounding box is taken as its class, and the rest of it is ignored.")
    if empty_paths := [path for path, annotation in annotations.items() if not annotation.shapes]:
        count_note = f"{len(empty_paths)} images have no annotation, such as {empty_paths[0]}."
        if label_options.unannotated == "unlabelled":
            annotations = {path: annotation for path, annotation in annotations.items() if annotation.shapes}
            source.notes.append(f"{count_note} They are imported without a mask.")
        else:
            source.notes.append(
                f"{count_note} All of each is taken as {legend.background_description}. "
                "If nobody has labelled them yet, "
                "import with --unannotated unlabelled."
            )
    stem_counts = Counter((path.parent, path.stem.casefold()) for path in image_paths)
    for path in image_paths:
        entry = Entry(path.with_suffix("").as_posix(), path, split=infer_split(path.parent))
        if stem_counts[path.parent, path.stem.casefold()] > 1:
            entry.id = path.as_posix()
        if annotation := annotations.get(path):
            entry.mask = annotation.file
            entry.rasterize_labels = partial(_rasterize_annotation, annotation, legend)
            entry.split = entry.split or infer_split(Path(annotation.file.stem.rstrip("0123456789")))
        source.entries.append(entry)
    return source


def _rasterize_annotation(annotation: Annotation, legend: LabelMap, image_path: Path) -> Mask:
    size = read_oriented_shape(image_path)
    shapes = [(geometry, legend.index_by_label[name]) for name, geometry in annotation.shapes]
    if annotation.size is None:
        shapes = [(scale(geometry, size[1], size[0], origin=(0, 0)), index) for geometry, index in shapes]
    elif size != annotation.size:
        raise InputError(
            "size mismatch: "
            f"the labels were drawn on {format_image_size(annotation.size)} pixels, and {image_path.name} has "
            f"{format_image_size(size)} when upright. Label the image at its current size."
        )
    return rasterize_shapes(shapes, size, legend.background)

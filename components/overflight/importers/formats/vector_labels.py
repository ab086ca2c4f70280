"""Georeferenced rasters labelled by vector layers, in any CRS."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import shapely

from overflight.core.arrays import Array, Mask
from overflight.core.errors import InputError, prefix_input_errors
from overflight.core.scheme import Scheme
from overflight.data.crs import (
    WGS84,
    LocalProjection,
    compute_footprint,
    find_intersecting_geometries,
    has_geodetic_crs,
    reproject_from_wgs84,
    reproject_geometry,
    reproject_to_wgs84,
)
from overflight.data.paths import find_files, tokenise_filename
from overflight.data.rasters import open_raster
from overflight.data.vectors import Layer, read_layers
from overflight.importers.formats.annotations import LabelMap, LabelOptions, rasterize_shapes, resolve_class_index
from overflight.importers.formats.base import Entry, Source, infer_split

_MAX_FIELDS_FOR_FLAG = 6
_CLASS_FIELDS = ("class", "classname", "class_name", "label", "category", "class_id", "type", "kind", "name")
_METRES_PER_DEGREE = 111_000


def read_vector_labels(root: Path, files: Sequence[Path], label_options: LabelOptions) -> Source:
    """Label each raster below `root` with the features of the vector `files` that intersect it."""
    features = _FeatureIndex(root, files, label_options)
    source = Source([], [], notes=[*features.notes, features.label_map.note])
    unlabelled_paths = []
    for path in find_files(root):
        try:
            with open_raster(root / path) as raster:
                if not has_geodetic_crs(raster):
                    raise InputError("the raster is not georeferenced, so map layers cannot label it. Remove it.")
                has_features = len(features.find_nearby(compute_footprint(raster))[0]) > 0
        except InputError as error:
            source.errors.append(f"{path}: {error}")
            continue
        entry = Entry(path.with_suffix("").as_posix(), path, split=infer_split(path.parent))
        if has_features:
            entry.mask = files[0]
            entry.rasterize_labels = features.rasterize_labels
        else:
            unlabelled_paths.append(path)
        source.entries.append(entry)
    if source.entries and len(unlabelled_paths) == len(source.entries):
        raise InputError(f"no feature of {files[0]} lies on any raster. Check the coordinate systems of both.")
    if unlabelled_paths:
        source.notes.append(
            f"No feature lies on {len(unlabelled_paths)} rasters, such as {unlabelled_paths[0]}. "
            "They are imported without a mask."
        )
    return source


class _FeatureIndex:
    """A spatial index of all features, in longitude and latitude, with their classes."""

    def __init__(self, root: Path, files: Sequence[Path], label_options: LabelOptions) -> None:
        shapes = []
        names = []
        has_class_field = False
        self.notes: list[str] = []
        for file in files:
            with prefix_input_errors(file):
                for layer in read_layers(root / file):
                    dimensions = shapely.get_dimensions(layer.geometries)
                    if (dimensions == 0).any():
                        raise InputError(f"layer '{layer.name}' has points, which have no area. Buffer or remove them.")
                    if (dimensions == 1).any() and label_options.line_width is None:
                        raise InputError(
                            f"layer '{layer.name}' has lines. Pass their width in metres with --line-width."
                        )
                    shapes += list(reproject_to_wgs84(layer.geometries, layer.crs))
                    layer_names, note = _infer_class_names(layer, file, label_options)
                    names += layer_names
                    has_class_field |= bool({name.casefold() for name in layer.fields} & set(_CLASS_FIELDS))
                    if note:
                        self.notes.append(f"{file.name}: {note}")
        scheme = label_options.scheme
        has_both_classes = len(scheme.classes) == 2 and {resolve_class_index(name, scheme) for name in set(names)} == {
            0,
            1,
        }
        if (
            has_both_classes
            and len(files) == 1
            and not (label_options.field or label_options.background or has_class_field)
        ):
            # An inferred attribute only removes features from the foreground class, so the other is the background.
            label_options = replace(label_options, background=scheme.names[1 - _select_foreground_class(scheme)])
        self.label_map = LabelMap(label_options, set(names))
        self.line_width = label_options.line_width or 0
        self.tree = shapely.STRtree(shapes)
        self.class_indices = np.array([self.label_map.index_by_label[name] for name in names], int)

    def find_nearby(self, outline: shapely.Geometry) -> tuple[Array, Array]:
        margin_degrees = self.line_width / _METRES_PER_DEGREE / np.cos(np.radians(outline.centroid.y))
        return find_intersecting_geometries(self.tree, outline.buffer(margin_degrees))

    def rasterize_labels(self, image_path: Path) -> Mask:
        with open_raster(image_path) as raster:
            projection = LocalProjection(raster)
            feature_indices, shapes = self.find_nearby(compute_footprint(raster))
            is_line = shapely.get_dimensions(shapes) == 1
            buffered_lines = shapely.buffer(
                reproject_geometry(shapes[is_line], WGS84, projection.metric_crs), self.line_width / 2
            )
            shapes[is_line] = reproject_geometry(buffered_lines, projection.metric_crs, WGS84)
            labelled_shapes = list(
                zip(reproject_from_wgs84(shapes, raster), self.class_indices[feature_indices].tolist(), strict=True)
            )
            return rasterize_shapes(labelled_shapes, raster.shape, self.label_map.background, raster.transform)


def _infer_class_names(layer: Layer, file: Path, label_options: LabelOptions) -> tuple[list[str], str | None]:
    """Infer each feature's class from an attribute, the name of `layer` or `file`, or a two-class scheme.

    Returns:
        The class names, and a note on how they were inferred, or None if `label_options.field` is set.
    """
    scheme = label_options.scheme
    fields = {name.casefold(): [str(value) for value in values] for name, values in layer.fields.items()}
    if label_options.field:
        if label_options.field.casefold() not in fields:
            raise InputError(
                f"the layer has no attribute '{label_options.field}'. Pass one of: {', '.join(layer.fields)}."
            )
        return fields[label_options.field.casefold()], None
    if not len(layer.geometries):
        return [], None
    classes_by_field = {
        field: {value: resolve_class_index(value, scheme) for value in set(values)} for field, values in fields.items()
    }
    class_fields = [field for field in _CLASS_FIELDS if set(classes_by_field.get(field, {}).values()) - {None}]
    # Other attributes count only by their text values, because ids and heights are numeric too.
    named_classes = {
        field: {index for value, index in index_by_value.items() if not value.removesuffix(".0").isdecimal()} - {None}
        for field, index_by_value in classes_by_field.items()
    }
    complete_fields = [
        field for field in fields if named_classes[field] and None not in classes_by_field[field].values()
    ]
    if class_fields or len(complete_fields) == 1:
        field = (class_fields or complete_fields)[0]
        return fields[field], f"the attribute '{field}' gives the classes."
    name = _infer_layer_class(layer, file, scheme)
    for field, index_by_value in classes_by_field.items():
        # Among many attributes, as OpenStreetMap has, a 0 or 1 is rarely the class unless it is named after one.
        is_prominent = len(fields) <= _MAX_FIELDS_FOR_FLAG or resolve_class_index(field, scheme) is not None
        is_flag = (
            is_prominent
            and len(scheme.classes) == 2
            and index_by_value.keys() == {"0", "1"}
            and len(layer.geometries) > 2
        )
        if is_flag or named_classes[field] - {resolve_class_index(name, scheme)}:
            raise InputError(
                f"the attribute '{field}' may hold classes. Pass --label-field {field}, or remove that attribute to "
                f"take every feature as '{name}'."
            )
    return [name] * len(layer.geometries), f"every feature is taken as '{name}'."


def _infer_layer_class(layer: Layer, file: Path, scheme: Scheme) -> str:
    for name in (layer.name, file.stem, *tokenise_filename(file.stem)):
        if not name.isdecimal() and resolve_class_index(name, scheme) is not None:
            return name
    if len(scheme.classes) == 2:
        return scheme.names[_select_foreground_class(scheme)]
    raise InputError(
        f"no attribute of layer '{layer.name}' names a class. Pass --label-field, or name the file after its class."
    )


def _select_foreground_class(scheme: Scheme) -> int:
    """Return the index of the foreground class of a two-class `scheme`: the only one with a kind, or else 1."""
    indices_with_kind = [index for index, class_spec in enumerate(scheme.classes) if class_spec.kind != "other"]
    return indices_with_kind[0] if len(indices_with_kind) == 1 else 1

"""Features in WGS84, with lookup of their attributes and OpenStreetMap tags."""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Self

import numpy as np
import shapely

from overflight.core.arrays import Array
from overflight.data.crs import reproject_to_wgs84
from overflight.data.feature_names import TAG_FIELDS, format_attribute, parse_tags
from overflight.data.tables import normalise_field_name
from overflight.data.vectors import Layer


@dataclass(frozen=True)
class Features:
    """Shapes in WGS84, with their attribute columns."""

    shapes: Array
    fields: dict[str, Array]

    @staticmethod
    def from_layer(layer: Layer) -> "Features":
        """Reproject `layer`, and convert its attributes to types that a GeoPackage stores."""
        fields = {name: _convert_column(column, layer.dtypes[name]) for name, column in layer.fields.items()}
        return Features(reproject_to_wgs84(layer.geometries, layer.crs), fields)

    @staticmethod
    def from_parts(parts: Sequence["Features"]) -> "Features":
        """Concatenate `parts`. A field that a part lacks is null in that part's rows."""
        if len(parts) == 1:
            return parts[0]
        fields = {}
        for name in dict.fromkeys(name for part in parts for name in part.fields):
            columns = [part.fields.get(name) for part in parts]
            dtypes = {column.dtype for column in columns if column is not None}
            if len(dtypes) == 1 and np.dtype(object) not in dtypes:
                [dtype] = dtypes
                fields[name] = np.ma.concatenate(
                    [part.fields.get(name, np.ma.array(np.zeros(len(part.shapes), dtype), mask=True)) for part in parts]
                )
            else:
                values = (value for part in parts for value in part.fields.get(name, [None] * len(part.shapes)))
                fields[name] = np.array([format_attribute(value) or None for value in values], object)
        return Features(np.concatenate([np.zeros(0, object), *(part.shapes for part in parts)]), fields)

    def select_rows(self, selection: Array) -> "Features":
        """Return the rows of `selection`, which is a bool mask or an array of indices."""
        return Features(self.shapes[selection], {name: column[selection] for name, column in self.fields.items()})

    def replace_shapes(self, shapes: Array) -> Self:
        """Return a copy with `shapes`, one for each row."""
        return replace(self, shapes=shapes)

    def split_parts(self) -> tuple["Features", Array]:
        """Return a row for each part of each shape, and its source row. Parts of a lower dimension are dropped."""
        parts, row_indices = self.shapes, np.arange(len(self.shapes))
        while (shapely.get_type_id(parts) >= shapely.GeometryType.MULTIPOINT).any():
            parts, part_indices = shapely.get_parts(parts, return_index=True)
            row_indices = row_indices[part_indices]
        keep_mask = shapely.get_dimensions(parts) == shapely.get_dimensions(self.shapes)[row_indices]
        return self.select_rows(row_indices[keep_mask]).replace_shapes(parts[keep_mask]), row_indices[keep_mask]

    def get_attributes(self, row_index: int) -> dict[str, object]:
        """Return the attributes of the feature at `row_index`."""
        return {name: column[row_index] for name, column in self.fields.items()}

    @cached_property
    def _columns_by_key(self) -> dict[str, Array]:
        return {normalise_field_name(name): column for name, column in reversed(self.fields.items())}

    @cached_property
    def _tags_by_key(self) -> dict[str, dict[int, object]]:
        """The values in the `TAG_FIELDS` by normalised key and row index."""
        tags: dict[str, dict[int, object]] = {}
        normalise_key = cache(normalise_field_name)
        for field_name in TAG_FIELDS:
            for row_index, text in enumerate(self.fields.get(field_name, ())):
                for key, value in parse_tags(text).items():
                    tags.setdefault(normalise_key(key), {})[row_index] = value
        return tags

    def has_field(self, name: str) -> bool:
        """Return True if `name` is an attribute or an OpenStreetMap tag, ignoring case and punctuation."""
        key = normalise_field_name(name)
        return key in self._columns_by_key or key in self._tags_by_key

    def is_numeric(self, name: str) -> bool:
        """Return True if the attribute `name` is stored as numbers rather than as text."""
        column = self._columns_by_key.get(normalise_field_name(name))
        return column is not None and column.dtype.kind in "iuf"

    def get_texts(self, name: str) -> Array:
        """Return the attribute or OpenStreetMap tag `name` of each feature as text, or "" where it is missing."""
        key = normalise_field_name(name)
        texts = np.full(len(self.shapes), "", object)
        if key in self._columns_by_key:
            texts[:] = [format_attribute(value) for value in self._columns_by_key[key].tolist()]
        for row_index, value in self._tags_by_key.get(key, {}).items():
            texts[row_index] = texts[row_index] or format_attribute(value)
        return texts

    def get_tag_values(self, key: str) -> Array:
        """Return `get_texts(key)` in lower case."""
        return np.array([text.lower() for text in self.get_texts(key)], object)

    def match_values(self, name: str, pattern: str, quantifier: Callable[..., bool] = any) -> Array:
        """Return a bool mask of the features whose field `name` fully matches the regular expression `pattern`.

        For a list, as OSMnx writes for a merged edge, `quantifier` combines the matches of its elements.
        """
        if not self.has_field(name):
            return np.zeros(len(self.shapes), bool)

        @cache
        def is_match(text: str) -> bool:
            elements = re.findall(r"[\w:.-]+", text) if text.startswith("[") else text.split(";")
            return quantifier(re.fullmatch(pattern, element.strip(), re.DOTALL) for element in elements or [""])

        return np.array([is_match(text) for text in self.get_tag_values(name)], bool)


def _convert_column(column: Array, stored_dtype: str) -> Array:
    """Restore `stored_dtype` where nulls turned `column` into floats, and convert other objects to strings."""
    if column.dtype.kind == "f" and stored_dtype.startswith(("int", "bool")):
        return np.ma.array(np.nan_to_num(column).astype(stored_dtype), mask=np.isnan(column))
    if column.dtype != object:
        return column
    values = (value.tolist() if isinstance(value, np.ndarray) else value for value in column)
    texts = (
        json.dumps(value, ensure_ascii=False, default=str) if isinstance(value, list | dict) else value
        for value in values
    )
    return np.array([None if value is None else str(value) for value in texts], object)

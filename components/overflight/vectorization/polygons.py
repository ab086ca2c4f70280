"""Windowed polygonisation of a binary mask, with components merged across window edges."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
import shapely
from rasterio.features import shapes
from rasterio.transform import Affine
from shapely.affinity import scale
from shapely.geometry import shape as from_geojson

from overflight.analysis.instances import build_component_table
from overflight.core.arrays import Array
from overflight.ops.components import label_instances
from overflight.ops.windows import PixelWindow

_MIN_RECTANGULARITY = 0.85
"""The fraction of its minimum rotated rectangle that a building must fill to be replaced by a rectangle."""
_OUTLINE_TOLERANCE_M = 0.8
_MIN_COURTYARD_M2 = 30


@dataclass
class Component:
    """A connected component of a binary mask."""

    statistics: Array
    """The component's row of pixel counts."""
    parts: list[shapely.Geometry] = field(default_factory=list)
    """The component's polygon in each window, in pixel coordinates of the whole grid."""


class StreamingPolygonizer:
    """Polygonises windows in row-major order, and retains only the components that a later window may extend."""

    def __init__(self, width: int) -> None:
        self._open_components: dict[int, Component] = {}
        self._merged_into: dict[int, int] = {}
        self._labels_above = np.zeros(width, np.int64)
        self._labels_left = np.zeros(0, np.int64)
        self._label_count = 0

    def add_window(self, window: PixelWindow, masks: list[Array]) -> None:
        """Add `window`. `masks[0]` defines the components, and each of `masks` is counted in their `statistics`."""
        rows, columns = window
        count, labels = label_instances(masks[0])
        label_offset = self._label_count
        if count:
            table = build_component_table(count, labels, masks)
            transform = Affine.translation(columns.start, rows.start)
            for outline, label in shapes(labels, np.ascontiguousarray(masks[0]), transform=transform):
                self._open_components[label_offset + int(label)] = Component(
                    table[int(label) - 1], [from_geojson(outline)]
                )
        self._label_count += count
        top, left, bottom, right = (
            np.where(edge > 0, edge.astype(np.int64) + label_offset, 0)
            for edge in (labels[0], labels[:, 0], labels[-1], labels[:, -1])
        )
        self._merge_components(self._labels_above[columns], top)
        if columns.start:
            self._merge_components(self._labels_left, left)
        self._labels_above[columns], self._labels_left = bottom, right

    def skip_window(self, window: PixelWindow) -> None:
        """Advance past a `window` that has no foreground pixels."""
        self._labels_above[window[1]] = 0
        self._labels_left = np.zeros(window[0].stop - window[0].start, np.int64)

    def _merge_components(self, previous_labels: Array, current_labels: Array) -> None:
        touching = (previous_labels > 0) & (current_labels > 0)
        for pair in set(zip(previous_labels[touching].tolist(), current_labels[touching].tolist(), strict=True)):
            root, merged_label = sorted(map(self._find_root, pair))
            if root != merged_label:
                component, self._merged_into[merged_label] = self._open_components.pop(merged_label), root
                self._open_components[root].statistics = self._open_components[root].statistics + component.statistics
                self._open_components[root].parts += component.parts

    def _find_root(self, label: int) -> int:
        while label in self._merged_into:
            label = self._merged_into[label]
        return label

    def pop_finished(self, *, is_last_row: bool) -> Iterator[Component]:
        """Remove and return the components that end in the completed row of windows, or all if `is_last_row`."""
        active_labels = set() if is_last_row else set(map(self._find_root, np.unique(self._labels_above).tolist()))
        return iter(
            [self._open_components.pop(label) for label in sorted(self._open_components.keys() - active_labels)]
        )


def to_polygon(component: Component) -> shapely.Geometry:
    """Return the union of the parts of `component`, simplified to remove the pixel staircase."""
    union = component.parts[0] if len(component.parts) == 1 else shapely.union_all(shapely.make_valid(component.parts))
    return shapely.simplify(union, 0.75)


def regularise_building_outline(polygon: shapely.Geometry, pixel_m: float) -> shapely.Geometry:
    """Return `polygon` as an equal-area rectangle if it is nearly one, or else simplified without small holes.

    `polygon` is in pixels of `pixel_m` metres.
    """
    outline = max(shapely.get_parts(shapely.make_valid(polygon, method="structure")), key=shapely.area, default=polygon)
    courtyards = [ring for ring in outline.interiors if shapely.Polygon(ring).area * pixel_m**2 >= _MIN_COURTYARD_M2]
    outline = shapely.Polygon(outline.exterior, courtyards)
    rectangle = shapely.oriented_envelope(outline)
    if outline.area >= _MIN_RECTANGULARITY * rectangle.area > 0:
        return scale(rectangle, *[(outline.area / rectangle.area) ** 0.5] * 2)
    return shapely.simplify(outline, min(_OUTLINE_TOLERANCE_M / pixel_m, outline.area**0.5 / 10))

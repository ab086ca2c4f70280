"""Instance counting: splitting a semantic mask into buildings, and into the classes that a scheme marks as counted."""

from dataclasses import dataclass
from typing import Self

import cv2
import numpy as np
import shapely
from pydantic import BaseModel
from scipy.ndimage import find_objects

from overflight.core.arrays import IGNORE, Array
from overflight.inference.bands import PredictionBands
from overflight.ops.components import (
    NOISE_AREA_PX,
    label_connected_components,
    label_instances,
    remove_small_components,
)
from overflight.ops.masks import create_class_mask
from overflight.ops.skeleton import compute_distance_transform

COLUMNS = AREA, TRUNCATED = range(2)
"""Columns of a component table: the count of all pixels, and of those adjacent to the image border or nodata."""
_MAX_BORDER_GAP_PX = 3
"""A gap of this width in a predicted border, as blending may leave, does not join two buildings."""
_MAX_SCALE_FACTOR = 2.5
_SCALE_PRIOR_COUNT = 1

_KERNEL_3X3 = np.ones((3, 3), np.uint8)


class InstanceThresholds(BaseModel):
    """The thresholds that turn connected components into instances. Sizes are pixels at the working resolution."""

    neck: float = 0
    """Two instances are split where the connection between them is at most twice this wide."""
    min_core: float = 0
    """The pixels farther than `neck` from the boundary that each split part needs, so a porch stays with its house."""
    min_area: float = 0
    min_edge_area: float = 0
    """Replaces `min_area` for a component that the image border truncates."""
    max_border: float | None = None
    """The probability of the `building_border` output, in percent, from which instances are split."""
    half_width: float | None = None
    """The half-width of a typical instance. If set, size thresholds are rescaled to the instances of each image."""

    def estimate_scale(self, sizes: Array) -> float:
        """Return the scale of `sizes`, from `measure_instance_sizes`, relative to `half_width`.

        The estimate is shrunk towards 1 when there are few instances.
        """
        if not self.half_width or not len(sizes):
            return 1
        ratio = np.clip(compute_median_half_width(sizes) / self.half_width, 1 / _MAX_SCALE_FACTOR, _MAX_SCALE_FACTOR)
        count = np.count_nonzero(sizes[:, 1] >= compute_median_half_width(sizes) / 2)
        return float(ratio ** (count / (count + _SCALE_PRIOR_COUNT)))

    def rescale_sizes(self, factor: float) -> Self:
        """Return fixed thresholds for instances that are `factor` times as long and as wide."""
        areas = {name: getattr(self, name) * factor**2 for name in ("min_core", "min_area", "min_edge_area")}
        return self.model_copy(update=areas | {"neck": self.neck * factor, "half_width": None})

    def select_instances(self, table: Array) -> Array:
        """Return which rows of the component `table` are large enough to be instances, (components,) bool."""
        return table[:, AREA] >= np.where(table[:, TRUNCATED] > 0, self.min_edge_area, self.min_area)


@dataclass(frozen=True)
class Instances:
    """The instances of one category in an image, in row-major order."""

    labels: Array
    """Instance labels from 1, with 0 for background, (height, width)."""
    count: int

    def trace_outlines(self) -> Array:
        """Return the outer polygon of each instance, in pixel coordinates."""
        polygons = []
        for label, window in enumerate(find_objects(self.labels), 1):
            region = (self.labels[window] == label).astype(np.uint8)
            offset = window[1].start, window[0].start
            contour = cv2.findContours(region, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE, offset=offset)[0][0]
            polygons.append(shapely.Polygon(np.resize(contour + 0.5, (max(len(contour), 4), 2))))
        # A contour runs through pixel centres, so it is half a pixel inside the outline and may be degenerate.
        valid_polygons = shapely.make_valid(np.array(polygons, object))
        return np.asarray(shapely.buffer(valid_polygons, 0.5, cap_style="square", join_style="mitre"))


def measure_instance_sizes(bands: PredictionBands, classes: list[int]) -> Array:
    """Return the area and maximum half-width of each component of `classes` in `bands`, (components, 2).

    Building borders separate components, and those of at most `NOISE_AREA_PX` are omitted.
    """
    region = create_class_mask(bands.mask, classes) & (bands.building_border < 50)
    count, labels = label_instances(region)
    widths = np.zeros(count + 1)
    np.maximum.at(widths, labels[region], compute_distance_transform(region)[region].astype(float))
    sizes = np.column_stack([np.bincount(labels[region], minlength=count + 1), widths])[1:]
    return np.asarray(sizes[sizes[:, 0] > NOISE_AREA_PX])


def compute_median_half_width(sizes: Array) -> float:
    """Return the area-weighted median half-width of `sizes`. Unlike area, it is stable when neighbours merge."""
    return float(np.quantile(sizes[:, 1], 0.5, weights=sizes[:, 0], method="inverted_cdf"))


def split_touching_instances(bands: PredictionBands, classes: list[int], thresholds: InstanceThresholds) -> Array:
    """Return the pixels of `classes` in `bands`, bool, with a thin line midway between touching instances' cores."""
    region = create_class_mask(bands.mask, classes)
    if not (thresholds.neck or thresholds.max_border) or not region.any():
        return region
    cores = region & (bands.building_border < thresholds.max_border) if thresholds.max_border else region
    cores = compute_distance_transform(cores) > (thresholds.neck or _MAX_BORDER_GAP_PX / 2)
    cores = remove_small_components(cores, round(thresholds.min_core))
    components = label_instances(region)[1]
    if label_connected_components(cores)[0] == np.count_nonzero(np.bincount(components[cores])):
        return region
    nearest: Array = cv2.distanceTransformWithLabels((~cores).view(np.uint8), cv2.DIST_L2, cv2.DIST_MASK_5)[1]
    component_by_core = np.zeros(nearest.max() + 1, components.dtype)
    component_by_core[nearest[cores]] = components[cores]
    core_labels = np.where(component_by_core[nearest] == components, nearest, 0).astype(np.float32)
    return region & ~((cv2.dilate(core_labels, _KERNEL_3X3) > core_labels) & (core_labels > 0))


def create_column_masks(bands: PredictionBands, region: Array) -> list[Array]:
    """Return one (height, width) bool mask for each of `COLUMNS`: the pixels of `region` that the column counts."""
    nodata = (bands.mask == IGNORE).view(np.uint8)
    near_nodata = cv2.dilate(nodata, _KERNEL_3X3, borderType=cv2.BORDER_CONSTANT, borderValue=[1])
    return [region, region & near_nodata.view(bool)]


def build_component_table(component_count: int, labels: Array, column_masks: list[Array]) -> Array:
    """Count the pixels of each of `column_masks` in each component of `labels`, (component_count, columns)."""
    return np.column_stack([np.bincount(labels[pixels], minlength=component_count + 1)[1:] for pixels in column_masks])


def measure_components(
    bands: PredictionBands, classes: list[int], thresholds: InstanceThresholds
) -> tuple[Array, Array]:
    """Return the label image of the split components of `classes` in `bands`, and their table, (count, columns)."""
    region = split_touching_instances(bands, classes, thresholds)
    if not region.any():
        return np.zeros(region.shape, np.uint8), np.zeros((0, len(COLUMNS)), int)
    count, labels = label_instances(region)
    return labels, build_component_table(count, labels, create_column_masks(bands, region))


def find_instances(bands: PredictionBands, classes: list[int], thresholds: InstanceThresholds) -> Instances:
    """Find the instances in `bands` of the category that consists of the class indices `classes`."""
    if thresholds.half_width:
        thresholds = thresholds.rescale_sizes(thresholds.estimate_scale(measure_instance_sizes(bands, classes)))
    labels, table = measure_components(bands, classes, thresholds)
    keep_mask = thresholds.select_instances(table)
    if not keep_mask.all():
        labels = np.take(np.append(0, np.cumsum(keep_mask) * keep_mask).astype(np.int32), labels)
    return Instances(labels, int(keep_mask.sum()))

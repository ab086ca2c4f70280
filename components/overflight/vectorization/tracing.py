"""Single-pass vectorisation of the instances, regions and roads of a prediction raster, in bounded memory."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from overflight.analysis.instances import (
    COLUMNS,
    InstanceThresholds,
    create_column_masks,
    measure_instance_sizes,
    split_touching_instances,
)
from overflight.analysis.road_network import build_road_graph, extract_road_lines
from overflight.bundle.manifest import BundleManifest
from overflight.core.arrays import Array
from overflight.core.categories import BUILDING, get_countable_categories
from overflight.core.progress import create_progress_bar
from overflight.data.vectors import make_polygons_valid
from overflight.inference.bands import PredictionBands
from overflight.ops.windows import PixelWindow, create_window_grid, get_relative_window, pad_window, split_by_size
from overflight.vectorization.polygons import Component, StreamingPolygonizer, regularise_building_outline, to_polygon
from overflight.vectorization.prediction_raster import PredictionRaster

WINDOW, _MARGIN_PX = 2048, 192
_MAX_SAMPLED_WINDOWS = 16

RegionSelector = Callable[[PredictionBands], list[Array]]
"""Returns the mask of a region, followed by any other masks whose pixels are counted per component."""


@dataclass(frozen=True)
class VectorizedRow:
    """The instances and components that end in one row of windows."""

    instances: dict[str, Array]
    """The outlines of each category's counted instances, in pixels."""
    regions: dict[str, list[Component]]


class RasterVectorizer:
    """Yields polygons for each row of windows, and builds the road lines after the last row."""

    def __init__(
        self, prediction: PredictionRaster, manifest: BundleManifest, regions: Mapping[str, RegionSelector]
    ) -> None:
        self.prediction = prediction
        self.scheme = manifest.scheme
        self._categories = get_countable_categories(manifest.scheme)
        self._windows = create_window_grid(prediction.shape, WINDOW, split_by_size)
        self._thresholds = {
            category: self._rescale_thresholds(category, thresholds)
            for category, thresholds in manifest.calibration.things.items()
        }
        self._regions = regions
        self._instance_polygonizers = {
            category: StreamingPolygonizer(prediction.shape[1]) for category in self._categories
        }
        self._region_polygonizers = {name: StreamingPolygonizer(prediction.shape[1]) for name in regions}
        self._lines = [np.zeros(0, object)]

    def _rescale_thresholds(self, category: str, thresholds: InstanceThresholds) -> InstanceThresholds:
        """Rescale `thresholds` to the sizes of the `category` instances in evenly spaced windows."""
        non_empty_windows = (
            [window for window in self._windows if not self.prediction.is_empty(window)]
            if thresholds.half_width
            else []
        )
        sizes = [
            measure_instance_sizes(self.prediction.read_window(window), self._categories[category])
            for window in non_empty_windows[:: len(non_empty_windows) // _MAX_SAMPLED_WINDOWS + 1]
        ]
        return thresholds.rescale_sizes(thresholds.estimate_scale(np.vstack([np.zeros((0, 2)), *sizes])))

    def iter_rows(self) -> Iterator[VectorizedRow]:
        """Read the whole raster, and yield the completed polygons after each row of windows."""
        height, width = self.prediction.shape
        with create_progress_bar("Tracing layers", len(self._windows), unit="window") as bar:
            for window in self._windows:
                if self.prediction.is_empty(window):
                    for polygonizer in (*self._instance_polygonizers.values(), *self._region_polygonizers.values()):
                        polygonizer.skip_window(window)
                else:
                    self._process_window(window)
                if window[1].stop == width:
                    is_last_row = window[0].stop == height
                    yield VectorizedRow(
                        {
                            category: self._pop_finished_instances(category, is_last_row=is_last_row)
                            for category in self._categories
                        },
                        {
                            name: list(polygonizer.pop_finished(is_last_row=is_last_row))
                            for name, polygonizer in self._region_polygonizers.items()
                        },
                    )
                bar.update()

    def build_road_lines(self) -> Array:
        """Return the road centre lines in pixels, from junction to junction. `iter_rows` must be exhausted first."""
        return build_road_graph(np.concatenate(self._lines), self.prediction)

    def _process_window(self, window: PixelWindow) -> None:
        padded_window = pad_window(window, _MARGIN_PX, self.prediction.shape)
        bands = self.prediction.read_window(padded_window)
        mask = bands.mask
        core = get_relative_window(window, padded_window)
        for category, class_indices in self._categories.items():
            region = split_touching_instances(bands, class_indices, self._thresholds[category])
            masks = create_column_masks(bands, region)
            self._instance_polygonizers[category].add_window(window, [pixels[core] for pixels in masks])
        for name, select_masks in self._regions.items():
            self._region_polygonizers[name].add_window(window, select_masks(bands.crop_window(core)))
        # Edge padding extends roads past the raster. Otherwise a centre line would end half a road width early.
        axes = zip(window, self.prediction.shape, strict=True)
        padding = [(_MARGIN_PX * (span.start == 0), _MARGIN_PX * (span.stop == size_px)) for span, size_px in axes]
        row_slice, column_slice = (
            slice(span.start + pad[0], span.stop + pad[0]) for span, pad in zip(core, padding, strict=True)
        )
        origin = window[0].start - row_slice.start, window[1].start - column_slice.start
        padded = np.pad(mask, padding, "edge")
        self._lines.append(
            extract_road_lines(padded, (row_slice, column_slice), origin, self.scheme, self.prediction.pixel_m)
        )

    def _pop_finished_instances(self, category: str, *, is_last_row: bool) -> Array:
        components = list(self._instance_polygonizers[category].pop_finished(is_last_row=is_last_row))
        table = np.array([component.statistics for component in components]).reshape(-1, len(COLUMNS))
        counted = self._thresholds[category].select_instances(table)
        outlines = [to_polygon(components[index]) for index in np.flatnonzero(counted)]
        if category == BUILDING:
            outlines = [regularise_building_outline(outline, self.prediction.pixel_m) for outline in outlines]
        return np.asarray(make_polygons_valid(outlines))

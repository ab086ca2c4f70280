"""Block-wise blending of orthorectified images into each site's prediction raster and orthophoto."""

import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import compress, groupby, repeat
from pathlib import Path

import cv2
import numpy as np
import rasterio
import rasterio.features
import shapely
from rasterio import Affine
from shapely.affinity import affine_transform, translate

from overflight.core.arrays import IGNORE, Array
from overflight.core.cpu import get_cpu_count
from overflight.core.progress import create_progress_bar
from overflight.core.scheme import LINEAR_KINDS, Scheme
from overflight.data.cog import create_scratch_raster, write_orthophoto, write_window
from overflight.data.crs import WGS84, get_utm_crs, reproject_geometry, reproject_to_wgs84
from overflight.data.read_options import MAX_UPSCALE_FACTOR
from overflight.inference.bands import PredictionBands
from overflight.inference.ensemble import EnsembleSpec
from overflight.inference.vote import select_top_class
from overflight.ops.components import find_connected_components
from overflight.ops.windows import (
    PixelWindow,
    create_window_grid,
    get_relative_window,
    get_window_shape,
    pad_window,
    split_by_size,
)
from overflight.photogrammetry.compositing import Composite, WeightedSums
from overflight.photogrammetry.flights import ImagePass
from overflight.photogrammetry.photo_cache import PROBABILITY_STRIDE
from overflight.photogrammetry.views import GridWindow, OrthorectifiedImage, OrthorectifiedMosaic
from overflight.postprocessing.mask import repair_mask
from overflight.vectorization.prediction_raster import create_prediction_raster

_BLOCK_SIZE_PX, _MARGIN_PX = 1536, 96
_MAX_WORKERS = 2
_SITE_GAP_DEGREES = 0.0005
"""About 50 m. Images that are farther apart belong to separate sites."""
_REGION_CELL_M = 1
_MIN_REGION_WIDTHS_M = (0, 3, 5)
"""The width below which a region is not reported, for each field of `BlendReport`."""

_BoxedViews = list[tuple[OrthorectifiedImage, Array]]
"""Views, each with its left, top, right and bottom on the grid."""


def group_into_sites(passes: Sequence[ImagePass]) -> list[list[ImagePass]]:
    """Split `passes` into sites with separate bounding boxes, sorted by descending number of views."""
    views = [view for image_pass in passes for view in image_pass.views]
    outlines = np.array([view.outline for view in views], object)
    west, _, east, _ = shapely.total_bounds(outlines)
    if east - west > 180:  # Then the antimeridian may run through a site, and the prime meridian likely does not.
        outlines = np.array(
            [translate(outline, 360) if outline.centroid.x < -90 else outline for outline in outlines], object
        )
    site_indices = np.arange(len(views))
    boxes = shapely.envelope(outlines)
    while True:
        components = find_connected_components(
            len(boxes), shapely.STRtree(boxes).query(boxes, "dwithin", _SITE_GAP_DEGREES).T
        )
        site_indices = components[site_indices]
        if components.max() + 1 == len(boxes):
            break
        order = np.argsort(components, kind="stable")
        boxes = shapely.envelope(shapely.multipolygons(boxes[order], indices=components[order]))
    sites: list[list[ImagePass]] = [[] for _ in boxes]
    offsets = np.cumsum([len(image_pass.views) for image_pass in passes])
    for image_pass, view_sites in zip(passes, np.split(site_indices, offsets[:-1]), strict=True):
        for site_index in np.unique(view_sites).tolist():
            site_views = tuple(compress(image_pass.views, view_sites == site_index))
            sites[site_index].append(replace(image_pass, views=site_views))
    return sorted(sites, key=lambda site: -sum(len(image_pass.views) for image_pass in site))


@dataclass(frozen=True)
class BlendReport:
    """Where each pass of a site decides, and where passes disagree. Polygons are in WGS84."""

    regions: dict[int, shapely.Geometry]
    """By index into the passes."""
    conflicts: dict[int, shapely.Geometry]
    """By the `Order` of the passes that disagree."""
    hidden_regions: dict[int, shapely.Geometry] = field(default_factory=dict)
    """`Composite.hidden_pass_indices`, by index into the passes."""


@dataclass(frozen=True)
class Blender:
    """Writes one site's prediction raster and orthophoto."""

    passes: Sequence[ImagePass]
    scheme: Scheme
    ensemble_spec: EnsembleSpec
    """Supplies the repair settings for the blended mask."""
    pixel_m: float | None
    """The model's ground resolution."""

    @cached_property
    def views(self) -> list[OrthorectifiedImage]:
        return [view for image_pass in self.passes for view in image_pass.views]

    def write_rasters(self, prediction_path: Path, orthophoto_path: Path) -> BlendReport:
        """Write the prediction raster to `prediction_path`, and the orthophoto to `orthophoto_path`."""
        grid, boxes = self._compute_grid()
        pass_indices = [index for index, image_pass in enumerate(self.passes) for _ in image_pass.views]
        tree = shapely.STRtree(shapely.box(*boxes.T))
        blocks = []
        for core in create_window_grid(grid.shape, _BLOCK_SIZE_PX, split_by_size):
            rows, columns = window = pad_window(core, _MARGIN_PX, grid.shape)
            if len(view_indices := tree.query(shapely.box(columns.start, rows.start, columns.stop, rows.stop))):
                blocks.append((core, window, np.sort(view_indices)))
        write_lock = threading.Lock()
        imagery_path = prediction_path.with_name("imagery.tif")
        regions: list[list[tuple[int, shapely.Geometry]]] = [[] for _ in _MIN_REGION_WIDTHS_M]
        with (
            create_prediction_raster(prediction_path, grid.shape, grid.crs, grid.transform) as prediction,
            create_scratch_raster(imagery_path, grid.shape, 4, crs=grid.crs, transform=grid.transform) as imagery,
            create_progress_bar("Blending", len(blocks), unit="window") as bar,
            ThreadPoolExecutor(min(_MAX_WORKERS, get_cpu_count())) as pool,
        ):

            def blend_block(block: tuple[PixelWindow, PixelWindow, Array]) -> None:
                core, window, view_indices = block
                views_by_pass = {
                    pass_index: [(self.views[index], boxes[index]) for index in indices]
                    for pass_index, indices in groupby(view_indices.tolist(), pass_indices.__getitem__)
                }
                composite = self._composite_passes(grid, window, views_by_pass)
                rows, columns = get_relative_window(core, window)
                bands = self._compute_bands(composite, get_window_shape(window))[:, rows, columns]
                core_labels = [
                    labels.repeat(PROBABILITY_STRIDE, 0).repeat(PROBABILITY_STRIDE, 1)[rows, columns]
                    for labels in (composite.pass_indices, composite.conflicts, composite.hidden_pass_indices)
                ]
                pixels = self._composite_pixels(grid, core, views_by_pass, core_labels[0])
                with write_lock:
                    write_window(prediction, core, bands)
                    write_window(imagery, core, np.moveaxis(pixels, -1, 0))
                    for polygons, labels in zip(regions, core_labels, strict=True):
                        polygons.extend(_trace_labels(labels, grid, core))

            for _ in pool.map(blend_block, blocks):
                bar.update()
        with rasterio.open(imagery_path) as imagery:
            write_orthophoto(imagery, orthophoto_path)
        imagery_path.unlink()
        return BlendReport(*map(_merge_by_label, regions, repeat(grid), _MIN_REGION_WIDTHS_M))

    def _choose_pixel_size(self) -> float:
        """Return the pixel size in metres: the model's, unless the views are so coarse that the grid would be huge."""
        sizes, areas = np.array([(view.pixel_m, view.outline.area) for view in self.views]).T
        if all(isinstance(view, OrthorectifiedMosaic) for view in self.views):
            size = sizes.min()
        else:
            size = self.pixel_m or np.median(sizes)
        return float(max(size, np.average(sizes**-2, weights=areas) ** -0.5 / MAX_UPSCALE_FACTOR))

    def _compute_grid(self) -> tuple[GridWindow, Array]:
        """Return the site's grid, and each view's left, top, right and bottom on it, as multiples of the stride."""
        outlines = np.array([view.outline for view in self.views], object)
        crs = get_utm_crs(*outlines[len(outlines) // 2].centroid.coords[0])
        pixel_m = self._choose_pixel_size()
        # Snapping the bounds to multiples of the pixel size keeps the grid aligned when more photos extend the map.
        west, south, east, north = shapely.bounds(reproject_geometry(outlines, WGS84, crs)).T / (
            PROBABILITY_STRIDE * pixel_m
        )
        boxes = PROBABILITY_STRIDE * np.column_stack(
            [np.floor(west), np.floor(-north), np.ceil(east), np.ceil(-south)]
        ).astype(int)
        origin = boxes[:, :2].min(axis=0)
        boxes -= np.tile(origin, 2)
        width, height = boxes[:, 2:].max(axis=0).tolist()
        return GridWindow(
            crs, Affine.scale(pixel_m, -pixel_m) @ Affine.translation(*origin.tolist()), (height, width)
        ), boxes

    def _composite_passes(
        self, grid: GridWindow, window: PixelWindow, views_by_pass: dict[int, _BoxedViews]
    ) -> Composite:
        """Blend the views of each pass in `window` of `grid`, at `PROBABILITY_STRIDE`, and composite the passes."""
        shape = tuple(length // PROBABILITY_STRIDE for length in get_window_shape(window))
        composite = None
        for pass_index, views in views_by_pass.items():
            sums = WeightedSums.from_shape(shape, len(self.scheme.classes))
            for view, slices, grid_window in _iter_view_windows(grid, window, views, PROBABILITY_STRIDE):
                sums.add_view(slices, view.warp_probabilities(grid_window, self.scheme))
            if composite:
                composite.add_pass(pass_index, sums)
            else:
                composite = Composite(self.passes, pass_index, sums, PROBABILITY_STRIDE * grid.transform.a)
        assert composite
        return composite

    def _compute_bands(self, composite: Composite, shape: tuple[int, ...]) -> Array:
        """Return the stored bands of the prediction raster for `composite`, upsampled to `shape`."""
        scheme = self.scheme
        sums, scores = composite.compute_bands()

        def upsample_band(band: Array, scale: float) -> Array:
            return cv2.resize(cv2.convertScaleAbs(band, alpha=scale), shape[::-1])

        probabilities = np.array([upsample_band(sums[..., index], 255) for index in range(len(scheme.classes))])
        valid = upsample_band((composite.pass_indices >= 0).view(np.uint8), 255) == 255
        mask = np.where(valid, select_top_class(probabilities, scheme.indices_by_name), np.uint8(IGNORE))
        by_kind = {
            kind: upsample_band(sums[..., scheme.get_kind_indices(kind)].sum(axis=2), 255) for kind in LINEAR_KINDS
        }
        repaired = repair_mask(mask, scheme, self.ensemble_spec.repair, by_kind)
        confidence = cv2.convertScaleAbs(probabilities.max(axis=0), alpha=100 / 255)
        scores = {name: upsample_band(band, 1) for name, band in scores.items()}
        return PredictionBands.from_scores(repaired.mask, confidence, repaired.added, scores).to_array(valid)

    def _composite_pixels(
        self, grid: GridWindow, window: PixelWindow, views_by_pass: dict[int, _BoxedViews], pass_indices: Array
    ) -> Array:
        """Return `window` of `grid` as RGBA, (height, width, 4).

        Each pixel comes from the highest-weighted view, among those of its pass in `pass_indices` if there are any.
        """
        pixels = np.zeros((*get_window_shape(window), 3), np.uint8)
        max_weights = np.zeros(get_window_shape(window), np.float32)
        for pass_index, views in views_by_pass.items():
            for view, slices, grid_window in _iter_view_windows(grid, window, views, 1):
                image, weight = view.warp_image(grid_window)
                weight += (weight > 0) & (pass_indices[slices] == pass_index)
                pixels[slices] = cv2.copyTo(image, (weight > max_weights[slices]).view(np.uint8), pixels[slices].copy())
                np.maximum(max_weights[slices], weight, out=max_weights[slices])
        return np.dstack([pixels, (max_weights > 0) * np.uint8(255)])


def _trace_labels(labels: Array, grid: GridWindow, window: PixelWindow) -> Iterator[tuple[int, shapely.Geometry]]:
    """Yield each region of the non-negative `labels`, which cover `window` of `grid`, as a polygon in pixels."""
    step = max(1, round(_REGION_CELL_M / grid.transform.a))
    cells = np.ascontiguousarray(labels[::step, ::step], np.int32)
    transform = Affine.translation(window[1].start, window[0].start) @ Affine.scale(step)
    limit = window[1].stop, window[0].stop
    for geometry, label in rasterio.features.shapes(cells, cells >= 0, transform=transform):
        yield int(label), shapely.transform(shapely.geometry.shape(geometry), lambda xy: xy.clip(0, limit))


def _merge_by_label(
    polygons: list[tuple[int, shapely.Geometry]], grid: GridWindow, min_width_m: float
) -> dict[int, shapely.Geometry]:
    """Return the union of the `polygons` on `grid` for each label in WGS84, without parts under `min_width_m`."""
    unions = {}
    for label in sorted({label for label, _ in polygons}):
        union = shapely.union_all([polygon for polygon_label, polygon in polygons if polygon_label == label])
        union = affine_transform(union.normalize(), grid.transform.to_shapely())
        if min_width_m:
            union = union.buffer(-min_width_m / 2, join_style="mitre").buffer(min_width_m / 2, join_style="mitre")
        if not union.is_empty:
            unions[label] = shapely.make_valid(reproject_to_wgs84(np.array([union]), grid.crs)[0])
    return unions


def _iter_view_windows(
    grid: GridWindow, window: PixelWindow, views: _BoxedViews, step: int
) -> Iterator[tuple[OrthorectifiedImage, PixelWindow, GridWindow]]:
    """Yield each of `views` with its slices in `window` and their grid, both downsampled from `grid` by `step`."""
    origin = np.array([window[1].start, window[0].start] * 2)
    for view, box in views:
        clipped = box.clip(origin, [window[1].stop, window[0].stop] * 2)
        left, top, right, bottom = ((clipped - origin) // step).tolist()
        if right > left and bottom > top:
            transform = grid.transform @ Affine.translation(*clipped[:2].tolist()) @ Affine.scale(step)
            yield (
                view,
                (slice(top, bottom), slice(left, right)),
                GridWindow(grid.crs, transform, (bottom - top, right - left)),
            )

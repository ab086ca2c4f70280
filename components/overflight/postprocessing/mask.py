"""Repair of the road and water in one mask, with the BDCI winner's morphological filters and gap bridging."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import cv2
import numpy as np
from scipy.ndimage import distance_transform_edt

from overflight.core.arrays import IGNORE, Array, Mask
from overflight.core.scheme import LINEAR_KINDS, Kind, Scheme
from overflight.ops.components import (
    dilate_region,
    fill_from_neighbours,
    find_covered_components,
    remove_small_components,
    select_seeded_components,
)
from overflight.ops.masks import create_class_mask
from overflight.ops.skeleton import Skeleton
from overflight.postprocessing.bridging import BridgeContext, Bridges, bridge_gaps
from overflight.postprocessing.settings import KindRepair, RepairSettings

_CENTRELINE_WIDTH_PX = 5


def apply_closing(region: Array, size_px: int) -> Array:
    """Close the bool `region` with a square of `size_px`. Padding prevents joins to the image border."""
    return ~dilate_region(~dilate_region(np.pad(region, size_px), size_px), size_px)[size_px:-size_px, size_px:-size_px]


def apply_median_filter(region: Array, size_px: int) -> Array:
    """Apply a square median filter of `size_px` to the bool `region`."""
    return cv2.medianBlur(np.ascontiguousarray(region).view(np.uint8), size_px).view(bool)


def add_centrelines(region: Array, size_px: int) -> Array:
    """Add the dilated skeleton of the closed `region`, where it lies within `size_px` / 2 of `region`."""
    centreline = np.zeros_like(region)
    centreline[tuple(Skeleton(apply_closing(region, size_px)).points.T)] = True
    thickened = apply_closing(dilate_region(centreline, _CENTRELINE_WIDTH_PX), max(2 * size_px - 3, 1))
    return region | thickened & dilate_region(region, size_px)


@dataclass(frozen=True)
class RepairResult:
    """A repaired mask."""

    mask: Mask
    added: Array
    """The pixels that repair changed to road or water, (height, width) bool."""


def repair_mask(
    mask: Mask, scheme: Scheme, settings: RepairSettings, probabilities: Mapping[Kind, Array] | None = None
) -> RepairResult:
    """Repair the water in `mask`, then the road network (flooded and dry together).

    Ignored pixels and flooded classes are unchanged, and water never overwrites road. Without `probabilities` of road
    and water, (height, width) uint8, gaps are bridged by geometry alone.
    """
    roads = scheme.get_kind_indices("road")
    waters = scheme.get_kind_indices("water")
    fixed = create_class_mask(mask, [IGNORE, *scheme.flooded_indices])
    buildings = create_class_mask(mask, scheme.get_kind_indices("building"))
    wet = create_class_mask(mask, scheme.flood_and_water_indices)
    result = mask
    bridged_wet = np.zeros_like(fixed)
    for kind in reversed(LINEAR_KINDS):
        indices = scheme.get_kind_indices(kind)
        before = create_class_mask(result, indices)
        if settings.get_steps(kind) == KindRepair() or not before.any() or before.all():
            continue
        forbidden = fixed | create_class_mask(mask, roads) if kind == "water" else fixed
        context = BridgeContext(
            before, forbidden & ~before, buildings, wet, probabilities[kind] if probabilities else None
        )
        after, bridges = _repair_kind(context, settings.get_steps(kind), create_junctions=kind == "road")
        if kind == "road":
            bridged_wet = bridges.over_wet
            if settings.dynamic_priority:
                after &= ~find_covered_components(create_class_mask(result, waters), after)
        result = _assign_nearest_class(result, after & ~before & ~forbidden, before, indices)
        result = fill_from_neighbours(result, before & ~after & ~fixed, ~before & ~after, scheme, settings.refill)
    result = _preserve_flooding(mask, result, bridged_wet, scheme)
    added = [create_class_mask(result, indices) & ~create_class_mask(mask, indices) for indices in (roads, waters)]
    return RepairResult(result, added[0] | added[1])


def _repair_kind(context: BridgeContext, steps: KindRepair, *, create_junctions: bool) -> tuple[Array, Bridges]:
    # Filters do not use the probabilities, so they may not overwrite buildings.
    allowed = ~context.forbidden & ~context.restricted
    region = context.region
    if steps.closing:
        region = apply_closing(region, steps.closing) & allowed
    if steps.median:
        region = apply_median_filter(region, steps.median) & allowed
    bridges = Bridges(np.zeros_like(region), np.zeros_like(region))
    if steps.bridge:
        bridges = bridge_gaps(replace(context, region=region), steps, create_junctions=create_junctions)
        region = region | bridges.pixels & ~context.forbidden
    if steps.min_area:
        region = remove_small_components(region, steps.min_area, steps.keep_length)
    if steps.skeleton:
        region = region | add_centrelines(region, steps.skeleton) & allowed
    return region.copy(), bridges


def _assign_nearest_class(mask: Mask, new_pixels: Array, region: Array, indices: list[int]) -> Mask:
    """Return `mask` with each of `new_pixels` set to the class of the nearest pixel of `region`."""
    if len(indices) == 1 or not new_pixels.any():
        return np.where(new_pixels, np.uint8(indices[0]), mask)
    rows, columns = distance_transform_edt(~region, return_distances=False, return_indices=True)
    result = mask.copy()
    result[new_pixels] = mask[rows[new_pixels], columns[new_pixels]]
    return result


def _preserve_flooding(original: Mask, result: Mask, bridged_wet: Array, scheme: Scheme) -> Mask:
    """Correct `result` so that repair never makes a flooded road appear passable.

    New road that covers or touches a wet pixel of `original` is never dry. A component in `bridged_wet`, or adjacent to
    flooded road, becomes flooded road. Any other such component is reverted, so that a smoothed edge beside a pond
    causes no false positive.
    """
    roads = scheme.get_kind_indices("road")
    new_road = create_class_mask(result, roads) & ~create_class_mask(original, roads)
    if not scheme.flood_and_water_indices or not new_road.any():
        return result
    touching_wet = select_seeded_components(
        new_road, dilate_region(create_class_mask(original, scheme.flood_and_water_indices), 3) | bridged_wet
    )
    result = np.where(touching_wet, original, result)
    if flooded := [index for index in scheme.indices_by_name if index in roads and index in scheme.flooded_indices]:
        result[
            select_seeded_components(new_road, dilate_region(create_class_mask(original, flooded), 3) | bridged_wet)
        ] = flooded[0]
    return result

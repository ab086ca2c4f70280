"""Connected components of (height, width) bool regions and of undirected graphs."""

from typing import Literal

import cv2
import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.csgraph import connected_components

from overflight.core.arrays import IGNORE, Array, Mask
from overflight.core.scheme import Scheme


def find_connected_components(node_count: int, edges: Array) -> Array:
    """Return the component index, from 0, of each of `node_count` nodes joined by undirected `edges`, (edges, 2)."""
    starts, ends = np.reshape(edges, (-1, 2)).T.astype(int)
    graph = csr_array((np.ones(len(starts), bool), (starts, ends)), shape=(node_count, node_count))
    return np.asarray(connected_components(graph, directed=False)[1])


NOISE_AREA_PX = 25
"""The area, at the working resolution, up to which a component is considered noise."""


def label_components_with_stats(region: Array) -> tuple[Array, Array]:
    """Label the 8-connected components of `region` from 1. Return the label image and OpenCV's statistics."""
    _, labels, statistics, _ = cv2.connectedComponentsWithStats(region.view(np.uint8), connectivity=8)
    return labels, statistics


def label_connected_components(region: Array) -> tuple[int, Array]:
    """Return the count and the label image of the 8-connected components of `region`, labelled from 1.

    This is much faster than `label_components_with_stats`.
    """
    component_count, labels = cv2.connectedComponents(np.ascontiguousarray(region).view(np.uint8))
    return component_count - 1, labels


def dilate_region(region: Array, kernel_size: int) -> Array:
    """Dilate `region` with a square kernel of `kernel_size` pixels."""
    return cv2.dilate(region.view(np.uint8), np.ones((kernel_size, kernel_size), np.uint8)).view(bool)


def select_seeded_components(region: Array, seeds: Array) -> Array:
    """Return the components of `region` that contain at least one pixel of the bool mask `seeds`."""
    component_count, labels = label_connected_components(region)
    return np.take(np.bincount(labels[seeds & region], minlength=component_count + 1) > 0, labels)


def remove_small_components(region: Array, min_area: int, keep_length: int = 0) -> Array:
    """Remove the components of `region` that are smaller than `min_area` pixels.

    If `keep_length` is not 0, components whose bounding box diagonal is at least that many pixels are kept.
    """
    labels, statistics = label_components_with_stats(region)
    keep_mask = statistics[:, cv2.CC_STAT_AREA] >= min_area
    if keep_length:
        keep_mask |= np.hypot(statistics[:, cv2.CC_STAT_WIDTH], statistics[:, cv2.CC_STAT_HEIGHT]) >= keep_length
    return region & np.take(keep_mask, labels)


def find_covered_components(region: Array, cover: Array) -> Array:
    """Return the components of `region` that exceed `NOISE_AREA_PX` and lie entirely within `cover`."""
    return remove_small_components(region, NOISE_AREA_PX + 1) & ~select_seeded_components(region, ~cover)


def fill_from_neighbours(
    mask: Mask, holes: Array, sources: Array, scheme: Scheme, rule: Literal["majority", "left"]
) -> Mask:
    """Fill each component of `holes` in `mask` with a class of the adjacent `sources` pixels, both bool masks.

    `rule` selects the majority class, or the class left of the component's leftmost pixel. Ties are broken by the class
    names of `scheme`. A component with no adjacent source is unchanged.
    """
    if not holes.any():
        return mask
    component_count, labels = label_connected_components(holes)
    sources = sources & ~holes & (mask != IGNORE)
    dilated_labels = cv2.dilate(labels.astype(np.float64), np.ones((3, 3), np.uint8))
    border = sources & (dilated_labels > 0)
    votes = np.zeros((component_count + 1, len(scheme.classes)), np.int32)
    np.add.at(votes, (dilated_labels[border].astype(int), mask[border]), 1)
    class_order = np.array(scheme.indices_by_name, np.uint8)
    fill_classes = np.where(votes.any(axis=1), class_order[votes[:, class_order].argmax(axis=1)], IGNORE).astype(
        np.uint8
    )
    if rule == "left":
        # Column by column, so each component's first pixel is its leftmost. With no source there, the majority stands.
        columns, rows = np.nonzero(holes.T)
        components, first_indices = np.unique(labels[rows, columns], return_index=True)
        left_neighbours = rows[first_indices], np.maximum(columns[first_indices] - 1, 0)
        fill_classes[components] = np.where(sources[left_neighbours], mask[left_neighbours], fill_classes[components])
    filled = np.take(fill_classes, labels)
    return np.where(holes & (filled != IGNORE), filled, mask)


def label_instances(region: Array) -> tuple[int, Array]:
    """Return the count and the label image of the 4-connected components of `region`, labelled from 1."""
    component_count, labels = cv2.connectedComponents(np.ascontiguousarray(region).view(np.uint8), connectivity=4)
    return component_count - 1, labels

"""Skeletons of roads and water, as graphs of pixels."""

from functools import cached_property

import cv2
import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.csgraph import dijkstra
from skimage.morphology import skeletonize

from overflight.core.arrays import Array
from overflight.ops.windows import split_by_size

_MAX_DISTANCES = 4_000_000
MAX_HALF_WIDTH = 128
"""In pixels. Thinning takes one pass per pixel of width, so the interior of wider regions is removed first."""


def compute_distance_transform(region: Array) -> Array:
    """Return each pixel's distance in pixels to the outside of the bool `region`, (height, width) float32."""
    return cv2.distanceTransform(region.view(np.uint8), cv2.DIST_L2, cv2.DIST_MASK_5)


class Skeleton:
    """The skeleton of a region, as a graph of its pixels."""

    def __init__(self, region: Array) -> None:
        """Skeletonise the (height, width) bool `region`."""
        left, top, width, height = cv2.boundingRect(region.view(np.uint8))
        self.points: Array = np.zeros((0, 2), np.int64)
        """Row and column of each pixel, (pixels, 2), in row-major order."""
        self.half_widths: Array = np.zeros(0, np.float32)
        if width:
            cropped = np.pad(region[top : top + height, left : left + width], 1)
            distances = compute_distance_transform(cropped)
            centreline = skeletonize(cropped & (distances <= MAX_HALF_WIDTH))
            self.points = np.argwhere(centreline) + np.array([top - 1, left - 1])
            self.half_widths = distances[centreline]

    @cached_property
    def graph(self) -> csr_array:
        """Sparse distances between adjacent pixels. A diagonal edge is omitted where two straight edges replace it."""
        stride = self.points[:, 1].max(initial=0) + 3
        flat_indices = self.points[:, 0] * stride + self.points[:, 1]

        def find_neighbours(offset: int) -> Array:
            indices = np.searchsorted(flat_indices, flat_indices + offset).clip(max=max(len(flat_indices) - 1, 0))
            return np.where(flat_indices[indices] == flat_indices + offset, indices, -1)

        left = find_neighbours(-1)
        right = find_neighbours(1)
        below = find_neighbours(stride)
        diagonals = [
            np.where((horizontal < 0) & (below < 0), find_neighbours(stride + step), -1)
            for horizontal, step in ((left, -1), (right, 1))
        ]
        ends = np.array([right, below, *diagonals])
        direction, start = np.nonzero(ends >= 0)
        lengths = np.array([1, 1, 2**0.5, 2**0.5])[direction]
        directed_graph = csr_array(
            (lengths, (start, ends[direction, start])), shape=(len(flat_indices), len(flat_indices))
        )
        return directed_graph + directed_graph.T

    def compute_path_lengths(self, pixel_indices: Array) -> Array:
        """Return the shortest path lengths between all pairs of `pixel_indices`, with infinity for no path."""
        batch_size = max(1, _MAX_DISTANCES // len(self.points))
        batches = (pixel_indices[span] for span in split_by_size(len(pixel_indices), batch_size))
        return np.vstack([dijkstra(self.graph, indices=batch)[:, pixel_indices] for batch in batches])


_MAX_SPUR_RATIO = 2.0
"""A branch no longer than this multiple of the half-width at its junction is an artefact of the outline."""
AdjacencyList = list[list[int]]
"""The indices of the neighbours of each skeleton pixel."""


def _trace_branch(adjacency: AdjacencyList, endpoint: int) -> list[int]:
    """Return the pixel indices from `endpoint` to the next junction or endpoint in `adjacency`."""
    path = [endpoint, adjacency[endpoint][0]]
    while len(adjacency[path[-1]]) == 2:
        path.append(sum(adjacency[path[-1]]) - path[-2])
    return path


def find_branches(adjacency: AdjacencyList) -> list[list[int]]:
    """Return the pixel indices of each branch in `adjacency`, from its endpoint to the next junction or endpoint."""
    return [_trace_branch(adjacency, pixel) for pixel, neighbours in enumerate(adjacency) if len(neighbours) == 1]


def prune_spurs(skeleton: Skeleton) -> tuple[AdjacencyList, list[list[int]]]:
    """Return the adjacency list of `skeleton` without spurs, and each spur's pixels from endpoint to junction."""
    offsets = skeleton.graph.indptr.tolist()
    neighbour_indices = skeleton.graph.indices.tolist()
    adjacency = [neighbour_indices[offsets[pixel] : offsets[pixel + 1]] for pixel in range(len(skeleton.points))]
    spurs = [
        path
        for path in find_branches(adjacency)
        if len(adjacency[path[-1]]) > 2 and len(path) <= _MAX_SPUR_RATIO * skeleton.half_widths[path[-1]] + 1
    ]
    for path in spurs:
        adjacency[path[-1]].remove(path[-2])
        for pixel in path[:-1]:
            adjacency[pixel] = []
    return adjacency, spurs

"""Operations on arrays of Shapely lines: endpoint graphs, evenly spaced samples, and splitting by sample value."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import shapely
from shapely.ops import substring

from overflight.core.arrays import Array


def sample_unit_circle(count: int) -> Array:
    """Return `count` evenly spaced points on the unit circle, (count, 2)."""
    angles = 2 * np.pi * np.arange(count) / count
    return np.column_stack([np.cos(angles), np.sin(angles)])


def get_representative_points(geometries: Array) -> Array:
    """Return one point for each of `geometries`: the midpoint of a line, or else an interior point."""
    points = shapely.point_on_surface(geometries)
    is_line = shapely.get_type_id(geometries) == shapely.GeometryType.LINESTRING
    points[is_line] = shapely.line_interpolate_point(geometries[is_line], 0.5, normalized=True)
    return np.asarray(points)


def find_endpoint_nodes(lines: Array) -> tuple[Array, Array]:
    """Return the unique endpoints of `lines`, (nodes, 3), and each line's start and end node index, (lines, 2)."""
    points = shapely.get_coordinates(shapely.get_point(lines[:, None], [0, -1]), include_z=True)
    _, first_indices, node_indices = np.unique(points[:, :2], axis=0, return_index=True, return_inverse=True)
    return points[first_indices], node_indices.reshape(-1, 2)


def compute_end_headings(lines: Array, baseline: float) -> tuple[Array, Array]:
    """Return the start and end point of each of `lines`, and the outward unit vector at each, both (2 × lines, 2).

    A heading is measured over the last `baseline` units of the line.
    """
    points = shapely.get_coordinates(shapely.get_point(lines[:, None], [0, -1]))
    lengths = shapely.length(lines)[:, None]
    distances = np.hstack([np.minimum(lengths, baseline), np.maximum(lengths - baseline, 0)])
    headings = points - shapely.get_coordinates(shapely.line_interpolate_point(lines[:, None], distances))
    return points, headings / np.linalg.norm(headings, axis=1, keepdims=True).clip(1e-9)


def create_straight_lines(starts: Array, ends: Array) -> Array:
    """Return a line from each of `starts` to the corresponding one of `ends`, both (lines, 2)."""
    return np.asarray(shapely.linestrings(np.stack([starts, ends], axis=1)))


def sample_evenly(lines: Array, point_count: int) -> Array:
    """Return `point_count` evenly spaced points on each of `lines`, including its ends, (lines, point_count, 2)."""
    points = shapely.line_interpolate_point(lines[:, None], np.linspace(0, 1, point_count), normalized=True)
    return np.asarray(shapely.get_coordinates(points).reshape(-1, point_count, 2))


@dataclass(frozen=True)
class LineSamples:
    """Points sampled along `lines`, ordered by line, including both endpoints of each line."""

    lines: Array
    points: Array
    """Coordinates, (samples, 2)."""
    line_indices: Array
    """The line index of each sample, (samples,)."""
    offsets: Array
    """The index of each line's first sample, followed by the sample count, (lines + 1,)."""

    @classmethod
    def from_lines(cls, lines: Array, max_spacing: float) -> Self:
        """Sample each of `lines` evenly, at most `max_spacing` apart in the unit of their coordinates."""
        counts = np.ceil(shapely.length(lines) / max_spacing).astype(int).clip(1) + 1
        offsets = np.append(0, counts.cumsum())
        line_indices = np.repeat(np.arange(len(lines)), counts)
        fractions = (np.arange(len(line_indices)) - offsets[line_indices]) / (counts[line_indices] - 1)
        points = shapely.get_coordinates(
            shapely.line_interpolate_point(lines[line_indices], fractions, normalized=True)
        )
        return cls(lines, points, line_indices, offsets)

    @classmethod
    def from_points(cls, lines: Array, points: Array, line_indices: Array) -> Self:
        """Restore the samples of `lines` from their `points` and ascending `line_indices`."""
        return cls(lines, points, line_indices, np.searchsorted(line_indices, np.arange(len(lines) + 1)))

    @property
    def adjacent_pairs(self) -> Array:
        """The index pairs of consecutive samples on the same line, (pairs, 2)."""
        return np.add.outer(np.flatnonzero(np.diff(self.line_indices) == 0), [0, 1])

    @property
    def endpoint_indices(self) -> Array:
        """The indices of the first and the last sample of each line, (lines, 2)."""
        return np.column_stack([self.offsets[:-1], self.offsets[1:] - 1])

    def find_nearest_samples(self, line_indices: Array, points: Array) -> Array:
        """Return the index of the sample nearest to each of the geometries `points`, on its line in `line_indices`."""
        fractions = np.nan_to_num(shapely.line_locate_point(self.lines[line_indices], points, normalized=True))
        return np.asarray(
            self.offsets[line_indices] + np.rint(fractions * (np.diff(self.offsets)[line_indices] - 1)).astype(int)
        )

    def split_by_value(self, values: Array) -> tuple[Array, Array]:
        """Split the lines midway between samples whose `values` differ.

        Returns:
            The line segments, and the segment index of each sample.
        """
        is_run_start = (np.diff(values, prepend=values[:1]) != 0) | (np.diff(self.line_indices, prepend=-1) != 0)
        run_starts = np.flatnonzero(is_run_start)
        line_indices = self.line_indices[run_starts]
        spans = np.column_stack([run_starts, np.append(run_starts[1:], len(values))[: len(run_starts)]]) - 0.5
        fractions = ((spans - self.offsets[line_indices, None]) / (np.diff(self.offsets)[line_indices, None] - 1)).clip(
            0, 1
        )
        segments = [
            line if (start, end) == (0, 1) else substring(line, start, end, normalized=True)
            for line, (start, end) in zip(self.lines[line_indices], fractions.tolist(), strict=True)
        ]
        return np.array(segments, object), is_run_start.cumsum() - 1

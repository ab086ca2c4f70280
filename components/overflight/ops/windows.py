"""Rectangular windows of an image, and grids of them.

A span is a slice along one axis. The `split_*` and `create_*_spans` functions divide one axis into spans, and
`create_window_grid` combines the spans of both axes.
"""

from collections.abc import Callable, Sequence
from itertools import pairwise, product

PixelWindow = tuple[slice, slice]
"""A row slice and a column slice, each with an explicit start and stop."""
TILE_OVERLAP = 0.125
"""The fraction of the tile size by which adjacent inference tiles overlap."""


def get_window_shape(window: PixelWindow) -> tuple[int, int]:
    """Return the (height, width) of `window` in pixels."""
    return window[0].stop - window[0].start, window[1].stop - window[1].start


def create_full_window(shape: Sequence[int]) -> PixelWindow:
    """Return the window that covers an image whose `shape` begins with (height, width)."""
    return slice(0, shape[0]), slice(0, shape[1])


def get_relative_window(window: PixelWindow, outer_window: PixelWindow) -> PixelWindow:
    """Return `window` relative to the top left corner of `outer_window`, which contains it."""
    rows, columns = (
        slice(span.start - outer_span.start, span.stop - outer_span.start)
        for span, outer_span in zip(window, outer_window, strict=True)
    )
    return rows, columns


def pad_window(window: PixelWindow, margin: int, shape: Sequence[int]) -> PixelWindow:
    """Expand `window` by `margin` pixels on each side, clipped to an image of `shape`."""
    rows, columns = (
        slice(max(span.start - margin, 0), min(span.stop + margin, length))
        for span, length in zip(window, shape, strict=False)
    )
    return rows, columns


def create_window_grid(
    shape: Sequence[int], size: int | Sequence[int], split_axis: Callable[[int, int], list[slice]]
) -> list[PixelWindow]:
    """Return the windows of an image in row-major order.

    Args:
        shape: The image's height and width. Further axes are ignored.
        size: The second argument of `split_axis`: one value for both axes, or one for each.
        split_axis: Takes the length of an axis and `size`, and returns the spans of that axis.
    """
    row_size, column_size = (size, size) if isinstance(size, int) else size
    return list(product(split_axis(shape[0], row_size), split_axis(shape[1], column_size)))


def split_by_size(length: int, size: int) -> list[slice]:
    """Split an axis of `length` at every multiple of `size`. The last span may be shorter."""
    return [slice(start, min(start + size, length)) for start in range(0, length, size)]


def split_by_count(length: int, count: int) -> list[slice]:
    """Split an axis of `length` into `count` spans whose lengths differ by at most one pixel."""
    return [slice(*ends) for ends in pairwise(length * index // count for index in range(count + 1))]


def split_by_approximate_size(length: int, size: int) -> list[slice]:
    """Split an axis of `length` into equal spans whose length is nearest to `size`."""
    return split_by_count(length, max(1, round(length / size)))


def split_by_max_size(length: int, size: int) -> list[slice]:
    """Split an axis of `length` into the fewest equal spans that are no longer than `size`."""
    return split_by_count(length, -(-length // size))


def create_evenly_spaced_spans(length: int, size: int, max_count: int | None = None) -> list[slice]:
    """Space spans of `size` evenly over an axis of `length`: enough to cover it, but at most `max_count`."""
    count = min(-(-length // size), max_count or length)
    slack = max(length - size, 0)
    starts = (slack * index // max(count - 1, 1) for index in range(count))
    return [slice(start, min(start + size, length)) for start in starts]


def create_sliding_spans(length: int, size: int, stride: int) -> list[slice]:
    """Return spans of `size`, `stride` apart, on an axis of `length` >= `size`. The last is shifted to fit."""
    return [slice(start, start + size) for start in (*range(0, length - size, stride), length - size)]

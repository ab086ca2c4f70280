from functools import partial

import numpy as np
import pytest
from hypothesis import given, strategies

from overflight.ops.windows import (
    create_evenly_spaced_spans,
    create_sliding_spans,
    create_window_grid,
    get_window_shape,
    split_by_approximate_size,
    split_by_count,
    split_by_max_size,
    split_by_size,
)

SHAPES = strategies.tuples(strategies.integers(1, 300), strategies.integers(1, 300))


def compute_coverage(shape, windows):
    counts = np.zeros(shape, int)
    for window in windows:
        counts[window] += 1
    assert counts.sum() == sum(np.prod(get_window_shape(window)) for window in windows)
    return counts


@pytest.mark.parametrize("split_axis", [split_by_size, split_by_approximate_size, split_by_max_size, split_by_count])
@given(shape=SHAPES, size=strategies.integers(7, 40))
def test_create_window_grid_partition_covers_each_pixel_once(split_axis, shape, size):
    assert (compute_coverage(shape, create_window_grid(shape, size, split_axis)) == 1).all()


@given(shape=SHAPES, size=strategies.integers(8, 64))
def test_create_window_grid_overlapping_windows_cover_image(shape, size):
    padded_shape = max(shape[0], size), max(shape[1], size)
    for split_axis in (create_evenly_spaced_spans, partial(create_sliding_spans, stride=size - 3)):
        windows = create_window_grid(padded_shape, size, split_axis)
        assert {get_window_shape(window) for window in windows} == {(size, size)}
        assert compute_coverage(padded_shape, windows).all()

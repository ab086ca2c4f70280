"""Selection of the few photos of a large flight that cover its ground, for an early, provisional situation."""

import math
from collections.abc import Sequence

import numpy as np

from overflight.mapping.inputs import InputFile

MIN_PHOTO_COUNT = 200
"""With fewer new photos, the final situation comes soon enough."""
_MAX_SELECTED_FRACTION = 0.4
_DEGREE_M = 111_320
_SPACING = 0.55
"""The distance between selected photos, as a fraction of a frame's longer side. Frames of 16:9 then still overlap."""


def select_covering_photos(inputs: Sequence[InputFile]) -> list[InputFile]:
    """Return the photo nearest to the centre of each cell of a grid over `inputs`, by their tags, for each day.

    Return none if there are fewer than `MIN_PHOTO_COUNT` photos with a position and a scale, or if they overlap so
    little that the selection would not be much faster to map.
    """
    photos = [
        (input_file, tags.position, extent_m)
        for input_file in inputs
        if not input_file.rejection and not input_file.is_mosaic
        if (tags := input_file.image.tags).position and (extent_m := tags.ground_extent_m)
    ]
    if len(photos) < MIN_PHOTO_COUNT:
        return []
    cell_size_m = _SPACING * float(np.median([extent_m for _, _, extent_m in photos]))
    longitude_scale = math.cos(math.radians(photos[0][1][0]))
    points = np.array([position for _, position, _ in photos]) * [1, longitude_scale] * _DEGREE_M / cell_size_m
    # With a cell centre on each edge of the flight, its outermost photos are selected.
    spans = np.ptp(points, axis=0)
    points = (points - points.min(axis=0)) * np.ceil(spans) / spans.clip(1e-9)
    selected_inputs: dict[tuple[object, ...], InputFile] = {}
    for index in np.argsort(np.linalg.norm(points - points.round(), axis=1), kind="stable").tolist():
        input_file = photos[index][0]
        time = input_file.image.tags.time
        selected_inputs.setdefault((time and time.date(), *points[index].round()), input_file)
    is_worthwhile = len(selected_inputs) <= _MAX_SELECTED_FRACTION * len(photos)
    return sorted(selected_inputs.values(), key=lambda input_file: input_file.name) if is_worthwhile else []

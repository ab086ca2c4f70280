"""The endpoints of a road or stream skeleton, with their positions, directions and widths."""

from dataclasses import dataclass
from statistics import median

import numpy as np

from overflight.core.arrays import Array
from overflight.ops.skeleton import Skeleton, find_branches, prune_spurs

_MIN_FIT_LENGTH_PX = 10
_FIT_LENGTH_HALF_WIDTHS = 4
"""The direction is fitted to this many half-widths of skeleton, and to at least `_MIN_FIT_LENGTH_PX` pixels."""


@dataclass(frozen=True)
class Endpoints:
    """Arrays with one row per endpoint. Points and directions are (row, column)."""

    point: Array
    direction: Array
    """The outward unit vector."""
    half_width: Array
    stub: Array
    """Whether the branch is so short that it may be boundary noise."""

    def __len__(self) -> int:
        return len(self.point)

    def __getitem__(self, selection: Array | slice) -> "Endpoints":
        return Endpoints(
            self.point[selection], self.direction[selection], self.half_width[selection], self.stub[selection]
        )


def find_endpoints(region: Array) -> Endpoints:
    """Return the skeleton endpoints of `region`, (height, width) bool. Corners of a blunt end are not endpoints."""
    skeleton = Skeleton(region)
    links, spurs = prune_spurs(skeleton) if len(skeleton.points) else ([], [])
    pixel_half_widths = skeleton.half_widths.tolist()
    paths = [(path, False) for path in find_branches(links)]
    for path in spurs:
        # A spur that protrudes from a continuing road may be the stub of a side road.
        protrusion_length = len(path) - int(pixel_half_widths[path[-1]])
        if len(links[path[-1]]) > 1 and protrusion_length > 0:
            paths.append((path[: protrusion_length + 2], True))
    segments = [(*_select_fit_pixels(path, pixel_half_widths), stub) for path, stub in paths if len(path) >= 3]
    if not segments:
        return Endpoints(np.zeros((0, 2)), np.zeros((0, 2)), np.zeros(0), np.zeros(0, bool))
    runs, half_widths, stubs = zip(*segments, strict=True)
    lengths = np.array([*map(len, runs)])
    starts = lengths.cumsum() - lengths
    points = skeleton.points[np.concatenate(runs)].astype(float)
    centred = points - np.repeat(np.add.reduceat(points, starts) / lengths[:, None], lengths, axis=0)
    directions = np.linalg.eigh(np.add.reduceat(centred[:, :, None] * centred[:, None], starts))[1][..., 1]
    outwards = np.vecdot(directions, points[starts] - points[starts + lengths - 1]) > 0
    return Endpoints(
        points[starts], np.where(outwards[:, None], directions, -directions), np.array(half_widths), np.array(stubs)
    )


def _select_fit_pixels(path: list[int], pixel_half_widths: list[float]) -> tuple[list[int], float]:
    """Return the pixels of `path` that its direction is fitted to, and the branch's half-width.

    A skeleton bends into a corner of a blunt end, so pixels before 80% of the half-width is reached are skipped.
    """
    path_half_widths = [pixel_half_widths[pixel] for pixel in path]
    half_width = median(
        path_half_widths[
            : max(
                _MIN_FIT_LENGTH_PX,
                int(_FIT_LENGTH_HALF_WIDTHS * max(path_half_widths[: 3 * int(max(path_half_widths)) + 3])),
            )
        ]
    )
    first = min(
        next(index for index, pixel_half_width in enumerate(path_half_widths) if pixel_half_width >= 0.8 * half_width),
        len(path) - 3,
    )
    return path[first : first + max(_MIN_FIT_LENGTH_PX, int(_FIT_LENGTH_HALF_WIDTHS * half_width))], half_width

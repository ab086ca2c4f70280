"""Checks of each photo's tags against those of the photos that its camera took before and after it."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from scipy.ndimage import median_filter

from overflight.core.arrays import Array
from overflight.core.times import to_timestamp
from overflight.data.camera_tags import MIN_HEIGHT_M, CameraTags
from overflight.ops.components import find_connected_components
from overflight.photogrammetry.priors import MIN_BASELINE_M

_MAX_INTERVAL_S = 300
_MAX_TAKE_OFF_HEIGHT_M = 3
_MAX_JUMP_PHOTOS = 5
"""The longest run of photos that counts as a GPS jump."""
_MAX_JUMP_FRACTION = 0.25
"""If more of a sequence seems to jump, it interleaves the photos of two drones."""
_MIN_JUMP_SPEED, _MIN_UNTIMED_JUMP_M = 15, 60
"""In metres per second, and in metres between two photos without capture times."""
_MAX_SPEED_RATIO = 2.5
"""The largest plausible ratio of a speed to the median speed of its sequence."""
_MAX_BASELINE_RATIO, _BASELINE_TOLERANCE_M = 1.6, 12
_HEIGHT_WINDOW_PAIRS = 31
_MAX_CHAIN_STEPS = 40
"""The number of consecutive matches over which the heading does not drift noticeably."""
_MAX_DIRECTION_ERROR = np.radians(45)
_MAX_WRONG_STEPS, _MAX_WRONG_STEP_FRACTION = 3, 0.25


def get_timestamps(tags: Sequence[CameraTags]) -> Array:
    """Return the capture time of each of `tags` in seconds, or NaN. Only those of one camera are comparable."""
    return np.array(
        [to_timestamp(row.time, 0) if row.time and row.video_time_s is None else row.video_time_s for row in tags],
        float,
    )


def split_into_sequences(tags: Sequence[CameraTags]) -> list[Array]:
    """Return the indices of `tags` in groups that one camera took without a pause. Their order is preserved."""
    indices_by_camera = defaultdict(list)
    for index, photo_tags in enumerate(tags):
        indices_by_camera[photo_tags.camera].append(index)
    timestamps = get_timestamps(tags)
    return [
        sequence
        for indices in map(np.array, indices_by_camera.values())
        for sequence in np.split(indices, np.flatnonzero(np.abs(np.diff(timestamps[indices])) > _MAX_INTERVAL_S) + 1)
    ]


def clear_unrecorded_angles(tags: Sequence[CameraTags]) -> list[CameraTags]:
    """Return the `tags` of one sequence without the zeros that some cameras write for every gimbal angle.

    The aircraft's heading, if tagged, replaces the yaw.
    """
    has_zero_yaw = np.array([row.yaw == 0 for row in tags])
    has_zero_angles = has_zero_yaw & [row.pitch == 0 for row in tags]
    lacks_yaw, lacks_angles = has_zero_yaw.mean() > 0.5, has_zero_angles.mean() > 0.5
    cleared_tags = list(tags)
    for index, row in enumerate(tags):
        if lacks_angles and has_zero_angles[index]:
            cleared_tags[index] = row.model_copy(update={"yaw": row.flight_yaw or None, "pitch": None, "roll": None})
        elif lacks_yaw and has_zero_yaw[index] and row.flight_yaw:
            cleared_tags[index] = row.model_copy(update={"yaw": row.flight_yaw})
    return cleared_tags


def find_take_off_photos(tags: Sequence[CameraTags]) -> Array:
    """Return the bool mask of the `tags` of one sequence that are at take-off height, while most are far above it."""
    heights = np.array([row.height for row in tags], float)
    is_low = np.abs(heights) < _MAX_TAKE_OFF_HEIGHT_M
    return np.asarray(is_low & ((heights >= MIN_HEIGHT_M).sum() > is_low.sum()))


def find_position_jumps(positions: Array, timestamps: Array) -> Array:
    """Return the bool mask of the photos of one sequence that the drone cannot have reached, and left, in time.

    `positions` are in metres, (photos, 3). `timestamps` are in seconds, or NaN.
    """
    count = len(positions)
    jump_mask = np.zeros(count, bool)
    if count < 3:
        return jump_mask
    is_timed = bool(np.isfinite(timestamps).all())
    times = timestamps if is_timed else np.arange(count)

    def compute_speeds(starts: Array | int, ends: Array | int) -> Array:
        durations = np.abs(times[ends] - times[starts]) + is_timed  # Capture times are truncated to seconds.
        return np.asarray(np.linalg.norm(positions[ends] - positions[starts], axis=-1) / durations)

    speeds = compute_speeds(np.arange(count - 1), np.arange(1, count))
    typical_speed = np.percentile(speeds, 50, method="lower")
    max_speed = max(_MIN_JUMP_SPEED if is_timed else _MIN_UNTIMED_JUMP_M, _MAX_SPEED_RATIO * typical_speed)
    breaks = np.flatnonzero(speeds > max_speed).tolist()
    unexplained_breaks = []
    while breaks:
        start = breaks.pop(0)
        ends = (end for end in breaks[:_MAX_JUMP_PHOTOS] if end - start <= _MAX_JUMP_PHOTOS)
        if (end := next((end for end in ends if compute_speeds(start, end + 1) <= max_speed), None)) is None:
            unexplained_breaks.append(start + 1)
        else:
            jump_mask[start + 1 : end + 1] = True
            del breaks[: breaks.index(end) + 1]
    # Several photos at either end may be of another site, unless the clock excludes it.
    segments = np.split(np.arange(count), unexplained_breaks)
    for segment, adjacent_segment in ((segments[0], segments[1]), (segments[-1], segments[-2])) if segments[1:] else ():
        jump_mask[segment] |= len(segment) <= 1 + is_timed and len(segment) < len(adjacent_segment)
    return np.asarray(jump_mask & (jump_mask.sum() <= max(2, _MAX_JUMP_FRACTION * count)))


def find_contradicted_positions(positions: Array, pairs: Array, image_baselines: Array, sequence_ids: Array) -> Array:
    """Return the bool mask of the photos whose matches with the preceding or following photo contradict their position.

    Args:
        positions: The map coordinates of the photos, (photos, 2).
        pairs: The sorted indices of matched photos, (pairs, 2).
        image_baselines: The distance between each pair's cameras according to the matches, in camera heights.
        sequence_ids: Equal for consecutive photos of one sequence.
    """
    baselines = np.linalg.norm(positions[pairs[:, 0]] - positions[pairs[:, 1]], axis=1)
    is_usable = baselines >= MIN_BASELINE_M
    if not is_usable.any():
        return np.zeros(len(positions), bool)
    heights = median_filter((baselines / image_baselines.clip(1e-6))[is_usable], _HEIGHT_WINDOW_PAIRS, mode="mirror")
    expected_baselines = image_baselines * np.interp(np.arange(len(pairs)), np.flatnonzero(is_usable), heights)
    is_consistent = np.maximum(baselines, expected_baselines) <= (
        _MAX_BASELINE_RATIO * np.minimum(baselines, expected_baselines) + _BASELINE_TOLERANCE_M
    )
    block_ids = find_connected_components(len(positions), pairs[is_consistent])
    block_sizes = np.bincount(block_ids)[block_ids]
    is_consecutive = (np.diff(pairs)[:, 0] == 1) & (np.diff(sequence_ids[pairs])[:, 0] == 0)
    conflicts = pairs[is_consecutive & ~is_consistent]
    contradicted_mask = np.zeros(len(positions), bool)
    for _ in range(_MAX_JUMP_PHOTOS):  # A run of unrelated jumps is found from its ends.
        sizes = block_sizes[conflicts]
        is_outvoted = (sizes <= _MAX_JUMP_PHOTOS) & ((sizes < sizes[:, ::-1]) | contradicted_mask[conflicts[:, ::-1]])
        contradicted_mask = np.isin(block_ids, block_ids[conflicts[is_outvoted]])
    return contradicted_mask


def find_wrong_tracks(positions: Array, pairs: Array, factors: Array, image_steps: Array, sequence_ids: Array) -> Array:
    """Return the bool mask of the photos in sequences whose GPS track turns differently than their imagery does.

    Args:
        positions: The map coordinates of the photos, (photos, 2).
        pairs: The sorted indices of matched photos, (pairs, 2).
        factors: For each pair, the first result of `compute_relative_poses` for its first camera.
        image_steps: The second result.
        sequence_ids: Equal for consecutive photos of one sequence.
    """
    is_consecutive = (np.diff(pairs)[:, 0] == 1) & (np.diff(sequence_ids[pairs])[:, 0] == 0)
    starts, factors, image_steps = pairs[is_consecutive, 0], factors[is_consecutive], image_steps[is_consecutive]
    gps_steps = (positions[starts + 1] - positions[starts]) @ np.array([1, 1j])
    is_usable = np.abs(gps_steps) >= MIN_BASELINE_M
    is_wrong = np.zeros(len(starts), bool)
    breaks = (np.diff(starts) > 1) | (starts[1:] % _MAX_CHAIN_STEPS == 0)
    for chain in np.split(np.arange(len(starts)), np.flatnonzero(breaks) + 1):
        headings = np.cumsum(np.angle(factors[chain])) - np.angle(factors[chain])
        # Each step gives the heading of the chain's first photo. The most supported value is taken as true.
        estimates = np.exp(1j * (np.angle(gps_steps[chain] * image_steps[chain].conj()) - headings))[is_usable[chain]]
        if len(estimates):
            disagreements = np.abs(np.angle(estimates[:, None] / estimates)) > _MAX_DIRECTION_ERROR
            is_wrong[chain[is_usable[chain]]] = disagreements[disagreements.sum(axis=1).argmin()]
    wrong_counts, step_counts = (
        np.bincount(sequence_ids[starts], mask, sequence_ids.max() + 1) for mask in (is_wrong, is_usable)
    )
    return np.asarray(wrong_counts > np.maximum(_MAX_WRONG_STEPS, _MAX_WRONG_STEP_FRACTION * step_counts))[sequence_ids]


def interpolate_positions(positions: Array, unknown_mask: Array, sequence_ids: Array) -> Array:
    """Return `positions`, (photos, axes), interpolated within equal `sequence_ids` where `unknown_mask` is True."""
    positions = positions.copy()
    for index in np.flatnonzero(unknown_mask):
        if len(known_indices := np.flatnonzero(~unknown_mask & (sequence_ids == sequence_ids[index]))):
            positions[index] = [np.interp(index, known_indices, values) for values in positions[known_indices].T]
    return positions

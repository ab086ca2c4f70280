"""Pins: the photos that show flooding and have a position, but cannot be projected onto the map."""

from collections.abc import Mapping, Sequence
from typing import Any

from overflight.core.uncertainty import UncertaintyReason
from overflight.mapping.output import ResultStore
from overflight.mapping.prediction_cache import PHOTO_SUFFIX, get_cache_path
from overflight.mapping.records import InputRecord
from overflight.photogrammetry.photo_cache import PhotoCache
from overflight.photogrammetry.pose_estimation import PoseFailure
from overflight.photogrammetry.sequences import clear_unrecorded_angles

_POSSIBLE_FLOOD_CODES = {
    reason.name
    for reason in (UncertaintyReason.LOOKS_FLOODED, UncertaintyReason.WEAK_FLOOD, UncertaintyReason.WATER_CONTACT)
}
_WRONG_POSITION_REASONS = PoseFailure.GPS_OUTLIER, PoseFailure.TRACK_MISMATCH


def list_pins(
    store: ResultStore, records: Sequence[InputRecord], exclusion_reasons: Mapping[str, str]
) -> list[dict[str, Any]]:
    """Return the entries of `pins` in `situation.json`, for those `records` that have one of `exclusion_reasons`."""
    pins = []
    for record in records:
        result = record.result
        reason = exclusion_reasons.get(result.image)
        is_flooded = bool(result.columns.get("flooded"))
        if not (reason and result.position) or reason in _WRONG_POSITION_REASONS or record.mosaic:
            continue
        if is_flooded or not _POSSIBLE_FLOOD_CODES.isdisjoint(result.uncertainty_codes):
            tags = PhotoCache(get_cache_path(store.directory, record.name, PHOTO_SUFFIX)).read_header()[0]
            yaw = clear_unrecorded_angles([tags])[0].yaw
            pins.append(
                {
                    "image": result.image,
                    "latitude": result.position[0],
                    "longitude": result.position[1],
                    "heading": None if yaw is None else round(yaw % 360, 1),
                    "flooded": is_flooded,
                    "unsure": bool(result.columns.get("unsure")),
                    "seen_at": result.flown_at and result.flown_at.isoformat(timespec="seconds"),
                }
            )
    return pins

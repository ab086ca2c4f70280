"""The reasons for which a result is unsure."""

from collections.abc import Iterable
from enum import StrEnum


class UncertaintyReason(StrEnum):
    """A reason for an unsure result. Store its `name`, which is stable. Its value is the message for the user."""

    GREYSCALE = "it is grey, and the model takes colour"
    BAD_EXPOSURE = "it is too dark or too bright to show water"
    UNKNOWN_SCALE = "its scale is unknown: give --resolution"
    PANORAMA = "it is a panorama or a strip, so its scale is unknown: give --resolution"
    SCALE_MISMATCH = "its resolution is far from the model's"
    OUT_OF_DISTRIBUTION = "it is unlike the imagery that the model learned from"
    LOW_CONFIDENCE = "the model's confidence is low"
    LOOKS_FLOODED = "a roof or a piece of road looks flooded"
    OPEN_WATER = "it shows water, which may be permanent or a flood"
    WEAK_FLOOD = "the signs of a flood are small or faint"
    WATER_CONTACT = "water may touch a building or a road"
    NOT_FOUND = "the flood may hide buildings and roads that were not found"


def affects_every_pixel(input_reasons: Iterable[str]) -> bool:
    """Return True if `input_reasons`, which were found while an image was read, make all of its pixels uncertain.

    An unknown scale does not, because fitting the camera poses of a flight may still recover the scale.
    """
    return any(reason != UncertaintyReason.UNKNOWN_SCALE for reason in input_reasons)

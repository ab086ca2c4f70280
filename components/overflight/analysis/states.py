"""The flood states of buildings and roads."""

from enum import IntEnum
from typing import NamedTuple

import numpy as np

from overflight.core.arrays import Array


class LabelledEnum(IntEnum):
    """An integer enumeration that output files store as a lower-case label."""

    @property
    def label(self) -> str:
        return self.name.lower().replace("_", " ")


class State(LabelledEnum):
    """Flood states, ordered by severity."""

    DRY = 0
    NOT_SEEN = 1
    UNSURE = 2
    FLOODED = 3


class StateEstimates(NamedTuple):
    """The `State` and water probability of each feature or sample."""

    states: Array
    water_probability: Array
    """The probability, from 0 to 1, that the feature is in flood water."""

    @property
    def likely_flooded(self) -> Array:
        """The best guess for each feature, bool: its state if that is sure, and otherwise the more probable one."""
        return np.asarray(
            (self.states == State.FLOODED) | ((self.states == State.UNSURE) & (self.water_probability >= 0.5))
        )


def compute_confidence(estimates: StateEstimates) -> Array:
    """Return the probability of each state in `estimates`: max(p, 1 - p) for `UNSURE`, and 0 for `NOT_SEEN`."""
    states, water_probability = estimates
    conditions = [states == State.FLOODED, states == State.DRY, states == State.UNSURE]
    return np.asarray(
        np.select(
            conditions,
            [water_probability, 1 - water_probability, np.maximum(water_probability, 1 - water_probability)],
            0,
        ),
        float,
    ).round(3)

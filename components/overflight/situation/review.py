"""An analyst's decisions on buildings, roads and areas. They are matched by geometry, so they survive a new model."""

from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any, Self

import numpy as np
import shapely
from pydantic import BaseModel, Field, field_serializer

from overflight.core.arrays import Array
from overflight.core.errors import InputError
from overflight.core.files import hash_values

FORMAT = 2
FLOODED, DRY, NO_BUILDING, UNDONE = "flooded", "dry", "not a building", "undone"
WATER_AREA, DRY_AREA, CLOSED, MISSED_BUILDING, SAFE_PLACE = "water", "dry ground", "closed", "building", "safe place"
REOPENED = "reopened"
"""The output value of `review` for a feature whose decision newer imagery contradicts. It is not a decision."""
POINT, LINE, POLYGON = range(3)
DIMENSIONS_BY_REVIEW = {
    UNDONE: (POINT, LINE, POLYGON),
    NO_BUILDING: (POINT, POLYGON),
    MISSED_BUILDING: (POINT, POLYGON),
    SAFE_PLACE: (POINT, POLYGON),
    DRY_AREA: (POLYGON,),
    DRY: (POINT, LINE, POLYGON),
    WATER_AREA: (POLYGON,),
    FLOODED: (POINT, LINE, POLYGON),
    CLOSED: (POINT, LINE, POLYGON),
}
"""The geometries that each review accepts. Of two decisions with equal times, the one listed later has precedence."""
_DRAWINGS = WATER_AREA, DRY_AREA, CLOSED, MISSED_BUILDING, SAFE_PLACE
_SYNONYMS = {"road closure": CLOSED, "road closed": CLOSED, "missed building": MISSED_BUILDING, REOPENED: ""}


class Decision(BaseModel):
    """One review of a building or a road, or one drawn shape."""

    review: str
    outline: str
    """A point, line or polygon as well-known text, in WGS84."""
    reviewed_at: datetime = datetime(1970, 1, 1, tzinfo=UTC)
    """The time of the decision, which orders the decisions on one feature. Format 1 did not store it."""
    seen_at: datetime | None = None
    """The time of the imagery or field report that the decision is based on, or None if that is undated."""
    input_count: int | None = None
    """The number of inputs that covered `outline` when it was reviewed, or None until a situation exists."""
    has_new_inputs: bool = Field(False, exclude=True)
    """Whether more than `input_count` inputs cover `outline` now. This is used where a time is unknown."""
    has_undated_input: bool = Field(False, exclude=True)
    """Whether an input without a capture time covers `outline`."""

    @field_serializer("reviewed_at", "seen_at")
    def _format_time(self, time: datetime | None) -> str | None:
        return time.isoformat() if time else None

    @property
    def key(self) -> str:
        """The identifier that `ReviewStore.remove` takes."""
        return hash_values(self.review, self.outline, self.reviewed_at.timestamp())[:16]

    def to_feature(self) -> dict[str, Any]:
        """Return the decision as a GeoJSON feature of a review file, with `key` as its identifier."""
        return {
            "type": "Feature",
            "id": self.key,
            "properties": self.model_dump(include={"review", "reviewed_at", "seen_at"}),
            "geometry": shapely.geometry.mapping(shapely.from_wkt(self.outline)),
        }


class Reviews(BaseModel):
    """The decisions of a result directory, in ascending precedence."""

    format: int = FORMAT
    decisions: list[Decision] = []

    @classmethod
    def from_decisions(cls, decisions: Sequence[Decision]) -> Self:
        """Sort `decisions` by precedence, so that the result is independent of their order, and drop duplicates."""
        review_ranks = {review: rank for rank, review in enumerate(DIMENSIONS_BY_REVIEW)}
        unique_decisions = {decision.key: decision for decision in reversed(decisions)}.values()
        return cls(
            decisions=sorted(
                unique_decisions,
                key=lambda decision: (decision.reviewed_at, review_ranks[decision.review], decision.outline),
            )
        )

    @property
    def outlines(self) -> Array:
        return np.asarray(shapely.from_wkt(np.array([decision.outline for decision in self.decisions], object)))

    def drop_undone_drawings(self) -> Self:
        """Return a copy without the drawings that are followed by `undone` on the same outline."""
        undone_indices = {
            decision.outline: index for index, decision in enumerate(self.decisions) if decision.review == UNDONE
        }
        return type(self)(
            decisions=[
                decision
                for index, decision in enumerate(self.decisions)
                if decision.review not in _DRAWINGS or undone_indices.get(decision.outline, -1) < index
            ]
        )

    def count_inputs(self, input_footprints: Array) -> list[int]:
        """Return how many of the WGS84 `input_footprints` intersect each decision."""
        decision_indices = shapely.STRtree(input_footprints).query(self.outlines, "intersects")[0]
        return list(np.bincount(decision_indices, minlength=len(self.decisions)).tolist())

    def flag_new_inputs(self, input_footprints: Array, is_undated: Sequence[bool]) -> Self:
        """Return a copy with `has_new_inputs` and `has_undated_input` set.

        Args:
            input_footprints: The WGS84 footprints of all current inputs.
            is_undated: Whether each of them lacks a capture time.
        """
        counts = self.count_inputs(input_footprints)
        undated_counts = self.count_inputs(input_footprints[np.flatnonzero(is_undated)])
        decisions = []
        for decision, count, undated_count in zip(self.decisions, counts, undated_counts, strict=True):
            has_new_inputs = decision.input_count is not None and count > decision.input_count
            flags = {"has_new_inputs": has_new_inputs, "has_undated_input": undated_count > 0}
            decisions.append(decision.model_copy(update=flags))
        return type(self)(decisions=decisions)


def parse_review(value: object) -> str:
    """Normalise the case and spacing of the attribute `value`. Return "" if it holds no decision."""
    text = "" if value is None or value != value else str(value)
    review = " ".join(text.lower().replace("_", " ").split())
    review = _SYNONYMS.get(review, review)
    if review and review not in DIMENSIONS_BY_REVIEW:
        raise InputError(
            f"invalid review '{text}'. Use one of: {', '.join(map(repr, reversed(DIMENSIONS_BY_REVIEW)))}."
        )
    return review

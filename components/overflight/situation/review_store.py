"""The review decisions that a result directory stores."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import numpy as np
import shapely
from filelock import FileLock

from overflight.core.errors import InputError
from overflight.core.files import write_text
from overflight.core.settings import read_versioned_json
from overflight.data.situation_reader import SituationReader
from overflight.situation.review import FORMAT, Decision, Reviews
from overflight.situation.review_files import OutlineLookup, parse_features, read_review_file

_STORE_PATH = Path(".overflight-map", "review.decisions")


class ReviewStore:
    """The decisions of one result directory. Each change is atomic and locked, so concurrent processes lose none."""

    def __init__(self, result_directory: Path) -> None:
        self._path = result_directory / _STORE_PATH
        self._situation = SituationReader(result_directory)

    def read(self) -> Reviews:
        """Return the stored decisions."""
        if not self._path.exists():
            return Reviews()
        reviews = read_versioned_json(Reviews, self._path, FORMAT, "Delete it, and pass --review again.")
        return Reviews.from_decisions(reviews.decisions)

    def update(self, review_path: Path | None = None) -> Reviews:
        """Store the decisions of the file `review_path`, if any, and return all decisions.

        Call this before the situation's files are replaced, since an undated decision is dated by the imagery in them.
        """
        if review_path:
            self._add_decisions(lambda lookup, time: read_review_file(review_path, lookup, time))
        elif self._path.exists():
            self._add_decisions(lambda lookup, time: [])
        return self.read()

    def add_features(self, features: Sequence[Mapping[str, Any]]) -> list[Decision]:
        """Store the GeoJSON `features` of a review file, or none if one is invalid. Return their decisions."""
        return self._add_decisions(lambda lookup, time: parse_features(features, lookup, time), skip_repeats=False)

    def remove(self, key: str) -> None:
        """Delete the decision `key`, so that the previous decision on its feature applies again."""
        with self._edit_decisions() as decisions:
            if not any(decision.key == key for decision in decisions):
                raise InputError(f"{self._path} has no decision with the key '{key}'. It may be undone already.")
            decisions[:] = [decision for decision in decisions if decision.key != key]

    @contextmanager
    def _edit_decisions(self) -> Iterator[list[Decision]]:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(self._path.with_name("review.lock")):
            previous_reviews = self.read()
            decisions = list(previous_reviews.decisions)
            yield decisions
            if (reviews := self._date_decisions(Reviews.from_decisions(decisions))) != previous_reviews:
                write_text(self._path, reviews.model_dump_json())

    def _add_decisions(
        self, read_decisions: Callable[[OutlineLookup, datetime], list[Decision]], *, skip_repeats: bool = True
    ) -> list[Decision]:
        """Store the result of `read_decisions`. With `skip_repeats`, a file that is passed again is not dated anew."""
        now = datetime.now(UTC)
        new_decisions = read_decisions(self._find_outlines, now)
        with self._edit_decisions() as decisions:
            if skip_repeats and decisions:
                tree = shapely.STRtree(Reviews(decisions=decisions).outlines)
                new_decisions = [
                    decision
                    for decision in new_decisions
                    if decision.reviewed_at != now or not _is_repeat(decision, decisions, tree)
                ]
            decisions += new_decisions
        return new_decisions

    def _find_outlines(self, building_ids: Collection[str]) -> dict[str, shapely.Geometry]:
        outlines: dict[str, shapely.Geometry] = {}
        layers = "buildings", "not_buildings", "roads"
        for layer in layers if any(building_ids) and self._situation.has_layers else ():
            rows = self._situation.read_rows(layer, ["id", "geom"], {"id": list(building_ids)})
            outlines |= {row["id"]: row["geom"] for row in rows}
        return outlines

    def _date_decisions(self, reviews: Reviews) -> Reviews:
        """Set `seen_at` and `input_count` where they are missing, from the imagery in the current situation."""
        pending = Reviews(decisions=[decision for decision in reviews.decisions if decision.input_count is None])
        if not pending.decisions or not self._situation.exists:
            return reviews
        totals = self._situation.read_totals()
        last_time = totals["flown"] and totals["flown"]["to"]
        times, counts = [last_time] * len(pending.decisions), [totals["inputs"]["placed"]] * len(pending.decisions)
        if self._situation.has_layers:
            footprints = [row["geom"] for row in self._situation.read_rows("coverage", ["geom"])]
            counts = pending.count_inputs(np.array(footprints, object))
            times = [
                decision.seen_at or self._find_imagery_time(outline) or last_time
                for decision, outline in zip(pending.decisions, pending.outlines, strict=True)
            ]
        dated_decisions = [
            decision.model_copy(update={"seen_at": decision.seen_at or _to_datetime(time), "input_count": count})
            for decision, time, count in zip(pending.decisions, times, counts, strict=True)
        ]
        return Reviews.from_decisions([*dated_decisions, *reviews.decisions])

    def _find_imagery_time(self, outline: shapely.Geometry) -> str | None:
        """Return the latest `seen_at` of the features nearest to the WGS84 `outline`, or None if they have none."""
        layer = "roads" if outline.geom_type == "LineString" else "buildings"
        rows = self._situation.read_rows(layer, ["seen_at", "geom"], bounds=outline.buffer(0.0002).bounds)
        distances = shapely.distance(outline, np.array([row["geom"] for row in rows], object))
        return max(
            (
                row["seen_at"]
                for row, distance in zip(rows, distances, strict=True)
                if row["seen_at"] and distance == distances.min()
            ),
            default=None,
        )


def _to_datetime(text: str | None) -> datetime | None:
    return datetime.fromisoformat(text) if text else None


def _is_repeat(decision: Decision, stored_decisions: Sequence[Decision], tree: shapely.STRtree) -> bool:
    """Return True if `decision` is among `stored_decisions`, whose outlines are in `tree`, and was not overridden."""
    interior_point = shapely.from_wkt(decision.outline).point_on_surface()
    nearby = [stored_decisions[index] for index in tree.query(interior_point, "dwithin", 1e-6)]
    overridden_at = max((stored.reviewed_at for stored in nearby if stored.review != decision.review), default=None)
    return any(
        (stored.review, stored.outline) == (decision.review, decision.outline)
        and decision.seen_at in (None, stored.seen_at)
        and not (overridden_at and overridden_at > stored.reviewed_at)
        for stored in nearby
    )

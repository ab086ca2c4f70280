"""Answers on a selection of buildings, road segments or other counted objects of a situation."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from overflight.core.categories import BUILDING, DRY, FLOODED, MIXED, NO_ROAD, UNSURE
from overflight.core.errors import format_truncated_list
from overflight.vqa.query import NONE_ANSWER, ROAD, Answer, Query, format_yes_no
from overflight.vqa.selection import Selection
from overflight.vqa.units import METRES, DepthLimit, Unit

METHOD = "situation"
UNDETERMINED = "state IN ('unsure', 'not seen')"
"""The SQL condition of the features that may be flooded or dry."""
COLUMN_BY_STATUS = {"cut off": "access", "open": "access", "newly flooded": "change", "dry again": "change"}
_MAX_LISTED_NAMES, _MAX_EVIDENCE_ROWS = 50, 10_000


def create_answer(answer: int | float | str, uncertainty_reasons: Sequence[str], **evidence: Any) -> Answer:
    """Return `answer` with `evidence`. It is flagged as unsure if there are `uncertainty_reasons`."""
    reason = {"unsure_reason": "; ".join(uncertainty_reasons)} if uncertainty_reasons else {}
    return Answer(answer, METHOD, bool(uncertainty_reasons), evidence | reason)


def create_guess(answer: str, uncertainty_reasons: Sequence[str], **evidence: Any) -> Answer:
    """Return `answer`, or `UNSURE` with `answer` as its guess if there are `uncertainty_reasons`."""
    if uncertainty_reasons:
        return create_answer(UNSURE, uncertainty_reasons, guess=answer, **evidence)
    return create_answer(answer, [], **evidence)


@dataclass(frozen=True)
class FeatureQuestion:
    """A `query` on `features`."""

    query: Query
    features: Selection
    survey_reasons: Sequence[str] = ()
    """Reasons that make every count uncertain, such as images that were not placed."""
    absence_reasons: Sequence[str] = ()
    """Reasons why a flooded feature may be missing from `features`. They prevent a sure "none" or "all dry"."""
    unit: Unit = METRES
    depth_limit: DepthLimit | None = None
    counts_addresses: bool = False

    @property
    def _value(self) -> str | None:
        return self.query.status or {None: None, True: "flooded", False: "dry"}[self.query.flooded]

    @property
    def _column(self) -> str:
        return COLUMN_BY_STATUS.get(self._value or "", "state")

    @property
    def _noun(self) -> str:
        return "road segments" if self.query.subject == ROAD else self.features.layer

    @cached_property
    def _matches(self) -> Selection:
        matches = self.features.filter_rows(f"{self._column} = '{self._value}'") if self._value else self.features
        if limit := self.depth_limit:
            return matches.filter_rows(f"depth_m {'>=' if limit.is_minimum else '<'} {limit.depth_m}")
        return matches

    @cached_property
    def _open_conditions(self) -> dict[str, tuple[str, str]]:
        """The features that could change the answer: an SQL condition and a description, by evidence key."""
        if self._value in (None, "unsure", "not seen"):
            return {}
        if self._column == "access":
            return {"unknown": ("access = 'unknown'", "of unknown access")}
        conditions = {"unsure": ("state = 'unsure'", "unsure"), "not_seen": ("state = 'not seen'", "not seen")}
        if limit := self.depth_limit:
            is_open = f"depth_m IS NULL OR {limit.depth_m} BETWEEN depth_low_m AND depth_high_m"
            conditions["unknown"] = f"state = 'flooded' AND ({is_open})", "of unknown depth or near that depth"
        return conditions

    @cached_property
    def _open_counts(self) -> dict[str, int]:
        return {key: self.features.count_rows(condition) for key, (condition, _) in self._open_conditions.items()}

    @cached_property
    def _reasons(self) -> list[str]:
        reasons = [
            f"{count} of the {self._noun} {'is' if count == 1 else 'are'} {self._open_conditions[key][1]}"
            for key, count in self._open_counts.items()
            if count
        ]
        if self._open_conditions:
            match_count, feature_count = self._matches.count_rows(), self.features.count_rows()
            is_all_clear = match_count == (feature_count if self._value in ("dry", "open") else 0)
            if not feature_count:
                option = "--roads" if self.query.subject == ROAD else "--buildings"
                reasons.append(f"no {self.features.layer} were found; {option} would supply them")
            elif is_all_clear:
                reasons += self.absence_reasons
        return [*self.survey_reasons, *reasons]

    def compute_answer(self) -> Answer:
        """Return the answer. Its evidence has the number of features that are unsure, not seen or unknown."""
        intent = self.query.intent
        if intent in ("passable", "condition"):
            return self._answer_condition()
        if intent in ("any", "all"):
            return self._answer_yes_no()
        if intent == "which" or (intent == "count" and self.query.subject == ROAD):
            return self._answer_names()
        return self._answer_quantity()

    def _answer_quantity(self) -> Answer:
        intent, reasons = self.query.intent, self._reasons
        evidence: dict[str, Any] = dict(self._open_counts)
        weight = "length_m" if self.query.subject == ROAD else "people" if self.query.people else "1"
        if self.query.subject == BUILDING and "address_count" in self.features.columns and not self.query.people:
            weight = "max(ifnull(address_count, 1), 1)" if self.counts_addresses else weight
            evidence["addresses"] = round(self._matches.sum_values("max(ifnull(address_count, 1), 1)"))
        total = self._matches.sum_values("change_m" if (weight, self._column) == ("length_m", "change") else weight)
        if self.query.people:
            for key, (condition, _) in self._open_conditions.items():
                evidence[f"people_{key}"] = round(self.features.filter_rows(condition).sum_values("people"))
            if missing_count := self._matches.count_rows("people IS NULL"):
                reasons = [*reasons, f"{missing_count} of the matching buildings have no number of people"]
            evidence |= {"buildings": self._matches.count_rows(), "buildings_without_value": missing_count}
        if intent == "length":
            return create_answer(self.unit.convert_value(total), reasons, unit=self.unit.name, **evidence)
        if intent == "share":
            percentage = round(100 * total / (self.features.sum_values(weight) or 1), 1)
            return create_answer(percentage, reasons, unit="percent", **evidence)
        return create_answer(round(total), reasons, counted=round(total), **evidence)

    def _answer_names(self) -> Answer:
        is_road = self.query.subject == ROAD
        order = "people DESC, rowid" if "people" in self.features.columns and not is_road else "rowid"
        rows = self._matches.list_features(order, -1 if is_road else _MAX_EVIDENCE_ROWS)
        if is_road and self._value == "dry":  # A road is dry only if all of its segments are.
            other_names = {row["name"] for row in self.features.filter_rows("state != 'dry'").list_features()}
            rows = [row for row in rows if row["name"] not in other_names]
        names = [row["name"] for row in rows]
        names = list(dict.fromkeys(names)) if is_road else names + [""] * (self._matches.count_rows() - len(names))
        if self.query.intent == "count":
            return create_answer(len(names), self._reasons, counted=len(names), **self._open_counts)
        if not names and self._value not in ("dry", "open"):
            return create_guess(NONE_ANSWER, self._reasons, features=[], **self._open_counts)
        text = format_truncated_list(names, _MAX_LISTED_NAMES, "; ") or NONE_ANSWER
        return create_answer(text, self._reasons, features=rows, **self._open_counts)

    def _answer_yes_no(self) -> Answer:
        """Decide "any" as yes by one certain match, and "all" as no by one feature that certainly differs."""
        is_open = " OR ".join(condition for condition, _ in self._open_conditions.values()) or "0"
        match_count, certain_count = self._matches.count_rows(), self._matches.count_rows(f"NOT ({is_open})")
        evidence = {"counted": match_count, "of": self.features.count_rows(), **self._open_counts}
        if self.query.intent == "any":
            is_decided, answer = bool(certain_count), bool(match_count)
        else:
            is_decided = self.features.count_rows(f"NOT ({is_open})") > certain_count
            answer = bool(match_count) and not is_decided
        return create_guess(format_yes_no(answer), [] if is_decided else self._reasons, **evidence)

    def _answer_condition(self) -> Answer:
        all_dry = replace(self, query=replace(self.query, intent="all", flooded=False)).compute_answer()
        if self.query.intent == "passable":
            return all_dry
        if all_dry.answer == UNSURE:
            guess = DRY if self.features.count_rows() or self.query.subject != ROAD else NO_ROAD
            return replace(all_dry, evidence=all_dry.evidence | {"guess": guess})
        has_flooded, has_dry = (self.features.count_rows(f"state = '{state}'") for state in ("flooded", "dry"))
        return replace(all_dry, answer=DRY if not has_flooded else MIXED if has_dry else FLOODED)


def answer_depth_query(query: Query, selections: Sequence[Selection], unit: Unit, reasons: Sequence[str]) -> Answer:
    """Return the greatest depth in `selections` in `unit`, or for the intent `deepest` the feature that has it.

    `reasons` make the answer uncertain, in addition to the features whose state or depth is unknown.
    """
    reasons, candidates = list(reasons), []
    for selection in selections:
        flooded = selection.filter_rows("state = 'flooded'")
        measured = flooded.filter_rows("depth_m IS NOT NULL")
        for depths in measured.select_values("depth_m, depth_low_m, depth_high_m", "ORDER BY depth_m DESC LIMIT 1"):
            candidates.append((depths, measured.list_features("depth_m DESC", 1)[0]["name"]))
        noun = "road segments" if selection.layer == "roads" else selection.layer
        for reason, count in flooded.filter_rows("depth_m IS NULL").select_values(
            "depth_reason, count(*)", "GROUP BY 1"
        ):
            reasons.append(f"the depth at {count} of the {noun} is unknown: {reason}")
        if count := selection.count_rows(UNDETERMINED):
            reasons.append(f"{count} of the {noun} {'is' if count == 1 else 'are'} unsure or not seen")
    if not any(selection.count_rows() for selection in selections):
        reasons.append("no building or road was found; depth.tif has the depth of open water")
    if not candidates:
        if reasons or query.intent == "deepest":
            return create_guess(NONE_ANSWER, reasons)
        return create_answer(0, [], unit=unit.name, note="No building or road in question is flooded")
    depths, name = max(candidates)
    depth, low, high = map(unit.convert_value, depths)
    location = name if name.startswith("at ") else f"at {name}"
    note = f"The deepest water is {location}: {low} to {high} {unit.name} above the ground, not above a floor"
    evidence = {"name": name, "low": low, "high": high, "note": note}
    if query.intent == "deepest":
        return create_answer(name, reasons, depth=depth, **evidence)
    return create_answer(depth, reasons, unit=unit.name, **evidence)

"""Answers about a whole surveyed area, from the situation in an output directory of `map`."""

import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from overflight.core.categories import BUILDING, DRY, FLOODED, pluralise_noun
from overflight.core.errors import InputError
from overflight.core.scheme import Scheme
from overflight.core.settings import read_versioned_json
from overflight.data.situation_files import SITUATION_FORMAT, SITUATION_JSON
from overflight.data.situation_reader import SituationReader
from overflight.vqa.feature_answers import (
    COLUMN_BY_STATUS,
    UNDETERMINED,
    FeatureQuestion,
    answer_depth_query,
    create_answer,
    create_guess,
)
from overflight.vqa.named_features import NameMatch, find_named_features
from overflight.vqa.parsing import MAX_QUESTION_LENGTH, UnsupportedQuestionError, normalise_text, parse_question
from overflight.vqa.query import ROAD, SCENE, Answer, Query, format_yes_no
from overflight.vqa.route_answers import answer_route_question
from overflight.vqa.selection import Selection
from overflight.vqa.units import METRES, SQUARE_METRES, extract_depth_limit, find_unit

_PREPOSITION_PATTERN = re.compile(r"(?:^| )(?:on|in|along|at|of|for)(?: the)?$")


class _Totals(BaseModel):
    """The fields of `situation.json` that answers use."""

    format: int
    scheme: Scheme
    inputs: dict[str, int]
    flown: dict[str, str] | None
    surveyed_m2: float
    flood_water_m2: float = 0
    unsure_water_m2: float = 0
    change: dict[str, Any] | None = None
    people: dict[str, Any] | None = None
    pins: list[Any] = []


@dataclass(frozen=True)
class _Scope:
    """The part of the situation that a question refers to."""

    totals: _Totals
    buildings: Selection
    roads: Selection
    is_named: bool

    @property
    def survey_reasons(self) -> list[str]:
        if self.is_named or not (excluded_count := self.totals.inputs["not_placed"]):
            return []
        pins = f", and {len(self.totals.pins)} of those show flooding" if self.totals.pins else ""
        return [f"{excluded_count} of the images could not be placed{pins}"]

    def list_absence_reasons(self, features: Selection) -> list[str]:
        """Return why flooded `features` may be missing: without a layer, what is under water is not found."""
        if self.is_named or not self.totals.flood_water_m2 or "source" not in features.columns:
            return []
        if features.count_rows("source = 'layer'"):
            return []
        return [f"{features.layer} that are under water may not have been found; --{features.layer} would supply them"]


def ask_situation(result_directory: Path, question: str) -> Answer:
    """Answer `question` from `situation.json` and `situation.gpkg` in `result_directory`.

    `question` may name a building or a street of the user's layers.
    """
    reader = SituationReader(result_directory)
    if not reader.exists:
        raise InputError(
            f"{result_directory} holds no situation. Pass a photo, "
            "or the --out of `overflight map` on imagery that has a position."
        )
    totals = read_versioned_json(
        _Totals, result_directory / SITUATION_JSON, SITUATION_FORMAT, "Delete it, and run `overflight map` again."
    )
    if len(question) > MAX_QUESTION_LENGTH:
        reason = f"it is longer than {MAX_QUESTION_LENGTH} characters"
        raise UnsupportedQuestionError(question, totals.scheme, reason, for_situation=True)
    if totals.scheme.flooded_indices and (answer := answer_route_question(result_directory, question)):
        return answer
    text, depth_limit = extract_depth_limit(question)
    if match := find_named_features(text, reader, totals.scheme):
        query, text = (
            _parse_named_question(question, match, totals.scheme),
            f"{match.before} {match.after}",
        )
        scope = _Scope(totals, match.buildings, match.roads, is_named=True)
    else:
        query, text = parse_question(question, totals.scheme, for_situation=True, text=text), normalise_text(text)
        scope = _Scope(totals, Selection(reader, "buildings"), Selection(reader, "roads"), is_named=False)
    if problem := _find_missing_data(query, scope, has_depth_limit=bool(depth_limit)):
        raise InputError(f"cannot answer {question!r} about {result_directory}: {problem}.")
    features = {BUILDING: scope.buildings, ROAD: scope.roads}.get(query.subject)
    if query.intent in ("depth", "deepest"):
        selections = [features] if features else [scope.buildings, scope.roads]
        reasons = [reason for selection in selections for reason in scope.list_absence_reasons(selection)]
        return answer_depth_query(query, selections, find_unit(text, METRES), scope.survey_reasons + reasons)
    if query.subject == SCENE:
        return _answer_scene_query(query, scope, text)
    features = features or Selection(reader, pluralise_noun(query.subject))
    return FeatureQuestion(
        query,
        features,
        scope.survey_reasons,
        scope.list_absence_reasons(features),
        find_unit(text, METRES),
        depth_limit,
        counts_addresses=bool(re.search(r"\b(addresses|households)\b", text)),
    ).compute_answer()


def _parse_named_question(question: str, match: NameMatch, scheme: Scheme) -> Query:
    """Parse `question`, in which the name that `match` found either restricts the subject or is the subject."""

    def parse_text(text: str) -> Query:
        return parse_question(question, scheme, for_situation=True, text=text)

    try:
        query = parse_text(f"{_PREPOSITION_PATTERN.sub('', match.before)} {match.after}")
        if query.intent in ("summary", "when") or (query.subject == BUILDING and match.is_street):
            return query
    except UnsupportedQuestionError:
        pass
    query = parse_text(f"{match.before} {'the road' if match.is_street else 'any building'} {match.after}")
    if query.subject != (ROAD if match.is_street else BUILDING):
        raise UnsupportedQuestionError(
            question, scheme, "ask about the named building or street alone", for_situation=True
        )
    # If several buildings have the name, one dry building does not make it dry.
    is_reassuring = query.flooded is False or query.status in ("open", "dry again")
    return replace(query, intent="all") if query.intent == "any" and is_reassuring and not match.is_street else query


def _find_missing_data(query: Query, scope: _Scope, *, has_depth_limit: bool) -> str | None:
    """Return which data `query` needs and `scope` lacks, with the option that supplies it, or None."""
    if COLUMN_BY_STATUS.get(query.status or "") == "change" and not scope.totals.change:
        return "it has one flight, and was mapped without --before. Map another flight into it, or pass that option"
    if has_depth_limit and (query.subject not in (BUILDING, ROAD) or not query.flooded):
        return "a depth can select flooded buildings or roads only. depth.tif has the depth of the whole flood"
    if (has_depth_limit or query.intent in ("depth", "deepest")) and "depth_reason" not in scope.buildings.columns:
        return "it has no water depths. Run `overflight map` with --dem and a terrain model"
    if query.people and scope.totals.people is None:
        return "it has no numbers of people. Run `overflight map` with --people FIELD, a column of --buildings"
    if scope.is_named and query.subject == ROAD and not scope.roads.count_rows():
        return "addresses have that street, but no road has its name. Run `overflight map` with --roads"
    return None


def _answer_scene_query(query: Query, scope: _Scope, text: str) -> Answer:
    totals, selections = scope.totals, (scope.buildings, scope.roads)
    if query.intent == "summary":
        return _summarise_scope(scope)
    if query.intent == "when":
        times = list(totals.flown.values()) if totals.flown else []
        if scope.is_named and "seen_at" in scope.buildings.columns:
            rows = [row for selection in selections for row in selection.select_values("DISTINCT seen_at")]
            times = sorted({row[0] for row in rows if row[0]})
        period = f"{times[0]} to {times[-1]}".replace("T", " ") if times else "The imagery does not say"
        return create_answer(period, [])
    reasons = scope.survey_reasons
    if totals.unsure_water_m2:
        reasons.append(f"{totals.unsure_water_m2:.0f} m² of the water may be permanent")
    area_m2 = {
        None: totals.surveyed_m2,
        True: totals.flood_water_m2,
        False: totals.surveyed_m2 - totals.flood_water_m2,
    }[query.flooded]
    is_flooded = totals.flood_water_m2 > totals.unsure_water_m2 or (
        query.intent not in ("area", "share") and any(rows.count_rows("state = 'flooded'") for rows in selections)
    )
    if not is_flooded and (query.flooded is not None or query.intent == "condition"):
        if undetermined_count := sum(selection.count_rows(UNDETERMINED) for selection in selections):
            reasons.append(f"{undetermined_count} buildings or road segments are unsure or not seen")
        if not any(selection.count_rows() for selection in selections):
            reasons.append("no building or road was found")
    if query.intent == "area":
        unit = find_unit(text, SQUARE_METRES)
        return create_answer(unit.convert_value(area_m2), reasons, unit=unit.name)
    if query.intent == "share":
        return create_answer(round(100 * area_m2 / max(totals.surveyed_m2, 1), 1), reasons, unit="percent")
    if query.intent == "condition":
        answer = FLOODED if is_flooded else DRY
    else:
        answer = format_yes_no(is_flooded == query.flooded)
    return create_guess(answer, [] if is_flooded else reasons, flood_water_m2=totals.flood_water_m2)


def _summarise_scope(scope: _Scope) -> Answer:
    """Return the totals of `scope` as sentences, and as numbers in the evidence."""
    buildings, roads = scope.buildings, scope.roads
    if not scope.totals.scheme.flooded_indices:
        return create_answer(
            f"{buildings.count_rows()} buildings and {roads.sum_values('length_m'):.0f} m of road.", []
        )
    states = {state: f"state = '{state}'" for state in ("flooded", "dry", "unsure", "not seen")}
    access = {"cut off": "access = 'cut off'", "of unknown access": "access = 'unknown'"}
    groups = [("Buildings", buildings, "1", states | access), ("Metres of road", roads, "length_m", states)]
    groups += [("People", buildings, "people", states | access)] if scope.totals.people else []
    sentences, evidence = [], {}
    for heading, selection, weight, conditions in groups:
        sums = {label: round(selection.filter_rows(sql).sum_values(weight)) for label, sql in conditions.items()}
        text = ", ".join(f"{total} {label}" for label, total in sums.items())
        sentences.append(f"{heading}: {text if selection.count_rows() else 'none found'}.")
        evidence[heading.lower().replace(" ", "_")] = {label.replace(" ", "_"): n for label, n in sums.items()}
    if not scope.is_named:
        sentences.append(f"Flood water: {scope.totals.flood_water_m2:.0f} square metres.")
        if scope.totals.pins:
            sentences.append(f"Photos that show flooding but are not in these totals: {len(scope.totals.pins)}.")
    if "depth_reason" in buildings.columns:
        depth_answer = answer_depth_query(Query("depth", SCENE), [buildings, roads], METRES, [])
        sentences += [f"{depth_answer.evidence['note']}."] if "low" in depth_answer.evidence else []
    reasons = scope.survey_reasons + scope.list_absence_reasons(buildings) + scope.list_absence_reasons(roads)
    if buildings.count_rows(f"{UNDETERMINED} OR access = 'unknown'") or roads.count_rows(UNDETERMINED):
        reasons.append("some buildings or roads are unsure, not seen or of unknown access")
    return create_answer(" ".join(sentences), reasons, **evidence)

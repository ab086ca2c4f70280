"""The grammar that combines the tokens of a question into one `Query`."""

from collections import Counter
from dataclasses import replace
from itertools import pairwise

from overflight.core.categories import BUILDING
from overflight.core.scheme import Scheme
from overflight.vqa.query import ROAD, SCENE, Intent, Query, Status, get_subject_classes
from overflight.vqa.vocabulary import Token

_STATES = {
    Token.WET,
    Token.DRY,
    Token.BLOCKED,
    Token.REACHED,
    Token.UNSURE,
    Token.UNSEEN,
    Token.DRY_AGAIN,
}
_OPPOSITES = {
    Token.WET: Token.DRY,
    Token.DRY: Token.WET,
    Token.BLOCKED: Token.REACHED,
    Token.REACHED: Token.BLOCKED,
    Token.SURE: Token.UNSURE,
    Token.SEEN: Token.UNSEEN,
    Token.FLOWN: Token.UNSEEN,
}
_QUANTIFIERS = {Token.COUNT, Token.TOTAL, Token.FRACTION, Token.HOW_MUCH, Token.ANY, Token.ALL, Token.WHOLLY}
_SUMMARY_TOKENS = {Token.SUMMARY, Token.SCENE, Token.CONDITION, Token.WHAT, Token.FLOOD, Token.TOTAL, Token.ALL}
_DEPTH_TOKENS = {
    *(Token.DEPTH, Token.DEEPEST, Token.SUBJECT, Token.SINGULAR, Token.SCENE, Token.WHAT, Token.WHICH, Token.ANY),
    *(Token.WET, Token.FLOOD, Token.TOUCHING, Token.LENGTH),
}
_CHANGES = {Token.WET: Token.NEWLY, Token.DRY: Token.DRY_AGAIN, Token.DRY_AGAIN: Token.DRY_AGAIN}
_STATUSES: dict[Token, Status] = {
    Token.BLOCKED: "cut off",
    Token.REACHED: "open",
    Token.UNSURE: "unsure",
    Token.UNSEEN: "not seen",
    Token.NEWLY: "newly flooded",
    Token.DRY_AGAIN: "dry again",
}


class AmbiguousQuestionError(Exception):
    """All words are in the vocabulary, but they form no query, or more than one."""


def build_query(tokens: list[Token], named_subjects: list[str], scheme: Scheme) -> Query:
    """Combine `tokens` and `named_subjects`, which are classes or kinds of `scheme`, into a query."""
    if {Token.DEPTH, Token.DEEPEST} & {*tokens}:
        return _build_depth_query(tokens, named_subjects, scheme)
    if Token.SUMMARY in tokens:
        if {*tokens} <= _SUMMARY_TOKENS:
            return Query("summary", SCENE)
        return build_query([token for token in tokens if token != Token.SUMMARY], named_subjects, scheme)
    if {Token.PEOPLE, Token.WHO} & {*tokens}:
        return _build_people_query(tokens, named_subjects, scheme)
    token_counts = Counter(tokens)
    subject, states = _resolve_subject_and_states(token_counts, named_subjects, scheme)
    if token_counts[Token.WHEN]:
        if (
            states
            or named_subjects
            or token_counts[Token.NOT]
            or not token_counts.keys() & {Token.FLOWN, Token.SCENE, Token.SEEN}
        ):
            raise AmbiguousQuestionError
        return Query("when", SCENE)
    if token_counts[Token.NOT]:
        states = _negate_states(states, tokens)
    if Token.DRY_AGAIN in states:
        states.discard(Token.DRY)
    if token_counts[Token.NEWLY]:
        if not states or not states <= _CHANGES.keys():
            raise AmbiguousQuestionError
        states = {_CHANGES[state] for state in states}
    if subject == ROAD and Token.BLOCKED in states:
        states.discard(Token.WET)
    if len(states) > 1:
        raise AmbiguousQuestionError
    return _infer_intent(subject, states.pop() if states else Token.FILLER, tokens)


def _is_water(subject: str, scheme: Scheme) -> bool:
    return set(get_subject_classes(subject, scheme)) <= set(scheme.get_kind_indices("water"))


def _build_depth_query(tokens: list[Token], named_subjects: list[str], scheme: Scheme) -> Query:
    subjects = {name for name in named_subjects if not _is_water(name, scheme)}
    if len(subjects) > 1 or not subjects <= {BUILDING, ROAD} or not {*tokens} <= _DEPTH_TOKENS:
        raise AmbiguousQuestionError
    asks_feature = Token.DEEPEST in tokens and Token.WHICH in tokens
    if Token.WHICH in tokens and not asks_feature:
        raise AmbiguousQuestionError
    return Query("deepest" if asks_feature else "depth", subjects.pop() if subjects else SCENE, flooded=True)


def _build_people_query(tokens: list[Token], named_subjects: list[str], scheme: Scheme) -> Query:
    """Build the query of a question on people, which is answered from the buildings in which they live."""
    replacements = {Token.PEOPLE: Token.SUBJECT, Token.WHO: Token.WHICH}
    query = build_query([replacements.get(token, token) for token in tokens], _add_building(named_subjects), scheme)
    if query.subject != BUILDING:
        raise AmbiguousQuestionError
    if query.intent == "which" and not {Token.WHO, Token.WHICH} & {*tokens}:  # "What is the population?"
        query = replace(query, intent="count")
    return replace(query, people=query.intent in ("count", "share"))


def _add_building(named_subjects: list[str]) -> list[str]:
    return named_subjects if BUILDING in named_subjects else [*named_subjects, BUILDING]


def _resolve_subject_and_states(
    token_counts: Counter[Token], named_subjects: list[str], scheme: Scheme
) -> tuple[str, set[Token]]:
    """Return the subject and its state tokens. Water that is named with an object or a state means flood water."""
    subjects = list(dict.fromkeys(named_subjects))
    if bool(token_counts[Token.AND]) != (len(named_subjects) > len(subjects)):  # "Cars and trucks" are one subject.
        raise AmbiguousQuestionError
    water_subjects = [name for name in subjects if _is_water(name, scheme)]
    other_subjects = [name for name in subjects if name not in water_subjects]
    if ROAD in other_subjects and len(other_subjects) == 2 and token_counts.keys() & {Token.REACHED, Token.BLOCKED}:
        other_subjects = (
            [BUILDING] if BUILDING in other_subjects else [ROAD]
        )  # The road to a home, or a vehicle on the road.
    states = token_counts.keys() & _STATES
    asks_fraction = token_counts.keys() & {Token.FRACTION, Token.HOW_MUCH}
    is_about_terrain = not other_subjects and (
        token_counts[Token.AREA] or (token_counts[Token.TOUCHING] and not asks_fraction)
    )
    mentions_flood = bool(token_counts[Token.FLOOD])
    if water_subjects and (other_subjects or states or is_about_terrain):
        is_water_located = states or token_counts[Token.TOUCHING] or is_about_terrain
        # A home that has water, or access to water, may only have its supply.
        if ROAD not in other_subjects and (not is_water_located or Token.REACHED in states):
            raise AmbiguousQuestionError
        mentions_flood, water_subjects = True, []
    states = states or ({Token.WET} if mentions_flood else set())
    lacks_state = token_counts[Token.LINKING_VERB] or (
        token_counts[Token.TOUCHING] and not water_subjects and not asks_fraction
    )
    if len(subjects := other_subjects + water_subjects) > 1 or (
        lacks_state and not states and not token_counts[Token.NOT]
    ):
        raise AmbiguousQuestionError
    subject = (
        subjects[0] if subjects else ROAD if states == {Token.REACHED} and not token_counts[Token.SCENE] else SCENE
    )
    if token_counts[Token.SINGULAR] and subject != ROAD and not token_counts.keys() & _QUANTIFIERS:
        raise AmbiguousQuestionError
    return subject, states


def _negate_states(states: set[Token], tokens: list[Token]) -> set[Token]:
    negation_index = tokens.index(Token.NOT)
    negated_states = {Token.SURE} if Token.SURE in tokens else states or _OPPOSITES.keys() & tokens
    # "Not all are dry" and "aren't the homes dry?" have an ambiguous scope of negation.
    is_ambiguous = (
        (not negation_index and Token.SUBJECT in tokens)
        or tokens.count(Token.NOT) > 1
        or {Token.ALL, Token.WHOLLY} & {*tokens[negation_index : negation_index + 2]}
    )
    if is_ambiguous or not negated_states or not negated_states <= _OPPOSITES.keys():
        raise AmbiguousQuestionError
    return {_OPPOSITES[state] for state in negated_states}


def _infer_intent(subject: str, state: Token, tokens: list[Token]) -> Query:
    token_set = set(tokens)
    asks_passable = subject == ROAD and state == Token.REACHED
    if subject == ROAD and state in (Token.BLOCKED, Token.REACHED):
        state = Token.DRY if asks_passable else Token.WET
    query = Query("any", subject, {Token.WET: True, Token.DRY: False}.get(state), status=_STATUSES.get(state))
    has_state = state != Token.FILLER
    # "Is the road dry?" is a predicate on the whole road, whereas "dry road" selects a part of it.
    after_subject = tokens[tokens.index(Token.SUBJECT) + 1 :] if Token.SUBJECT in token_set else []
    is_predicate = has_state and bool(
        {*after_subject} & {*_STATES, *_OPPOSITES, Token.FLOOD, Token.SUBJECT} - {Token.SEEN}
    )
    if (
        Token.WHOLLY in token_set
        and query.flooded
        and token_set & {Token.COUNT, Token.WHICH, Token.FRACTION, Token.ANY}
    ):
        raise AmbiguousQuestionError  # The flood depth of an object is unknown.
    intent: Intent
    if token_set & {Token.AREA, Token.LENGTH}:
        intent = "area" if Token.AREA in token_set else "length"
    elif fraction_tokens := token_set & {Token.FRACTION, Token.HOW_MUCH}:
        # The fraction of the image that is flooded road differs from the fraction of the road that is flooded.
        remaining_tokens = tokens[min(map(tokens.index, fraction_tokens)) :]
        if subject == SCENE and not has_state:
            raise AmbiguousQuestionError
        denominator = next((token for token in remaining_tokens if token in (Token.SCENE, Token.SUBJECT)), None)
        return replace(query, intent="share", relative_to_subject=is_predicate and denominator != Token.SCENE)
    elif Token.COUNT in token_set:
        intent = "count"
    elif Token.CONDITION in token_set and not has_state:
        intent = "condition"
    elif Token.TOTAL in token_set and not token_set & {Token.CONDITION, Token.ANY, Token.WHICH}:
        intent = "area" if subject == SCENE else "length" if subject == ROAD else "count"
    elif token_set & {Token.WHICH, Token.WHAT}:
        intent = "which"
    elif asks_passable:
        return Query("passable", ROAD)
    elif subject == SCENE:
        if not has_state:
            raise AmbiguousQuestionError
        intent = "any"
    else:
        unscoped_tokens = [token for token, next_token in pairwise([*tokens, None]) if next_token != Token.SCENE]
        is_universal = (has_state and {Token.ALL, Token.WHOLLY} & {*unscoped_tokens}) or (
            is_predicate and state in (Token.DRY, Token.REACHED)
        )
        intent = "all" if is_universal and Token.ANY not in token_set else "any"
    return replace(query, intent=intent)

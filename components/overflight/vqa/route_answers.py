"""Answers to questions on the route to a destination."""

import re
from pathlib import Path

from overflight.vqa.feature_answers import create_answer, create_guess
from overflight.vqa.parsing import normalise_text
from overflight.vqa.query import Answer, format_yes_no
from overflight.vqa.units import METRES, find_unit

_ROUTE = (
    r"(?:(?:the|a|an|any) )?"
    r"(?:(?:driest|dry|best|safest|safe|shortest|quickest|fastest) )?(?:route|way|directions)"
)
_TRAVEL = r"(?:get|gets|drive|go|travel|reach|reaches|take)"
_MOVER = r"(?:(?!to |from )\w+ ){0,4}?"
_QUESTION_PATTERN = re.compile(
    r"(?:please )?(?:"
    rf"(?P<exists>(?:is there|do we have) {_ROUTE})"
    rf"|(?P<length>how (?:far is it|(?:long|far) is {_ROUTE}|many \w+ is (?:it|{_ROUTE})))"
    rf"|(?:(?:what|which)(?: is|\W?s) |(?:give|show|find|plan|tell)(?: me| us)? )?{_ROUTE}"
    rf"|(?:how|(?:what|which) (?:way|route)) (?:to|do|does|can|could|should|would|will) {_MOVER}{_TRAVEL}"
    r")(?: for (?:a|an|the|our) \w+)?(?P<endpoints>(?:(?<=reach)|(?<=reaches)|(?= (?:to|from) )) .+?)"
    r"(?:,? (?:by|with a|in a) (?:road|car|truck|vehicle))?"
    r"(?P<unit>,? in (?:(?:kilo)?met(?:er|re)s|k?m|miles|feet|yards))?"
    r"(?:,? please)?[?.! ]*",
    re.IGNORECASE,
)
_ENDPOINT_PATTERNS = (
    re.compile(r" from (?P<start>.+?) to (?P<to>.+)", re.IGNORECASE),
    re.compile(r"(?: to (?:get to|reach)| to)? (?P<to>.+?)(?: from (?P<start>.+))?", re.IGNORECASE),
)


def answer_route_question(result_directory: Path, question: str) -> Answer | None:
    """Answer `question` if it asks for the route to a destination in `result_directory`, or else return None."""
    match = _QUESTION_PATTERN.fullmatch(" ".join(question.split()))
    # "Is there a route to every home?" is a question on access.
    if not match or re.match(r" to (?:all|every|each|any|the (?:homes|houses|buildings))\b", match["endpoints"]):
        return None
    from overflight.situation.routes import find_route  # SciPy's graph routines are slow to import.

    endpoints = next(filter(None, (pattern.fullmatch(match["endpoints"]) for pattern in _ENDPOINT_PATTERNS)))
    route = find_route(result_directory, endpoints["to"], endpoints["start"])
    description = route.describe()
    reasons = ["the route or one of its ends was not seen to be dry"] if route.status == "unverified" else []
    if route.status == "none" and not route.blocking:
        reasons.append("no road to it is known, which does not show that there is none")
    evidence = route.to_dict()
    if match["exists"]:
        return create_guess(format_yes_no(route.status != "none"), reasons, note=description, **evidence)
    if match["length"] and route.length_m is not None:
        unit = find_unit(normalise_text(f"{match['length']} {match['unit'] or ''}"), METRES)
        return create_answer(unit.convert_value(route.length_m), reasons, unit=unit.name, note=description, **evidence)
    return create_answer(description, reasons, **evidence)

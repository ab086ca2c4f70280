"""The units and depth limits that a question names."""

import re
from typing import NamedTuple

_FOOT_M, _MILE_M = 0.3048, 1609.344


class Unit(NamedTuple):
    """A unit of length or area."""

    name: str
    size: float
    """The size of the unit in metres or square metres."""

    def convert_value(self, value: float) -> float:
        """Convert `value` from metres or square metres. Keep one decimal from 10 upwards, or else three digits."""
        value /= self.size
        return round(value, 1) if value >= 10 else float(f"{value:.3g}")


METRES, SQUARE_METRES = Unit("metres", 1), Unit("square metres", 1)
_LENGTH_UNITS = {
    "met(?:er|re)s?|m": METRES,
    "kilomet(?:er|re)s?|km": Unit("kilometres", 1000),
    "centimet(?:er|re)s?|cm": Unit("centimetres", 0.01),
    "feet|foot|ft": Unit("feet", _FOOT_M),
    "inch(?:es)?": Unit("inches", _FOOT_M / 12),
    "yards?": Unit("yards", 3 * _FOOT_M),
    "miles?|mileage|mi": Unit("miles", _MILE_M),
}
_AREA_UNITS = {
    f"(?:square |sq ?)(?:{pattern})|(?:{pattern})2": Unit(f"square {unit.name}", unit.size**2)
    for pattern, unit in _LENGTH_UNITS.items()
} | {"hectares?|ha": Unit("hectares", 10_000), "acres?|acreage": Unit("acres", 43_560 * _FOOT_M**2)}
_NUMBER_WORDS = {"half a": 0.5, "a": 1, "one": 1, "two": 2, "three": 3, "four": 4, "five": 5, "six": 6}
_DEPTH_LIMIT_PATTERN = re.compile(
    r"\b(?:(?:in|under|by|with|to) )?(?:(?:flood ?)?water |(?:a )?depth (?:of )?)?"
    r"(?:(?P<above>more than|over|deeper than|at least|above|greater than)|less than|under|below|shallower than) "
    rf"(?P<number>\d+(?:\.\d+|,\d\d?)?|\.\d+|{'|'.join(_NUMBER_WORDS)}) ?(?P<unit>{'|'.join(_LENGTH_UNITS)})\b"
    r"(?: deep)?(?: (?:of|in|under) ?(?:flood ?)?water)?",
    re.IGNORECASE,
)


class DepthLimit(NamedTuple):
    """A condition on the water depth."""

    is_minimum: bool
    depth_m: float


def find_unit(text: str, default: Unit) -> Unit:
    """Return the last unit that the normalised `text` names, if it measures what `default` does, or else `default`."""
    units = _AREA_UNITS if default == SQUARE_METRES else _LENGTH_UNITS
    matches = [
        (match.end(), unit) for pattern, unit in units.items() for match in re.finditer(rf"\b(?:{pattern})\b", text)
    ]
    return max(matches)[1] if matches else default


def extract_depth_limit(question: str) -> tuple[str, DepthLimit | None]:
    """Replace a phrase such as "in more than 1 m of water" in `question` with "flooded", and return its limit."""
    match = _DEPTH_LIMIT_PATTERN.search(question)
    # "Flooded for more than 100 m" is a length.
    if not match or not re.search("deep|depth|shallow|water", match[0], re.IGNORECASE):
        return question, None
    number = _NUMBER_WORDS.get(match["number"].lower()) or float(match["number"].replace(",", "."))
    # "Under 1 m of water" means submerged by that much, and not by less.
    is_minimum = bool(match["above"] or re.match(r"under (?!less|below).* of ", match[0], re.IGNORECASE))
    limit = DepthLimit(is_minimum, number * find_unit(match["unit"].lower(), METRES).size)
    return f"{question[: match.start()]} flooded {question[match.end() :]}", limit

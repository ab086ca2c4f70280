"""The names of counted categories and of conditions. Questions import them without the image analysis."""

from overflight.core.scheme import Scheme

BUILDING = "building"
FLOODED, DRY, MIXED, NO_ROAD = "flooded", "non flooded", "flooded,non flooded", "no road"
"""Road conditions in FloodNet's spelling. FloodNet has no question about an image without a road."""
UNSURE = "unsure"


def get_countable_categories(scheme: Scheme) -> dict[str, list[int]]:
    """Return the class indices of each countable category of `scheme`, by category name."""
    categories = {
        scheme_class.name: [index] for index, scheme_class in enumerate(scheme.classes) if scheme_class.counted
    }
    return ({BUILDING: buildings} if (buildings := scheme.get_kind_indices("building")) else {}) | categories


def pluralise_noun(name: str) -> str:
    """Return the regular English plural of `name`."""
    if name.endswith("y") and name[-2:-1] not in "aeiou":
        return f"{name[:-1]}ies"
    return name + ("es" if name.endswith(("ss", "us", "x", "ch", "sh")) else "" if name.endswith("s") else "s")

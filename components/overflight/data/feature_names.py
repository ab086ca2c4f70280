"""The display name and the address of a feature, from its attributes."""

import json
import re
from collections.abc import Mapping

import numpy as np

from overflight.data.tables import normalise_field_name

TAG_FIELDS = ("other_tags", "all_tags", "tags")
"""The attributes in which exports of OpenStreetMap store several tags, as hstore or as JSON."""
_HSTORE_PATTERN = re.compile(r'"((?:[^"\\]|\\.)*)"=>"((?:[^"\\]|\\.)*)"')
_SPACE_PATTERN = re.compile(r"[\s\x00-\x1f]+")
_SITE_NAME_KEY_PATTERN = re.compile(r"(full)?(road|street|building|site|facility|landmk)name|namesprimary")
_NAME_KEY_PATTERN = re.compile(r"(full|st)?name|label|title")
_ADDRESS_KEY_PATTERN = re.compile(
    r"(full|site|street|situs|home|property)?(add?r(ess?e?)?|anschrift|direcci[oó]n)(full|1|line1?)?"
)
_HOUSE_NUMBER_KEY_PATTERN = re.compile(r"(addr?(ess)?)?(house)?(number|num|no)|addr(housen|hous)|hausn(umme)?r")
_STREET_KEY_PATTERN = re.compile(r"(addr)?(street|road)(name)?|addrstre|stname|stra(ss|ß)e")
_NG911_STREET_KEYS = ("stpredir", "stpretyp", "stname", "stpostyp", "stposdir")
_OPEN_DATA_KEYS = frozenset({"osmid", "osmwayid", "othertags", "highway", "mtfcc"})
_PERSONAL_KEY_PATTERN = re.compile(r"phone|mobile|email|birth|medical|needs|patient|^(tel|dob|age|resident|occupant)$")


def parse_tags(value: object) -> dict[str, object]:
    """Parse the hstore or JSON object `value`. Return no tags for any other value."""
    if not isinstance(value, str):
        return {}
    try:
        return dict(json.loads(value) if value.startswith("{") else _HSTORE_PATTERN.findall(value))
    except ValueError:
        return {}


def _normalise_attributes(attributes: Mapping[str, object]) -> dict[str, str]:
    """Return the text of each of `attributes` and of its nested tags and names, by normalised key."""
    tags = {key: value for name in TAG_FIELDS for key, value in parse_tags(attributes.get(name)).items()}
    tags["namesprimary"] = parse_tags(attributes.get("names")).get("primary")
    texts = {
        normalise_field_name(key.removeprefix("user_")): _SPACE_PATTERN.sub(" ", format_attribute(value)).strip()
        for key, value in (tags | dict(attributes)).items()
    }
    if texts.get("stname"):
        texts["stname"] = " ".join(filter(None, map(texts.get, _NG911_STREET_KEYS)))
    return texts


def _find_text(texts: Mapping[str, str], key_pattern: re.Pattern[str]) -> str:
    return next((text for key, text in texts.items() if text and key_pattern.fullmatch(key)), "")


def _find_address(texts: Mapping[str, str]) -> str:
    number, street = _find_text(texts, _HOUSE_NUMBER_KEY_PATTERN), _find_text(texts, _STREET_KEY_PATTERN)
    # Without a street, a plain `number` may be that of a row or a route.
    is_house_number = number and (street or number not in map(texts.get, ("number", "num", "no")))
    return _find_text(texts, _ADDRESS_KEY_PATTERN) or (f"{number} {street}".strip() if is_house_number else "")


def format_address(attributes: Mapping[str, object]) -> str:
    """Return the address in a feature's `attributes`, or "" if it has neither an address nor a house number."""
    return _find_address(_normalise_attributes(attributes))


def is_naming_field(field_name: str) -> bool:
    """Return True if `format_feature_name` can use the attribute `field_name`."""
    key = normalise_field_name(field_name)
    patterns = _SITE_NAME_KEY_PATTERN, _NAME_KEY_PATTERN, _ADDRESS_KEY_PATTERN, _HOUSE_NUMBER_KEY_PATTERN
    return key in ("names", *_NG911_STREET_KEYS) or any(
        pattern.fullmatch(key) for pattern in (*patterns, _STREET_KEY_PATTERN)
    )


def format_feature_name(attributes: Mapping[str, object], *, is_public: bool = False) -> str:
    """Return a display name from a feature's `attributes`: its name and address, or else its street or `ref`.

    A plain `name` next to an address or personal details may be a resident's. It is used only in open map data, or
    for a feature that `is_public`, such as a shelter.
    """
    texts = _normalise_attributes(attributes)
    address = _find_address(texts)
    may_be_personal = not (is_public or _OPEN_DATA_KEYS & texts.keys()) and any(
        _PERSONAL_KEY_PATTERN.search(key) or _ADDRESS_KEY_PATTERN.fullmatch(key) or address for key in texts
    )
    name = _find_text(texts, _SITE_NAME_KEY_PATTERN) or (
        "" if may_be_personal else _find_text(texts, _NAME_KEY_PATTERN)
    )
    parts = address if name in address else ", ".join(filter(None, (name, address)))
    return (
        parts
        or _find_text(texts, _STREET_KEY_PATTERN)
        or texts.get("ref")
        or _find_text(texts, _HOUSE_NUMBER_KEY_PATTERN)
    )


def format_attribute(value: object) -> str:
    """Format the attribute `value` as a string, which is empty for None and NaN."""
    if isinstance(value, float):
        return "" if value != value else f"{value:.12g}"
    return "" if value is None or value is np.ma.masked else str(value).strip()

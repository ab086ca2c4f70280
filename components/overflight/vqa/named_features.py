"""Recognition of the building or street that a question names."""

import re
import unicodedata
from dataclasses import dataclass

import numpy as np
import shapely

from overflight.core.scheme import Scheme
from overflight.data.feature_names import format_feature_name
from overflight.data.name_index import NameIndex, list_name_keys, split_words
from overflight.data.situation_reader import GEOMETRY, SituationReader
from overflight.vqa.parsing import is_in_vocabulary, normalise_text
from overflight.vqa.selection import Selection

_MAX_NAME_WORDS = 12
_MAX_STREET_DISTANCE_M, _DEGREE_M = 60, 111_320


@dataclass(frozen=True)
class NameMatch:
    """A name in a question, and the features that have it."""

    before: str
    """The normalised text of the question before the name."""
    after: str
    is_street: bool
    buildings: Selection
    """The named buildings, or those on the named street."""
    roads: Selection


def find_named_features(question: str, reader: SituationReader, scheme: Scheme) -> NameMatch | None:
    """Return the longest name of a building or street of the situation that `question` contains, or None."""
    buildings, roads = (Selection(reader, layer) for layer in ("buildings", "roads"))
    building_names, road_names = NameIndex(reader, buildings.layer), NameIndex(reader, roads.layer)
    question = unicodedata.normalize("NFC", question)
    tokens = list(re.finditer(r"[^\s,.;:?!()\"/-]+", question))
    for word_count in range(min(len(tokens), _MAX_NAME_WORDS), 0, -1):
        for first, last in zip(tokens, tokens[word_count - 1 :], strict=False):
            name = question[first.start() : last.end()]
            words = split_words(name)
            if not words or "".join(words).isdigit() or _is_ordinary_phrase(name, first.start(), scheme):
                continue
            if _continues_name(question, first.start(), last.end()):
                continue
            building_ids, street_building_ids = building_names.find_rows(words)
            road_ids = road_names.find_rows(words)[0]
            if building_ids or street_building_ids or road_ids:
                is_street = bool(street_building_ids or road_ids)
                named_roads = roads.filter_row_ids(road_ids)
                if is_street:
                    building_ids += street_building_ids + _find_unnamed_neighbours(buildings, named_roads)
                before, after = normalise_text(question[: first.start()]), normalise_text(question[last.end() :])
                return NameMatch(before, after, is_street, buildings.filter_row_ids(building_ids), named_roads)
    return None


def _continues_name(question: str, start: int, end: int) -> bool:
    """Return True if a capitalised word adjoins `question[start:end]`, as "New" does in "Is New Mill Lane dry?"."""
    words = question[:start].split()[1:][-1:] + question[end:].split(" ")[1:2] * (question[end : end + 1] == " ")
    has_lower_case_word = any(word.islower() for word in question.split())
    return has_lower_case_word and any(word.istitle() and len(word) > 1 for word in words)


def _is_ordinary_phrase(name: str, offset: int, scheme: Scheme) -> bool:
    """Return True if `name`, at `offset` in a question, is vocabulary, even if a road is called "Water"."""
    text = normalise_text(name)
    is_capitalised = offset > 0 and name.istitle() and len(name) > 1
    return (" " not in text or text.startswith("the ")) and not is_capitalised and is_in_vocabulary(text, scheme)


def _find_unnamed_neighbours(buildings: Selection, street: Selection) -> list[int]:
    """Return the row IDs of the `buildings` without a street address whose nearest road belongs to `street`."""
    reader = street.reader
    street_ids = [row[0] for row in street.select_values("rowid")]
    if not street_ids:
        return []
    lines = [row[GEOMETRY] for row in reader.read_rows(street.layer, [GEOMETRY], {"rowid": street_ids})]
    scale = _DEGREE_M * np.array([np.cos(np.radians(lines[0].bounds[1])), 1])
    margins = np.outer([-2, 2], _MAX_STREET_DISTANCE_M / scale).ravel()
    bounds = (shapely.total_bounds(lines) + margins).tolist()
    road_rows = reader.read_rows(street.layer, ["rowid", GEOMETRY], bounds=bounds)
    building_rows = [
        row
        for row in reader.read_rows(buildings.layer, ["rowid", GEOMETRY, *buildings.attribute_columns], bounds=bounds)
        if not list_name_keys(format_feature_name(row))[1]
    ]
    road_shapes, building_shapes = (
        shapely.transform(np.array([row[GEOMETRY] for row in rows], object), lambda points: points * scale)
        for rows in (road_rows, building_rows)
    )
    pairs = shapely.STRtree(road_shapes).query_nearest(building_shapes, _MAX_STREET_DISTANCE_M).T
    return [building_rows[building]["rowid"] for building, road in pairs if road_rows[road]["rowid"] in street_ids]

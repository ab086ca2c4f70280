"""Search for features by name or address in a layer of a stored situation."""

import difflib
import re
import unicodedata
from functools import cached_property

from overflight.data.feature_names import TAG_FIELDS, format_feature_name, is_naming_field
from overflight.data.situation_reader import GEOMETRY, SituationReader, quote_identifier

_ABBREVIATIONS = {
    **{"st": "street", "saint": "street", "rd": "road", "ln": "lane", "ave": "avenue", "dr": "drive"},
    **{"blvd": "boulevard", "ct": "court", "hwy": "highway", "pl": "place", "str": "strasse"},
}
_WORD_PATTERN = re.compile(r"[^\W_]+")
_DIACRITIC_PATTERN = re.compile("[\u0300-\u036f]")
_HOUSE_NUMBER = r"\d+[a-z]?(?: \d+[a-z]?)*(?: [a-z])?"
_ADDRESS_PATTERNS = (
    re.compile(r"(?P<number>\d+[a-z]?(?: \d+[a-z]?)*) (?P<street>.+)"),
    re.compile(rf"(?P<street>.+?) (?P<number>{_HOUSE_NUMBER})"),
)
_MAX_COMPARED_ROWS = 2000
_ID_PATTERN = re.compile(r"[br][a-z2-7]{7}")


def _fold_text(text: str) -> str:
    """Return `text` in lower case, without diacritics or apostrophes."""
    text = _DIACRITIC_PATTERN.sub("", unicodedata.normalize("NFKD", text)).casefold()
    return text.replace("'", "").replace("\N{RIGHT SINGLE QUOTATION MARK}", "")


def split_words(text: str) -> list[str]:
    """Return the folded words of `text`, with abbreviated street types written out."""
    words = _WORD_PATTERN.findall(_fold_text(text))
    return [f"{word}asse" if word.endswith("str") else _ABBREVIATIONS.get(word, word) for word in words]


def list_name_keys(name: str) -> tuple[set[str], set[str]]:
    """Return the texts that refer to a feature called `name`, and those that refer to its street or district."""
    parts = [part for text in re.split("[,;]", name) if (part := " ".join(split_words(text)))]
    keys = {" ".join(parts[start:end]) for start in range(len(parts)) for end in range(start + 1, start + 5)}
    street_keys = set()
    for key in [*keys]:
        for match in filter(None, (pattern.fullmatch(key) for pattern in _ADDRESS_PATTERNS)):
            keys |= {f"{match['number']} {match['street']}", f"{match['street']} {match['number']}"}
            street_keys.add(match["street"])
    return keys - street_keys, street_keys


class NameIndex:
    """The names of one layer. Only rows that contain all words of a candidate name are parsed."""

    def __init__(self, reader: SituationReader, layer: str) -> None:
        self.reader, self.layer = reader, layer
        self._attribute_columns = [name for name in reader.get_columns(layer) if name != GEOMETRY]
        other_names = *TAG_FIELDS, "ref", "other_addresses"
        self._columns = [
            name
            for name in self._attribute_columns
            if name in other_names or is_naming_field(name.removeprefix("user_"))
        ]

    @cached_property
    def _rows(self) -> list[tuple[int, str]]:
        expression = " || ' ' || ".join(f"ifnull({quote_identifier(name)}, '')" for name in self._columns)
        sql = f"SELECT rowid, CAST({expression} AS TEXT) FROM {quote_identifier(self.layer)}"
        return self.reader.execute_query(sql) if self._columns else []

    @cached_property
    def _text(self) -> str:
        return _fold_text("\0".join(text for _, text in self._rows))

    @cached_property
    def _lines(self) -> list[str]:
        return self._text.split("\0")

    def find_similar_names(self, words: list[str]) -> list[str]:
        """Return up to three names that resemble `words`, from among the rows that contain one of them."""
        word = min((word for word in words if word in self._text), key=self._text.count, default="")
        row_ids = [row[0] for row, line in zip(self._rows, self._lines, strict=False) if word in line]
        rows = self.reader.read_rows(self.layer, self._attribute_columns, {"rowid": row_ids[:_MAX_COMPARED_ROWS]})
        names = {" ".join(split_words(name)): name for name in map(format_feature_name, rows)}
        return [names[key] for key in difflib.get_close_matches(" ".join(words), names)]

    def find_rows(self, words: list[str]) -> tuple[list[int], list[int]]:
        """Return the row IDs of the features that are called `words`, and of those on a street of that name."""
        key = " ".join(words)
        if _ID_PATTERN.fullmatch(key) and "id" in self._attribute_columns:
            rows = self.reader.read_rows(self.layer, ["rowid"], {"id": [key.upper()]})
            if rows:
                return [row["rowid"] for row in rows], []
        # A street type may be abbreviated in the layer.
        stems = [word.removesuffix("asse") for word in words if word not in _ABBREVIATIONS.values()]
        if not stems or not all(stem in self._text for stem in stems):
            return [], []
        indices: range | list[int] = range(len(self._rows))
        for stem in sorted(stems, key=self._text.count):
            indices = [index for index in indices if stem in self._lines[index]]
            if stem.isdigit():
                pattern = re.compile(rf"(?<!\d){stem}(?!\d)")
                indices = [index for index in indices if pattern.search(self._lines[index])]
        row_ids = [self._rows[index][0] for index in indices]
        matches: tuple[list[int], list[int]] = [], []
        columns = ["rowid", *self._attribute_columns]
        for row in self.reader.read_rows(self.layer, columns, {"rowid": row_ids}):
            name = f"{format_feature_name(row)}; {row.get('other_addresses') or ''}"
            for keys, matching_ids in zip(list_name_keys(name), matches, strict=True):
                matching_ids += [row["rowid"]] * (key in keys)
        return matches

"""The CSV file that assigns a split, a group or a label to images or directories."""

import csv
from dataclasses import dataclass
from pathlib import Path
from typing import Final, Literal

from overflight.core.errors import InputError
from overflight.core.settings import normalise_text
from overflight.data.paths import NameIndex, tokenise_filename
from overflight.data.tables import decode_text
from overflight.datasets.dataset import Split
from overflight.importers.formats.base import SPLIT_WORDS, Entry, Source

_COLUMN_ALIASES = {
    **dict.fromkeys(("id", "image", "imageid", "file", "filename", "folder", "name", "path"), "id"),
    **dict.fromkeys(("split", "set", "subset", "partition"), "split"),
    "group": "group",
    "label": "label",
    "condition": "label",
}
EXCLUDE: Final = "exclude"
_SPLIT_ALIASES: dict[str, Split | Literal["exclude"]] = {**SPLIT_WORDS, "exclude": EXCLUDE, "excluded": EXCLUDE}
_Target = tuple[int, int]
"""An entry's index, and the depth of the directory by which a row names it. Deeper rows override others."""
_IMAGE_DEPTH = 10_000
"""The depth of a row that names the image itself."""


@dataclass(frozen=True)
class _Row:
    line: int
    name: str
    split: Split | Literal["exclude"] | None
    group: str | None
    label: str | None


def apply_split_table(path: Path, source: Source) -> None:
    """Apply the splits, groups, labels and exclusions of the table at `path` to `source`, in place.

    A row for an image overrides one for its directory. Unmatched rows, columns and images are added to `source.notes`.
    """
    entries = source.entries
    rows = _read_rows(path, source.notes)
    path_index, suffix_index = _index_entries(entries)
    matches: dict[_Target, _Row] = {}
    unmatched_rows = []
    for row in rows:
        targets = path_index.find_matches(row.name) or suffix_index.find_matches(row.name)
        images = [entries[entry_index] for entry_index, depth in targets if depth == _IMAGE_DEPTH]
        if len(images) > 1:
            raise InputError(
                f"{path}, line {row.line}: '{row.name}' could be {images[0].image} or {images[1].image}. "
                f"Include its directory, as in '{images[1].id}'."
            )
        for target in targets:
            first_row = matches.setdefault(target, row)
            if (first_row.split, first_row.group, first_row.label) != (row.split, row.group, row.label):
                raise InputError(
                    f"{path}: lines {first_row.line} and {row.line} disagree about '{row.name}'. Keep one."
                )
        if not targets:
            unmatched_rows.append(row)
    excluded_unpaired_rows = _drop_unpaired_errors(source, [row for row in unmatched_rows if row.split == EXCLUDE])
    unmatched_rows = [row for row in unmatched_rows if row not in excluded_unpaired_rows]
    if not matches and not excluded_unpaired_rows:
        raise InputError(f"{path}: no row matches an image or directory of the source. Use ids like '{entries[0].id}'.")

    excluded_indices = set()
    for (entry_index, _), row in sorted(matches.items(), key=lambda match: match[0]):
        entry = entries[entry_index]
        if row.split == EXCLUDE:
            excluded_indices.add(entry_index)
        elif row.split:
            excluded_indices.discard(entry_index)
            entry.split = row.split
        entry.group = row.group or entry.group
        entry.label = row.label or entry.label
    source.entries = [entry for entry_index, entry in enumerate(entries) if entry_index not in excluded_indices]
    if excluded_count := len(excluded_indices) + len(excluded_unpaired_rows):
        source.notes.append(f"{path} excludes {excluded_count} images.")
    if unmatched_rows:
        source.notes.append(
            f"{path}: {len(unmatched_rows)} rows match nothing, such as "
            f"'{unmatched_rows[0].name}' (line {unmatched_rows[0].line})."
        )
    matched_indices = {entry_index for entry_index, _ in matches}
    if any(row.split != EXCLUDE for row in rows) and len(matched_indices) < len(entries):
        first_id = next(entry.id for entry_index, entry in enumerate(entries) if entry_index not in matched_indices)
        source.notes.append(f"{path}: {len(entries) - len(matched_indices)} images have no row, such as '{first_id}'.")


def _drop_unpaired_errors(source: Source, rows: list[_Row]) -> set[_Row]:
    """Remove from `source` the errors of the unpaired files that `rows` name. Return the rows that name one."""
    path_index, suffix_index = _index_entries(source.unpaired)
    targets_by_row = {row: path_index.find_matches(row.name) or suffix_index.find_matches(row.name) for row in rows}
    files = {
        str(source.unpaired[entry_index].image) for targets in targets_by_row.values() for entry_index, _ in targets
    }
    source.errors = [error for error in source.errors if error.partition(": ")[0] not in files]
    return {row for row, targets in targets_by_row.items() if targets}


def _list_directory_names(directory: Path) -> list[tuple[str, int]]:
    """Return every contiguous subpath of `directory`, with the depth of its last component."""
    parts = directory.parts
    return [("/".join(parts[start:end]), end) for end in range(1, len(parts) + 1) for start in range(end)]


def _index_entries(entries: list[Entry]) -> tuple[NameIndex[_Target], NameIndex[_Target]]:
    """Return an index of `entries` by id, full path and directory, and an index by path suffix."""
    path_index: list[tuple[str, _Target]] = []
    suffix_index: list[tuple[str, _Target]] = []
    for entry_index, entry in enumerate(entries):
        path_index += [(name, (entry_index, _IMAGE_DEPTH)) for name in (entry.id, entry.image.as_posix())]
        path_index += [(name, (entry_index, depth)) for name, depth in _list_directory_names(entry.image.parent)]
        parts = entry.image.parts
        suffix_index += [("/".join(parts[start:]), (entry_index, _IMAGE_DEPTH)) for start in range(1, len(parts))]
    return NameIndex(path_index), NameIndex(suffix_index)


def _read_rows(path: Path, notes: list[str]) -> list[_Row]:
    lines = decode_text(path.read_bytes()).splitlines()
    header_index, delimiter, columns = _find_header(path, lines)
    headings = next(csv.reader([lines[header_index]], delimiter=delimiter))
    if unused_headings := [
        name.strip() for position, name in enumerate(headings) if name.strip() and position not in columns.values()
    ]:
        notes.append(
            f"{path}: these columns are not used: {', '.join(unused_headings)}. Known are id, split, group and label."
        )
    rows = []
    reader = csv.reader(lines[header_index + 1 :], delimiter=delimiter, skipinitialspace=True)
    for cells in reader:
        line = header_index + 1 + reader.line_num
        values = {name: cells[index].strip() for name, index in columns.items() if index < len(cells)}
        if not values.get("id") or _find_columns(cells) == columns:
            continue
        split = values.get("split", "")
        if split and split.casefold() not in _SPLIT_ALIASES:
            raise InputError(f"{path}, line {line}: '{split}' is not a split. Write train, val, test or exclude.")
        group, label = (normalise_text(values.get(name, "")).casefold() for name in ("group", "label"))
        rows.append(_Row(line, values["id"], _SPLIT_ALIASES.get(split.casefold()), group or None, label or None))
    return rows


def _find_columns(cells: list[str]) -> dict[str, int]:
    """Return the index in `cells` of each recognised column. The heading `split` takes precedence over its aliases."""
    columns: dict[str, int] = {}
    for index, cell in enumerate(cells):
        word = "".join(tokenise_filename(cell))
        if (heading := _COLUMN_ALIASES.get(word)) and (heading not in columns or word == heading == "split"):
            columns[heading] = index
    return columns


def _find_header(path: Path, lines: list[str]) -> tuple[int, str, dict[str, int]]:
    for line_index, line in enumerate(lines[:20]):
        for delimiter in ",;\t|":
            columns = _find_columns(next(csv.reader([line[:10_000]], delimiter=delimiter), []))
            if "id" in columns and {"split", "group"} & columns.keys():
                return line_index, delimiter, columns
    raise InputError(f"{path} has no header row. It needs the column id, and split, group or both: 'id,split,group'.")

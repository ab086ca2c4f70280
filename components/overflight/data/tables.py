"""Reading and writing CSV tables in the forms that spreadsheets use."""

import csv
import io
import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from overflight.core.arrays import Array
from overflight.core.errors import InputError
from overflight.core.files import write_file_atomically

_DELIMITERS = ",;\t|"
_MAX_HEADER_LINE = 30
_MAX_CELL_LENGTH = 2**31 - 1
"""A WKT cell easily exceeds the default limit of the `csv` module."""
_NEGATIVE_NUMBER_PATTERN = re.compile(r"-\d+(\.\d+)?")


def decode_text(content: bytes) -> str:
    """Decode `content` according to its byte order mark, or else as UTF-8 or Windows-1252."""
    from bs4.dammit import UnicodeDammit  # Its import is slow, and most commands read no table.

    return UnicodeDammit(content, user_encodings=["utf-8", "windows-1252"]).unicode_markup or ""


def normalise_field_name(name: str) -> str:
    """Return `name` in lower case, with only its letters and digits."""
    return re.sub(r"[\W_]", "", name.lower())


@dataclass(frozen=True)
class CsvTable:
    """The rows below a table's header. A cell is stripped text, or None if it is empty."""

    columns: dict[str, Array]
    line_numbers: list[int]

    @classmethod
    def from_rows(cls, header: Sequence[str], rows: Iterable[tuple[int, Sequence[str]]]) -> "CsvTable":
        """Build a table from `rows` of (line number, cells). Empty rows and repetitions of `header` are skipped."""
        header = [heading.strip() for heading in header]
        line_numbers, cell_rows = [], []
        for line_number, raw_cells in rows:
            cells = [cell.strip() for cell in raw_cells]
            if any(cells[len(header) :]):
                raise InputError(
                    f"line {line_number} has {len(cells)} cells, but the header has {len(header)}. "
                    "Put quotes around each value that contains the delimiter."
                )
            if any(cells) and cells != header:
                line_numbers.append(line_number)
                cell_rows.append(cells)
        columns: dict[str, Array] = {}
        for index, heading in enumerate(header):
            values = [(cells[index] or None) if index < len(cells) else None for cells in cell_rows]
            if heading or any(values):
                name = heading if heading and heading not in columns else f"{heading or 'column'}_{index + 1}"
                columns[name] = np.array(values, object)
        return cls(columns, line_numbers)


def count_headings(cells: Iterable[str], header_names: Collection[str]) -> int:
    """Count the `cells` whose normalised text matches one of the regular expressions `header_names`."""
    return sum(bool(re.fullmatch("|".join(header_names), normalise_field_name(cell))) for cell in cells)


def read_csv(path: Path, header_names: Collection[str], max_rows: int | None = None) -> CsvTable:
    """Read the delimited text file at `path`, skipping any title lines above its header.

    Args:
        path: A file that is delimited by commas, semicolons, tabs or pipes.
        header_names: Regular expressions for normalised headings. The header is the first line with the most matches.
        max_rows: The number of non-blank lines to read below the header, or None for all.

    Raises:
        InputError: A row is malformed. The message omits `path`.
    """
    stream = io.StringIO(decode_text(path.read_bytes()), newline="")
    csv.field_size_limit(_MAX_CELL_LENGTH)
    candidates = []
    for line_index, line in enumerate(islice(stream, _MAX_HEADER_LINE)):
        for delimiter in _DELIMITERS:
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            candidates.append((-count_headings(cells, header_names), line_index, -len(cells), delimiter))
    _, header_index, _, delimiter = min(candidates, default=(0, 0, 0, ","))
    stream.seek(0)
    reader = csv.reader(islice(stream, header_index, None), delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        header = next(reader, [])
        rows = islice(((header_index + reader.line_num, cells) for cells in reader if any(cells)), max_rows)
        return CsvTable.from_rows(header, rows if count_headings(header, header_names) else [])
    except csv.Error as error:
        raise InputError(
            f"line {header_index + reader.line_num} is not valid CSV ({error}). Check the quotes up to that line."
        ) from error


def write_csv(path: Path, columns: Sequence[str], rows: Iterable[dict[str, Any]]) -> None:
    """Write `columns` of `rows` to `path` atomically, as UTF-8. Text that would run as a formula is escaped."""
    stream = io.StringIO()
    writer = csv.writer(stream)
    writer.writerow(map(_format_cell, columns))
    writer.writerows([_format_cell(row.get(name)) for name in columns] for row in rows)
    text = stream.getvalue()
    with write_file_atomically(path) as temporary_path:
        # Without a byte order mark, Excel decodes the file in the system's code page.
        temporary_path.write_bytes(text.encode("utf-8" if text.isascii() else "utf-8-sig"))


def _format_cell(value: Any) -> Any:
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float):
        return None if np.isnan(value) else np.format_float_positional(value, trim="0")
    is_formula = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{value}" if is_formula and not _NEGATIVE_NUMBER_PATTERN.fullmatch(value) else value

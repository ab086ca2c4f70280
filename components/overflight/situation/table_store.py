"""Storage of named tables in one NumPy archive, without pickles."""

import json
from collections import defaultdict
from pathlib import Path
from zipfile import BadZipFile

import numpy as np
import shapely

from overflight.core.arrays import Array
from overflight.core.files import write_file_atomically
from overflight.situation.tables import Table

_KEY = "key"


def create_shapeless_table(**columns: Array) -> Table:
    """Return a table of `columns` whose shapes are missing. Many points are much faster as a column of coordinates."""
    return Table(np.full(len(next(iter(columns.values()))), None), columns)


def save_tables(path: Path, tables: dict[str, Table], key: str) -> None:
    """Write `tables` to `path` atomically. `load_tables` needs the same `key`. Object columns must be valid JSON."""
    arrays = {_KEY: np.array(key)}
    for name, table in tables.items():
        if shapely.is_missing(table.shapes).all():
            arrays[f"{name}/row count/"] = np.array(len(table))
        else:
            arrays[f"{name}/wkb/"] = _encode_json(shapely.to_wkb(table.shapes, hex=True))
        for column, values in table.columns.items():
            is_object = values.dtype == object
            arrays[f"{name}/{'json' if is_object else 'array'}/{column}"] = (
                _encode_json(values) if is_object else values
            )
    with write_file_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        np.savez(file, **arrays)  # type: ignore[arg-type]


def load_tables(path: Path, key: str) -> dict[str, Table] | None:
    """Return the tables that `save_tables` wrote to `path` with `key`, or None if `path` does not hold them."""
    shapes: dict[str, Array] = {}
    columns: dict[str, dict[str, Array]] = defaultdict(dict)
    try:
        with np.load(path) as archive:
            if archive[_KEY] != key:
                return None
            for entry in archive.files[1:]:
                name, encoding, column = entry.split("/", 2)
                values = archive[entry]
                if encoding in ("json", "wkb"):
                    values = np.fromiter(json.loads(values.tobytes()), object)
                if column:
                    columns[name][column] = values
                else:
                    shapes[name] = shapely.from_wkb(values) if encoding == "wkb" else np.full(values, None)
    except (FileNotFoundError, EOFError, ValueError, BadZipFile):
        return None
    return {name: Table(table_shapes, columns[name]) for name, table_shapes in shapes.items()}


def _encode_json(values: Array) -> Array:
    return np.frombuffer(json.dumps(values.tolist()).encode(), np.uint8)

"""Selective reading of the situation in a result directory. It uses SQLite directly, since GDAL is slow to import."""

import json
import sqlite3
from collections.abc import Collection, Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from overflight.core.errors import InputError
from overflight.core.files import read_json
from overflight.data.situation_files import SITUATION_FORMAT, SITUATION_GPKG, SITUATION_JSON

GEOMETRY = "geom"
_ENVELOPE_SIZES = (0, 32, 48, 48, 64)
"""The bytes between the 8-byte header and the WKB of a GeoPackage geometry, by its envelope indicator."""


def quote_identifier(name: str) -> str:
    """Quote the table or column `name` for SQL."""
    return '"' + name.replace('"', '""') + '"'


class SituationReader:
    """Read-only access to `situation.json` and `situation.gpkg` in `result_directory`."""

    def __init__(self, result_directory: Path) -> None:
        self.result_directory = result_directory
        self._totals_path, self._layers_path = result_directory / SITUATION_JSON, result_directory / SITUATION_GPKG

    @property
    def exists(self) -> bool:
        return self._totals_path.is_file()

    @property
    def has_layers(self) -> bool:
        return self._layers_path.is_file()

    def read_totals(self) -> dict[str, Any]:
        """Return the content of `situation.json`."""
        try:
            totals: dict[str, Any] = read_json(self._totals_path)
            is_supported = totals["format"] <= SITUATION_FORMAT
        except (KeyError, TypeError, ValueError) as error:
            raise InputError(f"{self._totals_path} is damaged. Delete it, and run `overflight map` again.") from error
        if not is_supported:
            raise InputError(
                f"{self._totals_path} has format {totals['format']}, newer than {SITUATION_FORMAT}. Upgrade Overflight."
            )
        return totals

    def execute_query(self, sql: str, parameters: Sequence[Any] = ()) -> list[Any]:
        """Run `sql` on the GeoPackage, and return its rows."""
        try:
            with closing(sqlite3.connect(f"{self._layers_path.resolve().as_uri()}?mode=ro", uri=True)) as connection:
                return connection.execute(sql, parameters).fetchall()
        except sqlite3.Error as error:
            raise InputError(
                f"{self._layers_path} is missing or damaged ({error}). Delete it, and run `overflight map` again."
            ) from error

    def get_columns(self, layer: str) -> dict[str, str]:
        """Return the SQL type of each column of `layer`, by name. A missing layer has no columns."""
        return dict(self.execute_query("SELECT name, type FROM pragma_table_info(?)", [layer]))

    def read_rows(
        self,
        layer: str,
        columns: Sequence[str],
        filters: Mapping[str, Collection[Any]] | None = None,
        *,
        bounds: Sequence[float] | None = None,
    ) -> list[dict[str, Any]]:
        """Return `columns` of the rows of `layer`, in file order. A missing layer has no rows.

        Args:
            layer: The name of the layer.
            columns: The column names. A missing column is None, and `GEOMETRY` is a Shapely geometry in WGS84.
            filters: The accepted values of each column to select by. A missing column selects no rows.
            bounds: West, south, east and north of a box that the bounding box of each row must intersect.
        """
        if not (existing_columns := self.get_columns(layer)):
            return []
        existing_columns["rowid"] = "INTEGER"
        if not existing_columns.keys() >= (filters or {}).keys():
            return []
        expressions = ", ".join(quote_identifier(name) if name in existing_columns else "NULL" for name in columns)
        conditions = [f"{quote_identifier(name)} IN (SELECT value FROM json_each(?))" for name in filters or {}]
        parameters: list[Any] = [json.dumps(list(values)) for values in (filters or {}).values()]
        if bounds:
            conditions.append(
                f"rowid IN (SELECT id FROM {quote_identifier(f'rtree_{layer}_{GEOMETRY}')} "
                "WHERE maxx >= ? AND maxy >= ? AND minx <= ? AND miny <= ?)"
            )
            parameters += bounds
        sql = (
            f"SELECT {expressions} FROM {quote_identifier(layer)} WHERE {' AND '.join(conditions) or 1} ORDER BY rowid"
        )
        rows = [dict(zip(columns, values, strict=True)) for values in self.execute_query(sql, parameters)]
        if GEOMETRY in columns and rows:
            import shapely  # Most questions need no geometry.

            blobs = [row[GEOMETRY] for row in rows]
            shapes = shapely.from_wkb([blob and blob[8 + _ENVELOPE_SIZES[blob[3] >> 1 & 7] :] for blob in blobs])
            for row, shape in zip(rows, shapes, strict=True):
                row[GEOMETRY] = shape
        return rows

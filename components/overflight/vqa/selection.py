"""Row selections on the layers of a situation, evaluated by SQLite so that a large layer is not loaded."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import shapely

from overflight.data.feature_names import format_feature_name
from overflight.data.situation_reader import GEOMETRY, SituationReader, quote_identifier
from overflight.ops.lines import get_representative_points


@dataclass(frozen=True)
class Selection:
    """The rows of `layer` that satisfy the SQL `condition`. No text of the user's is ever part of a condition."""

    reader: SituationReader
    layer: str
    condition: str = "1"

    @cached_property
    def columns(self) -> list[str]:
        """The column names, which are none if the layer is missing."""
        return list(self.reader.get_columns(self.layer))

    @cached_property
    def attribute_columns(self) -> list[str]:
        """The columns that `format_feature_name` needs, which are all but the geometry."""
        return [name for name in self.columns if name != GEOMETRY]

    def filter_rows(self, condition: str) -> Self:
        """Return the selected rows that also satisfy `condition`."""
        return replace(self, condition=f"({self.condition}) AND ({condition})")

    def filter_row_ids(self, row_ids: Collection[int]) -> Self:
        """Return the selected rows among `row_ids`."""
        return self.filter_rows(f"rowid IN ({','.join(map(str, row_ids))})")

    def select_values(self, expressions: str, suffix: str = "") -> list[Any]:
        """Return the SQL `expressions` of the selected rows. `suffix` is a clause such as ORDER BY."""
        sql = f"SELECT {expressions} FROM {quote_identifier(self.layer)} WHERE {self.condition} {suffix}"
        return self.reader.execute_query(sql) if self.columns else []

    def sum_values(self, expression: str) -> float:
        """Return the sum of the SQL `expression`, in which null counts as zero."""
        return float(sum(row[0] for row in self.select_values(f"total({expression})")))

    def count_rows(self, condition: str = "1") -> int:
        """Return the number of selected rows that satisfy `condition`."""
        return round(self.sum_values(condition))

    def list_features(self, order: str = "rowid", limit: int = -1) -> list[dict[str, Any]]:
        """Return `name`, `id`, `latitude` and `longitude` of the first `limit` rows by `order`.

        The name of a building without one is its ID, and that of a road is its position.
        """
        row_ids = [row[0] for row in self.select_values("rowid", f"ORDER BY {order} LIMIT {limit}")]
        rows = self.reader.read_rows(self.layer, ["rowid", *self.columns], {"rowid": row_ids})
        rows_by_id = {row.pop("rowid"): row for row in rows if row[GEOMETRY]}
        rows = [rows_by_id[row_id] for row_id in row_ids if row_id in rows_by_id]
        points = get_representative_points(np.array([row.pop(GEOMETRY) for row in rows], object))
        return [
            {
                "name": format_feature_name(row)
                or (self.layer != "roads" and row.get("id"))
                or f"at {latitude}, {longitude}",
                "id": row.get("id"),
                "latitude": latitude,
                "longitude": longitude,
            }
            for row, (longitude, latitude) in zip(rows, shapely.get_coordinates(points).round(5).tolist(), strict=True)
        ]

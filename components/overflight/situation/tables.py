"""The layers of a situation, as columns of equal length."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from overflight.core.arrays import Array

NO_SOURCE = -1
"""The `source` value of a predicted feature. Other features hold their row index in the user's layer."""


@dataclass(frozen=True)
class Table:
    """Shapes in WGS84, with their attributes."""

    shapes: Array
    columns: dict[str, Array]

    @classmethod
    def from_columns(cls, shapes: Any, **columns: Any) -> Self:
        """Create a table of `shapes`. Scalar values in `columns` are broadcast to all rows."""
        shapes = np.array(shapes, object)
        return cls(shapes, {name: np.broadcast_to(values, len(shapes)).copy() for name, values in columns.items()})

    @classmethod
    def from_tables(cls, tables: Sequence[Self]) -> Self:
        """Concatenate `tables`, which must have the same columns."""
        columns = {name: np.concatenate([table[name] for table in tables]) for name in tables[0].columns}
        return cls(np.concatenate([table.shapes for table in tables]), columns)

    def __len__(self) -> int:
        return len(self.shapes)

    def __getitem__(self, name: str) -> Array:
        return self.columns[name]

    def select_rows(self, selection: Array) -> Self:
        """Return the rows of `selection`, which is a bool mask or an array of indices."""
        return type(self)(self.shapes[selection], {name: column[selection] for name, column in self.columns.items()})

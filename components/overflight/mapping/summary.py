"""The columns of `summary.csv`, with one row per input. Photos overlap, so totals come from the situation."""

from collections.abc import Sequence
from datetime import datetime
from enum import StrEnum
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, ConfigDict

from overflight.bundle.manifest import BundleManifest
from overflight.core.uncertainty import UncertaintyReason
from overflight.data.tables import write_csv
from overflight.mapping.analysis_columns import get_analysis_column_names

Row = dict[str, Any]


class Status(StrEnum):
    """The values of the `status` column. A skipped input, such as a thermal frame, is not an error."""

    OK = "ok"
    FAILED = "failed"
    SKIPPED = "skipped"


_CODES_BY_FORMAT_2_MESSAGE = {
    "it is unlike the imagery that the model learned from": "OUT_OF_DISTRIBUTION",
    "the model's confidence is low": "LOW_CONFIDENCE",
    "a roof or a piece of road looks flooded": "LOOKS_FLOODED",
    "it shows water, which may be permanent or a flood": "OPEN_WATER",
    "it is grey, and the model takes colour": "GREYSCALE",
    "its scale is unknown: give --resolution": "UNKNOWN_SCALE",
    "it is a panorama or a strip, so its scale is unknown: give --resolution": "PANORAMA",
    "its resolution is far from the model's": "SCALE_MISMATCH",
}


class ImageResult(BaseModel):
    """The outcome for one input. Control flow reads its fields, and `to_row` gives its row of `summary.csv`."""

    model_config = ConfigDict(frozen=True)

    image: str
    """The name of the input in the summary."""
    status: Status = Status.OK
    reason: str = ""
    """Why the input failed or was skipped."""
    position: tuple[float, float] | None = None
    """Latitude and longitude in degrees."""
    flown_at: datetime | None = None
    """The capture time, from `--flown-at` or else from the tags."""
    uncertainty_codes: tuple[str, ...] = ()
    """The `UncertaintyReason` names of the messages in the column `unsure_reason`."""
    exclusion_reason: str | None = None
    """Why the situation omits the input: "" if it includes it, and None if there is no situation."""
    columns: Row = {}
    """The measurements, which depend on the model's class scheme."""

    @classmethod
    def from_row(cls, row: Row) -> Self:
        """Parse `row`, as `map_photo` and `map_mosaic` return it with `image` added, or as format 2 stored it.

        The messages in `row["unsure_reason"]` are converted to codes.
        """
        columns = dict(row)
        fields = {name: columns.pop(name) for name in ("image", "status", "reason") if name in columns}
        position = (columns.pop("latitude"), columns.pop("longitude")) if "latitude" in columns else None
        codes_by_message = _CODES_BY_FORMAT_2_MESSAGE | {reason.value: reason.name for reason in UncertaintyReason}
        messages = filter(None, columns.get("unsure_reason", "").split("; "))
        codes = tuple(codes_by_message.get(message, "OTHER") for message in messages)
        return cls(**fields, position=position, uncertainty_codes=codes, columns=columns)

    @property
    def class_names(self) -> list[str]:
        """The classes of the model that gave `columns`, in order."""
        return [name.removeprefix("share_") for name in self.columns if name.startswith("share_")]

    def to_row(self) -> Row:
        """Return the row of `summary.csv`. Columns without a value are omitted."""
        row: Row = {"image": self.image, "status": self.status.value} | self.columns
        if self.status != Status.OK:
            return row | {"reason": self.reason}
        if self.position:
            row |= build_position_columns(*self.position)
        if self.flown_at:
            row["flown_at"] = self.flown_at.isoformat(timespec="seconds")
        if self.exclusion_reason is not None:
            row |= {"placed": not self.exclusion_reason, "not_placed_reason": self.exclusion_reason}
        return row


def build_position_columns(latitude: float, longitude: float) -> Row:
    """Return `latitude` and `longitude` in degrees as columns, rounded to about a centimetre."""
    return {"latitude": round(latitude, 7), "longitude": round(longitude, 7)}


def get_column_names(rows: Sequence[Row], manifest: BundleManifest) -> list[str]:
    """Return the columns that every summary for `manifest` has, followed by the additional ones in `rows`."""
    names = ("image", "status", "reason", "unsure", "latitude", "longitude")
    fixed_columns = dict.fromkeys((*names, *get_analysis_column_names(manifest.scheme), "mask", "unsure_reason"))
    return list(fixed_columns | {name: None for row in rows for name in row})


def write_summary(path: Path, rows: Sequence[Row], manifest: BundleManifest) -> None:
    """Write `rows` as CSV to `path`. Missing values stay empty, so a failed input never reads as "not flooded"."""
    write_csv(path, get_column_names(rows, manifest), rows)

"""`report.html`: the gallery of all inputs."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote

from overflight.bundle.manifest import BundleManifest
from overflight.core.files import write_text
from overflight.data.jinja import render_template
from overflight.mapping.analysis_columns import get_count_column_names
from overflight.mapping.records import InputRecord
from overflight.mapping.summary import Status
from overflight.situation.colours import get_class_colours

BROWSER_IMAGE_SUFFIXES = {".jpg", ".jpeg", ".png", ".webp"}


def write_gallery(
    path: Path,
    output_directory: Path,
    records: Sequence[InputRecord],
    manifest: BundleManifest,
    origin: Mapping[str, Any],
) -> None:
    """Write the HTML gallery of `records` to `path`, with the legend of `manifest` and the model's `origin`.

    The page works offline in `output_directory`, and renders only the visible images from `overlays` and `previews`.
    """
    scheme = manifest.scheme
    rows = [
        record.row
        | {"file": quote(record.name), "mask": quote(record.row["mask"]), "mosaic": record.mosaic}
        | {"photoUrl": _get_photo_url(record, output_directory)}
        for record in records
        if record.result.status == Status.OK
    ]
    data = {
        "rows": rows,
        "isFloodModel": manifest.calibration.flood is not None,
        "countColumns": get_count_column_names(scheme),
        "classes": [
            {"name": name, "colour": colour}
            for name, colour in zip(scheme.names, get_class_colours(scheme), strict=True)
        ],
        "unmappedRows": [record.row for record in records if record.result.status != Status.OK],
    }
    html = render_template(
        ("overflight.mapping", "overflight.situation"),
        "report.html",
        data=data,
        failed_count=sum(record.result.status == Status.FAILED for record in records),
        skipped_count=sum(record.result.status == Status.SKIPPED for record in records),
        flooded_count=sum(bool(row.get("flooded")) for row in rows),
        unsure_count=sum(row["unsure"] for row in rows),
        flooded_unsure_count=sum(bool(row.get("flooded") and row["unsure"]) for row in rows),
        has_situation=any(row.get("placed") for row in rows),
        origin=origin,
    )
    write_text(path, html)


def find_photo_path(record: InputRecord) -> Path | None:
    """Return the original photo of `record`, or None if a browser cannot show it or its path holds another file."""
    path = Path(record.source)
    is_displayable = not record.mosaic and path.suffix.lower() in BROWSER_IMAGE_SUFFIXES
    return path if is_displayable and record.is_source_present() else None


def _get_photo_url(record: InputRecord, output_directory: Path) -> str | None:
    """Return the URL of the original photo of `record`, relative to `output_directory` if it is on the same drive."""
    if not (path := find_photo_path(record)):
        return None
    with suppress(ValueError):
        return quote(os.fsencode(Path(os.path.relpath(path, output_directory)).as_posix()))
    return path.as_uri()

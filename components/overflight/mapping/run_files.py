"""The files that describe all inputs of an output directory: the summary, the gallery and the point layer."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from overflight.core.files import write_json
from overflight.mapping.output import ResultStore
from overflight.mapping.records import MODEL, POINTS, REPORT, SUMMARY, InputRecord
from overflight.mapping.report import write_gallery
from overflight.mapping.settings import StoredSettings
from overflight.mapping.summary import Row, write_summary


def write_run_files(store: ResultStore, records: Sequence[InputRecord], settings: StoredSettings) -> None:
    """Replace the `RUN_FILES` in `store` with those of `records`, for the model and the options in `settings`."""
    with store.create_staging_directory() as staging_directory:
        if point_rows := [record.row for record in records if record.result.position and not record.mosaic]:
            _write_points(staging_directory / POINTS, point_rows, geojson=bool(settings.options.geojson))
        write_json(staging_directory / MODEL, settings.origin)
        write_summary(staging_directory / SUMMARY, [record.row for record in records], settings.manifest)
        write_gallery(staging_directory / REPORT, store.directory, records, settings.manifest, settings.origin)
        store.install_run_files(staging_directory)


def _write_points(path: Path, rows: list[Row], *, geojson: bool) -> None:
    import shapely  # Like GDAL, it is slow to load, and many photos have no position.

    from overflight.data.crs import WGS84
    from overflight.data.vectors import LayerWriter

    examples = {name: value for row in rows for name, value in row.items()}
    fields: dict[str, Any] = {
        name: np.ma.array(
            [row.get(name, example) for row in rows],
            object if isinstance(example, str) else None,
            mask=[name not in row for row in rows],
        )
        for name, example in examples.items()
    }
    writer = LayerWriter(path, WGS84)
    points = shapely.points(fields.pop("longitude").data, fields.pop("latitude").data)
    writer.append_features("photos", "Point", points, fields)
    if geojson:
        writer.export_geojson()

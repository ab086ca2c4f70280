"""The per-input records and manifests that `map` stores in its output directory, and their migration from format 1."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field, model_validator

from overflight.core.files import get_file_signature, hash_file, hash_values, read_json, write_text
from overflight.core.output_manifest import OutputManifest
from overflight.core.settings import read_versioned_json
from overflight.mapping.summary import ImageResult, Row

FORMAT = 3
SUMMARY, REPORT, MODEL, POINTS, POINTS_GEOJSON = (
    "summary.csv",
    "report.html",
    "model.json",
    "photos.gpkg",
    "photos.geojson",
)
RUN_FILES = (SUMMARY, REPORT, MODEL, POINTS, POINTS_GEOJSON)
"""The files that describe the whole output directory."""
RUN_MANIFEST, SITUATION_MANIFEST, FEATURE_IDS = "run.ledger", "situation.ledger", "ids.npz"
_MTIME_TOLERANCE_S = 5
"""Seconds by which copying a directory may reorder the modification times of its files."""
_FORMAT_1_GEOJSON_PREFIX = b'{"type": "FeatureCollection", "features": [\n{"type": "Feature", "properties": {"image": '


class RunManifest(OutputManifest):
    """The hashes of `RUN_FILES`."""

    format: int = FORMAT


class SituationManifest(RunManifest):
    """The hashes of a situation's files, and the state that a later run reuses."""

    key: str = ""
    """The cache key: a hash of the inputs' keys and the reference layers."""
    first_key: str = ""
    """The `key` of the directory's first situation. A browser stores unapplied review decisions under it."""
    left_out: dict[str, str] = Field(default_factory=dict)
    """The reason why each excluded input could not be georeferenced, by its name in the summary."""
    building_ids: dict[str, tuple[float, float]] = Field(default_factory=dict)
    """Only in format 2: the longitude and latitude of every building that any run has detected, by its ID."""
    messages: list[str] = Field(default_factory=list)
    """The situation's messages, which every run prints."""


class InputRecord(RunManifest):
    """The summary row and the output file hashes of one input. A failed input has no files."""

    source: str
    name: str
    result: ImageResult
    mosaic: bool = False
    model: str = ""
    """The hash of the bundle."""
    content: str = ""
    """A hash of the input file alone. It is unknown in a record from format 1."""
    signature: tuple[int, int] | None = None
    """The size and the modification time of `source` when it was last mapped."""
    key: str = ""
    """The cache key: a hash of the input with its sidecars, the model and the options."""
    run_id: str = ""
    """Identifies the run that added a photo whose tags do not date it. Photos of two runs may show different days."""
    video_id: str = ""
    """The content hash of the video that the input is a frame of."""
    fitted_extent_m: float | None = None
    """The ground extent at which a photo was predicted again, since its tags gave a wrong scale."""

    @model_validator(mode="before")
    @classmethod
    def _migrate_row(cls, fields: Any) -> Any:
        """Convert the untyped `row` of format 2 to `result`."""
        if isinstance(fields, dict) and "row" in fields:
            return fields | {"format": FORMAT, "result": ImageResult.from_row(fields["row"])}
        return fields

    @property
    def row(self) -> Row:
        """The row of `summary.csv`."""
        return self.result.to_row()

    @property
    def view_key(self) -> str:
        """A hash of what the input contributes to the situation. It is equal for copies of one file."""
        return hash_values(self.key or self.name, self.result.position, str(self.result.flown_at), self.fitted_extent_m)

    @property
    def batch_key(self) -> tuple[str, ...]:
        """Equal for photos that were copied together, and so are presumed to come from one camera and one flight."""
        return str(Path(self.source).parent), self.name.rpartition("/")[0], self.run_id

    def is_source_present(self) -> bool:
        """Return True if the file at `source` still has `signature`, and so is the file that was mapped."""
        with suppress(OSError):
            return get_file_signature(Path(self.source)) == self.signature
        return False

    def has_format_2_hash(self, path: Path) -> bool:
        """Return True if `content` is the hash of the size and time of `path`, as format 2 had it for large files."""
        size, modification_time_ns = get_file_signature(path)
        return self.content == hash_values([size], [modification_time_ns])


class _Format1Record(BaseModel):
    source: str
    row: Row
    files: dict[str, int]
    """Sizes in bytes."""


def read_record(path: Path) -> InputRecord | None:
    """Return the record stored at `path`, or None if the file does not exist."""
    return (
        read_versioned_json(InputRecord, path, FORMAT, "Delete it, with that input's results.")
        if path.exists()
        else None
    )


def migrate_records(output_directory: Path, state_directory: Path) -> None:
    """Convert the format 1 records in `state_directory`, which held only file sizes, to the current format.

    A file in `output_directory` counts as unmodified if it has the recorded size and is no newer than its record, which
    was written after it.
    """
    if (state_directory / RUN_MANIFEST).exists():
        return
    model_hash = ""
    with suppress(OSError, ValueError, KeyError):
        model_hash = read_json(output_directory / MODEL)["bundle"]
    for record_path in state_directory.glob("[!.]*.json"):
        with suppress(ValueError, KeyError):  # The record is already migrated, or is corrupt.
            old_record = _Format1Record.model_validate_json(record_path.read_bytes())
            hashes = {
                name: _hash_if_older(output_directory / name, record_path, size)
                for name, size in old_record.files.items()
            }
            name = Path(old_record.row["mask"]).relative_to("masks").with_suffix("").as_posix()
            row = {
                "image": name if name.endswith(suffix := Path(old_record.source).suffix) else name + suffix
            } | old_record.row
            is_mosaic = old_record.row["mask"].endswith(".tif")
            result = ImageResult.from_row(row)
            record = InputRecord(
                source=old_record.source, name=name, result=result, mosaic=is_mosaic, model=model_hash, files=hashes
            )
            write_text(record_path, record.model_dump_json())
    hashes = {name: _hash_if_older(output_directory / name, output_directory / MODEL) for name in RUN_FILES}
    if hashes[POINTS_GEOJSON] and not (output_directory / POINTS_GEOJSON).read_bytes().startswith(
        _FORMAT_1_GEOJSON_PREFIX
    ):
        del hashes[POINTS_GEOJSON]
    write_text(state_directory / RUN_MANIFEST, RunManifest(files=hashes).model_dump_json())


def _hash_if_older(path: Path, reference_path: Path, expected_size: int | None = None) -> str:
    """Return the hash of `path`, or "" if it is missing, newer than `reference_path` or not of `expected_size`."""
    with suppress(OSError):
        if (
            expected_size in (None, path.stat().st_size)
            and path.stat().st_mtime <= reference_path.stat().st_mtime + _MTIME_TOLERANCE_S
        ):
            return hash_file(path)
    return ""

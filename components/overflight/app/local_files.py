"""The two ways to add files: choosing them on this computer, and uploading dropped ones."""

import os
import re
import shutil
from datetime import datetime
from pathlib import Path
from typing import Any

from werkzeug.security import safe_join

from overflight.core.errors import InputError, format_truncated_list
from overflight.data.paths import escape_undecodable_bytes
from overflight.mapping.inputs import STATE_DIRECTORY

APP_DIRECTORY = ".overflight-app"
"""The subdirectory of an incident with its queue and its unfinished uploads."""
MAX_FILE_BYTES = 4 * 10**9
MAX_REQUEST_BYTES = 2**24
"""A larger file is uploaded in chunks of this size."""
_MAX_LISTED_ENTRIES = 1000
_SIDECAR_SUFFIXES = {".dbf", ".shx", ".prj", ".cpg", ".qix", ".qmd", ".sbn", ".sbx", ".xml", ".tfw", ".ovr", ".csvt"}


def is_incident_directory(path: Path) -> bool:
    """Return True if `map` or the app has written to `path`."""
    return any(os.path.isdir(path / name) for name in (STATE_DIRECTORY, APP_DIRECTORY))  # noqa: PTH112 (It never raises.)


def list_directory_entries(directory: Path) -> dict[str, Any]:
    """Return the visible subdirectories and files of `directory` for the file chooser, directories first."""
    if not directory.is_dir():
        raise InputError(f"{directory} is not a directory. Check the path.")
    with os.scandir(directory) as iterator:
        entries = sorted(
            (entry for entry in iterator if not entry.name.startswith(".")),
            key=lambda entry: (not entry.is_dir(), entry.name.casefold()),
        )
    return {
        "path": str(directory),
        "parent": str(directory.parent),
        "omittedCount": max(0, len(entries) - _MAX_LISTED_ENTRIES),
        "entries": [
            {
                "name": escape_undecodable_bytes(entry.name),
                "path": entry.path,
                "isDirectory": entry.is_dir(),
                "isIncident": entry.is_dir() and is_incident_directory(Path(entry.path)),
            }
            for entry in entries[:_MAX_LISTED_ENTRIES]
        ],
    }


class UploadStore:
    """The dropped files of one incident. A batch is staged until it is complete, and then moves to `uploads`."""

    def __init__(self, incident_directory: Path) -> None:
        self._directory = incident_directory / "uploads"
        self._staging_directory = incident_directory / APP_DIRECTORY / "uploads"
        shutil.rmtree(self._staging_directory, ignore_errors=True)

    def _get_batch_directory(self, batch: str) -> Path:
        if not re.fullmatch(r"[0-9a-f]{8}", batch):
            raise InputError(f"the upload batch '{batch}' is invalid: expected 8 hexadecimal digits.")
        return self._staging_directory / batch

    def write_chunk(self, batch: str, name: str, offset: int, file_size: int, chunk: bytes) -> None:
        """Append `chunk` at `offset` to the file with the relative path `name` and `file_size` bytes in `batch`."""
        if max(file_size, offset + len(chunk)) > MAX_FILE_BYTES:
            raise InputError(
                f"{name} exceeds the upload limit of {MAX_FILE_BYTES / 1e9:.0f} GB a file. "
                "Choose it on this computer instead."
            )
        joined_path = safe_join(str(self._get_batch_directory(batch)), name) if name and "\0" not in name else None
        if joined_path is None:
            raise InputError(f"the name '{name}' is not a relative path inside the upload. Rename the file.")
        path = Path(joined_path)
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("ab") as file:
            if file.tell() != offset:
                raise InputError(f"{name} was dropped twice, or its upload was interrupted. Drop it again.")
            file.write(chunk)

    def commit_batch(self, batch: str) -> Path:
        """Move `batch` into the incident's `uploads`. Return its only entry, or else its directory."""
        directory = self._directory / f"{datetime.now():%Y-%m-%d}-{batch}"
        self._directory.mkdir(exist_ok=True)
        self._get_batch_directory(batch).rename(directory)
        entries = list(directory.iterdir())
        return entries[0] if len(entries) == 1 else directory


def find_layer_file(path: Path) -> Path:
    """Return the uploaded layer at `path`: that file, a File Geodatabase, or the one file beside its sidecars."""
    if path.is_file() or path.suffix.lower() == ".gdb":
        return path
    candidates = sorted(
        entry
        for entry in path.iterdir()
        if entry.suffix.lower() not in _SIDECAR_SUFFIXES and not entry.name.startswith(".")
    )
    if len(candidates) != 1:
        names = format_truncated_list([entry.name for entry in candidates], 5) or "only sidecar files"
        raise InputError(f"expected one layer, with its sidecar files, but received {names}. Drop one layer at a time.")
    return candidates[0]

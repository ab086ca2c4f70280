"""The result store: the output directory of `map`, whose records accumulate runs and let a killed run resume."""

import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from overflight.core.errors import InputError
from overflight.core.files import acquire_lock, hash_values, remove_temporary_paths, write_text
from overflight.core.output_manifest import OutputConflictError, OutputManifest, install_files
from overflight.core.settings import read_versioned_json
from overflight.data.situation_files import SITUATION_FILES
from overflight.mapping.inputs import RESULT_DIRECTORIES, STATE_DIRECTORY, InputFile
from overflight.mapping.records import (
    FORMAT,
    RUN_FILES,
    RUN_MANIFEST,
    SITUATION_MANIFEST,
    InputRecord,
    RunManifest,
    SituationManifest,
    migrate_records,
    read_record,
)

log = logging.getLogger(__name__)


def get_result_path(output_directory: Path, subdirectory: str, input_file: InputFile, suffix: str) -> Path:
    """Return the path of the result of `input_file` in `output_directory / subdirectory`, ending in `suffix`."""
    return output_directory / subdirectory / f"{input_file.name}{suffix}"


def describe_write_error(error: Exception, output_directory: Path) -> str | None:
    """Return the message for `error` if it is a failure to write to `output_directory`, and otherwise None.

    The readers raise `InputError`, so any other error of the operating system or of GDAL comes from writing.
    """
    if isinstance(error, OSError) or type(error).__module__.startswith(("rasterio", "pyogrio")):
        cause = error.strerror if isinstance(error, OSError) and error.strerror else error
        filename = getattr(error, "filename2", None) or getattr(error, "filename", None)
        cause = f"{filename}: {cause}" if filename else cause
        return f"the disk of {output_directory} is full, or cannot be written ({cause}). Free some space."
    return None


@dataclass(frozen=True)
class ResultStore:
    """The directory that `--out` names."""

    directory: Path

    @property
    def state_directory(self) -> Path:
        return self.directory / STATE_DIRECTORY

    @contextmanager
    def acquire_lock(self, inputs: Sequence[InputFile], protected_paths: Sequence[Path]) -> Iterator[None]:
        """Lock the directory for one run, delete temporary files and migrate old records.

        Raises:
            InputError: Results would overwrite one of `inputs`, one of `protected_paths` or a user's file, or another
                run holds the lock.
        """
        result_paths = [Path(os.path.realpath(self.directory / name)) for name in (*RESULT_DIRECTORIES, *RUN_FILES)]
        output_paths = result_paths + [Path(os.path.realpath(self.directory / name)) for name in SITUATION_FILES]
        for path in (*(input_file.path for input_file in inputs), *protected_paths):
            if any(map(Path(os.path.realpath(path)).is_relative_to, output_paths)):
                raise InputError(f"--out {self.directory} would overwrite the input {path}. Use another directory.")
        if not self.state_directory.is_dir() and (existing_paths := [path for path in result_paths if path.exists()]):
            raise InputError(
                f"{existing_paths[0]} is not a result of `overflight map`. Give another --out, or move it away."
            )
        with acquire_lock(
            self.state_directory / "lock",
            f"another run is writing to {self.directory}. Wait for it, or give another --out.",
        ):
            remove_temporary_paths(self.directory.glob(".partial-*"))
            for name in (STATE_DIRECTORY, *RESULT_DIRECTORIES):
                remove_temporary_paths((self.directory / name).rglob(".partial-*"))
            migrate_records(self.directory, self.state_directory)
            yield

    def read_records(self) -> list[InputRecord]:
        """Return the record of every input that was mapped into the directory."""
        return [
            record
            for record_path in sorted(self.state_directory.glob("[!.]*.json"))
            if (record := read_record(record_path))
        ]

    def _get_record_path(self, name: str) -> Path:
        return self.state_directory / f"{hash_values(name)[:24]}.json"

    def find_record(self, input_file: InputFile) -> InputRecord | None:
        """Return the record stored under the name of `input_file`, or None."""
        return read_record(self._get_record_path(input_file.name))

    def is_complete(self, record: InputRecord) -> bool:
        """Return True if all files of `record` were installed and still exist. Their content is not checked."""
        return record.replacing is None and all((self.directory / name).exists() for name in record.files)

    def save_record(self, record: InputRecord) -> None:
        """Write `record` to the state directory."""
        write_text(self._get_record_path(record.name), record.model_dump_json())

    @contextmanager
    def create_staging_directory(self) -> Iterator[Path]:
        """Yield an empty temporary directory in which results are written before they are installed."""
        with TemporaryDirectory(prefix=".partial-", dir=self.state_directory) as directory:
            yield Path(directory)

    def install_result(self, staging_directory: Path, record: InputRecord) -> None:
        """Replace the files stored under `record.name` with those in `staging_directory`, and save `record`."""
        previous_manifest = read_record(self._get_record_path(record.name)) or OutputManifest()
        _log_retained_files(
            install_files(
                staging_directory,
                self.directory,
                previous_manifest,
                lambda manifest: self.save_record(record.model_copy(update=vars(manifest))),
            )
        )

    def remove_result(self, record: InputRecord) -> None:
        """Delete `record` and its unmodified files."""
        _log_retained_files(record.remove_files(self.directory, record.names))
        self._get_record_path(record.name).unlink(missing_ok=True)

    def _read_run_manifest(self) -> RunManifest:
        return read_versioned_json(RunManifest, self.state_directory / RUN_MANIFEST, FORMAT, "Delete it.")

    def check_run_files(self, filenames: Sequence[str]) -> None:
        """Raise `OutputConflictError` if one of `filenames` was modified, or was not written by `map`."""
        if modified_paths := self._read_run_manifest().find_modified_files(self.directory, filenames):
            raise OutputConflictError(modified_paths)

    def install_run_files(self, staging_directory: Path) -> None:
        """Replace the previous run's summary, report and other `RUN_FILES` with the files in `staging_directory`."""

        def save_manifest(manifest: OutputManifest) -> None:
            write_text(self.state_directory / RUN_MANIFEST, RunManifest(**vars(manifest)).model_dump_json())

        _log_retained_files(install_files(staging_directory, self.directory, self._read_run_manifest(), save_manifest))

    def read_situation_manifest(self) -> SituationManifest:
        """Return the manifest of the last situation written, or an empty one."""
        path = self.state_directory / SITUATION_MANIFEST
        return (
            read_versioned_json(SituationManifest, path, FORMAT, "Delete it.") if path.exists() else SituationManifest()
        )

    def install_situation(self, staging_directory: Path, manifest: SituationManifest) -> None:
        """Replace the previous situation's files with those in `staging_directory`, and save `manifest`."""

        def save_manifest(file_manifest: OutputManifest) -> None:
            write_text(
                self.state_directory / SITUATION_MANIFEST,
                manifest.model_copy(update=vars(file_manifest)).model_dump_json(),
            )

        _log_retained_files(
            install_files(staging_directory, self.directory, self.read_situation_manifest(), save_manifest)
        )


def _log_retained_files(paths: list[Path]) -> None:
    for path in paths:
        log.warning("%s is out of date, but is kept because it was edited.", path)

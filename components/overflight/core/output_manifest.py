"""Output ownership: replace or delete only the files that Overflight wrote and that are unmodified since."""

import hashlib
import marshal
import os
import shutil
import sqlite3
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from pydantic import BaseModel

from overflight.core.errors import InputError, format_truncated_list
from overflight.core.files import acquire_lock, hash_file, remove_temporary_paths, write_file_atomically, write_json
from overflight.core.settings import read_versioned_json

_MAX_LISTED_PATHS = 5
_GEOPACKAGE_SUFFIX = ".gpkg"
_BOOKKEEPING_TABLE_PREFIXES = ("gpkg_", "rtree_", "sqlite_")


def hash_output(path: Path) -> str:
    """Return the SHA-256 hex digest of the output file at `path`.

    That of a GeoPackage covers only the columns and rows of its layers, since QGIS rewrites the header and the
    bookkeeping tables of a file that it merely opens.
    """
    if path.suffix != _GEOPACKAGE_SUFFIX:
        return hash_file(path)
    # Without a write-ahead log, `immutable` keeps SQLite from creating one.
    uri = path.absolute().as_uri() + ("?mode=ro" if Path(f"{path}-wal").exists() else "?immutable=1")
    digest = hashlib.sha256()
    with suppress(sqlite3.Error), closing(sqlite3.connect(uri, uri=True)) as database:
        database.text_factory = bytes
        for (encoded_name,) in database.execute("select name from sqlite_master where type = 'table' order by name"):
            if not (name := encoded_name.decode()).startswith(_BOOKKEEPING_TABLE_PREFIXES):
                rows = database.execute('select * from "{}" order by rowid'.format(name.replace('"', '""')))
                digest.update(repr((name, rows.description)).encode())
                for row in rows:
                    digest.update(marshal.dumps(row, 0))
        return digest.hexdigest()
    return hash_file(path)


class OutputConflictError(InputError):
    """A command would replace files that Overflight did not write, or that were modified since."""

    def __init__(self, paths: list[Path], remedy: str = "") -> None:
        super().__init__(
            f"{format_truncated_list(paths, _MAX_LISTED_PATHS)}: "
            "Overflight did not write this, or it was changed since, "
            f"so it is not replaced. Move it away, or use another output path.{remedy}"
        )


class OutputManifest(BaseModel):
    """The files that a command wrote into a directory, as a mapping from relative path to SHA-256 digest."""

    files: dict[str, str] = {}
    replacing: dict[str, list[str]] | None = None
    """Set during installation: the previous digests of each path, so that a killed run still owns its files."""

    @property
    def names(self) -> set[str]:
        return {*self.files, *(self.replacing or ())}

    def get_hashes(self, name: str) -> list[str]:
        """Return the digests of all contents that Overflight wrote at the relative path `name`."""
        return [*filter(None, [self.files.get(name)]), *(self.replacing or {}).get(name, [])]

    def find_modified_files(self, directory: Path, names: Iterable[str]) -> list[Path]:
        """Return the paths of those `names` that exist in `directory` and do not match a recorded digest."""

        def is_unmodified(name: str) -> bool:
            path = directory / name
            is_inside = not Path(name).is_absolute() and ".." not in Path(name).parts
            expected_hashes = self.get_hashes(name)
            return (
                is_inside
                and bool(expected_hashes)
                and path.is_file()
                and not path.is_symlink()
                and (hash_output(path) in expected_hashes or hash_file(path) in expected_hashes)
            )

        return [
            directory / name for name in sorted(names) if os.path.lexists(directory / name) and not is_unmodified(name)
        ]

    def remove_files(self, directory: Path, names: Iterable[str]) -> list[Path]:
        """Delete the unmodified files among `names` in `directory`, and return the paths of the modified ones."""
        names = list(names)
        modified_paths = self.find_modified_files(directory, names)
        for path in {directory / name for name in names} - set(modified_paths):
            path.unlink(missing_ok=True)
        return modified_paths


def install_files(
    staging_directory: Path,
    directory: Path,
    previous_manifest: OutputManifest,
    save_manifest: Callable[[OutputManifest], None],
    *,
    keep_previous: bool = False,
) -> list[Path]:
    """Move the files of `staging_directory` into `directory`. On a conflict, raise before any file is moved.

    Args:
        staging_directory: Contains the new files, and nothing else.
        directory: The destination, in which the files keep their relative paths.
        previous_manifest: The files that previous runs wrote into `directory`.
        save_manifest: Writes a manifest atomically. It is called before and after the files are moved.
        keep_previous: Keep the files of `previous_manifest` that have no replacement. By default they are deleted.

    Returns:
        The obsolete files that were not deleted, because they were modified.

    Raises:
        OutputConflictError: A file to replace is not in `previous_manifest`, or was modified.
    """
    new_hashes = {
        path.relative_to(staging_directory).as_posix(): hash_output(path)
        for path in staging_directory.rglob("*")
        if path.is_file()
    }
    pending_manifest = OutputManifest(
        files=new_hashes, replacing={name: previous_manifest.get_hashes(name) for name in previous_manifest.names}
    )
    if conflicts := pending_manifest.find_modified_files(directory, new_hashes):
        raise OutputConflictError(conflicts)
    save_manifest(pending_manifest)
    for name in new_hashes:
        with write_file_atomically(directory / name) as temporary_path:
            shutil.move(staging_directory / name, temporary_path)
            # SQLite would apply the log of a database that is open elsewhere to its replacement.
            for suffix in ("-wal", "-shm") if name.endswith(_GEOPACKAGE_SUFFIX) else ():
                (directory / f"{name}{suffix}").unlink(missing_ok=True)
    if keep_previous:
        save_manifest(
            OutputManifest(
                files={name: hashes[0] for name, hashes in (pending_manifest.replacing or {}).items() if hashes}
                | new_hashes
            )
        )
        return []
    modified_paths = pending_manifest.remove_files(directory, previous_manifest.names - new_hashes.keys())
    save_manifest(OutputManifest(files=new_hashes))
    return modified_paths


def write_with_checksum(path: Path, content: bytes) -> None:
    """Write the PNG or JPEG bytes `content` to `path` with a checksum trailer, which replaces a manifest.

    Image viewers ignore the trailer.

    Raises:
        OutputConflictError: `path` exists and has no valid checksum trailer.
    """

    def compute_trailer(body: bytes) -> bytes:
        return b"overflight " + hashlib.sha256(body).hexdigest().encode()

    if os.path.lexists(path):
        existing_content = path.read_bytes() if path.is_file() else b""
        if not existing_content.endswith(compute_trailer(existing_content[: -len(compute_trailer(b""))])):
            raise OutputConflictError([path])
    with write_file_atomically(path) as temporary_path:
        temporary_path.write_bytes(content + compute_trailer(content))


class _StoredOutputManifest(OutputManifest):
    format: int = 1


@contextmanager
def stage_output(
    output_directory: Path, command: str, names: Iterable[str] = (), *, keep_previous: bool = False
) -> Iterator[Path]:
    """Yield an empty staging directory, whose files are installed into `output_directory` on success.

    The manifest and the lock of `command` are stored in a hidden subdirectory. `OutputConflictError` is raised on entry
    if one of `names` exists and was not written by `command`, or, without `keep_previous`, if any previous output was
    modified.
    """
    state_directory = output_directory / f".overflight-{command}"
    manifest_path = state_directory / "ledger.json"
    if output_directory.exists() and not output_directory.is_dir():
        raise InputError(f"{output_directory} is a file. Give a directory as the output path.")
    with acquire_lock(
        state_directory / "lock", f"another run is writing to {output_directory}. Wait for it, or give another --out."
    ):
        remove_temporary_paths(state_directory.glob(".partial-*"))
        previous_manifest = (
            read_versioned_json(_StoredOutputManifest, manifest_path, 1, "Delete it.")
            if manifest_path.exists()
            else _StoredOutputManifest()
        )
        if conflicts := previous_manifest.find_modified_files(
            output_directory, {*names, *(() if keep_previous else previous_manifest.names)}
        ):
            raise OutputConflictError(conflicts)
        if previous_manifest.replacing is not None:
            remove_temporary_paths(output_directory.rglob(".partial-*"))
        with TemporaryDirectory(prefix=".partial-", dir=state_directory) as staging_directory:
            yield Path(staging_directory)
            install_files(
                Path(staging_directory),
                output_directory,
                previous_manifest,
                lambda manifest: write_json(manifest_path, _StoredOutputManifest(**vars(manifest)).model_dump()),
                keep_previous=keep_previous,
            )

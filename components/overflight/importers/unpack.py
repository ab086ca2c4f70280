"""Opening any source as a directory: a directory, a zip file with nested zip files, or a single raster."""

import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from overflight.core.errors import InputError
from overflight.core.progress import map_with_progress
from overflight.data.paths import IMAGE_SUFFIXES, find_files, list_directory

_ZIP_SUFFIXES = frozenset({".zip"})
_MAX_NESTING = 2


@contextmanager
def open_as_directory(source_path: Path, scratch_directory: Path) -> Iterator[Path]:
    """Yield a directory with the files of `source_path`, which is only read.

    A temporary directory, if one is needed, is created in `scratch_directory`.
    """
    if not source_path.exists():
        raise InputError(f"{source_path} does not exist. Pass a directory, a zip file or a raster.")
    if source_path.is_dir() and (find_files(source_path) or not find_files(source_path, _ZIP_SUFFIXES)):
        yield source_path
        return
    scratch_directory.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=scratch_directory) as name:
        root = Path(name)
        if source_path.is_dir():
            _link_files(source_path, list_directory(source_path).files, root)
        elif source_path.suffix.lower() in IMAGE_SUFFIXES:
            # Link the raster's sidecar files, and any label files with the same stem.
            same_stem_paths = [
                path for path in source_path.parent.iterdir() if path.name.startswith(f"{source_path.stem}.")
            ]
            sidecar_paths = [
                Path(path.name) for path in same_stem_paths if path.suffix.lower() not in IMAGE_SUFFIXES | _ZIP_SUFFIXES
            ]
            _link_files(source_path.parent, [Path(source_path.name), *sidecar_paths], root)
        else:
            _extract_zip(source_path, root, str(source_path))
        for _ in range(_MAX_NESTING):
            for nested_zip in find_files(root, _ZIP_SUFFIXES):
                if not (root / nested_zip).with_suffix("").exists():
                    _extract_zip(root / nested_zip, (root / nested_zip).with_suffix(""), f"{source_path}: {nested_zip}")
                (root / nested_zip).unlink()
        yield root


def _link_files(source_directory: Path, files: list[Path], target_directory: Path) -> None:
    for file in files:
        (target_directory / file).parent.mkdir(parents=True, exist_ok=True)
        (target_directory / file).symlink_to(source_directory.absolute() / file)


def _extract_zip(zip_path: Path, output_directory: Path, display_name: str) -> None:
    try:
        with zipfile.ZipFile(zip_path) as archive:
            size_bytes = sum(member.file_size for member in archive.infolist())
            if 2 * size_bytes > shutil.disk_usage(output_directory.parent).free:
                raise InputError(
                    f"{display_name} needs {2 * size_bytes / 1e9:.1f} GB to unpack and import. Free disk space."
                )
            map_with_progress(
                lambda name: archive.extract(name, output_directory), archive.namelist(), "Unpacking", use_threads=False
            )
    except (zipfile.BadZipFile, zlib.error, RuntimeError) as error:
        raise InputError(
            f"{display_name} is not a readable zip ({error}). Unpack it and pass the directory."
        ) from error

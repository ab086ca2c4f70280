"""The files that make up a vector dataset: sidecars, directories and compressed archives."""

import bz2
import gzip
import shutil
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from tempfile import mkdtemp

from overflight.core.errors import InputError
from overflight.data.offline import MAX_VRT_DEPTH, read_vrt_sources
from overflight.data.paths import resolve_gdal_path
from overflight.data.situation_files import SITUATION_GPKG

MAX_UNPACKED_BYTES = 4 * 10**9
_MAX_ARCHIVE_DEPTH = 2
_DECOMPRESSORS = {".gz": gzip.open, ".bz2": bz2.open}
_DATASET_SUFFIXES = frozenset(
    {".shp", ".gpkg", ".gdb", ".fgb", ".tab", ".mif", ".gml", ".kml", ".kmz", ".gpx", ".sqlite", ".osm", ".pbf"}
    | {".geojson", ".geojsonl", ".geojsons", ".geojsonseq", ".ndjson", ".jsonl", ".json", ".parquet", ".geoparquet"}
    | {".csv", ".tsv", ".xlsx", ".ods", ".zip", *_DECOMPRESSORS}
)
"""The files that are read from a directory or a zip file."""
_SIDECAR_SUFFIXES = {
    ".shp": (".shx", ".dbf", ".prj", ".cpg"),
    ".tab": (".dat", ".map", ".id", ".ind"),
    ".mif": (".mid",),
    ".gml": (".xsd", ".gfs"),
    ".gpkg": (".gpkg-wal",),
    ".csv": (".prj",),
    ".tsv": (".prj",),
    ".txt": (".prj",),
}


def find_sidecar(path: Path, suffix: str) -> Path | None:
    """Return the existing file that has the stem of `path` and `suffix` in lower or upper case, or None."""
    candidates = (path.with_name(path.stem + spelling) for spelling in (suffix, suffix.upper()))
    return next((candidate for candidate in candidates if candidate.is_file()), None)


def list_layer_files(path: Path, depth: int = 0) -> list[Path]:
    """Return every file that reading the vector dataset at `path` needs, including sidecars and VRT sources."""
    if path.suffix.lower() == ".gdb" and path.is_dir():
        return sorted(file for file in path.iterdir() if file.is_file() and file.suffix != ".lock")
    if path.is_dir():
        return list(dict.fromkeys(file for member in _list_members(path) for file in list_layer_files(member, depth)))
    if not path.is_file():
        return []
    sidecars = (find_sidecar(path, suffix) for suffix in _SIDECAR_SUFFIXES.get(path.suffix.lower(), ()))
    sources = read_vrt_sources(path) if depth < MAX_VRT_DEPTH else []
    return [
        path,
        *filter(None, sidecars),
        *(file for _, source in sources for file in list_layer_files(source, depth + 1)),
    ]


def _list_members(directory: Path) -> list[Path]:
    """Return the vector datasets in `directory` and its subdirectories. A result of `map` has only its GeoPackage."""
    if (directory / SITUATION_GPKG).is_file():
        return [directory / SITUATION_GPKG]
    members = []
    for path in sorted(directory.iterdir()):
        if path.name.startswith((".", "__MACOSX", "~$")):
            continue
        if path.suffix.lower() in _DATASET_SUFFIXES:
            members.append(path)
        elif path.is_dir() and not path.is_symlink():
            members += _list_members(path)
    return members


def iter_datasets(path: Path, scratch_directory: Path, depth: int = 0) -> Iterator[Path]:
    """Yield the uncompressed datasets at `path`. Archives are unpacked into `scratch_directory`."""
    suffix = path.suffix.lower()
    if path.is_dir() and suffix != ".gdb":
        for member in _list_members(path):
            yield from iter_datasets(member, scratch_directory, depth)
    elif suffix in (".zip", *_DECOMPRESSORS) and depth < _MAX_ARCHIVE_DEPTH:
        try:
            unpacked_path = _unpack_archive(path, Path(mkdtemp(dir=scratch_directory)))
        except (OSError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error) as error:
            raise InputError(f"{path.name} could not be unpacked ({error}). Download or copy it again.") from error
        yield from iter_datasets(unpacked_path, scratch_directory, depth + 1)
    else:
        yield resolve_gdal_path(path)


def _unpack_archive(path: Path, output_directory: Path) -> Path:
    """Unpack the zip, gzip or bzip2 file at `path` into `output_directory`, and return the path of its content."""
    max_bytes = min(MAX_UNPACKED_BYTES, shutil.disk_usage(output_directory).free // 2)
    size_error = InputError(f"{path.name} unpacks to over {max_bytes / 1e9:.1f} GB. Clip it to the surveyed area.")
    output_path = output_directory / path.stem
    if path.suffix.lower() == ".zip":
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > max_bytes:
                raise size_error
            # A zipped geodatabase may lack its .gdb directory, which GDAL needs.
            is_bare_geodatabase = "gdb" in archive.namelist()
            output_path = output_directory / ("unpacked.gdb" if is_bare_geodatabase else "")
            archive.extractall(output_path)
        return output_path
    with _DECOMPRESSORS[path.suffix.lower()](path) as source, output_path.open("wb") as target:  # type: ignore[operator]
        while chunk := source.read(1 << 20):
            if target.tell() + target.write(chunk) > max_bytes:
                raise size_error
    return output_path

"""The readers of vector formats. GDAL reads all except delimited text and GeoParquet."""

import json
import re
import shutil
import struct
import warnings
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

import numpy as np
import pyogrio
import shapely
from pyogrio.errors import DataLayerError, DataSourceError

from overflight.core.arrays import Array
from overflight.core.errors import InputError
from overflight.data.coordinate_tables import COORDINATE_HEADINGS, NotALayerError, extract_geometries
from overflight.data.offline import GDAL_OFFLINE_OPTIONS, reject_remote_layers
from overflight.data.osm import convert_to_plain_osm
from overflight.data.tables import CsvTable, count_headings, decode_text, read_csv
from overflight.data.vector_files import find_sidecar

_HEADER_BYTES = 4096
_OSM_XML_PATTERN = re.compile(rb"<osm[\s>]")
_OVERPASS_JSON_PATTERN = re.compile(rb'"osm3s"\s*:|^\s*\{[^{]*"elements"\s*:')
_GDAL_OPTIONS = GDAL_OFFLINE_OPTIONS | {
    # GDAL's custom OpenStreetMap index rejects negative and unordered IDs.
    "OSM_USE_CUSTOM_INDEXING": "NO",
    # A sheet's header may be below a title, so it is found as in a CSV file.
    **{f"OGR_{driver}_HEADERS": "DISABLE" for driver in ("XLSX", "ODS")},
    **{f"OGR_{driver}_FIELD_TYPES": "STRING" for driver in ("XLSX", "ODS")},
}
_WKB_SURFACE_TYPES = (b"\x01\x0f\x00\x00\x00", b"\x01\x10\x00\x00\x00")
_WKB_TRIANGLE, _WKB_POLYGON = (struct.pack("<BIII", 1, type_code, 1, 4) for type_code in (17, 3))
_DBF_CODE_PAGE_OFFSET = 29
_DEFAULT_DBF_CODE_PAGES = (b"\x00", b"\x57")
"""Writers use these language driver IDs whatever the encoding is."""


@dataclass(frozen=True)
class RawLayer:
    """A layer as it is stored. Its geometries may be missing or invalid."""

    name: str
    crs: str | None
    geometries: Array
    fields: dict[str, Array]
    dtypes: dict[str, str]
    line_numbers: list[int] | None = None
    """The line of each row, for a text table."""


def iter_raw_layers(
    path: Path, scratch_directory: Path, max_rows: int | None, is_selected: Callable[[str], bool]
) -> Iterator[RawLayer]:
    """Yield up to `max_rows` rows of each layer of the dataset at `path` whose name passes `is_selected`."""
    suffix, header = path.suffix.lower(), b""
    if path.is_file():
        with path.open("rb") as file:
            header = file.read(_HEADER_BYTES)
    if header.startswith(b"PAR1"):
        if is_selected(path.stem):
            yield _read_parquet(path, max_rows)
        return
    if suffix in (".csv", ".tsv", ".txt"):
        if not header.lstrip().startswith(b"{"):
            if is_selected(path.stem):
                yield _locate_rows(path, path.stem, read_csv(path, COORDINATE_HEADINGS, max_rows))
            return
        # Microsoft publishes its building footprints as GeoJSON lines in files that are named .csv.
        path = Path(shutil.copyfile(path, Path(mkdtemp(dir=scratch_directory), f"{path.stem}.geojsonl")))
    elif (is_json := bool(_OVERPASS_JSON_PATTERN.search(header))) or _OSM_XML_PATTERN.search(header):
        source_path, path = path, Path(mkdtemp(dir=scratch_directory), "plain.osm")
        convert_to_plain_osm(source_path, path, is_json=is_json)
    with _configure_gdal(path):
        if suffix in (".xlsx", ".ods"):
            yield from _iter_sheets(path, is_selected)
            return
        for index, (name, geometry_type) in enumerate(pyogrio.list_layers(path)):
            if geometry_type is not None and is_selected(name):
                yield _read_gdal_layer(path, index, name, max_rows)


@contextmanager
def _configure_gdal(path: Path) -> Iterator[None]:
    """Block network access while the context reads `path`, and convert GDAL's errors to `InputError`."""
    if path.is_file():
        reject_remote_layers(path)
    # pyogrio bundles a separate GDAL, whose options are global to the process.
    previous_options = {name: pyogrio.get_gdal_config_option(name) for name in _GDAL_OPTIONS}
    pyogrio.set_gdal_config_options(_GDAL_OPTIONS)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except UnicodeDecodeError as error:
        raise InputError(
            f"{path.name} has text that is not UTF-8 ({error.object[:60]!r}). Save it as UTF-8."
        ) from error
    except (DataLayerError, DataSourceError) as error:
        if path.suffix.lower() == ".shp" and not find_sidecar(path, ".shx"):
            raise InputError(f"{path.stem}.shx is missing. Copy all files of the Shapefile.") from error
        raise (NotALayerError if path.suffix.lower() == ".json" else InputError)(
            f"{path.name} is not a readable vector layer. Give a GeoJSON, GeoPackage or Shapefile."
        ) from error
    finally:
        pyogrio.set_gdal_config_options(previous_options)


def _read_gdal_layer(path: Path, index: int, name: str, max_rows: int | None) -> RawLayer:
    decode = _get_shapefile_decoder(path) if path.suffix.lower() == ".shp" else None
    # Latin-1 maps each byte to one character, so `decode` receives the stored bytes.
    meta, _, wkb_geometries, columns = pyogrio.raw.read(
        path, layer=index, force_2d=True, max_features=max_rows, encoding="ISO-8859-1" if decode else None
    )

    def recode_text(value: Any) -> Any:
        return decode(value.encode("latin-1")) if decode and isinstance(value, str) and not value.isascii() else value

    names = [recode_text(str(field_name)) for field_name in meta["fields"]]
    if decode:
        columns = [np.frompyfunc(recode_text, 1, 1)(column) if column.dtype == object else column for column in columns]
    fields, dtypes = (dict(zip(names, values, strict=True)) for values in (columns, map(str, meta["dtypes"])))
    return RawLayer(name, meta["crs"], _parse_wkb(wkb_geometries), fields, dtypes)


def _get_shapefile_decoder(path: Path) -> Callable[[bytes], str] | None:
    """Return the decoder for the attributes of the Shapefile at `path`, or None if it declares a code page."""
    if code_page_path := find_sidecar(path, ".cpg"):
        # A value that was truncated to its field's width can end within a character.
        is_utf8 = re.search(rb"UTF|65001", code_page_path.read_bytes(), re.IGNORECASE)
        return (lambda content: content.decode("utf-8", "ignore")) if is_utf8 else None
    if table_path := find_sidecar(path, ".dbf"):
        with table_path.open("rb") as file:
            if file.read(_DBF_CODE_PAGE_OFFSET + 1)[-1:] in _DEFAULT_DBF_CODE_PAGES:
                return decode_text
    return None


def _parse_wkb(wkb_geometries: Collection[bytes | None]) -> Array:
    """Parse `wkb_geometries`. The TINs and polyhedral surfaces of a MultiPatch, unknown to GEOS, become polygons."""
    converted = [
        b"\x01\x06" + wkb[2:].replace(_WKB_TRIANGLE, _WKB_POLYGON)
        if wkb and wkb.startswith(_WKB_SURFACE_TYPES)
        else wkb
        for wkb in wkb_geometries
    ]
    return np.asarray(shapely.from_wkb(np.array(converted, object), on_invalid="fix"))


def _locate_rows(path: Path, name: str, table: CsvTable) -> RawLayer:
    projection_path = find_sidecar(path, ".prj")
    crs = decode_text(projection_path.read_bytes()) if projection_path else None
    geometries, crs, fields = extract_geometries(table.columns, crs)
    dtypes = {field_name: str(column.dtype) for field_name, column in fields.items()}
    return RawLayer(name, crs, geometries, fields, dtypes, table.line_numbers)


def _iter_sheets(path: Path, is_selected: Callable[[str], bool]) -> Iterator[RawLayer]:
    """Yield the sheets of the workbook at `path` that have coordinate columns."""
    sheet_count = 0
    for name, _ in pyogrio.list_layers(path):
        columns = pyogrio.raw.read(path, layer=name)[3]
        rows = [[str(cell or "") for cell in cells] for cells in zip(*columns, strict=True)]
        heading_counts = [count_headings(cells, COORDINATE_HEADINGS) for cells in rows[:30]]
        if any(heading_counts):
            sheet_count += 1
            header_index = int(np.argmax(heading_counts))
            if is_selected(name):
                table = CsvTable.from_rows(rows[header_index], enumerate(rows[header_index + 1 :], header_index + 2))
                yield _locate_rows(path, name, table)
    if not sheet_count:
        raise NotALayerError("no sheet has coordinate columns. Name them latitude and longitude.")


def _read_parquet(path: Path, max_rows: int | None) -> RawLayer:
    """Read the GeoParquet file at `path`, or a Parquet file with a WKB column `geometry` or coordinate columns."""
    import pyarrow
    from pyarrow import parquet

    try:
        with parquet.ParquetFile(path) as file:
            schema = file.schema_arrow
            table = pyarrow.Table.from_batches(_take_batches(file.iter_batches(), max_rows), schema)
    except (pyarrow.ArrowException, OSError) as error:
        raise InputError(f"{path.name} is not a readable Parquet file ({error}). Download it again.") from error
    metadata = json.loads((schema.metadata or {}).get(b"geo", "{}"))
    geometry_name = metadata.get("primary_column", "geometry")
    fields, dtypes = {}, {}
    for name, column in zip(table.column_names, table.columns, strict=True):
        if name != geometry_name and name in metadata.get("columns", ()):
            continue
        is_numeric = pyarrow.types.is_integer(column.type) or pyarrow.types.is_floating(column.type)
        fields[name] = column.to_numpy() if is_numeric else np.fromiter(column.to_pylist(), object, len(column))
        dtypes[name] = "int64" if pyarrow.types.is_integer(column.type) else str(fields[name].dtype)
    values = [value for value in fields.get(geometry_name, ()) if value is not None]
    if not metadata and not (values and isinstance(values[0], bytes)):
        geometries, table_crs, fields = extract_geometries(fields, None)
        return RawLayer(path.stem, table_crs, geometries, fields, dtypes)
    geometry_metadata = metadata.get("columns", {}).get(geometry_name, {})
    if (encoding := geometry_metadata.get("encoding", "WKB")) != "WKB":
        raise InputError(f"{path.name} has the geometry encoding '{encoding}'. Export it with the encoding WKB.")
    crs = geometry_metadata.get("crs", "EPSG:4326")
    geometries = _parse_wkb(fields.pop(geometry_name))
    return RawLayer(path.stem, json.dumps(crs) if isinstance(crs, dict) else crs, geometries, fields, dtypes)


def _take_batches(batches: Iterator[Any], max_rows: int | None) -> Iterator[Any]:
    """Yield Arrow record `batches` until they hold at least `max_rows` rows."""
    row_count = 0
    for batch in batches:
        yield batch
        row_count += len(batch)
        if max_rows and row_count >= max_rows:
            return

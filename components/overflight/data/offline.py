"""Blocking GDAL's network access. Several of its formats reference other files, which may be URLs."""

import re
from pathlib import Path
from xml.etree import ElementTree

from overflight.core.errors import InputError

GDAL_OFFLINE_OPTIONS = {
    "CPL_VSIL_CURL_ALLOWED_FILENAME": "none",
    # curl rejects a proxy with an unknown scheme before it resolves or connects to any host.
    "GDAL_HTTP_PROXY": "offline://none",
    "GDAL_HTTPS_PROXY": "offline://none",
    "GDAL_VRT_ENABLE_PYTHON": "NO",
}
"""GDAL configuration that fails any request which the checks in this module miss."""
NETWORK_DRIVERS = frozenset(
    {"DAAS", "EEDAI", "GDALG", "GTI", "HTTP", "KMLSUPEROVERLAY", "MRF", "NGW", "OGCAPI", "PLMOSAIC", "STACIT"}
    | {"STACTA", "WCS", "WMS", "WMTS"}
)
"""Raster drivers that describe a web service, or that index other files by arbitrary names."""
_VRT_PATTERN = re.compile(rb"<(VRTDataset|OGRVRTDataSource)", re.IGNORECASE)
_SOURCE_TAGS = ("sourcefilename", "sourcedataset", "srcdatasource")
_REMOTE_PATH_PATTERN = re.compile(r"://|/vsi(?!(zip|gzip|tar)/)|^\s*[<{]", re.IGNORECASE)
_SERVICE_PATTERN = re.compile(
    rb'<(OGRWFSDataSource|(wfs:)?WFS_Capabilities)|"type"\s*:\s*"(link|url)"\s*,\s*"properties"', re.I
)
_HEADER_BYTES = 4096
MAX_VRT_DEPTH = 8


def read_vrt_sources(path: Path) -> list[tuple[str, Path]]:
    """Return the sources of the VRT file at `path` as (name in the VRT, path) pairs, or none for another format.

    Raises:
        InputError: A source is not a local file.
    """
    with path.open("rb") as file:
        if not _VRT_PATTERN.search(file.read(_HEADER_BYTES)):
            return []
    try:
        elements = list(ElementTree.parse(path).iter())
    except ElementTree.ParseError as error:
        raise InputError(f"the VRT file is unreadable ({error}). Build it again.") from error
    sources = {}
    for element in elements:
        attributes = {name.lower(): value for name, value in element.attrib.items()}
        # GDAL takes an attribute wherever it expects a child element of that name.
        names = [attributes[tag] for tag in _SOURCE_TAGS if tag in attributes]
        if element.tag.rpartition("}")[2].lower() in _SOURCE_TAGS:
            names.append(element.text or "")
        for name in names:
            if _REMOTE_PATH_PATTERN.search(name):
                raise InputError(
                    f"the VRT references {name[:200]}, and Overflight does not read from the network. Use local files."
                )
            is_relative = attributes.get("relativetovrt", "0") != "0"
            sources[name] = path.resolve().parent / name if is_relative else Path(name)
    return list(sources.items())


def reject_remote_layers(path: Path, depth: int = 0) -> None:
    """Raise `InputError` if the vector file at `path` references a web service, directly or through VRT sources."""
    with path.open("rb") as file:
        if _SERVICE_PATTERN.search(file.read(_HEADER_BYTES)):
            raise InputError(
                "the file references a web service, and Overflight does not read from the network. "
                "Export it as a GeoPackage."
            )
    for _, source in read_vrt_sources(path):
        if source.is_file() and depth < MAX_VRT_DEPTH:
            reject_remote_layers(source, depth + 1)

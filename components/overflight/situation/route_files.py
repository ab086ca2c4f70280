"""Writing a route as GPX, KML or GeoJSON."""

import hashlib
import html
import json
import os
import re
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from overflight.core.errors import InputError
from overflight.core.files import write_file_atomically
from overflight.core.output_manifest import OutputConflictError
from overflight.situation.routes import Route

_BLANK_CHECKSUM = "overflight " + "0" * 64
_CHECKSUM_PATTERN = re.compile(rb"overflight [0-9a-f]{64}")
_INVALID_XML_PATTERN = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f]")
_KML_COLOURS = {"dry": "ff3c9b1a", "unverified": "ff00a5ff"}


def write_route(route: Route, path: Path) -> None:
    """Write `route` to `path`, in the format of its suffix: a line, and a point on each segment that is not dry.

    Raises:
        InputError: The suffix is unknown, or `path` exists and is not an unmodified route file.
    """
    format_route = _FORMATTERS.get(path.suffix.lower())
    if not format_route:
        raise InputError(
            f"--out {path}: unknown format '{path.suffix}'. Use a name that ends in .gpx, .kml or .geojson."
        )
    if os.path.lexists(path):
        content = path.read_bytes() if path.is_file() else b""
        if not _CHECKSUM_PATTERN.search(content) or _insert_checksum(content) != content:
            raise OutputConflictError([path])
    with write_file_atomically(path) as temporary_path:
        temporary_path.write_bytes(_insert_checksum(format_route(route).encode()))


def _insert_checksum(content: bytes) -> bytes:
    """Set the checksum field of `content` to the SHA-256 digest of `content` with that field blank."""
    digest = hashlib.sha256(_CHECKSUM_PATTERN.sub(_BLANK_CHECKSUM.encode(), content, 1)).hexdigest()
    return _CHECKSUM_PATTERN.sub(f"overflight {digest}".encode(), content, 1)


def _format_title(route: Route) -> str:
    return f"{'No' if route.status == 'none' else route.status.capitalize()} route to {route.destination}"


def _add_element(parent: Element, tag: str, **children: str) -> Element:
    """Append an element `tag` to `parent`, with a text element for each of `children`."""
    element = SubElement(parent, tag)
    for name, text in children.items():
        SubElement(element, name).text = text
    return element


def _format_xml(root: Element) -> str:
    indent(root)
    body = _INVALID_XML_PATTERN.sub(" ", tostring(root, "unicode"))
    return f'<?xml version="1.0" encoding="UTF-8"?>\n<!-- {_BLANK_CHECKSUM} -->\n{body}\n'


def _format_gpx(route: Route) -> str:
    root = Element("gpx", version="1.1", creator="Overflight", xmlns="http://www.topografix.com/GPX/1/1")
    _add_element(root, "metadata", name=_format_title(route), desc=route.describe())
    for segment in route.blocking + route.unverified:
        waypoint = _add_element(
            root, "wpt", name=f"{segment.state}: {segment.name or segment.id}", desc=segment.describe()
        )
        waypoint.attrib.update(lat=f"{segment.latitude:.7f}", lon=f"{segment.longitude:.7f}")
    if coordinates := route.to_dict()["line"]:
        track = SubElement(_add_element(root, "trk", name=_format_title(route), desc=route.describe()), "trkseg")
        for longitude, latitude in coordinates:
            SubElement(track, "trkpt", lat=f"{latitude:.7f}", lon=f"{longitude:.7f}")
    return _format_xml(root)


def _format_kml(route: Route) -> str:
    def add_feature(parent: Element, tag: str, name: str, description: str) -> Element:
        # Viewers render a description as HTML.
        return _add_element(parent, tag, name=name, description=html.escape(description).replace("\n", "<br>"))

    root = Element("kml", xmlns="http://www.opengis.net/kml/2.2")
    document = add_feature(root, "Document", _format_title(route), route.describe())
    if coordinates := route.to_dict()["line"]:
        placemark = add_feature(document, "Placemark", _format_title(route), route.describe())
        _add_element(SubElement(placemark, "Style"), "LineStyle", color=_KML_COLOURS[route.status], width="5")
        text = " ".join(f"{longitude:.7f},{latitude:.7f}" for longitude, latitude in coordinates)
        _add_element(placemark, "LineString", tessellate="1", coordinates=text)
    for segment in route.blocking + route.unverified:
        placemark = add_feature(
            document, "Placemark", f"{segment.state}: {segment.name or segment.id}", segment.describe()
        )
        _add_element(placemark, "Point", coordinates=f"{segment.longitude:.7f},{segment.latitude:.7f}")
    return _format_xml(root)


def _format_geojson(route: Route) -> str:
    geometries_and_properties = [
        ({"type": "Point", "coordinates": [segment.longitude, segment.latitude]}, asdict(segment))
        for segment in route.blocking + route.unverified
    ]
    if coordinates := route.to_dict()["line"]:
        properties = {"name": _format_title(route), "status": route.status, "length_m": route.length_m}
        geometries_and_properties.insert(0, ({"type": "LineString", "coordinates": coordinates}, properties))
    features = [
        {"type": "Feature", "geometry": geometry, "properties": properties}
        for geometry, properties in geometries_and_properties
    ]
    collection = {"type": "FeatureCollection", "checksum": _BLANK_CHECKSUM, "description": route.describe()}
    return json.dumps(collection | {"features": features}, ensure_ascii=False) + "\n"


_FORMATTERS: dict[str, Callable[[Route], str]] = {
    ".gpx": _format_gpx,
    ".kml": _format_kml,
    ".geojson": _format_geojson,
    ".json": _format_geojson,
}

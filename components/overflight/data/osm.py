"""Conversion of JOSM and Overpass files to the plain OpenStreetMap XML that GDAL reads."""

import json
from collections.abc import Iterator
from pathlib import Path
from shutil import copyfileobj
from tempfile import TemporaryFile
from typing import Any
from xml.etree import ElementTree
from xml.sax.saxutils import quoteattr

from overflight.core.errors import InputError

Element = dict[str, Any]
"""A node, way or relation, in the structure of Overpass JSON."""
_ELEMENT_TYPES = ("node", "way", "relation")
_FIRST_SYNTHETIC_ID = 2**40


def convert_to_plain_osm(path: Path, output_path: Path, *, is_json: bool) -> None:
    """Write the OpenStreetMap data at `path` to `output_path`, with nodes before ways and ways before relations.

    An element that was deleted in JOSM has only the tag `deleted`. The inline coordinates of Overpass's `out geom`
    and `out center` become nodes.
    """
    with output_path.open("w", encoding="utf-8") as output, TemporaryFile("w+", encoding="utf-8") as ways:
        output.write('<?xml version="1.0" encoding="UTF-8"?>\n<osm version="0.6">\n')
        converter = _ElementConverter()
        relations: list[str] = []
        try:
            for element in json.loads(path.read_bytes())["elements"] if is_json else _iter_xml_elements(path):
                for element_type, text in converter.convert_element(element):
                    {"node": output.write, "way": ways.write, "relation": relations.append}[element_type](text)
        except (ElementTree.ParseError, ValueError, KeyError, TypeError) as error:
            raise InputError(f"the OpenStreetMap data is invalid ({error!r}). Download it again.") from error
        output.writelines(converter.iter_inline_nodes())
        ways.seek(0)
        copyfileobj(ways, output)
        output.writelines([*relations, "</osm>\n"])


def _iter_xml_elements(path: Path) -> Iterator[Element]:
    events = ElementTree.iterparse(path, ("start", "end"))
    _, root = next(events)
    for event, xml_element in events:
        if event != "end" or xml_element.tag not in _ELEMENT_TYPES:
            continue
        if xml_element.get("visible") != "false":
            element: Element = {**xml_element.attrib, "type": xml_element.tag}
            element["tags"] = {tag.attrib["k"]: tag.attrib["v"] for tag in xml_element.findall("tag")}
            if xml_element.get("action") == "delete" and element["tags"]:
                element["tags"] = {"deleted": "yes"}
            vertices = [vertex.attrib for vertex in xml_element.findall("nd")]
            element["geometry"] = [vertex for vertex in vertices if "lat" in vertex]
            element["nodes"] = [vertex.get("ref") for vertex in vertices]
            element["center"] = next((center.attrib for center in xml_element.findall("center")), None)
            element["members"] = [
                {**member.attrib, "geometry": [vertex.attrib for vertex in member]}
                for member in xml_element.findall("member")
            ]
            yield element
        root.clear()


class _ElementConverter:
    """Formats each element once as XML, and assigns IDs to nodes and ways that exist only as inline coordinates."""

    def __init__(self) -> None:
        self._written_ids: dict[str, set[int]] = {element_type: set() for element_type in _ELEMENT_TYPES}
        self._inline_node_ids: dict[tuple[float, float], int] = {}
        self._next_id = _FIRST_SYNTHETIC_ID

    def convert_element(self, element: Element) -> Iterator[tuple[str, str]]:
        """Yield the type and the XML of `element`, preceded by those of the inline ways of a relation."""
        element_type = element["type"]
        if element_type not in _ELEMENT_TYPES or int(element["id"]) in self._written_ids[element_type]:
            return
        element_id = int(element["id"])
        self._written_ids[element_type].add(element_id)
        tags = "".join(f"<tag k={quoteattr(k)} v={quoteattr(v)}/>" for k, v in (element.get("tags") or {}).items())
        if element_type == "node":
            yield "node", _format_node(element_id, float(element["lat"]), float(element["lon"]), tags)
        elif (center := element.get("center")) and not element.get("geometry"):
            yield "node", _format_node(self._create_id(), float(center["lat"]), float(center["lon"]), tags)
        elif element_type == "way":
            yield "way", self._format_way(element_id, element, tags)
        else:
            members = []
            for member in element.get("members", ()):
                reference = int(member["ref"])
                if member.get("geometry"):
                    reference = self._create_id()
                    yield "way", self._format_way(reference, member, "")
                member_type, role = quoteattr(member["type"]), quoteattr(member.get("role", ""))
                members.append(f'<member type={member_type} ref="{reference}" role={role}/>')
            yield "relation", f'<relation id="{element_id}">{"".join(members)}{tags}</relation>\n'

    def iter_inline_nodes(self) -> Iterator[str]:
        """Yield the XML of a node for each distinct inline coordinate pair."""
        for (latitude, longitude), node_id in self._inline_node_ids.items():
            yield _format_node(node_id, latitude, longitude, "")

    def _create_id(self) -> int:
        self._next_id += 1
        return self._next_id

    def _format_way(self, way_id: int, way: Element, tags: str) -> str:
        node_ids = [
            self._inline_node_ids.setdefault((float(vertex["lat"]), float(vertex["lon"])), self._create_id())
            for vertex in way.get("geometry") or ()
            if vertex
        ] or [int(node_id) for node_id in way.get("nodes", ())]
        references = "".join(f'<nd ref="{node_id}"/>' for node_id in node_ids)
        return f'<way id="{way_id}">{references}{tags}</way>\n'


def _format_node(node_id: int, latitude: float, longitude: float, tags: str) -> str:
    return f'<node id="{node_id}" lat="{latitude}" lon="{longitude}">{tags}</node>\n'

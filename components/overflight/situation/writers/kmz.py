"""`situation.kmz`, for phones and Google Earth."""

import io
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any
from zipfile import ZIP_DEFLATED, ZipFile

import shapely
from PIL import Image
from shapely.affinity import translate

from overflight.data.jinja import render_template
from overflight.situation.colours import CUT_OFF_COLOUR, SAFE_PLACE_COLOUR, STATE_COLOURS, WATER_COLOURS
from overflight.situation.site import WATER
from overflight.situation.situation import Situation
from overflight.situation.writers.basemap import Basemap, create_basemaps
from overflight.situation.writers.listing import VisibleFeatures
from overflight.situation.writers.page_data import PageOptions, format_title, get_water_categories

_MAX_BASEMAP_PIXELS = 4_000_000
_LONGITUDE_OFFSETS = (-360, 0, 360)
_STYLE_COLOURS = (
    STATE_COLOURS
    | {"cut off": CUT_OFF_COLOUR, "safe place": SAFE_PLACE_COLOUR}
    | {f"{category} water": colour for category, colour in WATER_COLOURS.items()}
)


def write_kmz(
    path: Path, situation: Situation, features: VisibleFeatures, orthophoto_paths: Sequence[Path], options: PageOptions
) -> None:
    """Write a KMZ to `path` with `orthophoto_paths`, and a KML Folder of placemarks for each layer and state.

    Of the user's attributes, a placemark has only the name or address, and those in `options.show_fields`.
    """
    placemark_groups: dict[str, list[dict[str, Any]]] = defaultdict(list)
    for layer_name, group in (("Buildings", features.buildings), ("Roads", features.roads)):
        for feature in group:
            fields = feature.result_fields
            if fields.get("review") != "not a building":
                state = fields.get("state")
                style = "cut off" if state == "dry" and fields.get("access") == "cut off" else state or "dry"
                name = feature.name or ("Road" if layer_name == "Roads" else fields["id"])
                placemark_groups[f"{layer_name}: {style}" if state else layer_name].append(
                    _create_placemark(
                        name, style, feature.shape, fields | feature.select_user_fields(options.show_fields)
                    )
                )
    for feature in features.safe_places:
        name = feature.fields.get("name") or "Safe place"
        placemark_groups["Safe places"].append(_create_placemark(name, "safe place", feature.shape, {}))
    for category, shape in zip(get_water_categories(situation), situation.tables[WATER].shapes, strict=True):
        group_name = f"Water: {category}" if situation.has_flood_states else "Water"
        placemark_groups[group_name].append(_create_placemark("Water", f"{category} water", shape, {}))
    basemaps = [
        part for basemap in create_basemaps(orthophoto_paths, _MAX_BASEMAP_PIXELS) for part in _split_basemap(basemap)
    ]
    document = render_template(
        "overflight.situation",
        "situation.xml",
        title=format_title(situation, options),
        colours=_STYLE_COLOURS,
        placemark_groups=placemark_groups,
        basemaps=basemaps,
    )
    with ZipFile(path, "w", ZIP_DEFLATED) as archive:
        archive.writestr("doc.kml", document)
        for index, basemap in enumerate(basemaps):
            encoded = io.BytesIO()
            basemap.image.quantize(method=Image.Quantize.FASTOCTREE).save(encoded, "PNG", compress_level=3)
            archive.writestr(f"orthophoto-{index}.png", encoded.getvalue())


def _split_basemap(basemap: Basemap) -> Iterator[Basemap]:
    """Yield the parts of `basemap` on each side of the antimeridian, with longitudes from -180 to 180."""
    west, south, east, north = basemap.bounds
    for offset in _LONGITUDE_OFFSETS:
        part_west, part_east = max(west + offset, -180), min(east + offset, 180)
        left, right = (
            round((longitude - offset - west) / (east - west) * basemap.image.width)
            for longitude in (part_west, part_east)
        )
        if left < right:
            yield Basemap(
                basemap.image.crop((left, 0, right, basemap.image.height)), (part_west, south, part_east, north)
            )


def _split_shape(shape: shapely.Geometry) -> list[shapely.Geometry]:
    """Return the simple parts of the WGS84 `shape` on each side of the antimeridian, within 180 degrees."""
    west, _, east, _ = shape.bounds
    pieces = [shape]
    if west < -180 or east > 180:
        pieces = [shapely.clip_by_rect(translate(shape, offset), -180, -90, 180, 90) for offset in _LONGITUDE_OFFSETS]
    return [part for part in shapely.get_parts(pieces) if not part.is_empty]


def _create_placemark(name: str, style: str, shape: shapely.Geometry, fields: dict[str, Any]) -> dict[str, Any]:
    def format_coordinates(part: shapely.Geometry) -> str:
        return " ".join(
            f"{longitude:.7f},{latitude:.7f}" for longitude, latitude in shapely.get_coordinates(part).tolist()
        )

    parts = _split_shape(shape)
    return {
        "name": name,
        "style": style,
        "fields": fields,
        "polygons": [[format_coordinates(ring) for ring in shapely.get_rings(part)] for part in parts if part.area],
        "lines": [format_coordinates(part) for part in parts if part.geom_type == "LineString"],
        "points": [format_coordinates(part) for part in parts if part.geom_type == "Point"],
    }

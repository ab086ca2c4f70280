"""`situation.html`: a self-contained, offline page with the map, the totals, the feature list and the briefing."""

from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path

from overflight.core.files import write_text
from overflight.data.jinja import render_template
from overflight.situation.situation import Situation
from overflight.situation.writers.basemap import create_basemaps, encode_webp_url, render_image_chips
from overflight.situation.writers.listing import Feature, VisibleFeatures
from overflight.situation.writers.page_data import PageOptions, build_page_data

MAX_BASEMAP_PIXELS = 12_000_000
_MAX_BASEMAP_CHARACTERS, _MAX_CHIP_CHARACTERS = 6e6, 6e6
"""Together with the limit on vertices, these limits keep the page under 20 MB."""


def read_leaflet_files() -> dict[str, str]:
    """Return the script, the style sheet and the licence of Leaflet, by filename."""
    directory = files("overflight.situation") / "templates/leaflet"
    return {name: (directory / name).read_text(encoding="utf-8") for name in ("leaflet.js", "leaflet.css", "LICENSE")}


def write_page(
    path: Path, situation: Situation, features: VisibleFeatures, orthophoto_paths: Sequence[Path], options: PageOptions
) -> None:
    """Write the page of `situation` to `path`, with `features` over the sites' `orthophoto_paths`."""
    data = build_page_data(situation, features, options)
    listed_features = [*features.buildings, *features.roads]
    priorities = [
        _get_chip_priority(feature, is_building=index < len(features.buildings))
        for index, feature in enumerate(listed_features)
    ]
    chip_indices = sorted((index for index, priority in enumerate(priorities) if priority), key=priorities.__getitem__)
    chip_urls = render_image_chips(
        [listed_features[index] for index in chip_indices], situation.survey.views_by_name, _MAX_CHIP_CHARACTERS
    )
    for rank, url in chip_urls.items():
        data["features"][chip_indices[rank]]["chip"] = url
    basemaps = create_basemaps(orthophoto_paths, MAX_BASEMAP_PIXELS)
    pixel_counts = [basemap.image.width * basemap.image.height for basemap in basemaps]
    data["basemaps"] = [
        {
            "bounds": basemap.bounds,
            "url": encode_webp_url(basemap.image, _MAX_BASEMAP_CHARACTERS * pixel_count / sum(pixel_counts)),
        }
        for basemap, pixel_count in zip(basemaps, pixel_counts, strict=True)
    ]
    html = render_template(
        "overflight.situation", "situation.html", data=data, title=data["title"], leaflet=read_leaflet_files()
    )
    write_text(path, html)


def _get_chip_priority(feature: Feature, *, is_building: bool) -> int:
    """Return 1 if `feature` needs a review, 2 if it is flooded or cut off, 3 for other buildings, else 0: no chip."""
    fields = feature.fields
    if fields.get("state") == "unsure" or fields.get("review") == "reopened":
        return 1
    return 2 if fields.get("state") == "flooded" or fields.get("access") == "cut off" else 3 * is_building

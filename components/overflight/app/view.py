"""The situation of an incident as the app displays it: computed in memory, with the stored reviews."""

import io
import threading
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import shapely
from PIL import Image

from overflight.core.errors import InputError
from overflight.core.files import hash_values
from overflight.mapping.situation_builder import SituationBuilder
from overflight.ops.lines import get_representative_points
from overflight.photogrammetry.views import OrthorectifiedMosaic
from overflight.situation.routes import Router
from overflight.situation.site import BUILDINGS, WATER
from overflight.situation.situation import Situation
from overflight.situation.writers.basemap import create_basemaps, render_image_chip
from overflight.situation.writers.listing import VisibleFeatures, list_features
from overflight.situation.writers.page import MAX_BASEMAP_PIXELS
from overflight.situation.writers.page_data import PageOptions, build_page_data

_CACHED_FLIGHT_COUNT = 4
_MAX_MATCH_DEGREES = 0.00005


@dataclass(frozen=True)
class Snapshot:
    """The situation at one flight and one revision of the incident."""

    revision: str
    situation: Situation
    options: PageOptions
    flights: list[dict[str, Any]]
    """All flights of the incident, including later ones."""

    @cached_property
    def _features(self) -> VisibleFeatures:
        return VisibleFeatures.from_situation(self.situation, list_features(self.situation, BUILDINGS))

    @cached_property
    def _router(self) -> Router:
        return Router.from_situation(self.situation)

    @cached_property
    def data(self) -> dict[str, Any]:
        """The data of `build_page_data`, with `allFlights`, the `edits` as GeoJSON, and the URLs of the `basemaps`."""
        data = build_page_data(self.situation, self._features, self.options)
        paths = tuple(self.situation.orthophoto_paths)
        flight_count = len(data["totals"]["flights"])
        is_earlier_flight = flight_count < len(self.flights)
        query = f"flight={flight_count - 1 if is_earlier_flight else ''}&version={hash_values([*map(str, paths)])[:12]}"
        return data | {
            "revision": self.revision,
            "mosaicImages": [
                name
                for name, view in self.situation.survey.views_by_name.items()
                if isinstance(view, OrthorectifiedMosaic)
            ],
            "allFlights": self.flights,
            "isReadOnly": is_earlier_flight,
            "edits": self._list_edits(data["features"]),
            "basemaps": [
                {"bounds": bounds, "url": f"basemap?site={index}&{query}"}
                for index, (bounds, _) in enumerate(_encode_basemaps(paths))
            ],
        }

    def _list_edits(self, rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """Return the decisions as GeoJSON, each with the `featureKey` of the nearest of `rows` of its dimension."""
        reviews = self.situation.reference_layers.review
        edits = [decision.to_feature() for decision in reviews.decisions]
        outlines, first_row_index = reviews.outlines, 0
        for dimension, features in ((2, self._features.buildings), (1, self._features.roads)):
            indices = np.flatnonzero(shapely.get_dimensions(outlines) == dimension)
            tree = shapely.STRtree([feature.shape for feature in features])
            points = get_representative_points(outlines[indices])
            for index, feature_index in tree.query_nearest(points, _MAX_MATCH_DEGREES, all_matches=False).T.tolist():
                edits[indices[index]]["featureKey"] = rows[first_row_index + feature_index]["key"]
            first_row_index += len(features)
        return edits

    def get_basemap(self, site_index: int) -> bytes:
        """Return the WebP orthophoto of the site `site_index`."""
        basemaps = _encode_basemaps(tuple(self.situation.orthophoto_paths))
        if not 0 <= site_index < len(basemaps):
            raise InputError(f"site {site_index} does not exist: the incident has {len(basemaps)}. Reload the page.")
        return basemaps[site_index][1]

    def render_chip(self, key: str, size_px: int) -> bytes:
        """Return a WebP crop, `size_px` square, of the best image of the feature `key`."""
        shapes = [feature.shape for feature in (*self._features.buildings, *self._features.roads)]
        for index, row in enumerate(self.data["features"]):
            if row["key"] == key and row.get("image"):
                shape = shapes[index] if index < len(shapes) else self.situation.tables[WATER].shapes[row["index"]]
                return _encode_webp(
                    render_image_chip(shape, self.situation.survey.views_by_name[row["image"]], size_px)
                )
        raise InputError(f"no image shows the feature '{key}'. Reload the page.")

    def find_route(self, building_id: str) -> dict[str, Any]:
        """Return the `status`, `text` and GeoJSON `line` of the route to `building_id`, or its `blocking` points."""
        route = self._router.find_route(building_id)
        line = route.line and shapely.geometry.mapping(route.line)
        blocking = [{"latitude": segment.latitude, "longitude": segment.longitude} for segment in route.blocking]
        return {"status": route.status, "text": route.describe(), "line": line, "blocking": blocking}


class SnapshotCache:
    """Computes the snapshots of the incident in `directory`, one at a time, and keeps the last one of each flight."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._lock = threading.Lock()
        self._snapshots: dict[int | None, Snapshot] = {}

    @cached_property
    def _builder(self) -> SituationBuilder:
        return SituationBuilder(self._directory)

    def has_snapshot(self) -> bool:
        """Return True if the snapshot of the latest flight was computed at any revision."""
        return None in self._snapshots

    def get_snapshot(self, flight_index: int | None, revision: str | None) -> Snapshot:
        """Return the snapshot of `flight_index`, or of the latest flight for None, at `revision`.

        If `revision` is None, the snapshot that was last computed is returned, since a run is changing the directory.
        """
        if snapshot := revision is None and self._snapshots.get(flight_index):
            return snapshot
        with self._lock:
            snapshot = self._snapshots.get(flight_index)
            if snapshot and revision in (None, snapshot.revision):
                return snapshot
            if not (situation := self._builder.compute_situation(flight_index)):
                raise InputError("no input has a position. Add photos with GPS, or a georeferenced mosaic.")
            flights = self._builder.read_survey().list_flights()
            snapshot = Snapshot(revision or "", situation, self._builder.create_page_options(), flights)
            self._snapshots[flight_index] = snapshot
            return snapshot


def _encode_webp(image: Image.Image) -> bytes:
    encoded = io.BytesIO()
    image.save(encoded, "WEBP", quality=80, method=1)
    return encoded.getvalue()


@lru_cache(_CACHED_FLIGHT_COUNT)
def _encode_basemaps(orthophoto_paths: tuple[Path, ...]) -> list[tuple[tuple[float, ...], bytes]]:
    """Return the bounds and the WebP image of each of `orthophoto_paths`, which are named by their content."""
    return [
        (basemap.bounds, _encode_webp(basemap.image))
        for basemap in create_basemaps(orthophoto_paths, MAX_BASEMAP_PIXELS)
    ]

"""The georeferenced inputs of an output directory."""

from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

import numpy as np
import shapely

from overflight.core.arrays import Array
from overflight.ops.lines import get_representative_points
from overflight.photogrammetry.flights import ImagePass
from overflight.photogrammetry.views import OrthorectifiedImage


@dataclass
class Survey:
    """The georeferenced inputs of an output directory. The dictionaries are keyed by the name in the summary."""

    passes: list[ImagePass] = field(default_factory=list)
    """The views to blend, in which adjacent tiles are joined and duplicates are omitted."""
    footprints: dict[str, shapely.Geometry] = field(default_factory=dict)
    """The footprint of each georeferenced input in WGS84."""
    views_by_name: dict[str, OrthorectifiedImage] = field(default_factory=dict)
    """The view of each georeferenced input before adjacent tiles are joined."""
    flight_indices: dict[str, int] = field(default_factory=dict)
    """The flight of each georeferenced input, as an index into `list_flights`."""
    exclusion_reasons: dict[str, str] = field(default_factory=dict)
    """The reason why each other input is excluded."""
    pins: list[dict[str, Any]] = field(default_factory=list)
    """The excluded photos that show flooding, as `situation.json` lists them."""

    @property
    def capture_times(self) -> list[datetime]:
        """The capture times of the georeferenced inputs, without UTC offsets."""
        return [view.time.replace(tzinfo=None) for view in self.views_by_name.values() if view.time]

    def list_flights(self) -> list[dict[str, Any]]:
        """Return the first and last capture time and the input count of each flight, undated first, then oldest."""
        views_by_flight: dict[int, list[OrthorectifiedImage]] = {}
        for name, view in self.views_by_name.items():
            views_by_flight.setdefault(self.flight_indices[name], []).append(view)
        flights = []
        for _, views in sorted(views_by_flight.items()):
            labels = [view.time.isoformat(timespec="seconds") for view in views if view.time]
            flights.append({"from": min(labels, default=None), "to": max(labels, default=None), "inputs": len(views)})
        return flights

    def select_flights(self, last_flight_index: int) -> "Survey":
        """Return the survey of the flights up to and including `last_flight_index`."""
        names = [name for name in self.footprints if self.flight_indices[name] <= last_flight_index]
        return Survey(
            [image_pass for image_pass in self.passes if image_pass.flight_index <= last_flight_index],
            {name: self.footprints[name] for name in names},
            {name: self.views_by_name[name] for name in names},
            {name: self.flight_indices[name] for name in names},
            self.exclusion_reasons,
            self.pins,
        )

    def find_best_images(self, shapes: Array) -> Array:
        """Return for each of `shapes` (WGS84) the input of its newest flight in which it is most central, or None."""
        footprints = np.array(list(self.footprints.values()), object)
        points = get_representative_points(shapes)
        shape_indices, footprint_indices = shapely.STRtree(footprints).query(points, "intersects")
        centre_distances = (
            shapely.distance(points[shape_indices], shapely.centroid(footprints)[footprint_indices])
            / shapely.length(footprints)[footprint_indices]
        )
        flight_indices = np.array([self.flight_indices[name] for name in self.footprints])
        order = np.lexsort((-centre_distances, flight_indices[footprint_indices]))
        names = np.full(len(shapes), None, object)
        names[shape_indices[order]] = np.array(list(self.footprints), object)[footprint_indices[order]]
        return names

"""The vector layers, baseline result and reviews that the user supplies in addition to the imagery."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from overflight.core.files import hash_values
from overflight.data.layer_report import LayerReport
from overflight.data.map_options import MapOptions
from overflight.situation.capture_times import CaptureTimes
from overflight.situation.change import BaselineResult
from overflight.situation.review import Reviews
from overflight.situation.user_layers import UserLayer
from overflight.vectorization.permanent_water import PermanentWater


@dataclass(frozen=True)
class ReferenceLayers:
    """The parsed files of the `map` options that affect the situation."""

    permanent_water: PermanentWater | None = None
    buildings: UserLayer | None = None
    roads: UserLayer | None = None
    safe_places: UserLayer | None = None
    before: BaselineResult | None = None
    review: Reviews = field(default_factory=Reviews)
    capture_times: CaptureTimes = field(default_factory=CaptureTimes)
    """When each point was seen, to compare with the time of a review."""

    @classmethod
    def from_options(cls, options: MapOptions) -> Self:
        """Read the layers and the baseline that `options` name."""
        readers: dict[str, Callable[[Path], Any]] = {
            "permanent_water": lambda path: PermanentWater(
                path, options.permanent_water_layer, options.permanent_water_filter
            ),
            "buildings": lambda path: UserLayer.read_buildings(
                path, options.buildings_layer, options.buildings_filter, options.people
            ),
            "roads": lambda path: UserLayer.read_roads(path, options.roads_layer, options.roads_filter),
            "safe_places": UserLayer.read_shelters,
            "before": BaselineResult.from_path,
        }
        return cls(**{name: readers[name](path) for name, path in options.get_layer_paths().items() if name in readers})

    @property
    def reports(self) -> dict[str, LayerReport]:
        """What was taken from each layer, and what was passed over, by option name."""
        layers = {name: getattr(self, name) for name in ("buildings", "roads", "safe_places", "permanent_water")}
        return {name: layer.report for name, layer in layers.items() if layer and layer.report}

    @property
    def hash(self) -> str:
        layers = self.permanent_water, self.buildings, self.roads, self.safe_places, self.before
        return hash_values([layer and layer.hash for layer in layers], self.review.model_dump())

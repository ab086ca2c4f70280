"""The combined layers and totals of all sites."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import shapely

from overflight.analysis.states import State
from overflight.core.arrays import Array
from overflight.data.map_options import MapOptions
from overflight.data.situation_files import SITUATION_FORMAT
from overflight.situation.access import Access
from overflight.situation.addresses import compute_people_totals, merge_addresses
from overflight.situation.change import DRY_AGAIN, NEWLY_FLOODED, BaselineResult
from overflight.situation.feature_ids import BUILDING_PREFIX, FeatureIds
from overflight.situation.footprints import create_unobserved_outlines
from overflight.situation.reference_layers import ReferenceLayers
from overflight.situation.review import NO_BUILDING
from overflight.situation.review_coverage import describe_reviews, review_unobserved_features
from overflight.situation.road_tables import find_unobserved_roads, rank_roads, rank_water
from overflight.situation.route_graph import SAFE_PLACES, RouteGraph
from overflight.situation.site import BUILDINGS, REJECTED, ROADS, SURVEY, WATER
from overflight.situation.survey import Survey
from overflight.situation.tables import NO_SOURCE, Table

_STATES = (State.FLOODED, State.DRY, State.UNSURE, State.NOT_SEEN)


@dataclass(frozen=True)
class SiteResult:
    """The analysis of one site."""

    footprint: shapely.Geometry
    """The site's buffered footprint in WGS84."""
    tables: dict[str, Table]
    baseline: BaselineResult | None
    """The result before the site's newest flight."""
    orthophoto_path: Path
    classes_path: Path
    route_graph: RouteGraph
    messages: list[str]


@dataclass(frozen=True)
class Situation:
    """The data from which all output files of a situation are written."""

    tables: dict[str, Table]
    survey: Survey
    reference_layers: ReferenceLayers
    has_flood_states: bool
    """False for a land-cover model, whose features have no state."""
    feature_ids: FeatureIds = field(default_factory=FeatureIds)
    options: MapOptions = field(default_factory=MapOptions)
    sites: Sequence[SiteResult] = ()
    messages: list[str] = field(default_factory=list)
    """What the analyst must know before relying on the result."""
    is_provisional: bool = False
    """True while a run has mapped only the photos that cover the ground."""

    @property
    def orthophoto_paths(self) -> list[Path]:
        return [site.orthophoto_path for site in self.sites]

    @cached_property
    def route_graph(self) -> RouteGraph:
        return RouteGraph.from_sites([site.route_graph for site in self.sites])

    @classmethod
    def from_sites(
        cls,
        sites: Sequence[SiteResult],
        survey: Survey,
        reference_layers: ReferenceLayers,
        feature_ids: FeatureIds,
        options: MapOptions,
        *,
        has_flood_states: bool,
    ) -> Self:
        """Concatenate the tables of `sites`, and add the features of `reference_layers` that lie outside all sites.

        Args:
            sites: The largest site first.
            survey: The georeferenced inputs.
            reference_layers: The user's layers, baseline and reviews.
            feature_ids: The IDs of earlier runs, which are reused. New IDs are added to it.
            options: The stored options.
            has_flood_states: False for a land-cover model.
        """
        tables = {name: Table.from_tables([site.tables[name] for site in sites]) for name in sites[0].tables}
        buildings, roads, footprints = tables[BUILDINGS], tables[ROADS], [site.footprint for site in sites]
        if reference_layers.buildings:
            buildings = _add_unobserved_buildings(buildings, reference_layers.buildings.shapes)
        if reference_layers.roads:
            roads = Table.from_tables([roads, find_unobserved_roads(reference_layers.roads.shapes, footprints)])
        buildings, roads = review_unobserved_features(buildings, roads, reference_layers.review, footprints)
        messages = describe_reviews(buildings, roads, reference_layers.review, footprints)
        messages += dict.fromkeys(message for site in sites for message in site.messages)
        layer_shapes = None
        if reference_layers.buildings:
            buildings, merged_layer = merge_addresses(buildings, reference_layers.buildings)
            reference_layers = replace(reference_layers, buildings=merged_layer)
            layer_shapes = np.array([*merged_layer.shapes, None], object)[buildings["source"]]
        ids = feature_ids.assign_ids(BUILDING_PREFIX, buildings.shapes, layer_shapes)
        buildings = Table(buildings.shapes, {"id": ids} | buildings.columns)
        roads, tables[WATER] = rank_roads(roads, feature_ids), rank_water(tables[WATER], feature_ids)
        for table in (buildings, roads):
            labels = reference_layers.capture_times.get_labels(table.shapes)
            labels[table["state"] == State.NOT_SEEN] = None
            table.columns.update(seen_at=labels, image=survey.find_best_images(table.shapes))
        if baseline := _choose_baseline(sites, survey, reference_layers.before, messages):
            buildings.columns["change"] = baseline.detect_building_changes(buildings)
            roads.columns.update(baseline.detect_road_changes(roads))
        is_rejected = buildings["review"] == NO_BUILDING
        tables |= {BUILDINGS: buildings.select_rows(~is_rejected), ROADS: roads}
        tables[SURVEY] = reference_layers.capture_times.split_polygons(tables[SURVEY])
        if is_rejected.any():
            tables[REJECTED] = buildings.select_rows(is_rejected)
        situation = cls(tables, survey, reference_layers, has_flood_states, feature_ids, options, sites, messages)
        if any(len(site.route_graph.safe_places) for site in sites):
            tables[SAFE_PLACES] = situation.route_graph.list_safe_places()
        return situation

    def compute_totals(self) -> dict[str, Any]:
        """Return the content of `situation.json`."""
        buildings, roads, water = (self.tables[name] for name in (BUILDINGS, ROADS, WATER))
        totals: dict[str, Any] = {"format": SITUATION_FORMAT, "provisional": self.is_provisional}
        if self.has_flood_states:
            totals["buildings"] = {state.name.lower(): int((buildings["state"] == state).sum()) for state in _STATES}
            totals["buildings"]["cut_off"] = int((buildings["access"] == Access.CUT_OFF).sum())
            totals["access"] = {level.name.lower(): int((buildings["access"] == level).sum()) for level in Access}
            totals["road_m"] = {
                state.name.lower(): _sum_values(roads["length_m"], roads["state"] == state) for state in _STATES
            }
            totals["flood_water_m2"] = _sum_values(water["area_m2"], ~water["permanent"])
            totals["unsure_water_m2"] = _sum_values(water["area_m2"], water["unsure"])
            if "people" in buildings.columns:
                totals["people"] = compute_people_totals(buildings)
            if "change" in buildings.columns:
                totals["change"] = {
                    change.replace(" ", "_"): {
                        "buildings": int((buildings["change"] == change).sum()),
                        "road_m": _sum_values(roads["change_m"], roads["change"] == change),
                    }
                    for change in (NEWLY_FLOODED, DRY_AGAIN)
                }
        else:
            totals |= {"buildings": {"total": len(buildings)}, "road_m": {"total": _sum_values(roads["length_m"])}}
        totals["counts"] = {
            name: len(table)
            for name, table in self.tables.items()
            if name not in (REJECTED, ROADS, SAFE_PLACES, WATER, SURVEY)
        }
        totals["surveyed_m2"] = _sum_values(self.tables[SURVEY]["area_m2"])
        times = self.survey.capture_times
        totals["flown"] = {"from": min(times).isoformat(), "to": max(times).isoformat()} if times else None
        totals["flights"] = self.survey.list_flights()
        totals["inputs"] = {"placed": len(self.survey.footprints), "not_placed": len(self.survey.exclusion_reasons)}
        totals["left_out"] = [
            {"image": image, "reason": reason} for image, reason in sorted(self.survey.exclusion_reasons.items())
        ]
        totals["pins"] = self.survey.pins
        totals["layers"] = {name: report.to_dict() for name, report in self.reference_layers.reports.items()}
        totals["messages"] = self.messages
        return totals


def _choose_baseline(
    sites: Sequence[SiteResult], survey: Survey, before: BaselineResult | None, messages: list[str]
) -> BaselineResult | None:
    """Return `before`, or else the previous flights of `sites`. If `before` is not earlier, append to `messages`."""
    if before:
        last_time = max(survey.capture_times, default=None)
        if not (before.flown_at and last_time and before.flown_at > last_time):
            return before
        messages.append(
            f"--before was flown at {before.flown_at:%Y-%m-%d %H:%M}, later than this imagery of "
            f"{last_time:%Y-%m-%d %H:%M}, so no change against it is reported. Swap the two, or give --before none."
        )
    baselines = [site.baseline for site in sites if site.baseline]
    return BaselineResult.from_disjoint(baselines) if baselines else None


def _sum_values(values: Array, selection: Array | slice = slice(None)) -> float:
    return round(float(values[selection].sum()), 1)


def _add_unobserved_buildings(buildings: Table, reference_shapes: Array) -> Table:
    """Return `buildings` with exactly one row for each of `reference_shapes`.

    A row from a site that observed the building is preferred. A building outside all sites is `NOT_SEEN`.
    """
    row_indices = np.setdiff1d(np.arange(len(reference_shapes)), buildings["source"])
    outlines = create_unobserved_outlines(reference_shapes[row_indices])
    default_columns = {"access": Access.UNKNOWN, "route": Access.UNKNOWN, "area_m2": np.nan}
    unobserved = Table.from_columns(
        outlines, state=State.NOT_SEEN, confidence=0.0, review=None, source=row_indices, **default_columns
    )
    buildings = Table.from_tables([buildings, unobserved])
    sources = buildings["source"]
    order = np.lexsort((buildings["state"] == State.NOT_SEEN, sources, sources == NO_SOURCE))
    return buildings.select_rows(
        order[(np.diff(sources[order], prepend=NO_SOURCE) != 0) | (sources[order] == NO_SOURCE)]
    )

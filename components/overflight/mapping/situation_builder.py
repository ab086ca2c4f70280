"""The situation as a function of an output directory's record: its inputs, layers, options and reviews."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import rasterio
import shapely

from overflight.core.errors import InputError, format_truncated_list
from overflight.core.files import hash_values
from overflight.data.map_options import get_flag
from overflight.data.mosaic import create_gdal_environment
from overflight.data.situation_files import get_site_filename
from overflight.mapping.inputs import normalise_path
from overflight.mapping.output import ResultStore
from overflight.mapping.records import FEATURE_IDS
from overflight.mapping.settings import StoredSettings, read_settings
from overflight.mapping.site_cache import BlendedSite, SiteCache
from overflight.mapping.survey import build_survey
from overflight.photogrammetry.blending import group_into_sites
from overflight.photogrammetry.flights import ImagePass, Order
from overflight.situation.capture_times import CaptureTimes
from overflight.situation.change import BaselineResult
from overflight.situation.depth import add_depths
from overflight.situation.feature_ids import FeatureIds
from overflight.situation.reference_layers import ReferenceLayers
from overflight.situation.review import Reviews
from overflight.situation.review_store import ReviewStore
from overflight.situation.site import BUILDINGS, ROADS, Site
from overflight.situation.situation import SiteResult, Situation
from overflight.situation.survey import Survey
from overflight.situation.writers.files import PageOptions
from overflight.vectorization.prediction_raster import PredictionRaster

_MAX_LISTED_INPUTS = 4
_CONFLICT_MESSAGES = {
    Order.UNKNOWN: "{names} disagree on where the water is, and their order is unknown, so the state there is unsure. "
    "Map each again with its own --flown-at TIME.",
    Order.SAME_FLIGHT: "{names} show water that is gone later on the same day. Cameras' clocks may be hours apart, "
    "so the state there is unsure. Review it, or correct a wrong time with --flown-at TIME.",
}


class SituationBuilder:
    """Computes the situation of `output_directory` from its caches. It loads no model, and writes no output file.

    An instance keeps the layers, the survey and the earlier flights in memory while they are unchanged.
    """

    def __init__(self, output_directory: Path, reference_layers: ReferenceLayers | None = None) -> None:
        """`reference_layers`, if given, were read from the options that `output_directory` stores now."""
        self.store = ResultStore(normalise_path(Path(output_directory)))
        self._settings = self._read_settings()
        self._layers = reference_layers or ReferenceLayers.from_options(self._settings.options)
        self._survey_key = ""
        self._survey = Survey()
        self._baselines: dict[Path, BaselineResult] = {}
        self._used_directories: set[Path] = set()

    def _read_settings(self) -> StoredSettings:
        if settings := read_settings(self.store):
            return settings
        directory = self.store.directory
        raise InputError(f"{directory} stores no settings. Run `overflight map --out {directory}` first.")

    @property
    def _site_cache(self) -> SiteCache:
        manifest = self._settings.manifest
        ensemble_spec = (self._settings.options.ensemble and manifest.ensemble) or manifest.student
        return SiteCache(self.store.state_directory / "sites", manifest, ensemble_spec)

    def read_survey(self) -> Survey:
        """Return the georeferenced inputs, after reading the settings and the records again."""
        settings = self._read_settings()
        if settings != self._settings:
            self._layers = ReferenceLayers.from_options(settings.options)
            self._settings, self._baselines, self._survey_key = settings, {}, ""
        records = self.store.read_records()
        key = hash_values([(record.name, record.result.image, record.view_key) for record in records])
        if key != self._survey_key:
            with create_gdal_environment():
                self._survey = build_survey(self.store, records, settings)
            self._survey_key = key
        return self._survey

    def compute_situation(self, until: int | None = None, depth_directory: Path | None = None) -> Situation | None:
        """Return the situation with the stored reviews, or None if no input is georeferenced.

        `until` is an index into `Survey.list_flights`. Later flights are then omitted, and so are the reviews.
        The depth rasters are written into `depth_directory`, if it is given and a terrain model is stored.
        """
        survey = self.read_survey()
        if not survey.passes:
            return None
        is_undated = [survey.views_by_name[name].time is None for name in survey.footprints]
        reviews = ReviewStore(self.store.directory).read()
        reviews = reviews.flag_new_inputs(np.array([*survey.footprints.values()]), is_undated)
        if until is not None and until < max(survey.flight_indices.values()):
            survey, reviews = survey.select_flights(until), Reviews()
        with create_gdal_environment():
            sites = [self._get_site(passes) for passes in group_into_sites(survey.passes)]
            results = [self._analyse_site(site, reviews) for site in sites]
        layers = replace(self._layers, review=reviews, capture_times=_get_capture_times(sites))
        situation = Situation.from_sites(
            results,
            survey,
            layers,
            FeatureIds.from_file(self.store.state_directory / FEATURE_IDS),
            self._settings.options,
            has_flood_states=bool(self._settings.manifest.scheme.flooded_indices),
        )
        if situation.has_flood_states:
            situation.messages[:0] = _describe_conflicts(sites, survey)
        situation.messages.extend(self._describe_disjoint_layers(results))
        if terrain_path := self._settings.options.dem:
            paths = [
                depth_directory / get_site_filename("depth", index) for index in range(len(sites)) if depth_directory
            ]
            class_paths, scheme = [site.classes_path for site in sites], self._settings.manifest.scheme
            situation.messages.extend(add_depths(situation.tables, class_paths, scheme, terrain_path, paths or None))
        return situation

    def create_page_options(self, storage_key: str | None = None) -> PageOptions:
        """Return the stored options of the page. By default `storage_key` is that of the last written situation."""
        options = self._settings.options
        names = {record.result.image: record.name for record in self.store.read_records()}
        storage_key = storage_key or self.store.read_situation_manifest().first_key
        return PageOptions(options.show_fields or (), options.incident, options.author, storage_key, names)

    def remove_unused_caches(self) -> None:
        """Delete the cached sites that `compute_situation` has not used."""
        self._site_cache.remove_other_sites(self._used_directories)

    def _get_site(self, passes: Sequence[ImagePass]) -> BlendedSite:
        site = self._site_cache.get_site(passes)
        self._used_directories.add(site.directory)
        return site

    def _analyse_site(self, blended_site: BlendedSite, reviews: Reviews) -> SiteResult:
        """Return the tables of `blended_site`. Its drier passes, and `--before`, supply the features under water."""
        baseline = self._compute_baseline(blended_site.passes)
        hidden_passes = [blended_site.passes[index] for index in blended_site.report.hidden_regions]
        hidden_baselines = [self._analyse_passes([image_pass]) for image_pass in hidden_passes]
        baselines = [result for result in (baseline, *hidden_baselines, self._layers.before) if result]
        layers = replace(
            self._layers,
            before=BaselineResult.from_overlapping(baselines) if baselines else None,
            review=reviews,
            capture_times=_get_capture_times([blended_site]),
        )
        with rasterio.open(blended_site.prediction_path) as raster:
            prediction = PredictionRaster(raster, blended_site.is_uncertain)
            site = Site(prediction, self._settings.manifest, layers, blended_site.directory / "site.npz")
            paths = blended_site.orthophoto_path, blended_site.classes_path
            return SiteResult(
                site.buffered_footprint, site.build_tables(), baseline, *paths, site.build_route_graph(), site.messages
            )

    def _compute_baseline(self, passes: Sequence[ImagePass]) -> BaselineResult | None:
        """Return the unreviewed result of the dated `passes` before their newest flight, or None if there are none."""
        dated_passes = [image_pass for image_pass in passes if image_pass.time]
        earlier_passes = [
            image_pass for image_pass in dated_passes if image_pass.flight_index < dated_passes[-1].flight_index
        ]
        if not earlier_passes or not self._settings.manifest.scheme.flooded_indices:
            return None
        return self._analyse_passes(earlier_passes)

    def _analyse_passes(self, passes: Sequence[ImagePass]) -> BaselineResult:
        """Return the buildings and roads that `passes` show, without reviews."""
        baselines = []
        for site in map(self._get_site, group_into_sites(passes)):
            if site.directory not in self._baselines:
                tables = self._analyse_site(site, Reviews()).tables
                key = hash_values(site.directory.name, self._layers.hash)
                self._baselines[site.directory] = BaselineResult.from_tables(tables[BUILDINGS], tables[ROADS], key)
            baselines.append(self._baselines[site.directory])
        return BaselineResult.from_disjoint(baselines)

    def _describe_disjoint_layers(self, sites: Sequence[SiteResult]) -> list[str]:
        layers = self._layers
        trees = {name: layer.tree for name in ("buildings", "roads", "safe_places") if (layer := getattr(layers, name))}
        if layers.before:
            trees["before"] = shapely.STRtree(np.append(layers.before.buildings.shapes, layers.before.roads.shapes))
        if layers.permanent_water:
            trees["permanent_water"] = layers.permanent_water.tree
        footprints = [site.footprint for site in sites]
        consequences = {"permanent_water": "has no water on the imagery, so all water counts as flood water"}
        paths = self._settings.options.get_layer_paths()
        return [
            f"{get_flag(name)} {paths[name].name} {consequences.get(name, 'has no feature on the imagery')}. "
            "Check its area and its coordinate system."
            for name, tree in trees.items()
            if not tree.query(footprints).size
        ]


def _get_capture_times(sites: Sequence[BlendedSite]) -> CaptureTimes:
    return CaptureTimes.from_regions(
        [(region, site.passes[index].time) for site in sites for index, region in site.report.regions.items()]
    )


def _describe_conflicts(sites: Sequence[BlendedSite], survey: Survey) -> list[str]:
    """Return a message for each `Order` of passes that disagree in `sites`, which names the inputs of `survey`."""
    messages = []
    tree, names = shapely.STRtree(list(survey.footprints.values())), np.array(list(survey.footprints), object)
    for order, message in _CONFLICT_MESSAGES.items():
        if conflicts := [site.report.conflicts[order] for site in sites if order in site.report.conflicts]:
            conflict_names = names[np.unique(tree.query(conflicts, "intersects")[1])]
            undated_first = sorted(conflict_names, key=lambda name: bool(survey.views_by_name[name].time))
            messages.append(message.format(names=format_truncated_list(undated_first, _MAX_LISTED_INPUTS)))
    return messages

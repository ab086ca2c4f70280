"""One run of `map`: it adds inputs, layers and reviews to the record of an output directory, and writes its files."""

import logging
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from overflight.bundle.layout import DEFAULT_MODEL, MANIFEST_FILENAME, resolve_bundle_directory
from overflight.core.errors import InputError, format_truncated_list
from overflight.data.map_options import MapOptions, format_docstring_arguments, get_flag
from overflight.data.read_options import ReadOptions
from overflight.data.situation_files import SITUATION_GPKG, SITUATION_HTML
from overflight.mapping.inputs import InputFile, find_inputs, normalise_path
from overflight.mapping.mapper import InputResult, MapJob, Mapper
from overflight.mapping.output import ResultStore, describe_write_error
from overflight.mapping.plan import plan_run, select_records
from overflight.mapping.provisional import select_covering_photos
from overflight.mapping.records import MODEL, POINTS, POINTS_GEOJSON, REPORT, SUMMARY, InputRecord
from overflight.mapping.run_checks import check_same_scheme, read_reference_layers
from overflight.mapping.run_files import write_run_files
from overflight.mapping.settings import StoredSettings, read_settings, save_settings
from overflight.mapping.summary import Row, Status
from overflight.mapping.videos import NO_VIDEO_POSITION, expand_videos, remove_unused_frames

if TYPE_CHECKING:
    from overflight.situation.reference_layers import ReferenceLayers

log = logging.getLogger(__name__)

Distributor = Callable[[MapJob, list[InputFile]], list[InputResult]]
"""A function that maps inputs remotely, such as on a Dask cluster."""
_PREDICTION_OPTIONS = ("ensemble", "bands", "scale", "resolution")
"""Stored only once an input was mapped with them, since only then are they known to suit the imagery."""
_MAX_LISTED_INPUTS = 10


def map_imagery(  # noqa: D417 - The arguments of `MapOptions` are inserted into the docstring below.
    inputs: str | Path | Sequence[str | Path],
    out: str | Path,
    model: str | Path | None = None,
    *,
    ensemble: bool | None = None,
    bands: Sequence[int] | None = None,
    scale: tuple[float, float] | Literal["auto"] | None = None,
    resolution: float | Literal["native"] | None = None,
    permanent_water: str | Path | None = None,
    geojson: bool | None = None,
    buildings: str | Path | None = None,
    roads: str | Path | None = None,
    safe_places: str | Path | None = None,
    before: str | Path | None = None,
    review: str | Path | None = None,
    spread: Distributor | None = None,
    **options: Any,
) -> list[Row]:
    """Map the photos and mosaics in `inputs` into the directory `out`, as `overflight map` does.

    An option that is None keeps the value that `out` stores, and the value "none" deletes it.

    Args:
        inputs: Photos, videos, mosaics, or directories of them. It may be empty, to apply a layer or a review to `out`.
        out: The output directory.
        model: A bundle directory, or "default" for the packaged flood model. By default the model that `out` stores.
        {option_arguments}
        spread: A function that maps the inputs remotely, such as on a Dask cluster.

    Returns:
        The rows of `summary.csv` for `inputs`. The row of an invalid file has the `status` "failed" and a `reason`.
    """
    options |= {"ensemble": ensemble, "bands": bands, "scale": scale, "resolution": resolution, "geojson": geojson}
    options |= {"buildings": buildings, "roads": roads, "safe_places": safe_places, "before": before, "review": review}
    given_options = MapOptions.from_keywords(permanent_water=permanent_water, **options)
    input_paths = [Path(input_path) for input_path in ([inputs] if isinstance(inputs, str | Path) else inputs)]
    store = ResultStore(normalise_path(Path(out)))
    with _convert_write_errors(store):
        return _Run(store, input_paths, model, given_options).execute(spread)


map_imagery.__doc__ = (map_imagery.__doc__ or "").format(option_arguments=format_docstring_arguments(indent=8))


@contextmanager
def _convert_write_errors(store: ResultStore) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if message := describe_write_error(error, store.directory):
            raise InputError(f"{message} Then run the command again: finished inputs are kept.") from error
        raise


class _Run:
    """The state of one call of `map_imagery`."""

    def __init__(
        self, store: ResultStore, input_paths: list[Path], model: str | Path | None, given_options: MapOptions
    ) -> None:
        self.store = store
        self.input_paths = input_paths
        self.given_model = model
        self.given_options = given_options
        self.stored_settings = read_settings(store)
        stored_options = self.stored_settings.options if self.stored_settings else MapOptions()
        self.options = stored_options.merge_options(given_options)
        self.inputs: list[InputFile] = []
        if input_paths and not given_options.remove:
            options = self.options
            self.inputs = find_inputs(input_paths, ReadOptions(options.bands, options.scale, options.resolution))
        elif not store.state_directory.is_dir():
            raise InputError(f"{store.directory} is not a result of `overflight map`. Give photos or mosaics to map.")
        for name in ("remove", "flown_at"):
            if getattr(given_options, name) and not input_paths:
                raise InputError(f"{get_flag(name)} applies to the inputs of the command, and it has none. Name them.")

    @cached_property
    def model(self) -> str:
        """The value of `StoredSettings.model` for this run."""
        if self.given_model is None and self.stored_settings:
            return self.stored_settings.model
        is_default = self.given_model in (None, DEFAULT_MODEL)
        return DEFAULT_MODEL if is_default else str(resolve_bundle_directory(self.given_model or "").absolute())

    @cached_property
    def mapper(self) -> Mapper:
        if self.model != DEFAULT_MODEL and not Path(self.model, MANIFEST_FILENAME).is_file():
            raise InputError(f"the model of {self.store.directory} is no longer at {self.model}. Give --model.")
        return Mapper(MapJob(resolve_bundle_directory(self.model).absolute(), self.store.directory, self.options))

    def _create_settings(self) -> StoredSettings:
        """Return the settings of this run. The model is loaded only if there are inputs, or it was not stored."""
        if self.stored_settings and not self.inputs and self.given_model is None:
            return self.stored_settings.model_copy(update={"options": self.options})
        bundle = self.mapper.bundle
        return StoredSettings(options=self.options, model=self.model, manifest=bundle.manifest, origin=bundle.origin())

    def execute(self, spread: Distributor | None) -> list[Row]:
        """Update the output directory, and return the summary rows of the inputs."""
        store = self.store
        settings = self._create_settings()
        reference_layers = read_reference_layers(settings, self.given_options, self.inputs, store.directory)
        protected_paths = [Path(self.model), *self.given_options.get_layer_paths().values()]
        with store.acquire_lock(self.inputs, protected_paths):
            if read_settings(store) != self.stored_settings:
                raise InputError(f"another run has changed {store.directory}. Run the command again.")
            store.check_run_files([SUMMARY, REPORT, MODEL, POINTS, *([POINTS_GEOJSON] if self.options.geojson else [])])
            if not self.stored_settings and any(record.result.position for record in store.read_records()):
                settings, reference_layers = self._upgrade_directory(settings), None
            removed_records = select_records(self.input_paths, store.read_records()) if self.options.remove else []
            self.inputs = expand_videos(self.inputs, store)
            plan = plan_run(self.inputs, store.read_records(), self.input_paths, self.options.flown_at)
            check_same_scheme([record for record in plan.retained_records if record not in removed_records], settings)
            if self.inputs:
                self.mapper.check_replaceable(plan.inputs)
            self._store_reviews()
            settings = self._save_layers(settings)
            self._remove_records(removed_records)
            self._log_stored_options()
            early_names = self._write_provisional_situation(plan.inputs, settings, reference_layers, spread)
            records = self._map_inputs(plan.inputs, spread, early_names)
            mapped_names = {record.name for record in records if record.result.status == Status.OK}
            for record, successor in plan.stale_records:
                if successor is None or successor.name in mapped_names:
                    store.remove_result(record)
            stored_records = store.read_records()
            run_names = {record.name for record in records} | {record.name for record, _ in plan.stale_records}
            if not mapped_names and any(record.files and record.name in run_names for record in stored_records):
                log.warning("Nothing could be mapped, so the earlier results in %s stay as they were.", store.directory)
                return [record.row for record in records]
            if mapped_names or not self.inputs:
                settings = save_settings(store, settings)
            settings = read_settings(store) or settings
            records = self._rescale_photos(plan.inputs, records, settings, spread)
            remove_unused_frames(plan.inputs, store)
            retained_records = [record for record in plan.retained_records if record not in removed_records]
            all_records = self._update_situation(retained_records + records, settings, reference_layers)
            write_run_files(store, all_records, settings)
        return [record.row for record in all_records[len(retained_records) :]]

    def _upgrade_directory(self, settings: StoredSettings) -> StoredSettings:
        from overflight.mapping.upgrade import upgrade_directory

        check_same_scheme(self.store.read_records() if not self.inputs else [], settings)
        with self.store.create_staging_directory() as scratch_directory:
            recovered_options = MapOptions.from_keywords(**upgrade_directory(self.store, scratch_directory))
            options = recovered_options.merge_options(self.given_options)
            for name in recovered_options.model_fields_set - self.given_options.model_fields_set:
                log.info(
                    "%s was taken from the earlier %s. Give your own file to replace it.",
                    get_flag(name),
                    SITUATION_GPKG,
                )
            return self._save_layers(settings.model_copy(update={"options": options}))

    def _store_reviews(self) -> None:
        if self.options.review or (self.store.directory / SITUATION_GPKG).exists():
            from overflight.situation.review_store import ReviewStore

            ReviewStore(self.store.directory).update(self.options.review)

    def _save_layers(self, settings: StoredSettings) -> StoredSettings:
        """Store the layers of `settings`, so that they outlive a killed run. Return `settings` with the copies."""
        previous_settings = self.stored_settings or settings.model_copy(update={"options": MapOptions()})
        previous_values = {name: getattr(previous_settings.options, name) for name in _PREDICTION_OPTIONS}
        options = settings.options.model_copy(update=previous_values)
        copies = save_settings(self.store, previous_settings.model_copy(update={"options": options})).options
        return settings.model_copy(update={"options": settings.options.model_copy(update=copies.get_layer_paths())})

    def _remove_records(self, records: list[InputRecord]) -> None:
        if records:
            images = sorted(record.result.image for record in records)
            log.warning(
                "Removing the results of %d inputs: %s", len(images), format_truncated_list(images, _MAX_LISTED_INPUTS)
            )
        for record in records:
            self.store.remove_result(record)

    def _log_stored_options(self) -> None:
        names = [
            name
            for name in _PREDICTION_OPTIONS
            if getattr(self.options, name) and not getattr(self.given_options, name)
        ]
        if names and self.inputs:
            log.info("Stored options apply: %s.", self.options.format_flags(names))

    def _write_provisional_situation(
        self,
        inputs: list[InputFile],
        settings: StoredSettings,
        reference_layers: "ReferenceLayers | None",
        spread: Distributor | None,
    ) -> set[str]:
        """Map the few new `inputs` that cover the ground, write their situation, and return their names."""
        new_inputs = [input_file for input_file in inputs if not self.store.find_record(input_file)]
        if not (early_inputs := select_covering_photos(new_inputs)):
            return set()
        from overflight.mapping.situation_update import update_situation  # GDAL is slow to load.

        if any(record.result.position for record in self._map_inputs(early_inputs, spread)):
            settings = save_settings(self.store, settings)
            pending_count = len(new_inputs) - len(early_inputs)
            update_situation(self.store, settings, reference_layers, self.options.review, pending_count)
            log.info(
                "A provisional situation from %d photos is ready: %s",
                len(early_inputs),
                self.store.directory / SITUATION_HTML,
            )
        return {input_file.name for input_file in early_inputs}

    def _map_inputs(
        self, inputs: list[InputFile], spread: Distributor | None, early_names: Container[str] = ()
    ) -> list[InputRecord]:
        if not inputs:
            return []
        results = spread(self.mapper.job, inputs) if spread else self.mapper.map_inputs(inputs)
        if reused_count := sum(not result.processed and result.record.name not in early_names for result in results):
            log.info("%d inputs were already mapped with this model, and were kept.", reused_count)
        return [result.record for result in results]

    def _rescale_photos(
        self, inputs: list[InputFile], records: list[InputRecord], settings: StoredSettings, spread: Distributor | None
    ) -> list[InputRecord]:
        """Predict those `inputs` again whose tags gave a wrong scale, and return their `records` updated."""
        if not any(record.result.position and not record.mosaic for record in records):
            return records
        from overflight.mapping.rescaling import find_misscaled_inputs  # GDAL is slow to load.

        if not (inputs := find_misscaled_inputs(inputs, self.store, settings)):
            return records
        log.info("Predicting %d photos again, at the scale that their overlaps give.", len(inputs))
        self.mapper.check_replaceable(inputs)
        new_records = {record.name: record for record in self._map_inputs(inputs, spread)}
        return [new_records.get(record.name, record) for record in records]

    def _update_situation(
        self, records: list[InputRecord], settings: StoredSettings, reference_layers: "ReferenceLayers | None"
    ) -> list[InputRecord]:
        """Write the situation if any of `records` has a position, and return them with `exclusion_reason` set."""
        if not any(record.result.position for record in records) and not self.store.read_situation_manifest().names:
            for record in (record for record in records if record.video_id):
                record.result = record.result.model_copy(update={"exclusion_reason": NO_VIDEO_POSITION})
            return records
        # GDAL is slow to load, and many photos have no position.
        from overflight.mapping.situation_update import update_situation
        from overflight.mapping.tile_groups import update_tile_groups

        get_bundle = (lambda: self.mapper.mosaic_bundle) if self.inputs else None
        options = settings.options
        read_options = ReadOptions(options.bands, options.scale, options.resolution)
        update_tile_groups(self.store, self.store.read_records(), get_bundle, read_options)
        manifest = update_situation(self.store, settings, reference_layers, self.options.review)
        for message in manifest.messages:
            log.warning("%s", message)
        for record in records:
            exclusion_reason = manifest.left_out.get(record.result.image, "")
            record.result = record.result.model_copy(update={"exclusion_reason": exclusion_reason})
        return records

"""Writing the situation's files into an output directory, unless its record is unchanged."""

import logging
import shutil
from collections.abc import Sequence
from dataclasses import replace
from itertools import count
from pathlib import Path

from overflight import __version__
from overflight.core.files import hash_values
from overflight.core.output_manifest import OutputConflictError
from overflight.data.situation_files import BUILDINGS_CSV, SITUATION_FILES, SITUATION_GPKG, get_site_filename
from overflight.mapping.output import ResultStore
from overflight.mapping.records import FEATURE_IDS, InputRecord, SituationManifest
from overflight.mapping.settings import StoredSettings
from overflight.mapping.situation_builder import SituationBuilder
from overflight.situation.reference_layers import ReferenceLayers
from overflight.situation.review_store import ReviewStore
from overflight.situation.writers.files import write_situation_files

log = logging.getLogger(__name__)

_FIRST_SITE_RASTERS = get_site_filename("orthophoto", 0), get_site_filename("classes", 0)
_REVIEWABLE_FILES = BUILDINGS_CSV, SITUATION_GPKG
_PROVISIONAL_MESSAGE = (
    "This situation is provisional: {} more inputs are still to be mapped, and any state or total may change. "
    "If `map` was stopped, run the same command again."
)


def update_situation(
    store: ResultStore,
    settings: StoredSettings,
    reference_layers: ReferenceLayers | None,
    review_path: Path | None,
    pending_count: int = 0,
) -> SituationManifest:
    """Write the situation of the records and reviews in `store`, and return its manifest.

    Args:
        store: The locked output directory.
        settings: The settings that it stores.
        reference_layers: The layers of `settings`, if they were read already.
        review_path: The file that `--review` gave. If it is an output that was edited in place, it is renamed.
        pending_count: The number of inputs still to be mapped. Unless it is 0, the situation is marked provisional,
            and its feature IDs are not stored, so that the final ones do not depend on it.
    """
    records = store.read_records()
    options = settings.options
    previous_manifest = store.read_situation_manifest()
    key = hash_values(
        __version__,
        pending_count,
        sorted((record.result.image, record.result.status, record.view_key, record.run_id) for record in records),
        options.model_dump_json().replace(str(store.directory), ""),
        settings.origin["bundle"],
        ReviewStore(store.directory).read().model_dump_json(),
    )
    _rename_reviewed_output(store, previous_manifest, review_path)
    if (
        previous_manifest.key == key
        and previous_manifest.replacing is None
        and all((store.directory / name).exists() for name in previous_manifest.files)
    ):
        return previous_manifest
    _check_replaceable(store, previous_manifest)
    builder = SituationBuilder(store.directory, reference_layers)
    manifest = SituationManifest(
        key=key, first_key=previous_manifest.first_key or key, left_out=builder.read_survey().exclusion_reasons
    )
    with store.create_staging_directory() as staging_directory:
        if situation := builder.compute_situation(depth_directory=staging_directory):
            for site_index, site in enumerate(situation.sites):
                shutil.copyfile(site.orthophoto_path, staging_directory / get_site_filename("orthophoto", site_index))
                shutil.copyfile(site.classes_path, staging_directory / get_site_filename("classes", site_index))
            situation.messages.extend(_describe_other_models(records, settings))
            if pending_count:
                situation = replace(situation, is_provisional=True)
                situation.messages.insert(0, _PROVISIONAL_MESSAGE.format(pending_count))
            page_options = builder.create_page_options(manifest.first_key)
            write_situation_files(
                staging_directory, situation, page_options, settings.manifest.scheme, geojson=bool(options.geojson)
            )
            if situation.has_flood_states:
                situation.route_graph.save_file(staging_directory)
            if not pending_count:
                situation.feature_ids.save_file(store.state_directory / FEATURE_IDS)
            manifest.messages = situation.messages
        store.install_situation(staging_directory, manifest)
    builder.remove_unused_caches()
    return manifest


def _check_replaceable(store: ResultStore, manifest: SituationManifest) -> None:
    """Raise `OutputConflictError` if a file of the situation differs from `manifest`."""
    names = {*manifest.names, *SITUATION_FILES, *_FIRST_SITE_RASTERS}
    if modified_paths := manifest.find_modified_files(store.directory, names):
        reviewed_paths = [path for path in modified_paths if path.name in _REVIEWABLE_FILES]
        remedy = f" If you filled in its column review, pass --review {reviewed_paths[0]}." if reviewed_paths else ""
        raise OutputConflictError(modified_paths, remedy)


def _rename_reviewed_output(store: ResultStore, manifest: SituationManifest, review_path: Path | None) -> None:
    for path in manifest.find_modified_files(store.directory, _REVIEWABLE_FILES) if review_path else ():
        if review_path and path.resolve() == review_path.resolve():
            candidates = (path.with_stem(f"{path.stem}.reviewed-{number}") for number in count(1))
            new_path = next(candidate for candidate in candidates if not candidate.exists())
            for suffix in ("-wal", "-shm", ""):
                if (old_path := Path(f"{path}{suffix}")).exists():
                    old_path.rename(f"{new_path}{suffix}")
            log.info("The reviews in %s were stored. Your edited file is now %s.", path.name, new_path)


def _describe_other_models(records: Sequence[InputRecord], settings: StoredSettings) -> list[str]:
    images = sorted(
        record.result.image
        for record in records
        if record.files and record.model not in ("", settings.origin["bundle"])
    )
    if not images:
        return []
    return [
        f"Inputs that another model predicted: {len(images)}, such as {images[0]}. "
        "Their predictions are still used. Map them again to renew those."
    ]

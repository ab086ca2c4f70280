"""Selection of the photos to predict again, because their fitted scale differs from the one that their tags gave."""

from collections.abc import Sequence
from dataclasses import replace

from overflight.data.images import compute_working_size
from overflight.mapping.inputs import InputFile
from overflight.mapping.output import ResultStore
from overflight.mapping.prediction_cache import PHOTO_SUFFIX, get_cache_path
from overflight.mapping.settings import StoredSettings
from overflight.mapping.survey import read_pose_entries
from overflight.photogrammetry.photo_cache import PhotoCache

_MAX_RESOLUTION_RATIO = 1.35
"""Slightly above the deviation from the model's resolution that `compute_working_size` accepts."""
_MIN_SIZE_RATIO = 1.1


def find_misscaled_inputs(inputs: Sequence[InputFile], store: ResultStore, settings: StoredSettings) -> list[InputFile]:
    """Return those of the mapped `inputs` that `store` predicted far from the model's resolution, with their scale."""
    input_spec = settings.manifest.input_spec
    if settings.options.resolution or not input_spec.ground_resolution:
        return []
    records = {record.name: record for record in store.read_records()}
    entries = read_pose_entries(store, list(records.values()), settings)
    misscaled_inputs = []
    for input_file in inputs:
        record = records.get(input_file.name)
        if input_file.rejection or not record or not isinstance(entry := entries.get(record.view_key), dict):
            continue
        if _is_within_ratio(entry["pixel_m"], input_spec.ground_resolution, _MAX_RESOLUTION_RATIO):
            continue
        _, shape, size_px = PhotoCache(get_cache_path(store.directory, record.name, PHOTO_SUFFIX)).read_header()
        extent_m = entry["pixel_m"] * size_px
        fitted_size_px = min(max(shape), compute_working_size(extent_m, input_spec) or size_px)
        if not _is_within_ratio(fitted_size_px, size_px, _MIN_SIZE_RATIO):
            misscaled_inputs.append(replace(input_file, image=replace(input_file.image, fitted_extent_m=extent_m)))
    return misscaled_inputs


def _is_within_ratio(value: float, reference: float, max_ratio: float) -> bool:
    return 1 / max_ratio <= value / reference <= max_ratio

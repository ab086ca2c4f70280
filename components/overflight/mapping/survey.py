"""Conversion of input records into georeferenced images. Each input is georeferenced, or excluded with a reason."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
from rasterio.crs import CRS

from overflight import __version__
from overflight.core.arrays import Array
from overflight.core.files import hash_values, read_json, write_json
from overflight.core.uncertainty import UncertaintyReason
from overflight.data.crs import reproject_to_wgs84
from overflight.data.read_options import MAX_UPSCALE_FACTOR
from overflight.data.terrain import TerrainModel
from overflight.mapping.output import ResultStore
from overflight.mapping.pins import list_pins
from overflight.mapping.prediction_cache import (
    ORTHOPHOTO_SUFFIX,
    PHOTO_SUFFIX,
    PREDICTION_SUFFIX,
    get_cache_path,
)
from overflight.mapping.records import InputRecord
from overflight.mapping.settings import StoredSettings
from overflight.mapping.summary import Status
from overflight.mapping.tile_groups import list_tile_groups
from overflight.mapping.videos import NO_VIDEO_POSITION
from overflight.photogrammetry.camera import Camera
from overflight.photogrammetry.flights import assign_flight_indices, compute_local_seconds, group_into_passes
from overflight.photogrammetry.photo_cache import PhotoCache
from overflight.photogrammetry.pose_estimation import CameraPose, Frame, PoseFailure, estimate_camera_poses
from overflight.photogrammetry.views import OrthorectifiedImage, OrthorectifiedMosaic, OrthorectifiedPhoto
from overflight.situation.survey import Survey

NOT_MAPPED = "it could not be mapped"
NOT_GEOREFERENCED = "its coordinate system cannot be converted to latitude and longitude"
NO_CACHED_PREDICTION = "an earlier version mapped it, so map it again"
TOO_COARSE = "it was taken from too high for the model"
_POSE_CACHE = "poses"
_UNSUITABLE_IMAGERY_CODES = {
    reason.name
    for reason in (
        UncertaintyReason.GREYSCALE,
        UncertaintyReason.BAD_EXPOSURE,
        UncertaintyReason.PANORAMA,
        UncertaintyReason.SCALE_MISMATCH,
        UncertaintyReason.OUT_OF_DISTRIBUTION,
    )
}


def build_survey(store: ResultStore, records: Sequence[InputRecord], settings: StoredSettings) -> Survey:
    """Georeference `records` from the prediction cache of `store`, and group them into flights and passes."""
    survey = Survey()
    located_records = []
    for record in sorted(records, key=lambda record: record.name):
        result = record.result
        cache_path = get_cache_path(store.directory, record.name, PREDICTION_SUFFIX if record.mosaic else PHOTO_SUFFIX)
        if result.status == Status.FAILED:
            survey.exclusion_reasons[result.image] = NOT_MAPPED
        elif result.status == Status.SKIPPED:
            continue
        elif not result.position and record.video_id:
            survey.exclusion_reasons[result.image] = NO_VIDEO_POSITION
        elif not result.position:
            survey.exclusion_reasons[result.image] = NOT_GEOREFERENCED if record.mosaic else PoseFailure.NO_POSITION
        elif not cache_path.exists():
            survey.exclusion_reasons[result.image] = NO_CACHED_PREDICTION
        else:
            located_records.append(record)
    # Copies of one file share a view, so that they do not outweigh other images.
    unique_records = list({record.view_key: record for record in reversed(located_records)}.values())[::-1]
    views = _create_views(store, unique_records, settings)
    placed_records = []
    for record in located_records:
        view = views[record.view_key]
        if isinstance(view, str):
            survey.exclusion_reasons[record.result.image] = view
            continue
        placed_records.append(record)
        survey.views_by_name[record.result.image] = view
        survey.footprints[record.result.image] = (
            reproject_to_wgs84(np.array([view.frame_polygon]), view.pose.crs)[0]
            if isinstance(view, OrthorectifiedPhoto)
            else view.outline
        )
    survey.pins = list_pins(store, unique_records, survey.exclusion_reasons)
    flight_indices = _assign_flights(placed_records).tolist()
    survey.flight_indices = dict(zip(survey.footprints, flight_indices, strict=True))
    views_by_key = {
        view.key: (view, flight_index)
        for view, flight_index in zip(survey.views_by_name.values(), flight_indices, strict=True)
    }
    for group in list_tile_groups(store, placed_records):
        tile_view, flight_index = [views_by_key.pop(record.view_key) for record in group.records][-1]
        key = hash_values([record.view_key for record in group.records])
        is_unsuitable = any(map(_is_unsuitable, group.records))
        joined_view = OrthorectifiedMosaic(key, tile_view.time, is_unsuitable, *group.raster_paths)
        views_by_key[key] = joined_view, flight_index
    if views_by_key:
        survey.passes = group_into_passes(*zip(*views_by_key.values(), strict=True))
    return survey


def _assign_flights(records: Sequence[InputRecord]) -> Array:
    """Return the flight index of each of `records`, which all have a position."""
    longitudes = [record.result.position[1] for record in records if record.result.position]
    return assign_flight_indices(compute_local_seconds([record.result.flown_at for record in records], longitudes))


def _is_unsuitable(record: InputRecord) -> bool:
    return not _UNSUITABLE_IMAGERY_CODES.isdisjoint(record.result.uncertainty_codes)


def _create_views(
    store: ResultStore, records: Sequence[InputRecord], settings: StoredSettings
) -> dict[str, OrthorectifiedImage | str]:
    """Return the view of each of `records`, or the reason why it has none, by `view_key`."""
    views: dict[str, OrthorectifiedImage | str] = {}
    model_resolution_m = settings.manifest.ground_resolution
    entries = read_pose_entries(store, records, settings)
    for record in records:
        if record.mosaic:
            paths = (
                get_cache_path(store.directory, record.name, end) for end in (PREDICTION_SUFFIX, ORTHOPHOTO_SUFFIX)
            )
            views[record.view_key] = OrthorectifiedMosaic(
                record.view_key, record.result.flown_at, _is_unsuitable(record), *paths
            )
        elif isinstance(entry := entries[record.view_key], str):
            views[record.view_key] = entry
        elif model_resolution_m and entry["pixel_m"] > MAX_UPSCALE_FACTOR * model_resolution_m:
            views[record.view_key] = TOO_COARSE
        else:
            camera = Camera(**{name: np.array(values) for name, values in entry["camera"].items()})
            pose = CameraPose(camera, CRS.from_epsg(entry["epsg"]), entry["matched"])
            key = hash_values(record.view_key, entry["flight_key"])
            cache = PhotoCache(get_cache_path(store.directory, record.name, PHOTO_SUFFIX))
            views[record.view_key] = OrthorectifiedPhoto(
                key, record.result.flown_at, _is_unsuitable(record), cache, pose, entry["pixel_m"], record.batch_key
            )
    return views


def read_pose_entries(
    store: ResultStore, records: Sequence[InputRecord], settings: StoredSettings
) -> dict[str, dict[str, Any] | str]:
    """Return the result of `_estimate_poses` for each located photo in `records`, by `view_key`. It is cached."""
    unique_records: dict[str, InputRecord] = {}
    for record in sorted(records, key=lambda record: record.name):
        if record.result.position and (
            record.mosaic or get_cache_path(store.directory, record.name, PHOTO_SUFFIX).exists()
        ):
            unique_records.setdefault(record.view_key, record)
    records = list(unique_records.values())
    photos_by_flight: dict[int, list[InputRecord]] = {}
    for record, flight_index in zip(records, _assign_flights(records).tolist(), strict=True):
        if not record.mosaic:
            photos_by_flight.setdefault(flight_index, []).append(record)
    entries, pose_paths = {}, set()
    terrain_path = settings.options.dem
    terrain_key = terrain_path and terrain_path.relative_to(store.state_directory).as_posix()
    for photo_records in photos_by_flight.values():
        caches = [PhotoCache(get_cache_path(store.directory, record.name, PHOTO_SUFFIX)) for record in photo_records]
        photo_keys = [(record.key, record.fitted_extent_m) for record in photo_records]
        flight_key = hash_values(__version__, terrain_key, photo_keys)
        pose_paths.add(pose_path := store.state_directory / _POSE_CACHE / flight_key[:24])
        if not pose_path.exists():
            write_json(pose_path, _estimate_poses(caches, terrain_path))
        for record, entry in zip(photo_records, read_json(pose_path), strict=True):
            entries[record.view_key] = entry if isinstance(entry, str) else entry | {"flight_key": flight_key}
    for path in set(store.state_directory.glob(f"{_POSE_CACHE}/[!.]*")) - pose_paths:
        path.unlink(missing_ok=True)
    return entries


def _estimate_poses(caches: Sequence[PhotoCache], terrain_path: Path | None) -> list[dict[str, Any] | str]:
    """Return the pose and pixel size of each photo of one flight as JSON values, or the reason why it has no pose."""
    headers = [cache.read_header() for cache in caches]
    frames = [Frame(tags, shape, cache.read_features) for cache, (tags, shape, _) in zip(caches, headers, strict=True)]
    poses = estimate_camera_poses(frames, TerrainModel(terrain_path).sample_elevations if terrain_path else None)
    entries: list[dict[str, Any] | str] = []
    for pose, (_, _, working_size_px) in zip(poses, headers, strict=True):
        if isinstance(pose, str):
            entries.append(pose)
            continue
        camera = pose.camera
        pixel_m = float(pose.ground_extent_m / working_size_px)
        camera_fields = {name: np.asarray(values).tolist() for name, values in asdict(camera).items()}
        entries.append(
            {"camera": camera_fields, "epsg": pose.crs.to_epsg(), "matched": bool(pose.matched), "pixel_m": pixel_m}
        )
    return entries

"""Migration of an output directory of format 2, which stored no capture times, layers or settings."""

import logging
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import shapely

from overflight.core.errors import InputError
from overflight.core.files import get_file_signature
from overflight.core.times import is_plausible_capture_time
from overflight.data.crs import WGS84
from overflight.data.read_options import DEFAULT_READ_OPTIONS
from overflight.data.situation_files import SITUATION_GPKG
from overflight.data.sources import ImageSource
from overflight.data.vectors import Layer, LayerWriter, read_layers
from overflight.mapping.inputs import hash_content
from overflight.mapping.output import ResultStore
from overflight.mapping.prediction_cache import PHOTO_SUFFIX, get_cache_path
from overflight.mapping.records import FEATURE_IDS, InputRecord
from overflight.mapping.tile_groups import update_tile_groups
from overflight.photogrammetry.photo_cache import PhotoCache
from overflight.situation.feature_ids import BUILDING_PREFIX, FeatureIds

log = logging.getLogger(__name__)

_FORMAT_2_COLUMNS = {
    "buildings": {"id", "state", "access", "confidence", "review", "source", "area_m2", "image", "change"},
    "roads": {"state", "length_m", "confidence", "homes_cut_off", "source", "rank", "image", "change", "change_m"},
}


def upgrade_directory(store: ResultStore, scratch_directory: Path) -> dict[str, Path]:
    """Add capture times to the records in `store`, and keep its building IDs.

    Return the user's layers that its situation holds, written into `scratch_directory`, by option name.
    """
    records = [_upgrade_record(store, record) for record in store.read_records()]
    update_tile_groups(store, records, None, DEFAULT_READ_OPTIONS)
    layers = {}
    with suppress(InputError):  # The file may be missing, or edited beyond recognition.
        layers = {layer.name: layer for layer in read_layers(store.directory / SITUATION_GPKG)}
    if not (ids_path := store.state_directory / FEATURE_IDS).exists():
        feature_ids = FeatureIds()
        locations = store.read_situation_manifest().building_ids
        feature_ids.register_ids(
            BUILDING_PREFIX, np.array([*locations]), shapely.points(np.reshape([*locations.values()], (-1, 2)))
        )
        for name in ("not_buildings", "buildings"):
            if (layer := layers.get(name)) and "id" in layer.fields:
                points = shapely.point_on_surface(layer.geometries)
                feature_ids.register_ids(BUILDING_PREFIX, layer.fields["id"], points)
        feature_ids.save_file(ids_path)
    return _recover_user_layers(layers, scratch_directory)


def _upgrade_record(store: ResultStore, record: InputRecord) -> InputRecord:
    if not record.files or record.signature:
        return record
    time, path = None, Path(record.source)
    if (cache_path := get_cache_path(store.directory, record.name, PHOTO_SUFFIX)).exists():
        time = PhotoCache(cache_path).read_header()[0].time
    with suppress(InputError, OSError):
        if record.mosaic and (record.has_format_2_hash(path) or hash_content(path) == record.content):
            record.signature, time = get_file_signature(path), ImageSource(path).capture_time
    if time and is_plausible_capture_time(time):
        record.result = record.result.model_copy(update={"flown_at": time})
    store.save_record(record)
    return record


def _recover_user_layers(layers: dict[str, Layer], scratch_directory: Path) -> dict[str, Path]:
    paths = {}
    for option_name, name in (("buildings", "buildings"), ("roads", "roads"), ("permanent_water", "water")):
        if not (layer := layers.get(name)):
            continue
        column, value = ("permanent", True) if name == "water" else ("source", "layer")
        selection = np.flatnonzero(layer.fields.get(column, np.zeros(0, object)) == value)
        if not len(selection):
            continue
        own_columns = _FORMAT_2_COLUMNS.get(name, layer.fields)
        fields: dict[str, Any] = {
            field.removeprefix("user_") if field.removeprefix("user_") in own_columns else field: values[selection]
            for field, values in layer.fields.items()
            if field not in own_columns
        }
        paths[option_name] = scratch_directory / f"{name}-of-earlier-situation.gpkg"
        LayerWriter(paths[option_name], WGS84).append_features(name, "Unknown", layer.geometries[selection], fields)
    return paths

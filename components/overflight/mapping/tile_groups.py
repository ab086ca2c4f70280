"""The cache of joint predictions: adjacent tiles of one time are predicted again as one mosaic."""

import logging
import shutil
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import rasterio

from overflight.bundle.bundle import Bundle
from overflight.core.errors import InputError
from overflight.core.files import hash_values, read_json, write_directory_atomically, write_json
from overflight.data.cog import write_orthophoto
from overflight.data.mosaic import open_mosaic
from overflight.data.read_options import ReadOptions
from overflight.mapping.mosaics import predict_mosaic
from overflight.mapping.output import ResultStore
from overflight.mapping.prediction_cache import PREDICTION_SUFFIX, get_cache_path
from overflight.mapping.records import InputRecord
from overflight.mapping.tiles import Tile, group_adjacent_tiles, have_equal_overlaps, write_virtual_raster
from overflight.photogrammetry.flights import compute_local_seconds, split_at_gaps

log = logging.getLogger(__name__)

_CACHE_DIRECTORY, _MEMBERS_FILENAME = "joined", "members.json"
_RASTER_FILENAMES = ("ground.tif", "orthophoto.tif")


@dataclass(frozen=True)
class TileGroup:
    """Adjacent tiles whose joint prediction is cached in `directory`."""

    records: list[InputRecord]
    directory: Path

    @property
    def raster_paths(self) -> list[Path]:
        """The paths of the prediction raster and the orthophoto."""
        return [self.directory / filename for filename in _RASTER_FILENAMES]


def _iter_simultaneous_mosaics(records: Sequence[InputRecord]) -> Iterator[list[InputRecord]]:
    """Yield the georeferenced mosaics among `records` for each capture time, sorted by name and without copies."""
    unique_records: dict[str, InputRecord] = {}
    longitudes = {}
    for record in sorted(records, key=lambda record: record.name):
        if record.mosaic and record.result.position:
            unique_records.setdefault(record.view_key, record)
            longitudes[record.view_key] = record.result.position[1]
    mosaics = list(unique_records.values())
    seconds = compute_local_seconds([record.result.flown_at for record in mosaics], list(longitudes.values()))
    for indices in split_at_gaps(seconds):
        yield [mosaics[index] for index in indices]


def list_tile_groups(store: ResultStore, records: Sequence[InputRecord]) -> list[TileGroup]:
    """Return the cached groups whose tiles are all among `records`, with one capture time. No tile is in two."""
    cached_groups = [
        (read_json(path), path.parent)
        for path in sorted(store.state_directory.glob(f"{_CACHE_DIRECTORY}/[!.]*/{_MEMBERS_FILENAME}"))
    ]
    groups = []
    for mosaics in _iter_simultaneous_mosaics(records):
        records_by_key = {record.key: record for record in mosaics}
        for keys, directory in sorted(cached_groups, key=lambda group: -len(group[0])):
            if records_by_key.keys() >= set(keys):
                groups.append(TileGroup([records_by_key.pop(key) for key in keys], directory))
    return groups


def update_tile_groups(
    store: ResultStore,
    records: Sequence[InputRecord],
    get_bundle: Callable[[], Bundle] | None,
    options: ReadOptions,
) -> None:
    """Predict each new group of adjacent tiles in `records` with `options`, and delete the groups that are obsolete.

    A group outlives its source files. Without `get_bundle`, nothing is predicted.
    """
    cache_directory = store.state_directory / _CACHE_DIRECTORY
    for mosaics in _iter_simultaneous_mosaics(records):
        records_by_source = {Path(record.source): record for record in mosaics if record.is_source_present()}
        for tiles in group_adjacent_tiles(list(records_by_source)) if len(records_by_source) > 1 else ():
            keys = [records_by_source[tile.path].key for tile in tiles]
            directory = cache_directory / hash_values(keys)[:24]
            try:
                if not directory.exists() and get_bundle and have_equal_overlaps(tiles):
                    names = (records_by_source[tile.path].name for tile in tiles)
                    paths = [get_cache_path(store.directory, name, PREDICTION_SUFFIX) for name in names]
                    _predict_joined_tiles(tiles, paths, directory, get_bundle(), options)
            except InputError as error:
                log.warning("%s and its adjacent tiles are blended, not predicted jointly: %s", tiles[0].path, error)
            if directory.exists():
                write_json(directory / _MEMBERS_FILENAME, keys)
    for directory in set(cache_directory.glob("*")) - {group.directory for group in list_tile_groups(store, records)}:
        shutil.rmtree(directory)


def _predict_joined_tiles(
    tiles: list[Tile], tile_prediction_paths: list[Path], directory: Path, bundle: Bundle, options: ReadOptions
) -> None:
    with write_directory_atomically(directory) as temporary_directory:
        vrt_path, imagery_path = temporary_directory / "tiles.vrt", temporary_directory / "imagery.tif"
        prediction_path, orthophoto_path = (temporary_directory / filename for filename in _RASTER_FILENAMES)
        write_virtual_raster(vrt_path, tiles)
        with open_mosaic(vrt_path, bundle.manifest.input_spec, options) as source:
            predict_mosaic(source, bundle, imagery_path, prediction_path, tile_prediction_paths=tile_prediction_paths)
        with rasterio.open(imagery_path) as imagery:
            write_orthophoto(imagery, orthophoto_path)
        vrt_path.unlink()
        imagery_path.unlink()

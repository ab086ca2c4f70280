"""The options, layers and model description that an output directory stores, and that hold until they are replaced."""

import os
import shutil
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from overflight.bundle.manifest import BundleManifest
from overflight.core.files import hash_file, hash_values, write_directory_atomically, write_text
from overflight.core.settings import read_versioned_json
from overflight.data.map_options import MapOptions, get_metavar, is_stored_option
from overflight.data.situation_files import SITUATION_GPKG, SITUATION_JSON
from overflight.mapping.inputs import normalise_path
from overflight.mapping.output import ResultStore

_FORMAT = 1
_FILENAME, _LAYER_DIRECTORY = "settings", "reference"


class StoredSettings(BaseModel):
    """What a later run needs besides the records of the inputs. With it, updating the situation loads no model."""

    format: int = _FORMAT
    options: MapOptions
    """Paths name the copies. They are relative to the state directory in the file, and absolute in memory."""
    model: str
    """`default`, or the absolute path of the bundle."""
    manifest: BundleManifest
    origin: dict[str, Any]
    """The result of `Bundle.origin`."""


def read_settings(store: ResultStore) -> StoredSettings | None:
    """Return the settings in `store`, or None if no run has stored any."""
    path = store.state_directory / _FILENAME
    if not path.exists():
        return None
    settings = read_versioned_json(StoredSettings, path, _FORMAT, "Delete it, and give the options again.")
    paths = {name: store.state_directory / path for name, path in settings.options.get_layer_paths().items()}
    return settings.model_copy(update={"options": settings.options.model_copy(update=paths)})


def select_model(model: str | None, output_directory: Path, *, has_inputs: bool, remove: bool | None) -> str | None:
    """Return `model`, or the MLflow URI of the version that `output_directory` stores if its download was deleted.

    A run without inputs, or with `remove`, predicts nothing, so it needs no download.
    """
    if model or not has_inputs or remove:
        return model
    settings = read_settings(ResultStore(output_directory))
    if settings is None or Path(settings.model).is_dir():
        return None
    return settings.origin.get("model")


def save_settings(store: ResultStore, settings: StoredSettings) -> StoredSettings:
    """Copy the layers of `settings` into `store`, save `settings`, and return them with the paths of the copies."""
    layer_directory = normalise_path(store.state_directory / _LAYER_DIRECTORY)
    copies = {
        name: path if path.is_relative_to(layer_directory) else _copy_layer(name, normalise_path(path), layer_directory)
        for name, path in settings.options.get_layer_paths().items()
    }
    relative_paths = {name: path.relative_to(layer_directory.parent) for name, path in copies.items()}
    unstored_options = dict.fromkeys(name for name in MapOptions.model_fields if not is_stored_option(name))
    options = settings.options.model_copy(update=unstored_options)
    stored_settings = settings.model_copy(update={"options": options.model_copy(update=relative_paths)})
    write_text(store.state_directory / _FILENAME, stored_settings.model_dump_json())
    for directory in layer_directory.glob("*"):
        if not any(path.is_relative_to(directory) for path in copies.values()):
            shutil.rmtree(directory)
    return settings.model_copy(update={"options": options.model_copy(update=copies)})


def _copy_layer(option_name: str, path: Path, layer_directory: Path) -> Path:
    """Copy the dataset at `path` into `layer_directory`, under a hash of its content. Return the copy of `path`."""
    files = [normalise_path(file) for file in _list_dataset_files(option_name, path)]
    root = Path(os.path.commonpath([path.parent, *files]))
    hashes = {file.relative_to(root).as_posix(): hash_file(file) for file in files}
    directory = layer_directory / hash_values(hashes)[:16]
    if not directory.exists():
        with write_directory_atomically(directory) as temporary_directory:
            for name in hashes:
                (temporary_directory / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(root / name, temporary_directory / name)
    return directory / path.relative_to(root)


def _list_dataset_files(option_name: str, path: Path) -> list[Path]:
    from overflight.data.rasters import open_raster  # GDAL is slow to load.
    from overflight.data.vector_files import list_layer_files

    if (path / SITUATION_GPKG).is_file():
        return [path / name for name in (SITUATION_GPKG, SITUATION_JSON) if (path / name).is_file()]
    if get_metavar(option_name) == "RASTER":
        with open_raster(path) as raster:
            return [path, *(file for file in map(Path, raster.files) if file.is_file())]
    return list_layer_files(path)

"""The paths of the prediction cache of `map`, which has the predictions of each input with a position."""

from pathlib import Path

from overflight.mapping.inputs import STATE_DIRECTORY

FORMAT = 2
PHOTO_SUFFIX, PREDICTION_SUFFIX, ORTHOPHOTO_SUFFIX = ".npz", ".ground.tif", ".orthophoto.tif"
"""The suffixes of a photo's cache file, and of a mosaic's two cache files."""


def get_cache_path(output_directory: Path, name: str, suffix: str) -> Path:
    """Return the path of the cache file of the input `name` under `output_directory`, ending in `suffix`."""
    return output_directory / STATE_DIRECTORY / "evidence" / f"{name}{suffix}"

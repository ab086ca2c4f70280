"""Mapping files that arrive as bytes, by the same `Mapper` as `overflight map`.

The script of every registered MLflow model imports from this module, in the library that it carries or in one that
the process has already imported. So the public names and signatures here are part of a stored format.
"""

from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from uuid import uuid4

from overflight.bundle.bundle import Bundle
from overflight.core.errors import InputError
from overflight.data.map_options import MapOptions
from overflight.mapping.inputs import find_inputs
from overflight.mapping.mapper import MapJob, Mapper
from overflight.mapping.records import InputRecord
from overflight.mapping.summary import Row, Status

IMAGE_OPTIONS = ("ensemble", "bands", "scale", "resolution")
"""The options of `map` that apply to a single image. The others apply to a result directory."""

# Only these reach a decoder: some of GDAL's formats name other files to read.
_SUFFIX_BY_SIGNATURE = {b"\xff\xd8\xff": ".jpg", b"\x89PNG": ".png"} | dict.fromkeys(
    (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"), ".tif"
)
_UNKNOWN_FORMAT_REASON = "the content is not a JPEG, PNG or TIFF file. Send the file's bytes, in base64 over HTTP."


@lru_cache(maxsize=4)
def _open_mapper(bundle_directory: Path, options: MapOptions) -> tuple[Mapper, TemporaryDirectory[str]]:
    """Return a mapper and its output directory, which is deleted when the cache and all callers have released it."""
    output_directory = TemporaryDirectory(prefix="overflight-")
    return Mapper(MapJob(bundle_directory, Path(output_directory.name), options)), output_directory


def map_files(contents: Sequence[bytes], bundle_directory: str | Path, **keywords: Any) -> list[tuple[bytes, Row]]:
    """Map each JPEG, PNG or TIFF file in `contents` with the bundle in `bundle_directory`.

    Args:
        contents: The bytes of each file.
        bundle_directory: The model.
        **keywords: Options of `map`, from `IMAGE_OPTIONS`. None and "" mean that an option is not given.

    Returns:
        For each file, its mask (a GeoTIFF for a mosaic, and otherwise a PNG) and its row of `summary.csv`. A file that
        cannot be mapped has an empty mask, and a row with its `status` and `reason`.
    """
    options = MapOptions.from_keywords(**keywords)
    if unsupported_names := sorted(options.model_fields_set - set(IMAGE_OPTIONS)):
        raise InputError(
            f"the parameter {unsupported_names[0]} applies to a result directory, not to single images. "
            "Omit it, or use `overflight map`."
        )
    mapper, _output_directory = _open_mapper(Path(bundle_directory).absolute(), options)
    mapper.store.state_directory.mkdir(parents=True, exist_ok=True)
    results: list[tuple[bytes, Row]] = [(b"", {"status": Status.FAILED.value, "reason": _UNKNOWN_FORMAT_REASON})]
    results *= len(contents)
    with TemporaryDirectory(prefix="overflight-") as input_directory:
        index_by_path = {}
        for index, content in enumerate(contents):
            for signature, suffix in _SUFFIX_BY_SIGNATURE.items():
                if content.startswith(signature):
                    # Concurrent requests share the mapper's output directory, so each name is unique.
                    path = Path(input_directory, uuid4().hex + suffix)
                    path.write_bytes(content)
                    index_by_path[path] = index
        input_files = find_inputs(list(index_by_path), mapper.read_options) if index_by_path else []
        for input_file, result in zip(input_files, mapper.map_inputs(input_files), strict=True):
            results[index_by_path[input_file.path]] = _pop_result(mapper, result.record, input_file.path)
    return results


def _pop_result(mapper: Mapper, record: InputRecord, input_path: Path) -> tuple[bytes, Row]:
    """Return the mask and the row of `record` without temporary names, and delete its files."""
    row = {name: value for name, value in record.row.items() if name != "image"}
    mask = (mapper.store.directory / row.pop("mask")).read_bytes() if "mask" in row else b""
    if "reason" in row:
        row["reason"] = row["reason"].replace(str(input_path), "the file")
    mapper.store.remove_result(record)
    return mask, row


def map_bytes(content: bytes, bundle: Bundle) -> tuple[bytes, Row]:
    """Map one file for a registered version of format 2. Raise `InputError` if it cannot be mapped."""
    [(mask, row)] = map_files([content], bundle.directory, ensemble=bundle.uses_ensemble)
    if not mask:
        raise InputError(row["reason"])
    return mask, row

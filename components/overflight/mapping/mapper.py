"""Mapping of inputs with one model and one set of options. A failure affects only its own input."""

import threading
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from overflight import __version__
from overflight.bundle.bundle import Bundle
from overflight.core.cpu import get_cpu_count
from overflight.core.errors import InputError
from overflight.core.files import get_file_signature, hash_values
from overflight.core.output_manifest import OutputConflictError
from overflight.core.progress import map_with_progress
from overflight.core.times import is_plausible_capture_time
from overflight.data.images import ThermalFrameError
from overflight.data.map_options import MapOptions
from overflight.data.paths import escape_undecodable_bytes
from overflight.data.read_options import ReadOptions
from overflight.mapping.inputs import MASKS, InputFile, hash_content
from overflight.mapping.output import ResultStore, describe_write_error, get_result_path
from overflight.mapping.photo import map_photo
from overflight.mapping.prediction_cache import FORMAT as EVIDENCE_FORMAT
from overflight.mapping.records import InputRecord
from overflight.mapping.summary import ImageResult, Row, Status

_LARGE_PHOTO_PIXELS = 30_000_000


@dataclass(frozen=True)
class MapJob:
    """The arguments of a `Mapper`, which can be sent to a worker. Paths are absolute."""

    bundle_directory: Path
    output_directory: Path
    options: MapOptions


@dataclass(frozen=True)
class InputResult:
    """The outcome for one input."""

    record: InputRecord
    processed: bool
    """True if this run processed the input, and False if it reused a stored result."""


class Mapper:
    """Maps photos in parallel, one per core, and mosaics sequentially, each on all cores."""

    def __init__(self, job: MapJob) -> None:
        self.job = job
        self.options = options = job.options
        self.read_options = ReadOptions(options.bands, options.scale, options.resolution)
        self.store = ResultStore(job.output_directory)
        self.bundle = Bundle(job.bundle_directory, ensemble=bool(options.ensemble), threads=1)
        self.read_options.check_compatibility(self.bundle.manifest.bands, self.bundle.manifest.ground_resolution)
        self.model_hash = self.bundle.origin()["bundle"]
        self._cache_key_parts = [
            self.model_hash,
            __version__,
            EVIDENCE_FORMAT,
            bool(options.ensemble),
            repr(self.read_options),
        ]
        self._large_photo_lock = threading.Lock()
        self.permanent_water: Any = None
        if options.permanent_water:
            from overflight.vectorization.permanent_water import PermanentWater

            if not self.bundle.scheme.get_kind_indices("water"):
                raise InputError("--permanent-water needs a model with a class of kind water. Omit the option.")
            self.permanent_water = PermanentWater(
                options.permanent_water, options.permanent_water_layer, options.permanent_water_filter
            )

    def map_inputs(self, inputs: Sequence[InputFile]) -> list[InputResult]:
        """Return one result for each of `inputs`, in the same order."""
        mosaics = {input_file for input_file in inputs if input_file.is_mosaic}
        photos = [input_file for input_file in inputs if input_file not in mosaics]
        results = dict(zip(photos, map_with_progress(self._map_input, photos, "Mapping photos"), strict=True))
        return [results.get(input_file) or self._map_input(input_file, mosaic=True) for input_file in inputs]

    def check_replaceable(self, inputs: Sequence[InputFile]) -> None:
        """Raise `OutputConflictError` if one of `inputs` must be mapped again and its output files were modified."""

        def find_conflicts(input_file: InputFile) -> list[Path]:
            record = self.store.find_record(input_file)
            if record and (modified_paths := record.find_modified_files(self.store.directory, record.names)):
                with suppress(InputError):
                    key = self._compute_cache_key(input_file, input_file.content, mosaic=input_file.is_mosaic)
                    return [] if self._is_up_to_date(record, key, input_file) else modified_paths
            return []

        if modified_paths := [
            path for paths in map_with_progress(find_conflicts, inputs, "Checking results") for path in paths
        ]:
            raise OutputConflictError(modified_paths)

    def _is_up_to_date(self, record: InputRecord, key: str, input_file: InputFile) -> bool:
        has_scale = input_file.image.fitted_extent_m in (None, record.fitted_extent_m)
        return record.key == key and has_scale and self.store.is_complete(record)

    def _map_input(self, input_file: InputFile, *, mosaic: bool = False) -> InputResult:
        previous_record = self.store.find_record(input_file)
        record = InputRecord(
            source=input_file.source,
            name=input_file.name,
            result=ImageResult(image=input_file.display_name),
            mosaic=mosaic,
            model=self.model_hash,
            video_id=input_file.origin.video_id if input_file.origin else "",
            fitted_extent_m=input_file.image.fitted_extent_m,
        )
        if input_file.rejection:
            return self._record_failure(record, previous_record, *input_file.rejection)
        try:
            record.content = input_file.content or input_file.hash_content()
            record.signature = get_file_signature(input_file.path)
            tagged_time = input_file.image.capture_time
            flown_at = input_file.flown_at or (
                tagged_time if tagged_time and is_plausible_capture_time(tagged_time) else None
            )
            record.run_id = "" if flown_at and flown_at == tagged_time else input_file.run_id
            key = self._compute_cache_key(input_file, record.content, mosaic=mosaic)
            if previous_record and self._is_up_to_date(previous_record, key, input_file):
                result = previous_record.result.model_copy(
                    update={"image": input_file.display_name, "flown_at": flown_at}
                )
                updates = {
                    "source": record.source,
                    "signature": record.signature,
                    "run_id": record.run_id,
                    "result": result,
                }
                reused_record = previous_record.model_copy(update=updates)
                if reused_record != previous_record:
                    self.store.save_record(reused_record)
                return InputResult(reused_record, processed=False)
            with self.store.create_staging_directory() as staging_directory:
                row = (
                    self._map_mosaic(input_file, staging_directory)
                    if mosaic
                    else self._map_photo(input_file, staging_directory)
                )
                mask_path = get_result_path(Path(), MASKS, input_file, ".tif" if mosaic else ".png").as_posix()
                result = ImageResult.from_row(row | {"image": input_file.display_name, "mask": mask_path})
                result = result.model_copy(update={"flown_at": flown_at})
                finished_record = record.model_copy(update={"key": key, "result": result})
                self.store.install_result(staging_directory, finished_record)
            return InputResult(finished_record, processed=True)
        except ThermalFrameError as error:
            return self._record_failure(record, previous_record, Status.SKIPPED, str(error))
        except Exception as error:  # Decoders raise many exception types for a corrupt file; the run must continue.
            return self._record_failure(
                record, previous_record, Status.FAILED, escape_undecodable_bytes(self._format_error(error))
            )

    def _format_error(self, error: Exception) -> str:
        if isinstance(error, InputError):
            return str(error)
        if message := describe_write_error(error, self.store.directory):
            return message
        return f"{type(error).__name__}: {error}. Check the file, and the free memory."

    def _record_failure(
        self, record: InputRecord, previous_record: InputRecord | None, status: Status, reason: str
    ) -> InputResult:
        """Add `status` and `reason` to `record`. If `previous_record` has results, it is kept."""
        record.result = ImageResult(image=record.result.image, status=status, reason=reason)
        if not previous_record or not previous_record.names:
            with suppress(OSError):  # The disk may be full.
                self.store.save_record(record)
        return InputResult(record, processed=True)

    def _compute_cache_key(self, input_file: InputFile, content_hash: str, *, mosaic: bool) -> str:
        if not mosaic:
            tags = input_file.image.tags
            water_hash = tags.position and self.permanent_water and self.permanent_water.hash
            return hash_values(self._cache_key_parts, content_hash, tags.model_dump_json(), water_hash)
        mosaic_options = [bool(self.options.geojson), self.permanent_water and self.permanent_water.hash]
        return hash_values(
            self._cache_key_parts,
            content_hash,
            hash_content(*input_file.image.raster_header.dependency_paths),
            mosaic_options,
        )

    def _map_photo(self, input_file: InputFile, staging_directory: Path) -> Row:
        with self._large_photo_lock if input_file.image.pixel_count > _LARGE_PHOTO_PIXELS else nullcontext():
            return map_photo(input_file, self.bundle, staging_directory, permanent_water=self.permanent_water)

    @cached_property
    def mosaic_bundle(self) -> Bundle:
        """The bundle, with the cores divided among the blocks of a mosaic that are predicted concurrently."""
        from overflight.mapping.mosaics import MAX_CONCURRENT_BLOCKS

        thread_count = max(1, get_cpu_count() // MAX_CONCURRENT_BLOCKS)
        return Bundle(self.bundle.directory, ensemble=self.bundle.uses_ensemble, threads=thread_count)

    def _map_mosaic(self, input_file: InputFile, staging_directory: Path) -> Row:
        from overflight.mapping.mosaics import map_mosaic  # GDAL is slow to load, and most inputs are photos.

        return map_mosaic(
            input_file,
            self.mosaic_bundle,
            staging_directory,
            self.read_options,
            self.permanent_water,
            geojson=bool(self.options.geojson),
        )

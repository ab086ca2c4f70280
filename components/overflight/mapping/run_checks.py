"""Validation of a run's options against its inputs and its output directory, before anything is predicted or stored."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from overflight.core.errors import InputError
from overflight.data.map_options import MapOptions, get_flag
from overflight.data.situation_files import SITUATION_GPKG
from overflight.mapping.inputs import InputFile
from overflight.mapping.records import InputRecord
from overflight.mapping.settings import StoredSettings

if TYPE_CHECKING:
    from overflight.situation.reference_layers import ReferenceLayers

log = logging.getLogger(__name__)


def read_reference_layers(
    settings: StoredSettings, given_options: MapOptions, inputs: Sequence[InputFile], output_directory: Path
) -> "ReferenceLayers | None":
    """Read the layers of `settings`, and log what was taken from each. Return None if there are none.

    Raises:
        InputError: A layer is invalid, or one of `given_options` cannot apply to `inputs` in `output_directory`.
    """
    options = settings.options
    options.check_dependencies()
    given_names = [*given_options.get_layer_paths(), *(["review"] if given_options.review else [])]
    if not given_names and not options.get_layer_paths():
        return None
    from overflight.situation.reference_layers import ReferenceLayers  # GDAL is slow to load.

    for name in given_names:
        if name != "permanent_water" and not settings.manifest.scheme.flooded_indices:
            raise InputError(f"{get_flag(name)} needs a flood model, and this one maps land cover. Omit the option.")
    may_have_positions = (
        input_file.is_video or input_file.is_mosaic or input_file.image.tags.position
        for input_file in inputs
        if not input_file.rejection
    )
    if given_names and inputs and not (output_directory / SITUATION_GPKG).exists() and not any(may_have_positions):
        raise InputError(
            f"{get_flag(given_names[0])} needs a georeferenced mosaic or photos with GPS, "
            "and the inputs have neither. Omit the option."
        )
    if options.before and options.before.resolve() == output_directory.resolve():
        raise InputError("--before is the same directory as --out, which compares its own flights. Omit --before.")
    if given_options.dem:
        _check_terrain_model(given_options.dem, None if inputs else output_directory)
    reference_layers = ReferenceLayers.from_options(options)
    for report in reference_layers.reports.values():
        log.info("%s", "\n".join(report.format_lines()))
    return reference_layers


def _check_terrain_model(path: Path, output_directory: Path | None) -> None:
    """Raise `InputError` if `path` is no terrain model, or covers none of the imagery in `output_directory`."""
    from overflight.data.situation_reader import SituationReader
    from overflight.data.terrain import TerrainModel

    footprint = TerrainModel(path).footprint
    if output_directory and (reader := SituationReader(output_directory)).has_layers:
        rows = reader.read_rows("coverage", ["geom"])
        if rows and not any(footprint.intersects(row["geom"]) for row in rows):
            raise InputError(f"--dem {path} does not cover the imagery. Check its area and its coordinate system.")


def check_same_scheme(records: Sequence[InputRecord], settings: StoredSettings) -> None:
    """Raise `InputError` if one of `records` has other classes than the model of `settings`."""
    for record in records:
        if record.files and record.result.class_names != list(settings.manifest.scheme.names):
            raise InputError(
                f"the output directory holds the results of another model, with other classes, for {record.source}. "
                "Give that --model or another --out, or map those inputs again in the same call."
            )

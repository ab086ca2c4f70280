"""Importing a source directory or zip file as a dataset, and detecting its bands."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
from rasterio.enums import ColorInterp

from overflight.core.arrays import Array
from overflight.core.errors import InputError, prefix_input_errors
from overflight.core.files import write_directory_atomically
from overflight.core.progress import map_with_progress
from overflight.core.scheme import Scheme
from overflight.data.bands import MAX_BANDS, RGB, Bands
from overflight.data.images import read_photo
from overflight.data.mask_coding import BINARY_NOTE, detect_mask_encoding
from overflight.data.paths import sample_evenly
from overflight.data.raster_reader import BandLayout, RasterReader
from overflight.data.rasters import open_raster
from overflight.datasets.dataset import Dataset, Sample
from overflight.datasets.full_split import is_flooded
from overflight.importers.convert import ConvertedSample, LabelCompleter, SampleConverter
from overflight.importers.formats.registry import SourceReader
from overflight.importers.overlap_search import find_overlaps
from overflight.importers.overlaps import (
    MATCHING_SIZE_PX,
)
from overflight.importers.split_assignment import SplitCandidate, assign_splits
from overflight.importers.split_history import SplitHistory
from overflight.importers.split_table import apply_split_table
from overflight.importers.tiling import tile_entries
from overflight.importers.unpack import open_as_directory


def detect_bands(paths: Sequence[Path]) -> Bands:
    """Return the most common band count and dtype in a sample of `paths`, with a scaling to 8 bits if needed."""
    format_counts: Counter[tuple[int, str]] = Counter()
    pixels = defaultdict(list)
    for path in sample_evenly(paths):
        with suppress(InputError), open_raster(path) as raster:  # The conversion reports unreadable files.
            layout = BandLayout.from_raster(raster)
            band_count = (
                3 if raster.colorinterp[0] in (ColorInterp.palette, ColorInterp.cyan) else len(layout.image_bands)
            )
            format_counts[band_format := (band_count, raster.dtypes[0])] += 1
            if band_format[1] != "uint8" and band_count <= MAX_BANDS:
                pixels[band_format].append(
                    RasterReader(raster, Bands(count=band_count, dtype=band_format[1], rgb_first=True)).sample_pixels()
                )
    if not format_counts:
        return RGB
    band_count, dtype = band_format = format_counts.most_common(1)[0][0]
    if band_count > MAX_BANDS:
        raise InputError(
            f"the images have {band_count} bands. Keep at most {MAX_BANDS}, for example with gdal_translate -b."
        )
    if dtype == "uint8":
        return Bands(count=band_count, rgb_first=band_count > 3)
    values = np.concatenate(pixels[band_format])
    if not len(values) or values.dtype.kind not in "uif":
        raise InputError(f"the {dtype} images have no valid numeric pixel values. Check them in a GIS.")
    return Bands.from_pixels(values).model_copy(update={"rgb_first": band_count >= 3})


_LABEL_COMPLETION_NOTE = (
    "Where a label allows several classes, the class is model-labelled, by the model to start from. "
    "Scores on such classes show agreement with that model."
)


@dataclass(frozen=True)
class ImportOptions:
    """How to split a source, and how to handle its invalid files."""

    split_table: Path | None = None
    resplit: bool = False
    """Ignore the split that the source's directory names imply."""
    seed: int = 0
    skip_invalid: bool = False
    """Accept the dataset without its invalid files, rather than record their errors for `check`."""
    bands: Bands | None = None
    """The bands of the model that the dataset's members start from. By default they are detected from the files."""
    working_resolution_m: float | None = None
    """The resolution, in metres per pixel, of the model that the dataset is for."""
    completion: LabelCompleter | None = None


@dataclass(frozen=True)
class ImportResult:
    """An imported dataset, with notes for the user."""

    dataset: Dataset
    notes: list[str]
    shapes: Array
    """Each image's height and width, (images, 2)."""
    pixel_m: float | None
    """The median resolution in metres per pixel, or None if it is unknown."""
    about: str

    @cached_property
    def median_shape(self) -> tuple[int, int]:
        height, width = np.median(self.shapes, axis=0).astype(int).tolist()
        return height, width


def import_dataset(
    reader: SourceReader,
    source_path: Path,
    output_directory: Path,
    scheme: Scheme,
    options: ImportOptions,
    validate: Callable[[ImportResult], None] = lambda import_result: None,
) -> ImportResult:
    """Import the directory, zip file or raster `source_path` with `reader`, and write `output_directory`.

    The source is only read. An invalid pair is skipped and recorded, so that `check` lists it with all other errors.
    The images of a dataset that `output_directory` already holds keep their splits.
    `validate` is called with the result before the temporary directory is renamed, and may reject it by raising.
    """
    with (
        open_as_directory(source_path, output_directory.parent) as root,
        write_directory_atomically(output_directory.absolute()) as temporary_directory,
    ):
        with prefix_input_errors(source_path):
            source = reader(root)
            bands = options.bands or detect_bands([root / entry.image for entry in source.entries])
        if options.resplit:
            for entry in source.entries:
                entry.split = None
        if options.split_table and source.entries:
            apply_split_table(options.split_table, source)
        history = SplitHistory.from_dataset(output_directory)
        entries = tile_entries(source.entries, root, options.working_resolution_m, history.records)
        mask_paths = [root / entry.mask for entry in source.entries if entry.mask and not entry.rasterize_labels]
        if (coding := detect_mask_encoding(mask_paths, scheme)) == "binary":
            source.notes.append(f"The masks are {BINARY_NOTE}.")
        if bands != RGB:
            source.notes.append(f"The imagery has {bands}.")

        converter = SampleConverter(
            source,
            root,
            temporary_directory,
            scheme,
            bands,
            coding,
            len(entries),
            options.completion,
        )
        results = map_with_progress(converter, entries, "Importing")
        source.notes += sorted(converter.notes)
        if options.completion:
            scheme = options.completion.scheme
            source.notes.append(_LABEL_COMPLETION_NOTE)
            source.about = f"{source.about}\n\n{_LABEL_COMPLETION_NOTE}".strip()
        converted = [result for result in results if isinstance(result, ConvertedSample)]
        errors = sorted(
            {*source.errors, *(error for result in results if isinstance(result, list) for error in result)}
        )
        if not converted:
            raise InputError(
                f"{source_path} holds no usable image. Check the path and the layout."
                + "".join(f"\n  {error}" for error in errors)
            )
        if options.skip_invalid:
            source.notes += [f"Left out {error}" for error in errors]
            errors = []
        overlaps = find_overlaps(
            [converted_sample.overlap_features for converted_sample in converted],
            lambda index: read_photo(temporary_directory / converted[index].image, bands, MATCHING_SIZE_PX),
            len(entries),
        )
        samples = _split_samples(converted, overlaps, history, options, temporary_directory, source.notes)
        if scheme.flooded_indices and (
            unknown_labels := {
                labelled_sample.label
                for labelled_sample in samples
                if labelled_sample.label and is_flooded(labelled_sample.label) is None
            }
        ):
            source.notes.append(
                f"Labels such as '{min(unknown_labels)}' are neither 'flooded' nor 'non flooded', and go unused."
            )
        ids = {sample.id for sample in samples}
        overlap_ids = [(converted[first].entry.id, converted[second].entry.id) for first, second in overlaps]
        overlap_ids = [pair for pair in overlap_ids if ids.issuperset(pair)]
        dataset = Dataset(temporary_directory, scheme, samples, errors, bands, overlap_ids)
        if leaked_ids := dataset.find_leaked_ids():
            source.notes.append(f"{len(leaked_ids)} images of val and test overlap another split, and are not scored.")
        dataset.write_metadata([question for question in source.questions if question.sample in ids])
        shapes = np.array(
            [converted_sample.shape for converted_sample in converted if converted_sample.entry.id in ids]
        )
        resolutions = [converted_sample.pixel_m for converted_sample in converted if converted_sample.pixel_m]
        pixel_m = (
            float(np.median(resolutions))
            if resolutions
            else source.frame_m and source.frame_m / np.median(shapes.max(axis=1)).item()
        )
        import_result = ImportResult(dataset, source.notes, shapes, pixel_m, source.about)
        validate(import_result)
    return replace(import_result, dataset=replace(dataset, directory=output_directory))


def _split_samples(
    converted: list[ConvertedSample],
    overlaps: list[tuple[int, int]],
    history: SplitHistory,
    options: ImportOptions,
    directory: Path,
    notes: list[str],
) -> list[Sample]:
    """Assign `converted` to splits, write the history to `directory`, and delete the files of dropped images."""
    candidates = [
        SplitCandidate(
            image.entry.id,
            image.fingerprint,
            image.entry.split,
            image.entry.group,
            image.class_counts,
            max(image.shape),
        )
        for image in converted
    ]
    records, split_notes = assign_splits(candidates, overlaps, history, options.seed, resplit=options.resplit)
    history.write_file(directory, records)
    notes += split_notes
    samples = []
    for image, record in zip(converted, records, strict=True):
        if record.split:
            samples.append(Sample(record.id, image.image, image.mask, record.split, record.group, image.entry.label))
        else:
            for name in filter(None, (image.image, image.mask)):
                (directory / name).unlink()
    return samples

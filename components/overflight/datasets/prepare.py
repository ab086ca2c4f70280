"""Validating a dataset and downsampling it to the working resolution, with one decoding of each file."""

import hashlib
import shutil
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image
from pydantic import Field

from overflight.core.arrays import Array, Mask
from overflight.core.errors import InputError
from overflight.core.files import hash_file, hash_values, write_directory_atomically, write_json
from overflight.core.progress import map_with_progress
from overflight.core.settings import Settings
from overflight.data.bands import RGB
from overflight.data.image_decoding import PILLOW_SUFFIXES
from overflight.data.images import LoadedImage, read_image
from overflight.data.masks import write_mask
from overflight.datasets.check import CheckReport, check_dataset
from overflight.datasets.dataset import QUESTIONS_FILENAME, SPLITS, Dataset, Sample
from overflight.datasets.pairs import compute_fingerprint
from overflight.datasets.prepared import (
    COUNTS_FILENAME,
    DATA_HASH_FILENAME,
    RESOLUTION_FILENAME,
    SAMPLES_FILENAME,
    SHAPES_FILENAME,
    SPLIT_HEADER_FILENAME,
    UNLABELLED_DIRECTORY,
)
from overflight.ops.masks import count_class_pixels
from overflight.ops.resize import downscale_image, resize_nearest

_MAX_COMPRESSED_PIXELS = 320 * 320
"""Images up to this many pixels stay compressed, because decoding them is cheap relative to a training step."""


class PrepareSettings(Settings):
    """The working resolution and the tile size of a dataset."""

    max_side: int | None = Field(default=None, ge=32)
    """Larger images are downsampled until their longer side has this many pixels, in training and in `map`. With
    `null`, every image keeps its size.
    """
    frame_side: int | None = Field(default=None, ge=64)
    """For a dataset of small map tiles: the longer side to which `map` reduces a photo of unknown scale, instead of
    `max_side`. The network then predicts tiles of that photo's size. `--start` sets it to that of the starting model.
    """
    tile: int = Field(default=512, ge=64, le=4096, multiple_of=32)
    """The longest side of the overlapping tiles in which an image is predicted."""
    ground_resolution: float | None = Field(default=None, gt=0)
    """The resolution of the imported images, in metres per pixel. `map` resamples mosaics to the working resolution
    that follows from it.
    """
    allow_overlap: bool = False
    """Whether held-out images that overlap another split are scored too. Their scores are too high."""
    all_classes: bool = True
    """Whether it is an error if the training set lacks a scored class. Turn it off to fine-tune on a few images."""


class _SampleRecord(NamedTuple):
    class_counts: Array
    shape: tuple[int, ...]
    full_shape: tuple[int, ...]
    image_hash: str | None
    mask_hash: str | None


def prepare_dataset(dataset: Dataset, settings: PrepareSettings, output_directory: Path) -> CheckReport:
    """Write each split of `dataset` to `output_directory`, with unlabelled images in a separate subdirectory.

    Held-out images that overlap another split are left out, so that no choice or score depends on them.
    Raise an `InputError` that lists all errors if the dataset is invalid.
    """
    samples_by_directory: dict[Path, list[Sample]] = {
        Path(parent, split): [] for parent in ("", UNLABELLED_DIRECTORY) for split in SPLITS
    }
    stems = {}
    leaked_ids = set() if settings.allow_overlap else dataset.find_leaked_ids()
    for sample in dataset.samples:
        if sample.id in leaked_ids:
            continue
        subdirectory = Path("" if sample.mask else UNLABELLED_DIRECTORY, sample.split)
        stems[sample] = f"{subdirectory}/{len(samples_by_directory[subdirectory])}"
        samples_by_directory[subdirectory].append(sample)
    records: dict[Sample, _SampleRecord] = {}

    with write_directory_atomically(output_directory) as temporary_directory:
        for subdirectory in samples_by_directory:
            (temporary_directory / subdirectory).mkdir(parents=True)

        def store_sample(sample: Sample, image: LoadedImage, mask: Mask | None) -> None:
            if sample in stems:
                records[sample] = _write_sample(
                    dataset, sample, image, mask, settings, temporary_directory / stems[sample]
                )

        report = check_dataset(
            dataset, store_sample, all_classes=settings.all_classes, allow_overlap=settings.allow_overlap
        )
        if report.errors or not samples_by_directory[Path("train")]:
            raise InputError(f"{dataset.directory} has errors, so it cannot be trained on.\n{report.format_text()}")
        train_records = [records[sample] for sample in samples_by_directory[Path("train")]]
        image_shape = np.median([entry.shape for entry in train_records], axis=0)
        if settings.frame_side:
            image_shape = settings.frame_side * np.array([0.75, 1])
        tile_shape = np.clip(np.ceil(image_shape / 32) * 32, 64, settings.tile)
        downsampling_factor = float(np.median([entry.full_shape[0] / entry.shape[0] for entry in train_records]))
        common_header = {
            "scheme": dataset.scheme.model_dump(),
            "bands": dataset.bands.model_dump(),
            "max_side": settings.frame_side or settings.max_side,
            "tile": tile_shape.astype(int).tolist(),
        }
        for subdirectory, samples in samples_by_directory.items():
            _write_split_index(
                temporary_directory / subdirectory, {sample: records[sample] for sample in samples}, common_header
            )
        write_json(
            temporary_directory / RESOLUTION_FILENAME,
            settings.ground_resolution and settings.ground_resolution * downsampling_factor,
        )
        write_json(temporary_directory / DATA_HASH_FILENAME, _hash_dataset(dataset))
        splits = {sample.id: sample.split for sample in stems}
        questions = dataset.read_questions()
        for split in SPLITS:
            answered_questions = [
                asdict(entry) for entry in questions if entry.answer and splits.get(entry.sample) == split
            ]
            write_json(temporary_directory / UNLABELLED_DIRECTORY / split / QUESTIONS_FILENAME, answered_questions)
    return report


def _hash_dataset(dataset: Dataset) -> str:
    relative_paths = [name for sample in dataset.samples for name in (sample.image, sample.mask) if name]
    hashes = map_with_progress(lambda name: hash_file(dataset.directory / name), relative_paths, "Hashing")
    rows = [*map(asdict, dataset.samples), *map(asdict, dataset.read_questions())]
    return hash_values(dataset.scheme.model_dump(), rows, hashes)


def _write_sample(
    dataset: Dataset, sample: Sample, image: LoadedImage, mask: Mask | None, settings: PrepareSettings, stem: Path
) -> _SampleRecord:
    path = dataset.directory / sample.image
    downsampled = downscale_image(image.pixels, settings.max_side)
    if len(image.pixels) >= 2 * len(downsampled) and path.suffix.lower() in (".jpg", ".jpeg"):
        downsampled = read_image(
            path, dataset.bands, settings.max_side
        ).pixels  # As `map` decodes it, so that both agree.
    is_compressed = (
        downsampled is image.pixels and dataset.bands == RGB and downsampled.size // 3 <= _MAX_COMPRESSED_PIXELS
    )
    if not is_compressed:
        np.save(f"{stem}.npy", downsampled)
    elif path.suffix.lower() in PILLOW_SUFFIXES and image.source_valid is None:
        shutil.copyfile(path, f"{stem}.tile")
    else:
        Image.fromarray(downsampled).save(f"{stem}.tile", "PNG", compress_level=1)
    if image.source_valid is not None:
        Image.fromarray(image.source_valid).save(f"{stem}.visible.png", compress_level=1)
    counts = np.zeros(len(dataset.scheme.classes), np.int64)
    digest = None
    if mask is not None:
        mask = resize_nearest(mask, downsampled.shape)
        counts = count_class_pixels(mask, len(counts))
        digest = hashlib.sha256(mask.data).hexdigest()
        if is_compressed:
            write_mask(Path(f"{stem}.mask.png"), mask, dataset.scheme)
        else:
            np.save(f"{stem}.mask.npy", mask)
    return _SampleRecord(counts, downsampled.shape[:2], image.source_shape, compute_fingerprint(downsampled), digest)


def _write_split_index(directory: Path, records: dict[Sample, _SampleRecord], common_header: dict[str, Any]) -> None:
    digest = hash_values(common_header, [(record.image_hash, record.mask_hash) for record in records.values()])
    write_json(directory / SPLIT_HEADER_FILENAME, {**common_header, "size": len(records), "hash": digest})
    rows = [
        {
            "id": sample.id,
            "mask": sample.mask,
            "group": sample.group,
            "label": sample.label,
            "fingerprint": record.image_hash,
            "shape": record.full_shape,
        }
        for sample, record in records.items()
    ]
    write_json(directory / SAMPLES_FILENAME, rows)
    np.save(directory / COUNTS_FILENAME, np.array([record.class_counts for record in records.values()]))
    np.save(directory / SHAPES_FILENAME, np.array([record.shape for record in records.values()]))

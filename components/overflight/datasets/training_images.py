"""The fingerprints of the images that a bundle was trained on, so that `evaluate` can leave them out."""

from collections.abc import Iterable
from pathlib import Path

from overflight.core.files import read_json, write_json
from overflight.datasets.prepared import PreparedSplit

TRAINING_IMAGES_FILENAME = "training-images.json"
FINGERPRINT_LENGTH = 16


def write_training_fingerprints(directory: Path, splits: Iterable[PreparedSplit]) -> Path:
    """Write the shortened fingerprint of each image of `splits` to a file in `directory`, and return its path."""
    fingerprints = {sample["fingerprint"] for split in splits for sample in split.samples} - {None}
    write_json(directory / TRAINING_IMAGES_FILENAME, sorted(text[:FINGERPRINT_LENGTH] for text in fingerprints))
    return directory / TRAINING_IMAGES_FILENAME


def read_training_fingerprints(bundle_directory: Path) -> set[str]:
    """Return the fingerprints in the bundle at `bundle_directory`. Bundles before version 0.3.0 have none."""
    path = bundle_directory / TRAINING_IMAGES_FILENAME
    return set(read_json(path)) if path.is_file() else set()

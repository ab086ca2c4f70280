"""Scoring a directory of predicted masks against a directory of ground-truth masks."""

import logging
from functools import reduce
from operator import add
from pathlib import Path
from typing import Any

from overflight.core.errors import InputError, format_truncated_list, prefix_input_errors
from overflight.core.progress import map_with_progress
from overflight.core.scheme import Scheme
from overflight.data.image_decoding import format_image_size
from overflight.data.mask_coding import detect_and_log_encoding
from overflight.data.mask_files import check_same_grid
from overflight.data.masks import MaskEncoding, find_masks, read_mask
from overflight.data.paths import NameIndex
from overflight.metrics.stats import GroundTruth, SegmentationStats

log = logging.getLogger(__name__)


def score_directories(
    predicted_path: Path,
    truth_path: Path,
    scheme: Scheme,
    predicted_coding: MaskEncoding | None = None,
    truth_coding: MaskEncoding | None = None,
) -> dict[str, Any]:
    """Score masks from one confusion matrix. Every true mask needs a prediction, so that failures are counted.

    Args:
        predicted_path: A directory of predicted masks, or one file.
        truth_path: A directory of ground-truth masks, or one file.
        scheme: The classes of both.
        predicted_coding: How the predictions' pixel values encode classes. By default it is detected from the values.
        truth_coding: The same for the true masks. By default they are read as `import` reads them.
    """
    pairs = pair_with_truth(find_masks(predicted_path), find_masks(truth_path), predicted_path, "prediction")
    truth_coding = truth_coding or detect_and_log_encoding(truth_path, [pair[1] for pair in pairs], scheme)
    if not predicted_coding and predicted_path.samefile(truth_path):
        predicted_coding = truth_coding
    predicted_coding = predicted_coding or detect_and_log_encoding(
        predicted_path, [pair[0] for pair in pairs], scheme, may_be_indices=True
    )

    def score_image(pair: tuple[Path, Path]) -> SegmentationStats:
        with prefix_input_errors(pair[1]):
            truth = read_mask(pair[1], scheme, truth_coding)
        with prefix_input_errors(pair[0]):
            predicted = read_mask(pair[0], scheme, predicted_coding)
            check_same_grid(*pair)
        if predicted.shape != truth.shape:
            raise InputError(
                f"{pair[0]} is {format_image_size(predicted.shape)} and {pair[1]} is {format_image_size(truth.shape)}. "
                "Write predictions at the size of the true masks."
            )
        return GroundTruth(truth, scheme).compare_mask(predicted)

    return reduce(add, map_with_progress(score_image, pairs, "Scoring")).summarise_scores(scheme) | {
        "images": len(pairs)
    }


def pair_with_truth(
    files: dict[Path, Path], truth_files: dict[Path, Path], directory: Path, file_kind: str
) -> list[tuple[Path, Path]]:
    """Match each of `truth_files` with one of the `files` in `directory`, by relative path.

    Both map a relative path to a full path. `file_kind` is the noun for `files` in messages.
    """
    if len(files) == len(truth_files) == 1 and directory.is_file():
        return [(directory, path) for path in truth_files.values()]

    index = NameIndex((name.as_posix(), path) for name, path in files.items())
    pairs = []
    errors = []
    for name, path in truth_files.items():
        matches = index.find_matches(name.as_posix())
        if len(matches) == 1:
            pairs.append((matches[0], path))
        elif matches:
            errors.append(f"{path}: both {matches[0]} and {matches[1]} could be its {file_kind}. Remove one.")
        else:
            errors.append(f"{path}: {directory} has no {file_kind} of this name. Add one, or remove the true mask.")
    if errors:
        raise InputError(format_truncated_list(errors, 10, "\n"))
    if unmatched_paths := sorted(set(files.values()) - {pair[0] for pair in pairs}):
        log.warning(
            "%d %ss have no true mask and are not scored, such as %s.",
            len(unmatched_paths),
            file_kind,
            unmatched_paths[0],
        )
    return pairs

"""Detection of the encoding of a set of masks: source values, class indices or binary."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from overflight.core.arrays import IGNORE
from overflight.core.errors import InputError, prefix_input_errors
from overflight.core.progress import map_with_progress
from overflight.core.scheme import Scheme
from overflight.data.mask_files import MaskValue, decode_mask
from overflight.data.masks import (
    MaskEncoding,
    get_mask_values,
    get_value_mapping,
    has_scheme_palette,
    resolve_grey_value,
)
from overflight.data.paths import sample_evenly

log = logging.getLogger(__name__)
_LOSSY_SUFFIXES = (".jpg", ".jpeg", ".webp")
BINARY_NOTE = "black and white, so white is a class and greys go to the nearer"


def detect_mask_encoding(paths: Sequence[Path], scheme: Scheme, *, may_be_indices: bool = False) -> MaskEncoding:
    """Detect the encoding of a set of masks. A single file is often ambiguous.

    Args:
        paths: The mask files. Unreadable files are skipped.
        scheme: The class scheme of the masks.
        may_be_indices: The masks are predictions, which contain class indices unless their values rule that out.

    Raises:
        InputError: The values are valid both as indices and as source values, and map to different classes.
    """
    if _is_binary_encoded(paths, scheme):
        return "binary"
    if not may_be_indices:
        return "source"
    source_mapping = scheme.value_to_index
    index_mapping = get_value_mapping(scheme, "indices")
    if all(source_mapping.get(index) == index for index in range(len(scheme.classes))):
        return "source"

    def read_integer_values(path: Path) -> set[MaskValue]:
        with suppress(InputError):
            if not has_scheme_palette(mask_file := decode_mask(path), scheme):
                return {key for key in get_mask_values(mask_file, source_mapping, scheme) if isinstance(key, int)}
        return set()

    values = set().union(*map_with_progress(read_integer_values, paths, "Reading mask values"))
    if not values <= source_mapping.keys():
        return "indices"
    if values <= index_mapping.keys() and any(source_mapping[value] != index_mapping[value] for value in values):
        raise InputError(
            f"the mask values {', '.join(map(str, sorted(values)))} could be the indices of the scheme {scheme.name} "
            "or its source values, which map to other classes. Pass --values indices or --values source."
        )
    return "source"


def detect_and_log_encoding(
    directory: Path, paths: Sequence[Path], scheme: Scheme, *, may_be_indices: bool = False
) -> MaskEncoding:
    """Call `detect_mask_encoding` for the masks `paths` in `directory`, and log a binary encoding."""
    with prefix_input_errors(directory):
        encoding = detect_mask_encoding(paths, scheme, may_be_indices=may_be_indices)
    if encoding == "binary":
        log.info("The masks in %s are %s.", directory, BINARY_NOTE)
    return encoding


def _is_binary_encoded(paths: Sequence[Path], scheme: Scheme) -> bool:
    """Return True if white in the masks `paths` encodes the second of two classes of `scheme`, not `IGNORE`."""
    if len(scheme.classes) != 2 or scheme.value_to_index.get(0) == IGNORE or IGNORE in scheme.ignore:
        return False
    sample = sample_evenly(paths)
    histogram = np.zeros(256, np.int64)
    # A rare class may be absent from the sample, so the other masks are read until one is not black.
    for index, path in enumerate(dict.fromkeys((*sample, *paths))):
        if index >= len(sample) and histogram[1:].any():
            break
        with suppress(InputError):
            if has_scheme_palette(mask_file := decode_mask(path), scheme):
                continue
            if np.ptp(mask_file.colours, axis=1).max(initial=0) > 32 or min(mask_file.integer_values or [0]) < 0:
                return False
            # Anti-aliased edges are thin. A dark value that covers over 10% of a lossless file is a class value.
            is_dark = (mask_file.colours[:, 1] > 0) & (mask_file.colours[:, 1] < 32)
            if (
                path.suffix.lower() not in _LOSSY_SUFFIXES
                and mask_file.counts[is_dark].max(initial=0) > 0.1 * mask_file.counts.sum()
            ):
                return False
            np.add.at(histogram, mask_file.colours[:, 1], mask_file.counts)
    intermediate_levels = (np.flatnonzero(histogram[1:IGNORE]) + 1).tolist()
    if intermediate_levels and all(
        resolve_grey_value(grey, scheme.value_to_index) in scheme.value_to_index for grey in intermediate_levels
    ):
        return False
    return bool(histogram[224:].any() and histogram[32:224].sum() < 0.25 * histogram.sum())

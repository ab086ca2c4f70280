"""Directories of images, and of masks with matching file names."""

import re
import shlex
from collections import defaultdict
from contextlib import suppress
from functools import cache
from itertools import permutations
from pathlib import Path

from overflight.core.errors import InputError
from overflight.data.mask_files import decode_mask
from overflight.data.paths import (
    IMAGE_WORDS,
    MASK_WORDS,
    ROLE_SUFFIX_PATTERN,
    find_files,
    normalise_name_loosely,
    sample_evenly,
    tokenise_filename,
)
from overflight.importers.formats.base import Source, pair_images_with_masks

_MAX_DIRECTORIES = 12
_MAX_MASK_VALUES = 64


class NoMasksError(InputError):
    """No image of a source could be paired with a mask."""


def read_mask_directories(root: Path, image_directory: str | None = None, mask_directory: str | None = None) -> Source:
    """Pair the images and masks below `root`.

    A mask is in a directory such as `masks` or `train_labels`, or has a suffix such as `_mask`. It belongs to the image
    whose path is the same without these words.

    Args:
        root: The source directory.
        image_directory: The name of the image directories. If set, images elsewhere are skipped.
        mask_directory: The name of the mask directories. If set, no other file is read as a mask.
    """
    files = find_files(root)
    source = _pair_files(files, image_directory, mask_directory)
    if not (image_directory or mask_directory) and (source.errors or not _count_pairs(source)):
        source = _infer_pairing(root, files, source)
    if not _count_pairs(source) and not (source.errors and source.entries):
        example = f" For example, {source.errors[0]}" if source.errors else ""
        raise NoMasksError(
            "no image could be paired with a mask. Name the directories 'images' and 'masks', or pass their names with "
            f"--images and --masks. Map layers, COCO, LabelMe and YOLO files also serve as labels.{example}"
        )
    return source


def _count_pairs(source: Source) -> int:
    return sum(entry.mask is not None for entry in source.entries)


def _infer_pairing(root: Path, files: list[Path], default_source: Source) -> Source:
    """Try the directory pairs and the suffix under which names in `files` match.

    Return a pairing that is better than `default_source`, with a note, or else `default_source`.
    """
    candidates = [
        (_pair_files(files, images, masks), f"--images {shlex.quote(images)} --masks {shlex.quote(masks)}")
        for images, masks in _find_directory_pairs(root, files)
    ]
    if not _count_pairs(default_source) and (suffix := _find_mask_suffix(root, files)):
        candidates.append((_pair_files(files, None, None, suffix), f"the ending '{suffix}' for masks"))
    if pairs := {(entry.image, entry.mask) for entry in default_source.entries if entry.mask}:
        better_candidates = [
            (source, description)
            for source, description in candidates
            if len(source.errors) < len(default_source.errors)
            and pairs <= {(candidate_entry.image, candidate_entry.mask) for candidate_entry in source.entries}
        ]
    else:
        better_candidates = [(source, description) for source, description in candidates if _count_pairs(source)]
    if not better_candidates:
        return default_source
    best, description = max(better_candidates, key=lambda candidate: _count_pairs(candidate[0]))
    tied_descriptions = [
        other_description
        for source, other_description in better_candidates
        if source is not best and _count_pairs(source) == _count_pairs(best)
    ]
    if tied_descriptions and not _count_pairs(default_source):
        choices = ", or ".join(sorted([description, *tied_descriptions]))
        raise InputError(f"the images and masks can be paired in more than one way. Pass {choices}.")
    if _count_pairs(default_source) and not _is_skipping_only_masks(root, default_source, best):
        default_source.notes.append(
            f"With {description}, {_count_pairs(best)} images pair up, and other directories are skipped."
        )
        return default_source
    best.notes.append(f"Images and masks were paired as with {description}.")
    return best


def _is_skipping_only_masks(root: Path, default_source: Source, candidate: Source) -> bool:
    """Return True if the files of `default_source` that `candidate` skips are all masks, such as instance masks."""
    retained_paths = {entry.image for entry in (*candidate.entries, *candidate.unpaired)}
    skipped_paths = [
        entry.image
        for entry in (*default_source.entries, *default_source.unpaired)
        if entry.image not in retained_paths
    ]
    return all(_is_mask(root / path) for path in sample_evenly(skipped_paths))


def _is_mask(path: Path) -> bool:
    """Return True if the file at `path` has at most `_MAX_MASK_VALUES` distinct values."""
    with suppress(InputError):
        return len(decode_mask(path).unique_codes) <= _MAX_MASK_VALUES
    return False


def _find_directory_pairs(root: Path, files: list[Path]) -> list[tuple[str, str]]:
    """Return the (image directory, mask directory) name pairs whose `files` have stems in common."""
    files_by_directory: dict[str, list[Path]] = defaultdict(list)
    for path in files:
        for part in set(path.parts[:-1]):
            files_by_directory[part].append(path)
    largest = sorted(files_by_directory, key=lambda name: -len(files_by_directory[name]))[:_MAX_DIRECTORIES]
    mask_flags = {
        name: {_is_mask(root / path) for path in (files_by_directory[name][0], files_by_directory[name][-1])}
        for name in largest
    }
    stems = {name: {normalise_name_loosely(path.name) for path in files_by_directory[name]} for name in largest}
    return [
        (images, masks)
        for images, masks in permutations(largest, 2)
        if mask_flags[images] == {False} and mask_flags[masks] == {True} and stems[images] & stems[masks]
    ]


def _find_mask_suffix(root: Path, files: list[Path]) -> str | None:
    """Return the most common suffix, such as `_m`, that turns an image's stem in `files` into its mask's stem."""
    stems = {(path.parent, path.stem) for path in files}
    paths_by_suffix = defaultdict(list)
    for path in files:
        if (match := re.fullmatch(r"(.+)([-_. ][^\W\d_]+)", path.stem)) and (path.parent, match[1]) in stems:
            paths_by_suffix[match[2]].append(path)
    suffixes = [suffix for suffix, paths in paths_by_suffix.items() if _is_mask(root / paths[0])]
    return max(suffixes, key=lambda suffix: len(paths_by_suffix[suffix]), default=None)


def _pair_files(
    files: list[Path], image_directory: str | None, mask_directory: str | None, mask_suffix: str | None = None
) -> Source:
    @cache
    def parse_directory(directory: Path) -> tuple[tuple[str, ...], bool]:
        """Return the id components of `directory`, and whether it contains masks."""
        parts = []
        has_masks = False
        for part in directory.parts:
            part_words = set(tokenise_filename(part))
            if part in (image_directory, mask_directory):
                has_masks = part == mask_directory
            elif part_words & (IMAGE_WORDS | MASK_WORDS):
                has_masks = mask_directory in directory.parts if mask_directory else bool(part_words & MASK_WORDS)
                parts += ["_".join(word for word in tokenise_filename(part) if word not in IMAGE_WORDS | MASK_WORDS)]
            else:
                parts += [part]
        return tuple(filter(None, parts)), has_masks

    images = []
    masks = []
    for path in files:
        parts, in_mask_directory = parse_directory(path.parent)
        suffix = ROLE_SUFFIX_PATTERN.search(path.stem)
        name = "/".join((*parts, path.stem[: suffix.start()] if suffix else path.stem))
        if mask_suffix and path.stem.endswith(mask_suffix):
            masks.append((name.removesuffix(mask_suffix), path))
        elif in_mask_directory or (not mask_directory and suffix and suffix[1].casefold() in MASK_WORDS):
            masks.append((name, path))
        elif not image_directory or image_directory in path.parts:
            images.append((name, path))
    return pair_images_with_masks(images, masks) if images and masks else Source([], [])

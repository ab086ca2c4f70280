"""FloodNet's three releases: Supervised v1.0, and Tracks 1 and 2 of the 2021 challenge."""

import re
from pathlib import Path, PureWindowsPath

import cv2
import numpy as np

from overflight.core.arrays import IGNORE, ImageArray, Mask
from overflight.core.errors import InputError
from overflight.data.paths import find_files, tokenise_filename
from overflight.datasets.dataset import Question
from overflight.datasets.question_files import read_question_file
from overflight.importers.formats.base import Entry, Source, infer_split, pair_images_with_masks
from overflight.importers.formats.registry import register_importer
from overflight.ops.resize import downscale_image, resize_nearest

_PHOTO_DIRECTORY_PATTERN = re.compile(r".*org-img|image")
_MASK_DIRECTORY_PATTERN = re.compile(r".*label-img|mask")
_TRACK_2_DIRECTORY_PATTERN = re.compile(r"(train|valid|test)_image")

_ABOUT = """\
FloodNet, by Rahnemoonfar, Chowdhury, Sarkar, Varshney, Yari and Murphy (BinaLab). Supervised v1.0 is under
CDLA-Permissive-1.0. The masks and questions of the 2021 challenge are reported to be under CC BY-SA 4.0.

It shows one storm, Hurricane Harvey, over Texan suburbs and parks. Its labels call flood water over open land plain
water."""
_FRAME_M = 80
"""Measured from the length of cars, taken as 4.8 m, in dry suburbs. Frames with flooded buildings span about 150 m."""
_FULL_FRAME_SHAPE = (3072, 4592)
_LABELLED_FRAME_SHAPE = (3000, 4000)
_POSSIBLY_ROTATED_IDS = frozenset({"6600", "6693", "7240", "7267", "7282"})


@register_importer("floodnet", scheme="floodnet")
def read_floodnet(root: Path) -> Source:
    """Read any of the releases below `root`. A photo that is in several releases is imported once."""
    photos = []
    masks = []
    track_2_entries = []
    for path in find_files(root):
        directory_name = path.parent.name.casefold()
        if _PHOTO_DIRECTORY_PATTERN.fullmatch(directory_name):
            photos.append((path.stem, path))
        elif _MASK_DIRECTORY_PATTERN.fullmatch(directory_name):
            masks.append((re.sub(r"(?i)_lab$", "", path.stem), path))
        elif _TRACK_2_DIRECTORY_PATTERN.fullmatch(directory_name):
            track_2_entries.append(Entry(path.stem, path, split=infer_split(path.parent)))
    if not photos and not track_2_entries:
        raise InputError(
            "no FloodNet photos were found. Pass the directory or zip file that contains train/train-org-img "
            "(Supervised v1.0), Train/Labeled (Track 1) or Images/Train_Image (Track 2)."
        )
    conditions = {
        name.casefold(): " ".join(condition)
        for name, path in photos
        if (condition := tokenise_filename(path.parent.parent.name)) in (["flooded"], ["non", "flooded"])
    }
    supervised_ids = {name.casefold() for name, path in photos if not _is_track_1(path)}
    duplicate_ids = {name for name, path in photos if _is_track_1(path) and name.casefold() in supervised_ids}
    photos, masks = (
        [(name, path) for name, path in files if not (name in duplicate_ids and _is_track_1(path))]
        for files in (photos, masks)
    )
    source = pair_images_with_masks(photos, masks)
    if duplicate_ids:
        source.notes.append(
            f"{len(duplicate_ids)} photos are in both Supervised v1.0 and Track 1, and are taken from the former."
        )
    photo_ids = {name.casefold() for name, _ in photos}
    source.entries += [entry for entry in track_2_entries if entry.id.casefold() not in photo_ids]
    source.align_mask = align_mask
    source.frame_m = _FRAME_M
    source.about = _ABOUT

    entries_by_id = {entry.id.casefold(): entry for entry in source.entries}
    for entry in source.entries:
        entry.label = conditions.get(entry.id.casefold())
    for path in find_files(root, frozenset({".json"})):
        if "question" in str(path).casefold():
            _add_questions(source, root, path, entries_by_id, photo_ids)
    return source


def _is_track_1(path: Path) -> bool:
    return path.parent.name.casefold() in ("image", "mask")


def _add_questions(
    source: Source, root: Path, path: Path, entries_by_id: dict[str, Entry], photo_ids: set[str]
) -> None:
    try:
        records = read_question_file(root / path)
    except InputError as error:
        source.errors.append(f"{path}: {error}")
        return
    missing_images = set()
    for record in records:
        name = PureWindowsPath(record.image).stem.casefold()
        if not name or not record.text:
            source.errors.append(
                f"{path}: the record '{record.key}' lacks Image_ID or Question. Complete or remove it."
            )
        elif entry := entries_by_id.get(name):
            key = f"{path.stem}/{record.key}"
            source.questions.append(Question(key, entry.id, record.text, record.type, record.answer))
            if "overall condition" in record.text.casefold() and record.answer:
                entry.label = entry.label or record.answer
        elif name not in photo_ids:
            missing_images.add(record.image)
    if missing_images:
        # A question file often accompanies a subset of the photos, so this is not an error.
        source.notes.append(
            f"{path} asks about {len(missing_images)} photos that are not here, such as {min(missing_images)}."
        )


def align_mask(image_path: Path, photo: ImageArray, mask: Mask) -> Mask:
    """Return `mask` aligned to `photo`, correcting FloodNet's partly labelled frames and 180° rotations.

    The stem of `image_path` identifies the photos that may be rotated.
    """
    if photo.shape[:2] == _FULL_FRAME_SHAPE and mask.shape == _LABELLED_FRAME_SHAPE:
        # Track 1 labelled only the top-left part of the larger camera's frame, at the photo's own scale.
        padded = np.full(_FULL_FRAME_SHAPE, IGNORE, np.uint8)
        padded[: _LABELLED_FRAME_SHAPE[0], : _LABELLED_FRAME_SHAPE[1]] = mask
        mask = padded
    if image_path.stem in _POSSIBLY_ROTATED_IDS and mask.shape == photo.shape[:2]:
        # These photos are rotated by 180° only in copies that lost their EXIF tag, so test both orientations.
        rotated = np.ascontiguousarray(mask[::-1, ::-1])
        if compute_within_class_variance(photo, rotated) < compute_within_class_variance(photo, mask):
            return rotated
    return mask


def compute_within_class_variance(photo: ImageArray, mask: Mask) -> float:
    """Return the mean Lab variance of `photo` within the classes of `mask`. It is lower if the two are aligned."""
    downsampled = cv2.cvtColor(downscale_image(photo, 128), cv2.COLOR_RGB2LAB).astype(float)
    labels = resize_nearest(mask, downsampled.shape)
    return float(
        sum((labels == value).mean() * downsampled[labels == value].var(axis=0).sum() for value in np.unique(labels))
    )

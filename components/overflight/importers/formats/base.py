"""The listing that a reader returns for a source directory, before any image is decoded."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path

from overflight.core.arrays import ImageArray, Mask
from overflight.data.paths import NameIndex, normalise_name, tokenise_filename
from overflight.datasets.dataset import Question, Split
from overflight.ops.windows import PixelWindow

SPLIT_WORDS: dict[str, Split] = {
    **dict.fromkeys(("train", "training", "trainset"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "valset"), "val"),
    **dict.fromkeys(("test", "testing", "testset", "testa", "testb"), "test"),
}


@dataclass(slots=True)
class Entry:
    """One image of a source. The paths `image` and `mask` are relative to the source directory."""

    id: str
    image: Path
    mask: Path | None = None
    split: Split | None = None
    group: str | None = None
    label: str | None = None
    window: PixelWindow | None = None
    """The row and column slices, if the entry is one tile of a large raster."""
    rasterize_labels: Callable[[Path], Mask] | None = None
    """Set if `mask` contains shapes rather than pixels. Rasterises them for the image or tile at a path."""


@dataclass
class Source:
    """The entries, errors and metadata that a reader returns."""

    entries: list[Entry]
    errors: list[str]
    questions: list[Question] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    unpaired: list[Entry] = field(default_factory=list)
    """The images that lack a mask and the masks that lack an image. Each has a message in `errors`."""
    align_mask: Callable[[Path, ImageArray, Mask], Mask] | None = None
    """Corrects the source's known misalignments. Takes an image's path, its pixels and its mask."""
    about: str = ""
    """The authors of the data and the limitations of a model trained on it, for the model card."""
    frame_m: float | None = None
    """The distance in metres that an image's longer side spans, if it is known for the source."""


def infer_split(directory: Path) -> Split | None:
    """Return the split named by the innermost component of `directory` that names exactly one, or None."""
    for part in reversed(directory.parts):
        splits = {SPLIT_WORDS[word] for word in tokenise_filename(part) if word in SPLIT_WORDS}
        if len(splits) == 1:
            return splits.pop()
    return None


def pair_images_with_masks(images: Iterable[tuple[str, Path]], masks: Iterable[tuple[str, Path]]) -> Source:
    """Pair the `images` and `masks` whose ids match. Both are (id, path) tuples.

    An image may lack a mask only in a directory named unlabelled, or in a val or test split with no masks.
    """
    files_by_id: dict[str, tuple[list[tuple[str, Path]], list[Path]]] = defaultdict(lambda: ([], []))
    for name, path in images:
        files_by_id[normalise_name(name)][0].append((name, path))
    index = NameIndex((key, key) for key in files_by_id)
    for name, path in masks:
        matches = index.find_matches(normalise_name(name))
        files_by_id[matches[0] if len(matches) == 1 else normalise_name(name)][1].append(path)
    entries = []
    errors = []
    unpaired = []
    for key, (image_matches, mask_matches) in files_by_id.items():
        if len(image_matches) > 1 or len(mask_matches) > 1:
            duplicates = [path for _, path in image_matches] if len(image_matches) > 1 else mask_matches
            errors.append(f"{duplicates[0]}: {duplicates[1]} has the same name, so the pair is ambiguous. Rename one.")
        elif not image_matches:
            errors.append(f"{mask_matches[0]}: missing pair: this mask has no image. Add it or remove the mask.")
            unpaired.append(Entry(key, mask_matches[0]))
        else:
            name, path = image_matches[0]
            entries.append(Entry(name, path, mask_matches[0] if mask_matches else None, infer_split(path.parent)))

    labelled_splits = {"train", None} | {entry.split for entry in entries if entry.mask}
    valid_entries = []
    for entry in entries:
        unlabelled_words = {"unlabeled", "unlabelled"} & set(tokenise_filename(str(entry.image.parent)))
        if entry.mask or unlabelled_words or entry.split not in labelled_splits:
            valid_entries.append(entry)
        else:
            errors.append(
                f"{entry.image}: missing pair: this image has no mask. "
                "Add it, or move the image into a directory named 'unlabelled'."
            )
            unpaired.append(entry)
    return Source(valid_entries, errors, unpaired=unpaired)

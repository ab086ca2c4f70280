"""Discovery of the images, masks and groups in a labelled directory that has not been imported."""

from dataclasses import dataclass
from pathlib import Path

from overflight.core.errors import InputError
from overflight.data.masks import find_masks
from overflight.data.paths import MASK_WORDS, escape_undecodable_bytes, find_files, tokenise_filename
from overflight.importers.formats.base import Entry, Source
from overflight.importers.split_table import apply_split_table
from overflight.metrics.mask_scoring import pair_with_truth


@dataclass(frozen=True)
class LabelledImage:
    """The paths of an image and its true mask, with its bootstrap group."""

    name: str
    image: Path
    mask: Path
    group: str


def find_labelled_images(
    images_path: Path, masks_path: Path, groups_path: Path | None
) -> tuple[list[LabelledImage], list[str]]:
    """Pair each mask with its image. Return the pairs, and notes on their grouping.

    Args:
        images_path: A directory, or one file.
        masks_path: A directory, or one file. If it equals `images_path`, the masks are the files with a word such as
            `mask` in their names.
        groups_path: A CSV file in the format of `import --splits`. An image without a group forms its own group.
    """
    if not images_path.exists():
        raise InputError(f"{images_path} does not exist. Check the path.")
    mask_paths = find_masks(masks_path)
    if images_path.samefile(masks_path):
        mask_paths = {name: path for name, path in mask_paths.items() if MASK_WORDS & set(tokenise_filename(name.stem))}
        if not mask_paths:
            raise InputError(
                f"{masks_path} contains no file named like a_mask.png. Move the masks to a separate directory."
            )
    root = images_path if images_path.is_dir() else images_path.parent
    image_paths = {
        name: root / name for name in (find_files(images_path) if images_path.is_dir() else [Path(images_path.name)])
    }
    if images_path.resolve().is_relative_to(masks_path.resolve()) and not images_path.samefile(masks_path):
        mask_paths = {
            name: path for name, path in mask_paths.items() if not path.resolve().is_relative_to(images_path.resolve())
        }
    resolved_mask_paths = {path.resolve() for path in mask_paths.values()}
    pairs = pair_with_truth(
        {name: path for name, path in image_paths.items() if path.resolve() not in resolved_mask_paths},
        mask_paths,
        images_path,
        "image",
    )
    if not pairs:
        raise InputError(f"{masks_path} contains no masks. Pass a directory of PNG or TIFF files.")
    source = Source([], [])
    for image, mask in pairs:
        source.entries.append(Entry(image.relative_to(root).with_suffix("").as_posix(), image.relative_to(root), mask))
    if groups_path:
        apply_split_table(groups_path, source)
    samples = [
        LabelledImage(
            escape_undecodable_bytes(entry.image.as_posix()),
            root / entry.image,
            Path(str(entry.mask)),
            escape_undecodable_bytes(entry.group or entry.id),
        )
        for entry in source.entries
    ]
    return samples, source.notes

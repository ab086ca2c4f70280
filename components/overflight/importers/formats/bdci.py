"""The layout of the BDCI 2020 land-cover contest."""

from pathlib import Path

from overflight.core.errors import InputError
from overflight.data.paths import find_files
from overflight.importers.formats.base import Source, pair_images_with_masks
from overflight.importers.formats.registry import register_importer


@register_importer("bdci", scheme="bdci")
def read_bdci(root: Path) -> Source:
    """Find `img_train`, `lab_train` and the unlabelled `img_testA` and `img_testB` at any depth below `root`."""
    images = []
    masks = []
    for path in find_files(root):
        directory_name = path.parent.name.casefold()
        if directory_name == "img_train":
            images.append((path.stem, path))
        elif directory_name == "lab_train":
            masks.append((path.stem, path))
        elif directory_name in ("img_testa", "img_testb"):
            images.append((f"{path.parent.name[4:]}/{path.stem}", path))
    if not masks:
        raise InputError(
            "no masks were found in a directory named lab_train. "
            "Pass the directory that contains img_train and lab_train."
        )
    return pair_images_with_masks(images, masks)

"""Detecting the label format of a source directory, and dispatching to its reader."""

from pathlib import Path

from overflight.core.errors import InputError
from overflight.data.paths import find_files
from overflight.data.vectors import LAYER_SUFFIXES
from overflight.importers.formats.annotations import Annotation, LabelOptions, create_annotated_source
from overflight.importers.formats.base import Source
from overflight.importers.formats.coco_labelme import read_coco_or_labelme
from overflight.importers.formats.mask_directories import NoMasksError, read_mask_directories
from overflight.importers.formats.vector_labels import read_vector_labels
from overflight.importers.formats.yolo import read_yolo


def read_any_format(
    root: Path, label_options: LabelOptions, image_directory: str | None = None, mask_directory: str | None = None
) -> Source:
    """Read the masks below `root`, or else its COCO, LabelMe, YOLO or vector labels.

    Masks are tried only if `label_options` sets nothing but the scheme. `image_directory` and `mask_directory` are as
    in `read_mask_directories`.
    """
    fallback_error = InputError("no map layer, COCO, LabelMe or YOLO file was found. Give one with --labels.")
    if label_options == LabelOptions(label_options.scheme):
        try:
            return read_mask_directories(root, image_directory, mask_directory)
        except NoMasksError as error:
            if image_directory or mask_directory:
                raise
            fallback_error = error
    label_suffixes = LAYER_SUFFIXES | {".json"}
    if label_options.file is None:
        files = find_files(root, label_suffixes)
    elif label_options.file.is_dir():
        files = [label_options.file.absolute() / path for path in find_files(label_options.file, label_suffixes)]
    elif label_options.file.exists():
        files = [label_options.file.absolute()]
    else:
        raise InputError(f"--labels {label_options.file} does not exist. Check the path.")
    json_files = [path for path in files if path.suffix.lower() == ".json"]
    if annotated_labels := read_coco_or_labelme(root, json_files, label_options):
        if label_options.field:
            raise InputError("--label-field is for map layers, but these labels are COCO or LabelMe. Omit it.")
        return annotated_labels
    only_background = label_options.background and label_options == LabelOptions(
        label_options.scheme, background=label_options.background
    )
    if (
        all(path in json_files for path in files)
        and not label_options.field
        and (annotated_labels := read_yolo(root, label_options))
    ):
        return annotated_labels
    if layer_files := [path for path in files if path not in json_files] or (json_files if label_options.file else []):
        if label_options.unannotated:
            raise InputError("--unannotated is for COCO, LabelMe and YOLO labels, but these are map layers. Omit it.")
        return read_vector_labels(root, layer_files, label_options)
    if only_background:
        image_paths = find_files(root)
        source = create_annotated_source(
            image_paths, {path: Annotation(path, [], None) for path in image_paths}, label_options, []
        )
        source.notes = [f"The source has no labels, so all of every image is '{label_options.background}'."]
        return source
    raise fallback_error

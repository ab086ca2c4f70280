"""The YOLO label format: a text file per image, with a class id and normalised coordinates on each line."""

from collections import defaultdict
from pathlib import Path

import shapely

from overflight.core.errors import InputError
from overflight.core.settings import read_yaml
from overflight.data.paths import FilenameIndex, find_files
from overflight.data.tables import decode_text
from overflight.importers.formats.annotations import (
    Annotation,
    LabelOptions,
    convert_box_to_shapes,
    create_annotated_source,
    create_polygon,
)
from overflight.importers.formats.base import Source

_CLASS_LIST_FILENAMES = ("classes.txt", "obj.names")


def read_yolo(root: Path, label_options: LabelOptions) -> Source | None:
    """Pair the images below `root` with their label files. Return None if no image has one."""
    label_directory = label_options.file.absolute() if label_options.file and label_options.file.is_dir() else root
    files = [
        file if label_directory == root else label_directory / file
        for file in find_files(label_directory, frozenset({".txt", ".yaml", ".yml", ".names"}))
    ]
    image_paths = find_files(root)
    index = FilenameIndex(image_paths)
    label_files = [file for file in files if file.suffix.lower() == ".txt" and file.name not in _CLASS_LIST_FILENAMES]
    matches = {file: index.resolve_name(_derive_image_name(file), file) for file in label_files}
    if not any(matches.values()):
        return None
    if label_directory != root:
        files += find_files(root, frozenset({".yaml", ".yml"}))
    class_names, note = _read_class_names(root, files, label_options)
    annotations = {}
    errors = []
    for file, paths in matches.items():
        if len(paths) > 1:
            errors.append(f"{file}: the labels match both {paths[0]} and {paths[1]}. Rename one.")
        elif paths:
            try:
                annotations[paths[0]] = Annotation(file, _read_shapes(root, file, class_names), None)
            except (LookupError, ValueError) as error:
                errors.append(f"{file}: the labels are unreadable ({error!r}). Export them again.")
        elif "labels" in file.parts:
            errors.append(f"{file}: missing pair: these labels have no image. Add it or remove the file.")
    source = create_annotated_source(image_paths, annotations, label_options, errors)
    source.notes.append(note)
    return source


def _derive_image_name(file: Path) -> str:
    return Path(*("images" if part == "labels" else part for part in file.with_suffix(".jpg").parts)).as_posix()


def _read_class_names(root: Path, files: list[Path], label_options: LabelOptions) -> tuple[dict[int, str], str]:
    """Return the name of each class id, from the first of `files` that lists them, and a note on their origin."""
    for file in files:
        listed_names = None
        if file.name in _CLASS_LIST_FILENAMES:
            listed_names = [
                line.strip() for line in decode_text((root / file).read_bytes()).splitlines() if line.strip()
            ]
        elif file.suffix.lower() != ".txt" and isinstance(content := read_yaml(root / file), dict):
            listed_names = content.get("names")
        if listed_names:
            id_name_pairs = listed_names.items() if isinstance(listed_names, dict) else enumerate(listed_names)
            return {
                int(class_id): str(name) for class_id, name in id_name_pairs
            }, f"The class names are those of {file}."
    if len(label_options.scheme.classes) == 2:
        name = label_options.scheme.names[1]
        return defaultdict(lambda: name), f"No data.yaml names the classes, so every shape is taken as '{name}'."
    raise InputError("the YOLO labels have no class names. Add the data.yaml or classes.txt that lists them.")


def _read_shapes(root: Path, file: Path, class_names: dict[int, str]) -> list[tuple[str, shapely.Geometry]]:
    shapes = []
    for line in decode_text((root / file).read_bytes()).splitlines():
        if values := [float(word) for word in line.split()]:
            if len(values) in (5, 6):
                x, y, width, height = values[1:5]
                shapes += convert_box_to_shapes(
                    class_names[int(values[0])], x - width / 2, y - height / 2, width, height
                )
                continue
            if max(values[1:]) > 1.5:
                raise ValueError(f"the coordinate {max(values[1:])} is not normalised to the range 0 to 1")
            # An unpaired last value is a prediction's confidence.
            shapes.append(
                (class_names[int(values[0])], create_polygon(values[1 : len(values) - (len(values) + 1) % 2]))
            )
    return shapes

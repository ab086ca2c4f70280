from pathlib import Path

import pytest

from overflight.data.paths import FilenameIndex

IMAGE_PATHS = ["images/north/a.jpg", "images/north/a.png", "images/south/a.jpg", "train/b.jpg", "val/b.jpg", "c.JPG"]


@pytest.mark.parametrize(
    ("name", "annotation_path", "expected_path"),
    [
        ("../../images/north/a.png", "labels/south/a.json", "images/north/a.png"),
        ("D:\\Survey\\South\\A.JPG", "labels/north/a.json", "images/south/a.jpg"),
        ("/home/kim/a.jpg", "images/north/a.json", "images/north/a.jpg"),
        ("a.jpg", "labels/south/a.json", "images/south/a.jpg"),
        ("b.jpg", "annotations/instances_val.json", "val/b.jpg"),
        ("renamed.jpg", "labels/c.json", "c.JPG"),
    ],
)
def test_resolve_name_duplicate_stems_returns_one_path(name, annotation_path, expected_path):
    assert FilenameIndex([*map(Path, IMAGE_PATHS)]).resolve_name(name, Path(annotation_path)) == [Path(expected_path)]


@pytest.mark.parametrize(
    ("name", "annotation_path", "expected_count"),
    [("b.jpg", "b.json", 2), ("b.jpg", "train_val.json", 2), ("d.jpg", "d.json", 0)],
)
def test_resolve_name_ambiguous_or_unknown_has_no_unique_match(name, annotation_path, expected_count):
    assert len(FilenameIndex([*map(Path, IMAGE_PATHS)]).resolve_name(name, Path(annotation_path))) == expected_count

"""Splits across repeated imports, and the registry of importers."""

import shutil
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from overflight.cli.main import main
from overflight.datasets.dataset import Dataset, load_dataset
from overflight.datasets.prepare import PrepareSettings, prepare_dataset
from overflight.datasets.prepared import PreparedSplit
from overflight.importers import formats
from overflight.importers.formats import registry
from overflight.importers.formats.mask_directories import read_mask_directories
from overflight.importers.importer import ImportOptions, import_dataset
from overflight.importers.split_assignment import SplitCandidate, assign_splits
from overflight.importers.split_history import HISTORY_FILENAME, SplitHistory
from overflight_flows.params import load_params
from overflight_flows.workspace import Workspace
from support.samples import LAND_SCHEME, SEEDS, create_noise_image, create_random_mask, save_image
from support.stub_bundle import UTM_GEOREFERENCE, write_raster


def add_pairs(source, indices):
    for index in indices:
        save_image(source / f"images/{index}.png", create_noise_image(index))
        save_image(source / f"masks/{index}.png", create_random_mask(index, LAND_SCHEME, (40, 48)))


def import_splits(tmp_path, **options):
    import_dataset(read_mask_directories, tmp_path / "source", tmp_path / "out", LAND_SCHEME, ImportOptions(**options))
    return {sample.id: sample.split for sample in load_dataset(tmp_path / "out").samples}


@settings(max_examples=150, derandomize=True, deadline=None)
@given(SEEDS, st.lists(st.integers(0, 25), min_size=2, max_size=5), st.sampled_from([None, "train"]))
def test_assign_splits_any_additions_keep_splits_and_leak_nothing(seed, batch_sizes, source_split):
    rng = np.random.default_rng(seed)
    overlap_rate = rng.choice([0, 0.3, 1.5])
    images, overlaps, records = [], [], []
    for batch_size in batch_sizes:
        for index in range(len(images), len(images) + batch_size):
            group = f"group {rng.integers(12)}" if rng.random() < 0.3 else None
            class_counts = rng.integers(2, size=3) + np.array([1, 0, 0]) if rng.random() < 0.9 else None
            images.append(SplitCandidate(str(index), f"pixels {index}", source_split, group, class_counts, 64))
            overlaps += [(int(rng.integers(index)), index) for _ in range(rng.poisson(overlap_rate) if index else 0)]
        previous_records = records
        records, _ = assign_splits(images, overlaps, SplitHistory(records), seed)
        assert [record.split for record in records[: len(previous_records)]] == [
            record.split for record in previous_records
        ]
        assert all(len({records[index].split for index in pair} - {None}) <= 1 for pair in overlaps)
        for keys in ([image.group for image in images], [record.group for record in records]):
            assignments = {
                (key, record.split) for key, record in zip(keys, records, strict=True) if key and record.split
            }
            assert len(assignments) == len(dict(assignments))


@pytest.mark.parametrize("has_history_file", [True, False])
def test_import_dataset_replacement_keeps_splits_of_renamed_and_returning_images(tmp_path, has_history_file):
    source = tmp_path / "source"
    add_pairs(source, range(20))
    first_splits = import_splits(tmp_path)
    if not has_history_file:
        (tmp_path / "out" / HISTORY_FILENAME).unlink()
    shutil.rmtree(source)
    add_pairs(source, range(8, 30))
    import_splits(tmp_path, seed=1)
    add_pairs(source, range(8))
    for path in list(source.glob("*/*.png")):
        path.rename(path.with_stem(str(int(path.stem) + 100)))
    splits = import_splits(tmp_path, seed=2)
    assert {name: splits[str(int(name) + 100)] for name in first_splits} == first_splits
    assert {splits[str(index)] for index in range(120, 130)} >= {"train", "val"}


def test_import_dataset_split_table_moves_image_for_good(tmp_path):
    add_pairs(tmp_path / "source", range(20))
    splits = import_splits(tmp_path)
    moved_id = next(name for name, split in splits.items() if split == "val")
    (tmp_path / "splits.csv").write_bytes(f"id\tsplit\n{moved_id}\ttrain\n".encode("utf-16"))
    assert import_splits(tmp_path, split_table=tmp_path / "splits.csv") == splits | {moved_id: "train"}
    assert import_splits(tmp_path) == splits | {moved_id: "train"}


def test_import_dataset_added_raster_keeps_tiles_of_earlier_one(tmp_path):
    def add_raster(index):
        transform = UTM_GEOREFERENCE["transform"] @ UTM_GEOREFERENCE["transform"].translation(1000 * index, 0)
        write_raster(
            tmp_path / f"source/images/{index}.tif", create_noise_image(index, (600, 700)), transform=transform
        )
        save_image(tmp_path / f"source/masks/{index}.png", create_random_mask(index, LAND_SCHEME, (600, 700)))

    add_raster(0)
    first_splits = import_splits(tmp_path)
    add_raster(1)
    assert {name: split for name, split in import_splits(tmp_path).items() if name.startswith("0/")} == first_splits


def test_prepare_dataset_omits_held_out_images_that_overlap_another_split(tmp_path):
    add_pairs(tmp_path / "source", range(20))
    splits = import_splits(tmp_path)
    ids = {split: [name for name in splits if splits[name] == split] for split in ("train", "val", "test")}
    overlaps = [(ids["train"][0], ids["val"][0]), (ids["test"][0], ids["val"][1])]
    dataset = Dataset(**vars(load_dataset(tmp_path / "out")) | {"overlaps": overlaps})
    prepare_dataset(dataset, PrepareSettings(all_classes=False), tmp_path / "prepared")
    for split, expected_ids in ids.items():
        prepared_ids = [sample["id"] for sample in PreparedSplit(tmp_path / "prepared" / split).samples]
        assert prepared_ids == expected_ids[split != "train" :]


IMPORTER_MODULE = """
from overflight.importers.formats.mask_directories import read_mask_directories
from overflight.importers.formats.registry import register_importer

register_importer("survey", scheme="bdci")(read_mask_directories)
"""


def test_import_command_uses_importer_of_new_module_and_notes_unused_images(tmp_path, monkeypatch, capsys):
    (tmp_path / "survey.py").write_text(IMPORTER_MODULE)
    monkeypatch.setattr(registry, "_importers", registry.load_importers())
    monkeypatch.setattr(formats, "__path__", [*formats.__path__, str(tmp_path)])
    add_pairs(tmp_path / "source", range(6))
    for index, directory in enumerate(("train/unlabelled", "test/unlabelled"), 10):
        save_image(tmp_path / f"source/{directory}/images/{index}.png", create_noise_image(index))
    assert main(["init", str(tmp_path / "workspace"), "--profile", "cpu"]) == 0
    monkeypatch.chdir(tmp_path / "workspace")
    assert main(["import", "survey", "../source", "--name", "land"]) == 0
    del sys.modules[f"{formats.__name__}.survey"]
    output = capsys.readouterr().out
    assert "1 unlabelled images of val and test go unused" in output
    has_budget = load_params(Workspace.find()).datasets["land"].student.megapixels > 0
    assert ("unlabelled training images go unused" in output) != has_budget
    assert load_dataset(tmp_path / "workspace/data/land").scheme.name == "bdci"

import csv
import shutil
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from PIL import Image

from overflight.core.arrays import IGNORE
from overflight.core.errors import InputError
from overflight.core.files import read_json, write_json
from overflight.core.scheme import load_scheme
from overflight.data.images import read_photo
from overflight.data.masks import read_mask
from overflight.datasets.check import check_dataset
from overflight.datasets.dataset import QUESTIONS_FILENAME, SPLITS, load_dataset
from overflight.datasets.prepare import PrepareSettings, prepare_dataset
from overflight.datasets.question_files import read_question_file
from overflight.demo.scenes import write_floodnet
from overflight.importers.formats.floodnet import read_floodnet
from overflight.importers.formats.mask_directories import read_mask_directories
from overflight.importers.importer import ImportOptions, import_dataset
from overflight.importers.splits import complete_splits
from support.samples import FLOOD_SCHEME, LAND_SCHEME, SEEDS, create_noise_image, create_random_mask, save_image


def import_source(reader, source, tmp_path, scheme=FLOOD_SCHEME, **options):
    import_dataset(reader, source, tmp_path / "out", scheme, ImportOptions(**options))
    return load_dataset(tmp_path / "out")


def write_pairs(root, names):
    for index, name in enumerate(names):
        directory, _, stem = name.rpartition("/")
        save_image(root / directory / "images" / f"{stem}.png", create_noise_image(index))
        save_image(root / directory / "masks" / f"{stem}.png", create_random_mask(index, LAND_SCHEME, (40, 48)))
    return root


def test_import_dataset_zip_equals_directory(tmp_path):
    write_floodnet(tmp_path / "source" / "FloodNet", (6, 3, 3))
    save_image(tmp_path / "source" / "__MACOSX" / "train-org-img" / "._1000.jpg", create_noise_image(0))
    archive = shutil.make_archive(tmp_path / "floodnet", "zip", tmp_path / "source")
    zipped = import_source(read_floodnet, tmp_path / archive, tmp_path / "a")
    assert zipped.samples == import_source(read_floodnet, tmp_path / "source", tmp_path / "b").samples
    assert Counter(sample.split for sample in zipped.samples) == {"train": 6, "val": 3, "test": 3}
    assert {sample.label for sample in zipped.samples} == {"flooded", "non flooded"}
    assert {row["sample"] for row in read_json(zipped.directory / QUESTIONS_FILENAME)} == {
        zipped_sample.id for zipped_sample in zipped.samples
    }


def test_read_floodnet_track_2_keeps_splits_and_questions(tmp_path):
    for index, directory in enumerate(("Train_Image", "Valid_Image", "Test_Image")):
        save_image(tmp_path / "t2" / "Images" / directory / f"{index}.JPG", create_noise_image(index))
    question = {"Question": "How many buildings are in this image?", "Question_Type": "Simple_Counting"}
    write_json(
        tmp_path / "t2/Questions/Training Question.json", {"0": question | {"Image_ID": "0.JPG", "Ground_Truth": 3}}
    )
    write_json(tmp_path / "t2/Questions/Test_Question.json", {"0": question | {"Image_ID": "2.JPG"}})
    dataset = import_source(read_floodnet, tmp_path / "t2", tmp_path)
    assert {sample.id: sample.split for sample in dataset.samples} == {"0": "train", "1": "val", "2": "test"}
    assert {row["sample"]: row["answer"] for row in read_json(dataset.directory / QUESTIONS_FILENAME)} == {
        "0": "3",
        "2": None,
    }


def test_import_dataset_applies_exif_orientation_before_size_check(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    source = write_pairs(tmp_path / "source", "abc")
    save_image(source / "images" / "a.png", np.rot90(create_noise_image(0)), exif=exif)
    dataset = import_source(read_mask_directories, source, tmp_path, LAND_SCHEME)
    assert not dataset.source_errors
    assert np.array_equal(read_photo(dataset.directory / "images/a.png"), create_noise_image(0))


def test_check_dataset_lists_all_errors_and_prepare_raises(tmp_path):
    source = write_pairs(tmp_path / "source", [*(f"train/{name}" for name in "abcdefg"), "val/h", "test/i"])
    for path in source.glob("*/masks/*.png"):
        save_image(path, np.minimum(np.asarray(Image.open(path)), 5))
    (source / "train/images/a.png").write_bytes(b"not a picture")
    (source / "train/masks/b.png").unlink()
    (source / "train/images/c.png").unlink()
    save_image(source / "train/masks/d.png", np.zeros((9, 9), np.uint8))
    save_image(source / "train/masks/e.png", np.full((40, 48), 77, np.uint8))
    shutil.copy(source / "train/images/f.png", source / "test/images/i.png")
    dataset = import_source(read_mask_directories, source, tmp_path, LAND_SCHEME)
    text = check_dataset(dataset).format_text()
    for expected_error in (
        "a.png: the file is unreadable",
        "b.png: missing pair",
        "c.png: missing pair",
        "d.png: size mismatch",
        "e.png: unknown mask values",
        "class 'other' has no pixels",
        "same image in two splits",
    ):
        assert expected_error in text
    with pytest.raises(InputError, match="cannot be trained on"):
        prepare_dataset(dataset, PrepareSettings(), tmp_path / "prepared")
    assert not (tmp_path / "prepared").exists()


def test_check_dataset_reports_pixel_and_image_fractions(tmp_path):
    for index, road_rows in enumerate((0, 1, 2, 50)):
        save_image(tmp_path / f"source/images/{index}.png", create_noise_image(index, (100, 10)))
        save_image(tmp_path / f"source/masks/{index}.png", 4 * np.uint8(np.indices((100, 10))[0] < road_rows))
    report = check_dataset(import_source(read_mask_directories, tmp_path / "source", tmp_path, LAND_SCHEME))
    assert report.pixel_fractions["road"] == pytest.approx(53 / 400)
    assert report.image_fractions["road"] == 0.5


@pytest.mark.parametrize(
    "table",
    [
        "id,split,group\nnorth,train,A\nsouth/x,val,B\nsouth/y,test,C\n",
        "\ufeffSurvey\r\n\r\nImage; Split ;Group\r\nnorth/;Training;a\r\nsouth\\images\\x.PNG;VAL;b\r\nsouth/y;test;c",
    ],
    ids=["clean", "as a spreadsheet saves it"],
)
def test_apply_split_table_matches_images_and_directories(tmp_path, table):
    source = write_pairs(tmp_path / "source", ["north/x", "north/y", "south/x", "south/y"])
    (tmp_path / "splits.csv").write_bytes(table.encode())
    dataset = import_source(read_mask_directories, source, tmp_path, LAND_SCHEME, split_table=tmp_path / "splits.csv")
    expected = [("train", "a"), ("train", "a"), ("val", "b"), ("test", "c")]
    assert [(sample.split, sample.group) for sample in dataset.samples] == expected


def test_apply_split_table_ambiguous_name_raises(tmp_path):
    (tmp_path / "splits.csv").write_text("id,split\nx,val\n")
    with pytest.raises(InputError, match="line 2: 'x' could be"):
        import_source(
            read_mask_directories,
            write_pairs(tmp_path / "s", ["n/x", "s/x"]),
            tmp_path,
            LAND_SCHEME,
            split_table=tmp_path / "splits.csv",
        )


@given(SEEDS)
def test_complete_splits_keeps_groups_intact_and_stratifies_rare_classes(seed):
    rng = np.random.default_rng(seed)
    groups = [str(index // 2) for index in range(200)]
    counts = np.zeros((200, 3), int)
    counts[:, 0] = 100
    for rare_class in (1, 2):
        counts[2 * rng.choice(100, 3, replace=False), rare_class] = 5
    splits = complete_splits([None] * 200, groups, counts, seed)
    assert splits == complete_splits([None] * 200, groups, counts, seed)
    assert len(set(zip(groups, splits, strict=True))) == 100
    for split, size in zip(SPLITS, (140, 30, 30), strict=True):
        assert abs(splits.count(split) - size) <= 2
        assert counts[np.array(splits) == split].sum(axis=0).all()


def test_load_dataset_newer_format_raises(tmp_path):
    write_json(tmp_path / "dataset.json", {"format": 2})
    with pytest.raises(InputError, match="Upgrade Overflight"):
        load_dataset(tmp_path)


def test_align_mask_real_track_1_matches_corrected_release(samples_directory, tmp_path):
    dataset = import_source(read_floodnet, samples_directory / "floodnet-track1", tmp_path)
    assert not dataset.source_errors
    partial_frame_count = 0
    for sample in filter(lambda sample: sample.mask, dataset.samples):
        mask = read_mask(dataset.directory / sample.mask, FLOOD_SCHEME)
        labelled = mask[:3000, :4000]
        if mask.shape == (3072, 4592):
            partial_frame_count += 1
            assert np.count_nonzero(mask != IGNORE) == labelled.size
        reference = Image.open(next((samples_directory / "floodnet").rglob(f"{sample.id}_lab.png")))
        downsampled = Image.fromarray(labelled).resize(reference.size, Image.Resampling.NEAREST)
        assert np.mean(np.asarray(downsampled) == np.asarray(reference)) > 0.97
    assert partial_frame_count


def test_apply_split_table_real_dubai_uses_table_splits(samples_directory, tmp_path):
    table = samples_directory / "dubai-groups.csv"
    dataset = import_source(
        read_mask_directories, samples_directory / "dubai", tmp_path, load_scheme("dubai"), split_table=table
    )
    with table.open() as file:
        expected = {(row["id"], row["split"]): 9 for row in csv.DictReader(file)}
    assert Counter((sample.id.split("/")[0], sample.split) for sample in dataset.samples) == expected
    assert check_dataset(dataset).errors == []


def test_read_question_file_and_load_scheme_normalise_text(tmp_path):
    question = {"Image_ID": "1.JPG", "question": "Is\xa0it dry? "}
    write_json(
        tmp_path / "q.json", [question | {"Ground_Truth": truth} for truth in ("YES.", 3.0, "Non-Flooded", None)]
    )
    records = read_question_file(tmp_path / "q.json")
    assert [record.answer for record in records] == ["Yes", "3", "non flooded", None]
    assert (records[0].key, records[0].text) == ("0", "Is it dry?")
    (tmp_path / "q.json").write_text('{"1": {}, "1": {}}')
    with pytest.raises(InputError, match="'1' is given twice"):
        read_question_file(tmp_path / "q.json")
    classes = "{name: a, colour: 000001}, {name: dirt\xa0road, colour: 000002, kind: Road}"
    (tmp_path / "scheme.yaml").write_text(f"classes: [{classes}]", encoding="utf-8")
    assert load_scheme(str(tmp_path / "scheme.yaml")).resolve_class_names("road", "dirt road") == [1]

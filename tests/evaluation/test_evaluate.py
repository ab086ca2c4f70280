"""`overflight evaluate` and its Python API, with stub models whose predictions are known."""

import csv
import shutil
from pathlib import Path

import matplotlib
import numpy as np
import pytest
from PIL import Image

import overflight
from overflight.cli.main import main
from overflight.core.files import read_json
from overflight.datasets.prepare import PrepareSettings, prepare_dataset
from overflight.datasets.prepared import PreparedSplit
from overflight.datasets.training_images import write_training_fingerprints
from overflight.evaluation.comparison import format_estimate
from overflight.importers.formats.mask_directories import read_mask_directories
from overflight.importers.importer import ImportOptions, import_dataset
from overflight.metrics.mask_scoring import score_directories
from support.samples import FLOOD_SCHEME, create_random_mask, permute_scheme, save_image
from support.stub_bundle import create_street_mask, create_stub_bundle, render_mask


@pytest.fixture
def labelled_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for index in range(6):
        mask = create_random_mask(index, FLOOD_SCHEME, ignore=False)
        save_image(tmp_path / f"images/={index}.png", render_mask(mask))
        save_image(tmp_path / f"masks/={index}_lab.png", mask)
    create_stub_bundle(tmp_path / "sharp")
    create_stub_bundle(tmp_path / "<b>blurred", blur=5)
    return tmp_path


def run_evaluate(*options):
    return main(["evaluate", "images", "masks", "--classes", "floodnet", "--out", "out", *options])


def test_evaluate_matches_map_then_score_with_paired_differences(labelled_directory, offline_page, capsys):
    (labelled_directory / "groups.csv").write_text(
        "id,group\n" + "".join(f"={index},{index // 2}\n" for index in range(6))
    )
    assert run_evaluate("--model", "sharp/", "--model", "<b>blurred", "--groups", "groups.csv") == 0
    output = capsys.readouterr().out
    assert "intervals come from 3 groups." in output and "  mIoU: -" in output and "  path score of road: " in output
    assert "By mIoU, <b>blurred is worse than sharp/." in output
    overflight.map_imagery("images", "mapped", "<b>blurred")
    metrics = read_json(labelled_directory / "out/metrics.json")
    assert list(metrics) == ["sharp/", "<b>blurred"] and metrics["sharp/"]["miou"] == 1
    assert metrics["<b>blurred"] == score_directories(
        labelled_directory / "mapped/masks", labelled_directory / "masks", FLOOD_SCHEME
    )
    difference = read_json(labelled_directory / "out/comparison.json")["differences"]["<b>blurred"]["miou"]
    assert (
        difference["interval"][0] < difference["value"] == metrics["<b>blurred"]["miou"] - 1 < difference["interval"][1]
    )
    rows = list(csv.DictReader((labelled_directory / "out/images.csv").read_text().splitlines()))
    assert len(rows) == 12 and rows[0]["image"] == "'=0.png" and rows[0]["error_rate"] == "0.0"

    offline_page.goto((labelled_directory / "out/report.html").as_uri())
    assert "rest on 3 groups" in offline_page.inner_text("body") and offline_page.locator("b").count() == 0
    assert offline_page.evaluate(
        "document.images.length == 24 && [...document.images].every(image => image.naturalWidth)"
    )


def test_evaluate_skips_invalid_images_and_preserves_edited_output(labelled_directory, capsys):
    (labelled_directory / "images/=1.png").write_bytes(b"not a picture")
    save_image(labelled_directory / "masks/=2_lab.png", create_street_mask())
    assert run_evaluate("--model", "sharp") == 1
    error = capsys.readouterr().err
    assert "2 images were left out" in error and "=1.png" in error and "Save the mask at the image's size" in error
    assert read_json(labelled_directory / "out/metrics.json")["sharp"]["images"] == 4
    (labelled_directory / "out/images.csv").write_text("mine")
    assert run_evaluate("--model", "sharp") == 1 and (labelled_directory / "out/images.csv").read_text() == "mine"
    (labelled_directory / "images/=3.png").unlink()
    assert run_evaluate("--model", "sharp") == 1 and "=3_lab.png: images has no image" in capsys.readouterr().err


def test_evaluate_shared_directory_and_permuted_classes(labelled_directory):
    shutil.copytree("masks", "images", dirs_exist_ok=True)
    permuted_bundle = create_stub_bundle(labelled_directory / "other", permute_scheme(FLOOD_SCHEME, 1)[0])
    assert (
        overflight.evaluate("images", "images", FLOOD_SCHEME, permuted_bundle).metrics[str(permuted_bundle)]["miou"]
        == 1
    )


def test_evaluate_flood_model_on_water_masks(labelled_directory):
    save_image(labelled_directory / "a.png", render_mask(create_street_mask()))
    save_image(
        labelled_directory / "water.png",
        np.uint8(255) * np.isin(create_street_mask(), FLOOD_SCHEME.resolve_class_names("water", "road flooded")),
    )
    result = overflight.evaluate("a.png", "water.png", "water", "sharp")
    assert result.metrics["sharp"]["miou"] == 1 and "road flooded as water" in result.notes[-1]


def test_python_api_returns_probabilities_and_plots(labelled_directory):
    matplotlib.use("agg")
    bundle, photo = overflight.Bundle("sharp"), render_mask(create_street_mask((300, 400)))
    probabilities, mask = bundle.predict_probabilities(photo), bundle.predict(photo)
    assert probabilities.shape == (10, 300, 400) and np.allclose(probabilities.sum(axis=0), 1, atol=1e-4)
    assert np.mean(probabilities.argmax(axis=0) == mask) > 0.99
    legend = overflight.plot_prediction(photo, mask, bundle.scheme).get_legend()
    assert "road flooded" in [text.get_text() for text in legend.get_texts()]
    result = overflight.evaluate("images", "masks", "floodnet", {"new": "sharp", "old": "<b>blurred"})
    assert overflight.plot_iou(result).patches[0].get_width() == 100
    assert overflight.plot_confusion(result, "new").texts[0].get_text() == "100"
    assert overflight.plot_curves(bundle).get_xlabel() == "step"


def test_evaluate_groups_copies_and_omits_training_images(labelled_directory):
    for directory, name in (("images", "={}.png"), ("masks", "={}_lab.png")):
        shutil.copytree(directory, f"source/{directory}")
        with Image.open(f"{directory}/{name.format(0)}") as image:
            image.rotate(180).save(f"{directory}/{name.format(6)}")
    comparison = overflight.evaluate("images", "masks", "floodnet", "sharp")
    assert (len(comparison.images), comparison.bootstrap.groups) == (7, 6)

    (labelled_directory / "splits.csv").write_text("id,split\n=0,train\n=1,train\n=2,val\n=3,val\n=4,test\n=5,test\n")
    options = ImportOptions(labelled_directory / "splits.csv")
    imported = import_dataset(read_mask_directories, Path("source"), Path("dataset"), FLOOD_SCHEME, options)
    prepare_dataset(imported.dataset, PrepareSettings(all_classes=False), Path("prepared"))
    write_training_fingerprints(Path("sharp"), [PreparedSplit(Path("prepared/train"))])
    comparison = overflight.evaluate("images", "masks", "floodnet", ["<b>blurred", "sharp"])
    assert comparison.images == [f"={index}.png" for index in (2, 3, 4, 5)]
    assert "Left out 3 images that sharp was trained on" in comparison.notes[1]
    assert comparison.verdicts["sharp"].startswith("By mIoU, sharp is better than <b>blurred.")
    with pytest.raises(overflight.InputError, match="cannot be compared"):
        overflight.evaluate("images/=0.png", "masks/=0_lab.png", "floodnet", ["<b>blurred", "sharp"])


@pytest.mark.parametrize(
    ("value", "interval", "expected_text"),
    [
        (-0.00004, (-0.00009, 0.00001), "-0.004 (-0.009 to +0.001)"),
        (0.123, (0.1, 0.15), "+12.3 (+10.0 to +15.0)"),
        (0.0, (0.0, 0.0), "no difference"),
    ],
)
def test_format_estimate_small_difference_keeps_its_sign(value, interval, expected_text):
    assert format_estimate({"value": value, "interval": interval}, is_difference=True) == expected_text

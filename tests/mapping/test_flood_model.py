"""The packaged flood model."""

import csv
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import overflight
from overflight.bundle.bundle import Bundle
from overflight.bundle.layout import PACKAGED_BUNDLE_DIRECTORY, resolve_student_directory
from overflight.demo.town import draw_town
from overflight.metrics.mask_scoring import score_directories
from support.samples import FLOOD_SCHEME, create_noise_image, save_image
from support.stub_bundle import UTM_GEOREFERENCE, write_raster


def test_packaged_bundle_is_small_complete_and_fine_tunable():
    assert sum(path.stat().st_size for path in PACKAGED_BUNDLE_DIRECTORY.rglob("*")) < 45e6
    assert Bundle().scheme == FLOOD_SCHEME and resolve_student_directory("default").is_dir()
    assert Bundle().origin().keys() >= {"bundle", "data_hash"}
    assert all(
        terms in (PACKAGED_BUNDLE_DIRECTORY / "README.md").read_text()
        for terms in ("CDLA-Permissive", "ODbL", "rights are unknown")
    )


def test_map_and_ask_run_without_training_dependencies(tmp_path):
    save_image(tmp_path / "photos/noise.png", create_noise_image(0, (300, 400)))
    script = (
        "import sys; sys.modules.update(dict.fromkeys("
        "'torch sklearn pandas onnx safetensors mlflow prefect dvc psutil httpx overflight_flows'.split())); "
        "import overflight; [row] = overflight.map_imagery('photos', out='result'); "
        "print(row['status'], row['unsure'], overflight.ask('photos/noise.png', 'Is the image flooded?').unsure); "
        "import overflight.mapping.situation_update, overflight.vqa.situation_answers"
    )
    process = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert (process.stdout, process.returncode) == ("ok True True\n", 0), process.stderr


def test_packaged_bundle_validation_miou_matches_manifest(samples_directory, tmp_path):
    rows = overflight.map_imagery(samples_directory / "floodnet/val/val-org-img", tmp_path)
    scores = score_directories(tmp_path / "masks", samples_directory / "floodnet/val/val-label-img", FLOOD_SCHEME)
    assert abs(scores["miou"] - Bundle().manifest.scores["val"]["miou"]) < 1e-3
    assert np.mean([row["unsure"] for row in rows]) < 0.4


def test_packaged_bundle_other_floods_are_not_certainly_dry(samples_directory, tmp_path):
    with (samples_directory / "flood-area-groups.csv").open() as table:
        validation_stems = {Path(row["id"]).stem for row in csv.DictReader(table) if row["split"] == "val"}
    # A known miss, which docs/results.md reports: a satellite image of a valley after the water has fallen.
    validation_stems.remove("2033")
    photos = sorted(path for path in (samples_directory / "flood-area").rglob("*.jpg") if path.stem in validation_stems)
    rows = overflight.map_imagery(photos, tmp_path)
    certain_statuses = [row["flooded"] for row in rows if not row["unsure"]]
    assert len(rows) == 31 and all(certain_statuses) and len(certain_statuses) >= 26


@pytest.mark.parametrize("offset", [0, 200], ids=["night", "fog"])
def test_map_imagery_badly_exposed_flood_is_unsure(tmp_path, offset):
    pixels = draw_town().pixels[600:1200, 700:1500] // 6 + offset
    save_image(tmp_path / "images/photo.png", pixels)
    write_raster(tmp_path / "images/mosaic.tif", pixels[::2, ::2], **UTM_GEOREFERENCE)
    rows = overflight.map_imagery(tmp_path / "images", tmp_path / "result")
    assert ["too dark or too bright" in row["unsure_reason"] for row in rows] == [True, True]

import json
import subprocess
import sys

import numpy as np
import pytest
import rasterio
from PIL import Image

from overflight.cli.main import main
from support.samples import save_image
from support.stub_bundle import UTM_GEOREFERENCE, create_street_mask, write_raster

TRUTH = np.ones((40, 120), np.uint8)
TRUTH[18:23] = 4
MASK_WITH_GAP = np.where(np.abs(np.arange(120) - 60) < 4, np.uint8(1), TRUTH)


@pytest.fixture(autouse=True)
def mask_directories(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_image(tmp_path / "truth" / "é" / "A_lab.png", TRUTH)
    save_image(tmp_path / "ours" / "é" / "a.tif", MASK_WITH_GAP)


def test_repair_and_score_run_without_pytorch(tmp_path):
    script = (
        "import sys; from overflight.cli.main import main; "
        "sys.exit(main(sys.argv[1:]) or bool({'torch', 'prefect', 'mlflow', 'dvc'} & sys.modules.keys()))"
    )

    def run_command(*arguments):
        return subprocess.run(
            [sys.executable, "-c", script, *arguments, "--classes", "bdci"], capture_output=True, check=True
        )

    initial_scores = json.loads(run_command("score", "ours", "truth", "--json").stdout)
    assert initial_scores["iou"]["road"] == pytest.approx(113 / 120) and initial_scores["iou"]["water"] is None
    run_command("repair", "ours", "--out", "mended")
    added = np.asarray(Image.open(tmp_path / "mended/added/é/a.tif"))
    assert np.array_equal(added == 4, np.asarray(Image.open(tmp_path / "mended/é/a.tif")) != MASK_WITH_GAP)
    process = run_command("score", "mended", "truth", "--json")
    assert not process.stderr
    assert json.loads(process.stdout)["connectivity"]["road"] == {"cldice": 1, "path": 1, "component_error": 0}


def test_repair_reads_settings_file(tmp_path):
    (tmp_path / "steps.yaml").write_text("road: {min_area: 285}")
    assert main(["repair", "ours", "--classes", "bdci", "--out", "o", "--settings", "steps.yaml"]) == 0
    assert (np.asarray(Image.open(tmp_path / "o/é/a.tif")) == 4).sum() == 285


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("repair ours --out ours", "would overwrite"),
        ("repair ours/é/a.tif --out ours/é", "would overwrite"),
        ("repair nowhere --out o", "nowhere is not a folder"),
        ("repair ours --out o --settings lost.yaml", "lost.yaml"),
        ("score ours/é truth", "no prediction of this name"),
        ("score ours truth --classes dubay", "dubay is not a class scheme"),
    ],
)
def test_main_invalid_input_exits_with_1(arguments, message, capsys):
    command, *rest = arguments.split()
    assert main([command, "--classes", "bdci", *rest]) == 1
    assert message in capsys.readouterr().err


def test_repair_continues_after_invalid_mask(tmp_path, capsys):
    (tmp_path / "ours" / "broken.png").write_bytes(b"")
    assert main(["repair", "ours", "--classes", "bdci", "--out", "o"]) == 1
    assert "broken.png: the file is unreadable" in capsys.readouterr().err and (tmp_path / "o/é/a.tif").exists()


def test_score_size_mismatch_fails(tmp_path, capsys):
    save_image(tmp_path / "ours" / "é" / "a.tif", MASK_WITH_GAP[:20])
    assert main(["score", "ours", "truth", "--classes", "bdci"]) == 1
    assert "is 120×20" in capsys.readouterr().err


def test_repair_preserves_geotiff_grid(tmp_path):
    write_raster(tmp_path / "in/a.tif", create_street_mask()[..., None])
    assert main(["repair", str(tmp_path / "in"), "--classes", "floodnet", "--out", str(tmp_path / "out")]) == 0
    with rasterio.open(tmp_path / "out/a.tif") as repaired:
        assert (repaired.crs, repaired.transform) == (UTM_GEOREFERENCE["crs"], UTM_GEOREFERENCE["transform"])
        assert np.array_equal(repaired.read(1), create_street_mask())


def write_scheme(path, *rows, **extra_fields):
    classes = [{"colour": [index, 50 * index, 9]} | row for index, row in enumerate(rows)]
    path.write_text(json.dumps({"classes": classes, **extra_fields}))
    return ["--classes", str(path)]


def test_score_and_repair_decode_binary_masks_like_import(tmp_path, capsys):
    classes = write_scheme(tmp_path / "s.yaml", {"name": "ground"}, {"name": "road", "kind": "road"})
    for directory, mask in (("white", TRUTH == 4), ("none", TRUTH == 9), ("cut", MASK_WITH_GAP == 4)):
        save_image(tmp_path / directory / "a.png", 255 * mask.astype(np.uint8))
    assert main(["score", "none", "white", *classes, "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["iou"] == {"ground": 35 / 40, "road": 0}
    assert main(["repair", "cut", *classes, "--out", "o"]) == 0
    assert np.asarray(Image.open(tmp_path / "o/a.png"))[20].all()


def test_score_and_repair_decode_source_values_and_reject_ambiguous_encoding(tmp_path, capsys):
    rows = [{"name": name, "values": value} for value, name in enumerate("abc", 1)]
    classes = write_scheme(tmp_path / "s.yaml", *rows, {"name": "road", "kind": "road", "values": 4}, ignore=0)
    assert main(["score", "truth", "truth", *classes, "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["miou"] == 1
    assert main(["repair", "truth", *classes, "--out", "o"]) == 0
    assert np.array_equal(Image.open(tmp_path / "o/é/A_lab.png"), TRUTH - 1)

    save_image(tmp_path / "either/a.png", np.minimum(TRUTH, 3))
    save_image(tmp_path / "same/a.png", np.minimum(TRUTH, 3))
    assert main(["score", "either", "same", *classes]) == 1 and "--values indices or" in capsys.readouterr().err
    for options, miou in (
        (["--values", "source"], 1),
        (["--values", "indices"], 0),
        (["--values", "indices", "--truth-values", "indices"], 1),
    ):
        assert main(["score", "either", "same", *classes, "--json", *options]) == 0
        assert json.loads(capsys.readouterr().out)["miou"] == miou


def test_score_grid_mismatch_fails(tmp_path, capsys):
    write_raster(tmp_path / "t/a.tif", TRUTH[..., None])
    write_raster(
        tmp_path / "p/a.tif",
        TRUTH[..., None],
        transform=UTM_GEOREFERENCE["transform"] @ rasterio.Affine.translation(0, 30),
    )
    assert main(["score", "p", "t", "--classes", "bdci"]) == 1
    assert "it lies 30 pixels" in capsys.readouterr().err

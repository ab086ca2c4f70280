import csv

import numpy as np

from overflight.cli.main import main
from overflight.data.masks import read_mask
from overflight.evaluation.suggest import rank_for_labelling
from overflight.importers.formats.annotations import LabelOptions
from overflight.importers.formats.directories import read_any_format
from overflight.importers.importer import ImportOptions, import_dataset
from support.samples import FLOOD_SCHEME, save_image
from support.stub_bundle import create_street_mask, render_mask


def test_rank_for_labelling_covers_each_uncertain_cluster_first():
    clusters = np.repeat(np.arange(4), 10)
    embeddings = np.eye(4)[clusters] + np.random.default_rng(0).normal(0, 0.01, (40, 4))
    order = rank_for_labelling(np.array([0.5, 0.4, 0.3, 0.001])[clusters], embeddings)
    assert sorted(order) == list(range(40)) and clusters[order[:3]].tolist() == [0, 1, 2]
    assert rank_for_labelling(np.zeros(3), np.zeros((3, 2))) == [0, 1, 2]


def test_suggest_export_imports_as_predicted_masks(tmp_path, model, capsys):
    truths = {"dry": create_street_mask(flooded=False), "wet": create_street_mask(), "copy": create_street_mask()}
    for name, mask in truths.items():
        save_image(tmp_path / f"new/{name}.png", render_mask(mask).repeat(3, 0).repeat(3, 1))
    (tmp_path / "new/broken.jpg").write_text("no picture")
    command = ["suggest", str(tmp_path / "new"), "--model", str(model), "--out", str(tmp_path / "out"), "--count", "2"]
    assert main(command) == 1 and "broken.jpg" in capsys.readouterr().err
    rows = list(csv.DictReader((tmp_path / "out/suggestions.csv").read_text().splitlines()))
    assert [bool(row["labelme"]) for row in rows] == [True, True, False] and rows[2]["image"] != "dry.png"

    def read_source(root):
        return read_any_format(root, LabelOptions(FLOOD_SCHEME, background="ignore"), None, None)

    dataset = import_dataset(
        read_source, tmp_path / "out/to-label", tmp_path / "data", FLOOD_SCHEME, ImportOptions()
    ).dataset
    for sample in dataset.samples:
        assert np.mean(read_mask(dataset.directory / sample.mask, FLOOD_SCHEME)[1::3, 1::3] == truths[sample.id]) > 0.98
    assert len(dataset.samples) == 2

    (corrected := tmp_path / "out" / rows[0]["labelme"]).write_text("{}")
    assert main(command) == 1 and corrected.read_text() == "{}"

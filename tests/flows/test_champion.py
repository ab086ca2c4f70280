"""The alias `champion`, in a real MLflow store, with models whose scores are known."""

import pytest

from overflight.core.files import hash_file, write_json
from overflight.evaluation.promotion import PromoteSettings
from overflight.evaluation.report_files import REGISTRATION_PLACEHOLDER, UNREGISTERED_REPORT_FILENAME, add_registration
from overflight.importers.formats.mask_directories import read_mask_directories
from overflight.importers.importer import ImportOptions, import_dataset
from overflight_flows.tracking.champion import Candidate
from overflight_flows.tracking.registry import register_bundle
from overflight_flows.tracking.runs import RunSpec, open_run
from overflight_flows.tracking.store import open_experiment
from overflight_flows.workspace import Workspace
from support.samples import FLOOD_SCHEME, save_image
from support.stub_bundle import create_street_mask, create_stub_bundle, render_mask


@pytest.fixture
def paths(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "")  # MLflow sets this variable; monkeypatch restores it.
    paths = Workspace(tmp_path).get_dataset_paths("flood")
    write_json(paths.workspace.params_file, {"datasets": {"flood": {"prepare": {}}}})
    for offset, split in enumerate(("train", "val", "test")):
        mask = create_street_mask((120, 160 + offset))
        save_image(tmp_path / f"source/{split}/images/{split}.png", render_mask(mask))
        save_image(tmp_path / f"source/{split}/masks/{split}.png", mask)
    import_dataset(read_mask_directories, tmp_path / "source", paths.data, FLOOD_SCHEME, ImportOptions())
    return paths


def submit_candidate(candidate):
    """Register and promote `candidate`. Return the champion's version and the verdict."""
    paths = candidate.paths
    experiment = open_experiment(paths.workspace.state, "flood")
    example = (paths.workspace.root / "source/val/images/val.png").read_bytes()
    key = hash_file(paths.bundle / "bundle.json")
    with open_run(experiment, RunSpec("run", key, {}, {"flood": "0"})) as run:
        version = register_bundle(run, "flood", paths.bundle, key, example)
    verdict = candidate.promote_if_better(experiment.client, version, example)
    return int(experiment.client.get_model_version_by_alias("flood", "champion").version), verdict


def create_scores(miou, road_iou, val_hash="first"):
    iou = dict.fromkeys(FLOOD_SCHEME.names, 0.5) | {"road flooded": road_iou}
    return {"val": {"miou": miou, "iou": iou}, "val_hash": val_hash}


def test_promote_if_better_requires_improvement_and_preserves_rollback(paths):
    def submit_version(*scores):
        create_stub_bundle(paths.bundle, scores=create_scores(*scores))
        return submit_candidate(Candidate(paths, PromoteSettings()))

    assert submit_version(0.6, 0.5)[0] == 1
    assert submit_version(0.7, 0.4) == (
        1,
        "It did not replace version 1 as champion: its IoU of road flooded falls from 50.0 to 40.0.",
    )
    assert submit_version(0.65, 0.5)[0] == 3
    open_experiment(paths.workspace.state, "flood").client.set_registered_model_alias("flood", "champion", "1")
    assert submit_version(0.65, 0.5)[0] == 1
    assert "90.00 does not beat 100.00, when the champion is scored" in submit_version(0.9, 0.9, "second")[1]


def test_promote_if_better_worse_than_start_makes_start_champion(paths, tmp_path):
    start = create_stub_bundle(tmp_path / "start")
    create_stub_bundle(paths.bundle, scores=create_scores(0.9, 0.9))
    candidate = Candidate(paths, PromoteSettings(), start=str(start))
    champion, verdict = submit_candidate(candidate)
    assert champion == 2 and "no better than the starting model: its val mIoU of 90.00 does not beat 100.00" in verdict
    version = open_experiment(paths.workspace.state, "flood").client.get_model_version("flood", "2")
    assert version.tags["bundle"] == hash_file(start / "bundle.json")

    (tmp_path / UNREGISTERED_REPORT_FILENAME).write_text(REGISTRATION_PLACEHOLDER)
    context = {"model_uri": "models:/flood/1", "verdict": verdict, "run_name": "<b>", "run_id": "0"}
    add_registration(tmp_path, **context, start=candidate.start_comparison)
    page = (tmp_path / "report.html").read_text()
    assert "The starting model</th><td>100.0" in page and "This model</th><td>90.0" in page and "<b>" not in page


def test_start_comparison_completed_labels_scores_only_labelled_classes(paths, tmp_path):
    blurred_start = create_stub_bundle(tmp_path / "start", blur=5)
    create_stub_bundle(paths.bundle, scores=create_scores(0, 0))
    labels = {"roof": ["building flooded", "building non-flooded"]}
    comparison = Candidate(paths, PromoteSettings(labels=labels), start=str(blurred_start)).start_comparison
    all_classes = Candidate(paths, PromoteSettings(), start=str(blurred_start)).start_comparison
    assert comparison.candidate["miou"] == 1 > comparison.baseline["miou"] != all_classes.baseline["miou"]

"""Training in subprocesses, warm starts and distillation."""

import resource
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from overflight.core.arrays import IGNORE
from overflight.core.errors import InputError
from overflight.core.files import write_json
from overflight.datasets.full_split import FullSplit
from overflight.inference.member import (
    ONNX_FILENAME,
    RECORD_FILENAME,
    WEIGHTS_FILENAME,
    MemberRecord,
    read_member_record,
)
from overflight.inference.onnx_model import open_session
from overflight.models.export import save_weights
from overflight.models.network import build_network
from overflight.models.settings import NetworkSettings
from overflight.training.dataset import CropDataset
from overflight.training.fit import load_matching_weights
from overflight.training.launcher import Job, launch_job
from overflight.training.lightning_module import create_crop_loader
from overflight.training.mixture import MixedDataset
from overflight.training.pseudo_labels import PseudoLabelledSplit, write_pseudo_labels
from overflight.training.samplers import sample_class_locations
from overflight.training.settings import MemberSettings, StudentSettings
from support.samples import LAND_SCHEME, TINY_NETWORK

SHORT_RUN_SETTINGS = TINY_NETWORK | {"family": "fpn", "crop": 64, "batch": 4, "steps": 4, "epochs": 2}


def create_record(settings, class_names=LAND_SCHEME.names):
    provenance = dict.fromkeys(("data", "code", "key"), "")
    return MemberRecord(
        classes=class_names,
        specialty=None,
        tile=(96, 96),
        settings=settings.model_dump(),
        seed=0,
        history=[],
        **provenance,
    )


def test_create_crop_loader_two_ranks_get_disjoint_shards(land_splits):
    def load_batches(device_count, rank):
        crops = CropDataset(
            land_splits["train"],
            sample_class_locations(land_splits["train"], 0),
            MemberSettings(**SHORT_RUN_SETTINGS, devices=device_count),
            0,
        )
        return torch.stack([images for images, _ in create_crop_loader(MixedDataset(crops), range(3, 6), 0, rank)])

    full_batches = load_batches(1, 0)
    assert torch.equal(load_batches(2, 0), full_batches[:, 0::2]) and torch.equal(
        load_batches(2, 1), full_batches[:, 1::2]
    )


@pytest.mark.skipif(torch.cuda.device_count() == 1, reason="needs no GPU, or two")
def test_launch_job_two_ranks_train_and_checkpoint_survives_full_disk(land_splits, tmp_path, capfd):
    np.save(tmp_path / "anchors.npy", sample_class_locations(land_splits["train"], 0))
    job_paths = {
        "train": land_splits["train"].directory,
        "val": land_splits["val"].directory,
        "anchors": tmp_path / "anchors.npy",
    }
    job = Job(
        record=create_record(MemberSettings(**SHORT_RUN_SETTINGS, devices=2)),
        checkpoint=tmp_path / "a.ckpt",
        out=tmp_path / "a",
        **job_paths,
    )
    launch_job(job)
    assert [epoch["step"] for epoch in read_member_record(job.out).history] == [2, 4]
    assert torch.load(job.checkpoint, weights_only=True)["global_step"] == 4
    assert capfd.readouterr().err.count("step 4: loss") == 1

    # Export the completed checkpoint again, under a file size limit of 100 kB.
    export_job = job.model_copy(
        update={"out": tmp_path / "b", "record": create_record(MemberSettings(**SHORT_RUN_SETTINGS))}
    )
    script = "import sys; from overflight.training.launcher import *; launch_job(Job.model_validate_json(sys.argv[1]))"
    result = subprocess.run(
        [sys.executable, "-B", "-c", script, export_job.model_dump_json()],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (10**5, 10**5)),
        capture_output=True,
        text=True,
    )
    assert "TransientError" in result.stderr and "free disk space" in result.stderr and "loss" not in result.stderr
    assert not export_job.out.exists() and not list(tmp_path.glob(".partial-*"))
    best_weights = torch.load(job.checkpoint, weights_only=True)["best"][0]
    assert all(torch.equal(value, best_weights[name]) for name, value in load_file(job.out / WEIGHTS_FILENAME).items())


@pytest.mark.parametrize("architecture", [TINY_NETWORK | {"family": "fpn"}, {"family": "enet"}], ids=["fpn", "enet"])
def test_load_matching_weights_different_classes_copies_common_outputs(tmp_path, architecture):
    settings = MemberSettings(**architecture)
    source_network, target_network, wider_network = (
        build_network(settings, output_count).eval() for output_count in (3, 3, 4)
    )
    save_weights(source_network, tmp_path / WEIGHTS_FILENAME)
    write_json(tmp_path / RECORD_FILENAME, create_record(settings, ["a", "b", "c"]).model_dump())
    assert not load_matching_weights(target_network, wider_network, ["c", "new", "a"], tmp_path)
    tiles = torch.randint(0, 256, (1, 64, 64, 3))
    torch.testing.assert_close(target_network(tiles)[:, [0, 2]], source_network(tiles)[:, [2, 0]])
    incompatible_networks = [
        build_network(MemberSettings(**TINY_NETWORK, family="unet"), output_count) for output_count in (3, 4)
    ]
    with pytest.raises(InputError, match=f"Use its family: {architecture['family']}"):
        load_matching_weights(*incompatible_networks, ["a", "b", "c"], tmp_path)


def test_write_pseudo_labels_mixes_truth_and_includes_unlabelled_images(land_splits, tmp_path):
    def predict_stub(photo):
        probabilities = np.zeros((7, *photo.shape[:2]), np.float32)
        probabilities[0], probabilities[4] = 0.75, 0.25
        return np.zeros(photo.shape[:2], np.uint8), probabilities

    prepared_directory = shutil.copytree(land_splits["train"].directory.parent, tmp_path / "prepared")
    shutil.copytree(prepared_directory / "val", prepared_directory / "unlabelled/train", dirs_exist_ok=True)
    full_split = FullSplit(prepared_directory, "train")
    write_pseudo_labels(full_split, predict_stub, 0.4, (len(land_splits["val"]) + 1) * 96**2, 0, tmp_path)
    pseudo_labels = PseudoLabelledSplit(prepared_directory / "train", tmp_path)
    assert (
        len(pseudo_labels)
        == len(pseudo_labels.read_class_counts())
        == len(land_splits["train"]) + len(land_splits["val"])
    )
    assert np.mean(pseudo_labels.read_target(len(pseudo_labels) - 1) == 4) == pytest.approx(0.25, abs=0.02)
    truth, target = pseudo_labels.read_mask(0), pseudo_labels.read_target(0)
    truth_only_mask = ~np.isin(truth, (0, 4, IGNORE))
    assert np.mean(target[truth_only_mask] == truth[truth_only_mask]) == pytest.approx(0.4, abs=0.03)
    assert np.array_equal(pseudo_labels.read_target(1), land_splits["train"].read_mask(1))


def test_launch_job_vit_student_keeps_transformer_and_fits_pseudo_labels(land_splits, tmp_path):
    def predict_stub(photo):
        return np.full(photo.shape[:2], 4, np.uint8), np.eye(7, dtype=np.float32)[4, :, None, None] + 0 * photo[..., 0]

    vit_settings = SHORT_RUN_SETTINGS | {"family": "vit", "encoder": "test_vit"}
    save_weights(build_network(MemberSettings(**vit_settings), 7), tmp_path / WEIGHTS_FILENAME)
    write_json(tmp_path / RECORD_FILENAME, create_record(MemberSettings(**vit_settings)).model_dump())
    write_pseudo_labels(FullSplit(land_splits["train"].directory.parent, "train"), predict_stub, 0, 1e9, 0, tmp_path)
    np.save(tmp_path / "anchors.npy", sample_class_locations(land_splits["train"], 0))
    student = StudentSettings(**vit_settings | {"steps": 20, "epochs": 1, "learning_rate": 0.01}, tokens={"stored": 9})
    assert student.architecture == NetworkSettings.from_record(read_member_record(tmp_path).settings).architecture
    job_paths = {
        "train": land_splits["train"].directory,
        "val": land_splits["val"].directory,
        "anchors": tmp_path / "anchors.npy",
    }
    job_paths |= {
        "pseudo_labels": tmp_path,
        "start": tmp_path,
        "checkpoint": tmp_path / "a.ckpt",
        "out": tmp_path / "a",
    }
    launch_job(Job(record=create_record(student.to_member_settings()), **job_paths))
    before, after = load_file(tmp_path / WEIGHTS_FILENAME), load_file(tmp_path / "a" / WEIGHTS_FILENAME)
    assert all(torch.allclose(before[name], after[name].float(), atol=1e-3) for name in before if "transformer" in name)
    last_weights = torch.load(tmp_path / "a.ckpt", weights_only=True)["state_dict"]
    network = build_network(student, 7)
    network.load_state_dict(after | {name.removeprefix("network."): value for name, value in last_weights.items()})
    assert (network(torch.tensor(land_splits["val"].read_pixels(0)[None])).argmax(dim=1) == 4).float().mean() > 0.9
    assert len(open_session(tmp_path / "a" / ONNX_FILENAME).get_outputs()) == 2

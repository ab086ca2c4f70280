"""The binary outputs of a flood model, its augmentations, and fine-tuning that keeps its flood classes."""

import numpy as np
import pytest
import timm
import torch

from overflight.core.arrays import IGNORE
from overflight.core.errors import InputError
from overflight.core.files import write_json
from overflight.core.scheme import load_scheme
from overflight.data.masks import write_mask
from overflight.datasets.dataset import Dataset, Sample
from overflight.datasets.prepare import PrepareSettings, prepare_dataset
from overflight.datasets.prepared import PreparedSplit
from overflight.inference.member import RECORD_FILENAME, WEIGHTS_FILENAME, MemberRecord
from overflight.inference.onnx_model import open_session
from overflight.inference.sliding_window import predict_labels
from overflight.models.export import export_onnx, save_weights
from overflight.models.network import build_network
from overflight.training import fit
from overflight.training.augmentation import FloodSimulator, tilt_crop, vary_lighting
from overflight.training.dataset import CropDataset
from overflight.training.label_completion import is_partial_scheme
from overflight.training.mixture import MixedDataset
from overflight.training.output_targets import OutputTargets
from overflight.training.samplers import sample_class_locations
from overflight.training.settings import MemberSettings
from support.samples import FLOOD_SCHEME, LAND_SCHEME, TINY_NETWORK, save_image
from support.stub_bundle import create_street_mask, render_mask

CLASS = FLOOD_SCHEME.names.index
OUTPUTS = ["flood_water", "building_border"]
TINY_VIT = TINY_NETWORK | {"family": "vit", "encoder": "test_vit", "tokens": {"cnn": "plain"}, "outputs": OUTPUTS}


def create_lake_mask():
    mask = create_street_mask(flooded=False)
    mask[62:, :90] = CLASS("water")
    return mask


def prepare_scenes(directory, masks_by_label, **settings):
    """Return the training split of a dataset that has these masks in every split, with noise that tells them apart."""
    samples = []
    for split in ("train", "val", "test"):
        for label, mask in masks_by_label.items():
            name = str(len(samples))
            noise = np.random.default_rng(len(samples)).integers(0, 8, (*mask.shape, 3), np.uint8)
            save_image(directory / f"{name}.png", render_mask(mask) + noise)
            write_mask(directory / f"{name}.mask.png", mask, FLOOD_SCHEME)
            samples.append(Sample(name, f"{name}.png", f"{name}.mask.png", split, name, label))
    dataset = Dataset(directory, FLOOD_SCHEME, samples, [])
    prepare_dataset(dataset, PrepareSettings(all_classes=False, **settings), directory / "prepared")
    return PreparedSplit(directory / "prepared/train")


def create_crops(split, **settings):
    member = MemberSettings(**TINY_VIT | {"crop": 64, "batch": 4, "epochs": 1, "learning_rate": 0.01} | settings)
    return CropDataset(split, sample_class_locations(split, 0), member, 0)


@pytest.fixture(scope="module")
def flood_split(tmp_path_factory):
    masks = {"flooded": create_street_mask(), "non flooded": create_lake_mask(), None: create_lake_mask()}
    return prepare_scenes(tmp_path_factory.mktemp("flood"), masks)


@pytest.mark.parametrize(("image_index", "expected"), [(0, 1), (1, 0), (2, IGNORE)])
def test_compute_target_water_follows_image_label(flood_split, image_index, expected):
    mask = flood_split.read_mask(image_index)
    targets = OutputTargets(flood_split, FLOOD_SCHEME, np.eye(10, dtype=bool))
    flood = targets.compute_target("flood_water", mask, image_index)
    assert (flood[mask == CLASS("water")] == expected).all() and not flood[mask == CLASS("grass")].any()
    assert (flood[mask == CLASS("road flooded")] == 1).all()
    assert (flood[mask == CLASS("building flooded")] == IGNORE).all()


def test_compute_target_border_spans_two_pixels_on_each_side(flood_split):
    targets = OutputTargets(flood_split, FLOOD_SCHEME, np.eye(10, dtype=bool))
    border = targets.compute_target("building_border", flood_split.read_mask(0), 0)
    assert np.flatnonzero(border[20, :35]).tolist() == [8, 9, 10, 11, 28, 29, 30, 31]


@pytest.mark.parametrize("seed", range(8))
def test_cover_ground_labels_match_pixels(seed):
    dry_mask = create_street_mask((160, 160), flooded=False)
    image, mask = render_mask(dry_mask), dry_mask.copy()
    simulator = FloodSimulator(FLOOD_SCHEME, [np.zeros((50, 50, 3), np.uint8)], [], CLASS("grass"), 10)
    flood = simulator.cover_ground(image, mask, np.random.default_rng(seed))
    is_darker = image.sum(axis=2) < render_mask(dry_mask).sum(axis=2)
    assert is_darker[flood].all() and np.isin(mask[flood], [CLASS("water"), CLASS("road flooded"), 10]).all()
    for left in (10, 40, 120):
        assert not is_darker[12:28, left + 2 : left + 18].any()
        assert (mask[20, left + 10] == CLASS("building non-flooded")) == (not flood[9:31, left - 1 : left + 21].any())


def test_mixed_dataset_simulated_flood_reaches_flood_target(tmp_path):
    split = prepare_scenes(tmp_path, {"non flooded": create_lake_mask()})
    plain, simulated = (MixedDataset(create_crops(split, resample={"flood": flood})) for flood in (0, 1))
    assert not any(plain[index][2][..., 0].any() for index in range(10))
    assert sum(simulated[index][2][..., 0].any() for index in range(10)) >= 5


def test_mixed_dataset_flood_without_flood_classes_raises(land_splits):
    with pytest.raises(InputError, match=r"resample\.flood needs"):
        MixedDataset(create_crops(land_splits["train"], resample={"flood": 0.5}))


@pytest.mark.parametrize("seed", range(5))
def test_tilt_crop_keeps_image_and_mask_aligned(seed):
    mask = create_street_mask((160, 160))
    rng = np.random.default_rng(seed)
    image, tilted_mask = tilt_crop(render_mask(mask), mask, rng, upright=False)
    assert (tilted_mask != mask).any() and (image == render_mask(tilted_mask)).all(axis=2).mean() > 0.9
    relit = vary_lighting(image, rng)
    assert (relit != image).any() and np.corrcoef(relit.ravel(), image.ravel())[0, 1] > 0.6


@pytest.fixture(scope="module")
def trained_directory(flood_split, tmp_path_factory):
    directory = tmp_path_factory.mktemp("trained")
    crops = create_crops(flood_split, steps=120)
    network = fit.fit_member(crops, flood_split, directory / "checkpoint")[0]
    save_weights(network, directory / WEIGHTS_FILENAME)
    export_onnx(network, flood_split.sample_tiles(1), directory / "model.onnx", with_embedding=True)
    fields = {"specialty": None, "seed": 0, "history": [], "data": "", "code": "", "key": "", "tile": flood_split.tile}
    record = MemberRecord(classes=FLOOD_SCHEME.names, settings=crops.member.model_dump(), **fields)
    write_json(directory / RECORD_FILENAME, record.model_dump())
    return directory


def test_export_onnx_student_has_trained_binary_outputs(flood_split, trained_directory):
    session = open_session(trained_directory / "model.onnx")
    flood, border = (output[0, 0] for output in session.run(OUTPUTS, {"tiles": flood_split.sample_tiles(1)}))
    assert flood[55, 10:70].mean() > 0 > flood[55, 115:150].mean()
    assert border[15:25, 120].mean() > border[15:25, 130].mean() + 1


def test_fit_member_dry_labels_keep_flooded_classes(flood_split, trained_directory, tmp_path):
    dry_split = prepare_scenes(tmp_path, {None: create_street_mask(flooded=False)})
    crops = create_crops(dry_split, steps=40, learning_rate=0.001)
    network = fit.fit_member(
        crops, dry_split, tmp_path / "checkpoint", warm_start_directory=trained_directory, keep_last=True
    )[0]
    labels = predict_labels(network.to_tile_model(flood_split.tile), np.array(flood_split.read_pixels(0)))
    for name in ("building flooded", "water"):
        assert (labels[flood_split.read_mask(0) == CLASS(name)] == CLASS(name)).mean() > 0.8


def test_prepare_dataset_frame_side_sets_photo_size_and_tile(tmp_path):
    split = prepare_scenes(tmp_path, {None: create_street_mask()}, max_side=80, frame_side=512)
    assert (split.max_side, split.tile, split.read_pixels(0).shape) == (512, (384, 512), (60, 80, 3))


def test_is_partial_scheme_needs_flood_model_and_one_background():
    assert is_partial_scheme(load_scheme("water"), FLOOD_SCHEME)
    assert not is_partial_scheme(FLOOD_SCHEME, FLOOD_SCHEME) and not is_partial_scheme(
        load_scheme("water"), LAND_SCHEME
    )


def test_build_network_local_encoder_loads_its_weights(tmp_path):
    encoder = timm.create_model("test_vit")
    timm.models._hub.save_for_hf(encoder, tmp_path, safe_serialization=True)
    network = build_network(MemberSettings(**TINY_VIT | {"encoder": f"local-dir:{tmp_path}", "pretrained": True}), 2)
    assert torch.equal(network.body.transformer.blocks[0].mlp.fc1.weight, encoder.blocks[0].mlp.fc1.weight)
    with pytest.raises(InputError, match=r"config\.json"):
        build_network(MemberSettings(**TINY_VIT | {"encoder": f"local-dir:{tmp_path / 'missing'}"}), 2)

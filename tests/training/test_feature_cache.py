import numpy as np
import pytest
import torch

from overflight.core.files import hash_array
from overflight.datasets.auxiliary import AuxiliaryDataset
from overflight.datasets.prepare import PrepareSettings, prepare_dataset
from overflight.demo.scenes import write_floodnet
from overflight.importers.formats.floodnet import read_floodnet
from overflight.importers.importer import ImportOptions, import_dataset
from overflight.inference.onnx_model import Backbone, OnnxNetwork, open_session
from overflight.inference.settings import TTASettings
from overflight.inference.tta import predict_tta
from overflight.models.export import export_onnx
from overflight.models.network import build_network
from overflight.training.dataset import CropDataset
from overflight.training.feature_cache import CachedFeatureDataset
from overflight.training.fit import fit_member
from overflight.training.mixture import MixedDataset
from overflight.training.samplers import sample_class_locations
from overflight.training.settings import MemberSettings
from support.samples import FLOOD_SCHEME, LAND_SCHEME, TINY_NETWORK

VIT_SETTINGS = TINY_NETWORK | {"family": "vit", "encoder": "test_vit", "crop": 64, "batch": 2, "steps": 4, "epochs": 2}


def create_crops(land, stored_megapixels, **settings):
    member = MemberSettings(**VIT_SETTINGS | settings, tokens={"stored": stored_megapixels, "cnn": "plain"})
    return CropDataset(land["train"], sample_class_locations(land["train"], 0), member, 0)


def compute_mean_colours(tile):
    return tile.reshape(len(tile) // 16, 16, -1, 16, 3).mean(axis=(1, 3))


class StubBackbone:
    def __init__(self, cache_directory, tile=(96, 96)):
        self.cache_directory, self.tile = cache_directory, tile

    def ensure_cache_file(self, tile):
        np.save(path := self.cache_directory / f"{hash_array(tile)}.npy", compute_mean_colours(tile))
        return path


@pytest.mark.parametrize(
    ("scale", "tile", "tolerance"), [(1, (96, 96), 0.1), (0.5, (96, 96), 0.6), (1, (64, 64), 0.1), (1, (128, 160), 0.1)]
)
def test_cached_feature_dataset_tokens_align_with_augmented_crop(land_splits, tmp_path, scale, tile, tolerance):
    base_crops = create_crops(land_splits, 100, resample={"scales": scale, "colour_jitter": 0})
    crops = CachedFeatureDataset(base_crops, StubBackbone(tmp_path, tile))
    assert len(crops.split) == len(land_splits["train"]) * (4 if tile == (64, 64) else 1)
    for index in range(40):
        image, _, tokens = crops[index]
        assert np.abs(compute_mean_colours(image) - tokens).mean() < tolerance


def test_cached_feature_dataset_budget_limits_cache_and_keeps_all_classes(land_splits, tmp_path):
    pixel_counts = land_splits["train"].read_shapes().prod(axis=1)
    crops = CachedFeatureDataset(create_crops(land_splits, pixel_counts.sum() / 3e6), StubBackbone(tmp_path))
    assert len(list(tmp_path.iterdir())) == len(crops.split) == pytest.approx(len(pixel_counts) / 3, abs=1)
    assert crops.split.read_class_counts().sum(axis=0).all()


def test_mixed_dataset_auxiliary_crops_have_matching_tokens(land_splits, tmp_path):
    write_floodnet(tmp_path / "source", (6, 2, 2))
    imported = import_dataset(read_floodnet, tmp_path / "source", tmp_path / "set", FLOOD_SCHEME, ImportOptions())
    prepare_dataset(imported.dataset, PrepareSettings(all_classes=False), tmp_path / "prepared")
    auxiliary_dataset = AuxiliaryDataset(
        name="floods", prepared=tmp_path / "prepared", settings={"share": 0.5}, target=LAND_SCHEME
    )
    base_crops = create_crops(land_splits, 100, resample={"scales": 1, "colour_jitter": 0})
    primary_dataset = CachedFeatureDataset(base_crops, StubBackbone(tmp_path))
    mixed = MixedDataset(primary_dataset, [auxiliary_dataset])
    assert 10 < sum(not np.array_equal(mixed[index][0], primary_dataset[index][0]) for index in range(40)) < 30
    for index in range(40):
        image, _, tokens = mixed[index]
        assert np.abs(compute_mean_colours(image) - tokens).mean() < 0.1


def test_fit_member_shared_backbone_encodes_each_tile_once(land_splits, tmp_path, monkeypatch):
    encoded_hashes = []
    original_compute = Backbone._compute_tokens
    monkeypatch.setattr(
        Backbone,
        "_compute_tokens",
        lambda self, tile: encoded_hashes.append(hash_array(tile)) or original_compute(self, tile),
    )
    first_network, second_network = (
        fit_member(
            create_crops(land_splits, 100, zoom=zoom),
            land_splits["val"],
            tmp_path / f"{zoom}.ckpt",
            token_cache_directory=tmp_path / "cache",
        )[0]
        for zoom in (1, 2)
    )
    assert first_network.backbone.hash == second_network.backbone.hash and len(list(tmp_path.glob("cache/*.onnx"))) == 1

    tiles = land_splits["val"].sample_tiles(1)
    export_onnx(second_network, tiles, tmp_path / "head.onnx")
    model = OnnxNetwork(open_session(tmp_path / "head.onnx"), second_network.backbone).create_tile_model()
    assert len(predict_tta(model, land_splits["val"].read_pixels(0), TTASettings()).labels) == 4
    assert len(encoded_hashes) == len(set(encoded_hashes)) == len(land_splits["train"]) + len(land_splits["val"])

    flipped = second_network(
        *(torch.tensor(value).flip(2) for value in second_network.prepare_inputs(tiles).values())
    ).flip(3)
    assert np.allclose(model.score_flipped((1,), tiles), flipped.detach(), atol=0.02)
    torch.manual_seed(0)
    expected_tokens = build_network(create_crops(land_splits, 100).member, 7).eval().compute_tokens(torch.tensor(tiles))
    assert (
        np.corrcoef(expected_tokens.detach().ravel(), second_network.backbone.get_tokens(tiles[0]).ravel())[0, 1] > 0.99
    )

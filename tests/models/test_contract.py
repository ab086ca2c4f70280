"""The contract that every model family must satisfy."""

import numpy as np
import pytest
import torch

from overflight.core.errors import InputError
from overflight.inference.onnx_model import OnnxNetwork, open_session
from overflight.models.export import export_onnx, load_network, save_weights
from overflight.models.network import build_network
from overflight.models.registry import load_families
from overflight.training.losses import MemberLoss
from overflight.training.settings import MemberSettings
from support.samples import TINY_NETWORK, create_noise_image

FAMILIES = load_families()
HRNET_SETTINGS = TINY_NETWORK | {"encoder": "hrnet_w18_small"}
FAMILY_SETTINGS = {
    "enet": {},
    "vit": TINY_NETWORK | {"encoder": "test_vit"},
    "hrnet": HRNET_SETTINGS | {"attention": "cbam"},
    "ocrnet": HRNET_SETTINGS | {"attention": "scse"},
    "deeplabv3plus": TINY_NETWORK | {"encoder": "resnet10t"},
}

CONTEXT_SETTINGS = {
    f"vit with {context}": FAMILY_SETTINGS["vit"] | {"family": "vit", "tokens": {"context": context}}
    for context in ("ocr", "ginet")
}
FAMILY_SETTINGS |= CONTEXT_SETTINGS | {
    "deeplabv3": FAMILY_SETTINGS["deeplabv3plus"],
    "pan": FAMILY_SETTINGS["deeplabv3plus"],
    "dpt": FAMILY_SETTINGS["vit"],
    "linknet": TINY_NETWORK | {"width": None},
}
# An export takes seconds, and these families use no layer type that the others lack.
NOT_EXPORTED = ("unetplusplus", "manet", "linknet", "deeplabv3", "pan", "dpt")


def load_onnx(path):
    return OnnxNetwork(open_session(path)).create_tile_model()


def build_tiny_network(family, output_count=3, band_count=3):
    torch.manual_seed(0)
    settings = MemberSettings(**{"family": family} | FAMILY_SETTINGS.get(family, TINY_NETWORK))
    class_vectors = (
        np.random.default_rng(0).normal(size=(max(output_count, 2), 20)) if settings.needs_class_embeddings else None
    )
    return settings, build_network(settings, output_count, class_vectors, band_count)


@pytest.mark.parametrize("family", [*FAMILIES, *CONTEXT_SETTINGS])
@pytest.mark.parametrize(
    ("band_count", "output_count", "shape"), [(1, 3, (17, 31)), (2, 1, (65, 40)), (3, 1, (64, 64)), (4, 5, (71, 97))]
)
def test_network_batch_size_one_any_shape_has_finite_gradients(family, band_count, output_count, shape):
    settings, network = build_tiny_network(family, output_count, band_count)
    tiles = torch.randint(0, 256, (1, *shape, band_count), dtype=torch.uint8)
    network_output = network.compute_outputs(tiles)
    assert network_output.logits.shape == (1, output_count, *shape)
    MemberLoss(settings, np.ones(5))(network_output, torch.randint(0, 2, (1, *shape), dtype=torch.uint8)).backward()
    gradients = [parameter.grad for parameter in network.parameters() if parameter.grad is not None]
    assert gradients and all(gradient.isfinite().all() for gradient in gradients)


@pytest.mark.parametrize("family", [family for family in FAMILIES if family not in NOT_EXPORTED])
def test_network_overfits_and_round_trips_through_weights_and_onnx(family, tmp_path):
    settings, network = build_tiny_network(family)
    masks = torch.randint(0, 3, (4, 2, 2), dtype=torch.uint8).repeat_interleave(32, 1).repeat_interleave(32, 2)
    tiles = (150 * torch.eye(3)[masks.long()] + 100 * torch.rand(4, 64, 64, 3)).byte()
    loss, optimiser = MemberLoss(settings, np.ones(3)), torch.optim.Adam(network.parameters(), 0.01)
    for _ in range(50):
        optimiser.zero_grad()
        loss(network.compute_outputs(tiles), masks).backward()
        optimiser.step()
    expected = network.eval().to_tile_model((64, 64)).score_tiles(tiles.numpy())
    assert np.mean(expected.argmax(axis=1) == masks.numpy()) > 0.85

    save_weights(network, tmp_path / "weights")
    loaded = load_network(settings, 3, tmp_path / "weights")
    assert np.array_equal(loaded.to_tile_model((64, 64)).score_tiles(tiles.numpy()), expected)

    export_onnx(loaded, create_noise_image(0, (64, 64))[None], tmp_path / "model.onnx")
    is_close = np.isclose(load_onnx(tmp_path / "model.onnx").score_tiles(tiles.numpy()), expected, atol=0.05, rtol=0.01)
    assert is_close.mean() > (0.95 if family == "enet" else 0.999)
    assert b"site-packages" not in (tmp_path / "model.onnx").read_bytes()


@pytest.mark.parametrize("zoom", [0.5, 1.5])
def test_network_zoom_scales_input_and_preserves_output_size(zoom, tmp_path):
    network, input_shapes = build_network(MemberSettings(family="fpn", zoom=zoom, **TINY_NETWORK), 3).eval(), []
    tiles = np.random.default_rng(0).integers(0, 256, (1, 128, 192, 3), np.uint8)
    with network.body.register_forward_pre_hook(lambda _, inputs: input_shapes.append(inputs[0].shape[2:])):
        logits = network.to_tile_model((128, 192)).score_tiles(tiles)
    assert input_shapes == [(128 * zoom, 192 * zoom)] and logits.shape == (1, 3, 128, 192)
    export_onnx(network, create_noise_image(0, (128, 192))[None], tmp_path / "model.onnx", with_embedding=True)
    assert np.allclose(load_onnx(tmp_path / "model.onnx").score_tiles(tiles), logits, atol=0.05)


def test_build_network_unknown_encoder_suggests_names():
    with pytest.raises(InputError, match=r"not a timm encoder.*resnet18"):
        build_network(MemberSettings(family="fpn", encoder="resnt18.a1_in1k"), 2)


def test_build_network_unavailable_weights_raises():
    with pytest.raises(InputError, match="pretrained: false"):
        build_network(MemberSettings(family="fpn", encoder="mobilenetv3_large_075"), 2)


def test_token_probe_cached_tokens_trains_only_head():
    network = build_network(
        MemberSettings(family="vit", **FAMILY_SETTINGS["vit"], tokens={"cnn": "none", "stored": 1}), 3
    )
    assert network(torch.zeros(1, 40, 70, 3, dtype=torch.uint8)).shape == (1, 3, 40, 70)
    assert {name.split(".")[1] for name, value in network.named_parameters() if value.requires_grad} == {"head"}

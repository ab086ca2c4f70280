import numpy as np
import onnx
import pytest
import torch

from overflight.inference.onnx_model import open_session
from overflight.models.export import export_and_verify, export_onnx, load_network, save_weights
from overflight.models.network import build_network
from overflight.models.settings import NetworkSettings
from support.samples import create_noise_image


class ChannelComparison(torch.nn.Module):
    """Predicts class 1 where red × `gain` exceeds green × 1000."""

    def __init__(self, gain):
        super().__init__()
        self.layer = torch.nn.Conv2d(3, 1024, 1, bias=False)
        self.layer.weight.data.zero_()[1, :2, 0, 0] = torch.tensor([gain, -1000])

    def forward(self, tiles):
        return self.layer(tiles.permute(0, 3, 1, 2).float())[:, :2]


@pytest.mark.parametrize(("gain", "expect_fp16"), [(1100, True), (1000.2, False)])
def test_export_and_verify_uses_fp16_only_if_labels_match(tmp_path, gain, expect_fp16):
    grey_inputs = {"tiles": create_noise_image(0)[None, ..., [0, 0, 0]] | 1}
    for name in ("whole", "half"):
        export_and_verify(ChannelComparison(gain), [grey_inputs], ["logits"], tmp_path / name, fp16=name == "half")
    assert np.all(open_session(tmp_path / "half").run(None, grey_inputs)[0].argmax(axis=1) == 1)
    assert ((tmp_path / "half").stat().st_size < 0.8 * (tmp_path / "whole").stat().st_size) == expect_fp16


def test_save_weights_int8_transformer_is_smaller_and_round_trips(tmp_path):
    torch.manual_seed(0)
    tokens = {"depth": 4, "cnn": "plain"}
    settings = NetworkSettings(family="vit", encoder="test_vit", pretrained=False, width=32, tokens=tokens)
    network, tiles = build_network(settings, 3).eval(), create_noise_image(0, (64, 64))[None]
    export_onnx(network, tiles, tmp_path / "model.onnx", with_embedding=True, int8=True)
    assert "MatMulInteger" in {node.op_type for node in onnx.load(tmp_path / "model.onnx").graph.node}
    for name in ("half", "int8"):
        save_weights(network, tmp_path / name, fp16=True, int8=name == "int8")
    assert (tmp_path / "int8").stat().st_size < (tmp_path / "half").stat().st_size
    loaded = load_network(settings, 3, tmp_path / "int8")
    assert len(loaded.body.transformer.blocks) == 4
    torch.testing.assert_close(loaded(torch.tensor(tiles)), network(torch.tensor(tiles)), atol=0.02, rtol=0)

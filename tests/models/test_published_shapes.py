import pytest
import torch
from timm.models.resnet import BasicBlock, Bottleneck

from overflight.models.families.ginet import JointPyramid
from overflight.models.families.hrnet import add_attention
from overflight.models.network import build_network
from overflight.models.settings import NetworkSettings


def count_parameters(module):
    return sum(parameter.numel() for parameter in module.parameters())


@pytest.mark.parametrize(
    ("settings", "class_count", "expected_count"),
    [
        ({"family": "enet"}, 10, 350_364),
        ({"family": "enet"}, 19, 351_660),
        ({"family": "hrnet", "encoder": "hrnet_w18"}, 19, 9_641_119),
        ({"family": "hrnet", "encoder": "hrnet_w48"}, 19, 65_859_379),
        ({"family": "ocrnet", "encoder": "hrnet_w18"}, 19, 12_080_818),
        ({"family": "ocrnet", "encoder": "hrnet_w48"}, 19, 70_372_678),
        ({"family": "hrnet", "encoder": "hrnet_w18", "attention": "se"}, 19, 9_641_119 + 85_760),
        ({"family": "hrnet", "encoder": "hrnet_w48", "attention": "se"}, 19, 65_859_379 + 429_056),
    ],
)
def test_build_network_parameter_count_matches_paper(settings, class_count, expected_count):
    assert count_parameters(build_network(NetworkSettings(**settings, pretrained=False), class_count)) == expected_count


def test_joint_pyramid_parameter_count_matches_paper():
    assert count_parameters(JointPyramid((512, 1024, 2048), 512)) == 19_735_552


@pytest.mark.parametrize("attention", ["se", "cbam", "scse"])
def test_add_attention_preserves_features_and_receives_gradients(attention):
    torch.manual_seed(0)
    encoder = build_network(NetworkSettings(family="hrnet"), 2).body.trunk.encoder.eval()
    image = torch.randn(1, 3, 64, 64)
    before = encoder(image)
    add_attention(encoder, attention)
    after = encoder(image)
    assert all(torch.allclose(expected, actual, atol=1e-5) for expected, actual in zip(before, after, strict=True))

    sum(level.square().sum() for level in after).backward()
    gates = [block.se for block in encoder.modules() if isinstance(block, BasicBlock | Bottleneck)]
    assert len(gates) == 108
    assert sum(bool(gate.excite[2].weight.grad.any()) for gate in gates) > 0.8 * len(gates)

import numpy as np
import pytest
import torch
from torch.nn import functional

from overflight.inference.auxiliary import OnnxVQAModel, encode_question
from overflight.models.image_encoder import FloodClassifierNetwork, ImageEncoder, export_auxiliary_model
from overflight.models.settings import EncoderSettings, VQASettings
from overflight.models.vqa import VQANetwork


@pytest.mark.parametrize(("family", "channels", "expected_count"), [("san", 512, 8_918_059), ("mfb", 2048, 57_731_701)])
def test_vqa_network_parameter_count_matches_paper(family, channels, expected_count):
    with torch.device("meta"):
        network = VQANetwork(VQASettings(family=family), 30, channels, 41)
    assert sum(value.numel() for name, value in network.named_parameters() if "embed" not in name) == expected_count


@pytest.mark.parametrize("family", ["concatenation", "product", "san", "mfb"])
def test_vqa_network_learns_from_both_inputs_and_exports(family, tmp_path):
    torch.manual_seed(0)
    vocabulary, questions = ["dry", "flooded", "is", "it"], ["Is it dry?", "is it FLOODED"]
    is_flooded, question_indices = torch.randint(0, 2, (2, 64))
    regions = 0.3 * torch.randn(64, 2, 3, 8)
    regions[..., 0] += 4 * is_flooded[:, None, None] - 2
    word_indices = torch.tensor(
        np.array([encode_question(questions[question_index], vocabulary) for question_index in question_indices])
    )
    network = VQANetwork(VQASettings(family=family, width=32), len(vocabulary), 8, 2)
    optimiser = torch.optim.Adam(network.parameters(), 0.01)
    for _ in range(120):
        optimiser.zero_grad()
        functional.cross_entropy(network(regions, word_indices)[0], (is_flooded == question_indices).long()).backward()
        optimiser.step()
    example = {"regions": regions[:1].numpy(), "words": word_indices[:1].numpy()}
    record_fields = {"settings": {}, "data": "", "key": "", "words": vocabulary, "answers": ["No", "Yes"]}
    export_auxiliary_model(tmp_path, network, example, ["logits", "attention"], **record_fields)
    vqa_model = OnnxVQAModel(tmp_path)
    for index in range(16):
        answer, attention = vqa_model(regions[index].numpy(), questions[question_indices[index]])
        assert answer == ("Yes" if is_flooded[index] == question_indices[index] else "No")
        assert attention.shape == (2, 3) and attention.sum() == pytest.approx(1, abs=1e-3)


@pytest.mark.parametrize("name", ["resnet50", "inception_v3", "legacy_xception", "test_vit"])
def test_image_encoder_random_init_encodes_and_backpropagates(name):
    encoder, photos = (
        ImageEncoder(EncoderSettings(encoder=name, pretrained=False, side=160), 3),
        torch.zeros(2, 160, 160, 3),
    )
    _, rows, columns, channels = encoder(photos).shape
    FloodClassifierNetwork(encoder, channels).train()(photos).sum().backward()
    assert rows == columns > 1 and next(encoder.parameters()).grad is not None

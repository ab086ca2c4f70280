import numpy as np
import pytest
import torch

from overflight.core.errors import InputError
from overflight.models.class_embeddings import compute_class_embeddings
from overflight.models.graph_unit import GraphUnit
from overflight.models.network import build_network
from overflight.models.settings import GraphSettings
from overflight.training.losses import MemberLoss
from overflight.training.settings import MemberSettings
from support.samples import FLOOD_SCHEME, TINY_NETWORK


def compute_reference_output(unit, features):
    """Evaluate the paper's equations for `unit` on the `features` of one image, node by node."""

    def get_weight_matrix(layer):
        return layer.weight.detach().numpy().T

    def apply_softmax(row):
        return np.exp(row) / np.exp(row).sum()

    def apply_graph_convolution(layer, nodes):
        adjacency = layer.adjacency.detach().numpy() + np.eye(len(nodes))
        mixed = [sum(adjacency[i, j] * nodes[j] for j in range(len(nodes))) for i in range(len(nodes))]
        return np.maximum(np.array(mixed) @ get_weight_matrix(layer.weight), 0)

    def apply_batch_norm(rows, norm, mean, variance):
        return (rows - mean) / np.sqrt(variance + norm.eps) * norm.weight.detach().numpy() + norm.bias.detach().numpy()

    interaction = unit.interaction
    x = features.flatten(1).T.numpy()
    z = (x @ get_weight_matrix(unit.assign)).T
    p = np.array([sum(weight * pixel for weight, pixel in zip(row, x, strict=True)) for row in z]) / len(x)
    p = apply_graph_convolution(unit.convolve, p @ get_weight_matrix(unit.project))
    s = interaction.vectors.numpy()
    for linear, norm in ((interaction.embed[0], interaction.embed[1]), (interaction.embed[3], interaction.embed[4])):
        s = s @ get_weight_matrix(linear)
        s = np.maximum(apply_batch_norm(s, norm, s.mean(axis=0), s.var(axis=0)), 0)
    s = apply_graph_convolution(interaction.convolve, s)
    t = np.array(
        [
            [
                (p_n @ get_weight_matrix(interaction.visual_key)) @ (s_m @ get_weight_matrix(interaction.semantic_key))
                for s_m in s
            ]
            for p_n in p
        ]
    )
    p_out = [
        p[n] + interaction.beta_visual[n].item() * apply_softmax(t[n]) @ s @ get_weight_matrix(interaction.to_visual)
        for n in range(len(p))
    ]
    s_out = [
        interaction.beta_semantic[m].item() * s[m]
        + apply_softmax(t[:, m]) @ p @ get_weight_matrix(interaction.to_semantic)
        for m in range(len(s))
    ]
    residual = z.T @ np.array(p_out) @ get_weight_matrix(unit.reproject)
    x_out = x + apply_batch_norm(residual, unit.norm, unit.norm.running_mean.numpy(), unit.norm.running_var.numpy())
    return x_out.T.reshape(features.shape), [s_out[m] @ interaction.centres[m].detach().numpy() for m in range(len(s))]


def test_graph_unit_matches_reference_equations():
    torch.manual_seed(0)
    unit = GraphUnit(16, 5, torch.randn(3, 7)).double().eval()
    assert not unit.interaction.beta_visual.any() and not unit.interaction.beta_semantic.any()
    for parameter in unit.parameters():
        parameter.data.normal_(0, 0.5)
    features = torch.randn(2, 16, 4, 6).double()
    with torch.no_grad():
        outputs = unit(features)
    for image_index in range(2):
        for actual, expected in zip(outputs, compute_reference_output(unit, features[image_index]), strict=True):
            np.testing.assert_allclose(actual[image_index], expected, atol=1e-9)


def compute_gradients(class_vectors, **graph):
    torch.manual_seed(0)
    settings = MemberSettings(family="ginet", graph=graph, **TINY_NETWORK)
    network = build_network(settings, 4, class_vectors)
    tiles, masks = torch.randint(0, 256, (2, 64, 64, 3)).byte(), torch.randint(0, 3, (2, 64, 64)).byte()
    MemberLoss(settings, np.ones(4))(network.compute_outputs(tiles), masks).backward()
    return {name: parameter.grad for name, parameter in network.body.named_parameters()}


def test_ginet_embeddings_and_sc_loss_change_gradients():
    embeddings = compute_class_embeddings(["road", "water", "tree", "building"], GraphSettings(), 0)
    baseline, without_sc_loss, without_embeddings = (
        compute_gradients(embeddings),
        compute_gradients(embeddings, sc_loss=0),
        compute_gradients(0 * embeddings),
    )
    assert baseline["unit.interaction.centres"].any() and without_sc_loss["unit.interaction.centres"] is None
    assert (
        baseline["unit.interaction.beta_visual"].any() and not without_embeddings["unit.interaction.beta_visual"].any()
    )
    for ablated in (without_sc_loss, without_embeddings):
        assert not torch.equal(baseline["narrow.0.weight"], ablated["narrow.0.weight"])


@pytest.mark.parametrize(
    ("unit", "present", "absent"), [("none", "head.", "unit."), ("visual", "unit.", "unit.interaction")]
)
def test_ginet_ablation_omits_parameters(unit, present, absent):
    names = compute_gradients(None, unit=unit)
    assert any(name.startswith(present) for name in names) and not any(name.startswith(absent) for name in names)


def test_compute_class_embeddings_related_names_are_similar():
    vectors = dict(
        zip(FLOOD_SCHEME.names, compute_class_embeddings(FLOOD_SCHEME.names, GraphSettings(), 0), strict=True)
    )
    assert vectors["road flooded"] @ vectors["road non-flooded"] > vectors["road flooded"] @ vectors["tree"] + 0.3


def test_compute_class_embeddings_glove_averages_words(tmp_path):
    path = tmp_path / "glove.txt"
    path.write_bytes("\ufeffroad 3 0 0\r\n. . . 1 1 1\r\nnon 0 3 0\r\n\r\nflooded 0 0 3\r\n".encode())
    settings = GraphSettings(vectors=str(path))
    vectors = compute_class_embeddings(["Road", "road non-flooded", "flooded_road"], settings, 0)
    np.testing.assert_allclose(vectors**2, [[1, 0, 0], [1 / 3] * 3, [0.5, 0, 0.5]], atol=1e-6)
    with pytest.raises(InputError, match="no vector for 'pool'"):
        compute_class_embeddings(["road", "pool"], settings, 0)


def test_compute_class_embeddings_random_depends_only_on_seed():
    settings = GraphSettings(vectors="random")
    assert np.array_equal(
        compute_class_embeddings(["a", "b"], settings, 1), compute_class_embeddings(["c", "d"], settings, 1)
    )
    assert not np.array_equal(
        compute_class_embeddings(["a", "b"], settings, 1), compute_class_embeddings(["a", "b"], settings, 2)
    )

"""GINet's graph interaction unit.

The comments use the paper's letters: L pixels of C channels, N visual and M class nodes of width D.
"""

import torch
from torch import Tensor, nn


def _create_linear(in_features: int, out_features: int) -> nn.Linear:
    return nn.Linear(in_features, out_features, bias=False)


class _GraphConvolution(nn.Module):
    """ReLU((A + I) H W), with a learned adjacency A."""

    def __init__(self, node_count: int, width: int) -> None:
        super().__init__()
        self.adjacency = nn.Parameter(torch.randn(node_count, node_count) / node_count)
        self.weight = _create_linear(width, width)

    def forward(self, nodes: Tensor) -> Tensor:
        return torch.relu(self.weight(self.adjacency @ nodes + nodes))


class _Interaction(nn.Module):
    """The semantic graph, and its exchange with the visual graph in both directions."""

    vectors: Tensor

    def __init__(self, class_vectors: Tensor, node_count: int, width: int) -> None:
        super().__init__()
        class_count = len(class_vectors)
        hidden_width = width // 2
        self.register_buffer("vectors", class_vectors)  # E: fixed, and saved with the weights.
        # The class nodes are the whole batch, in training and inference, so running statistics are not needed.
        self.embed = nn.Sequential(
            *(
                _create_linear(class_vectors.shape[1], hidden_width),
                nn.BatchNorm1d(hidden_width, track_running_stats=False),
                nn.ReLU(),
            ),
            *(_create_linear(hidden_width, width), nn.BatchNorm1d(width, track_running_stats=False), nn.ReLU()),
        )
        self.convolve = _GraphConvolution(class_count, width)
        self.visual_key = _create_linear(width, hidden_width)
        self.semantic_key = _create_linear(width, hidden_width)
        self.to_visual = _create_linear(width, width)
        self.to_semantic = _create_linear(width, width)
        self.beta_visual = nn.Parameter(torch.zeros(node_count, 1))
        self.beta_semantic = nn.Parameter(torch.zeros(class_count, 1))
        self.centres = nn.Parameter(torch.randn(class_count, width) / width)

    def forward(self, visual: Tensor) -> tuple[Tensor, Tensor]:
        """Map `visual` (P̃), (batch, N, D), to P_o of the same shape and the presence logits, (batch, M)."""
        semantic = self.convolve(self.embed(self.vectors))  # S̃: (M, D)
        affinity = self.visual_key(visual) @ self.semantic_key(semantic).mT  # T: (batch, N, M)
        visual_output = visual + self.beta_visual * (affinity.softmax(dim=2) @ self.to_visual(semantic))
        semantic_output = self.beta_semantic * semantic + affinity.mT.softmax(dim=2) @ self.to_semantic(visual)  # S_o
        return visual_output, (semantic_output * self.centres).sum(dim=2)


class GraphUnit(nn.Module):
    """Projects pixels to graph nodes, applies graph convolution, and adds the reprojection as a residual."""

    def __init__(self, channels: int, node_count: int, class_vectors: Tensor | None) -> None:
        """Build the unit. If `class_vectors`, (M, dimension), is None, it has only the visual graph."""
        super().__init__()
        width = channels // 2
        self.assign = _create_linear(channels, node_count)
        self.project = _create_linear(channels, width)
        self.convolve = _GraphConvolution(node_count, width)
        self.interaction = None if class_vectors is None else _Interaction(class_vectors, node_count, width)
        self.reproject = _create_linear(width, channels)
        self.norm = nn.BatchNorm2d(channels)

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor | None]:
        """Map `features`, (batch, C, height, width), to the same shape, and to presence logits or None."""
        pixels = features.flatten(2).mT  # X: (batch, L, C)
        assignment = self.assign(pixels)  # Zᵀ: (batch, L, N)
        # Dividing by L makes the nodes independent of the tile's size, which differs from the crop's.
        visual = self.convolve(self.project((assignment / pixels.shape[1]).mT @ pixels))
        presence = None
        if self.interaction:
            visual, presence = self.interaction(visual)
        residual = (assignment @ self.reproject(visual)).mT.unflatten(2, features.shape[2:])
        return features + self.norm(residual), presence

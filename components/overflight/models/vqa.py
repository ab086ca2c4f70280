"""Visual question answering (VQA) networks: SAN, MFB with co-attention, and two baselines with no attention."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from overflight.models.settings import VQASettings

_PUBLISHED_WIDTH = 1024
_GLIMPSE_COUNT = 2
_BILINEAR_RANK = 5


class VQANetwork(nn.Module):
    """Encodes the question with an LSTM, and applies the head of `settings.family`."""

    def __init__(self, settings: VQASettings, vocabulary_size: int, channels: int, answer_count: int) -> None:
        super().__init__()
        width = settings.width
        embedding_dimension = (500 if settings.family == "san" else 300) * width // _PUBLISHED_WIDTH
        self.embed = nn.Embedding(vocabulary_size + 1, embedding_dimension, padding_idx=0)
        self.read = nn.LSTM(embedding_dimension, width, batch_first=True)
        self.head: nn.Module
        if settings.family == "san":
            self.head = _StackedAttention(channels, width, answer_count)
        elif settings.family == "mfb":
            self.head = _CoAttention(channels, width, answer_count)
        else:
            self.head = _Baseline(channels, width, answer_count, product=settings.family == "product")

    def forward(self, regions: Tensor, words: Tensor) -> tuple[Tensor, Tensor]:
        """Return the answer logits, (batch, answers), and the attention, (batch, rows × columns).

        `regions` are image features, (batch, rows, columns, channels), and `words` are token indices, (batch, length).
        """
        regions = functional.layer_norm(regions.flatten(1, 2), regions.shape[-1:])
        return self.head(regions, self.read(self.embed(words))[0], words > 0)  # type: ignore[no-any-return]


class _Baseline(nn.Module):
    """Fuses the mean region feature with the question, by concatenation or by element-wise `product`."""

    def __init__(self, channels: int, width: int, answer_count: int, *, product: bool) -> None:
        super().__init__()
        self.product = product
        self.project = nn.Linear(channels, width)
        self.classify = nn.Sequential(
            nn.Linear(width if product else 2 * width, width),
            nn.ReLU(),
            nn.Dropout(0.5),
            nn.Linear(width, answer_count),
        )

    def forward(self, regions: Tensor, lstm_states: Tensor, _: Tensor) -> tuple[Tensor, Tensor]:
        image = self.project(regions.mean(dim=1)).tanh()
        question = lstm_states[:, -1]
        fused = image * question if self.product else torch.cat([image, question], dim=1)
        return self.classify(fused), torch.ones_like(regions[..., 0]) / regions.shape[1]


class _StackedAttention(nn.Module):
    """SAN (Yang et al., 2016): two attention layers, each of which adds the attended regions to the query."""

    def __init__(self, channels: int, width: int, answer_count: int) -> None:
        super().__init__()
        self.project = nn.Linear(channels, width)
        self.of_regions = nn.ModuleList(nn.Linear(width, width // 2) for _ in range(_GLIMPSE_COUNT))
        self.of_query = nn.ModuleList(nn.Linear(width, width // 2) for _ in range(_GLIMPSE_COUNT))
        self.score = nn.ModuleList(nn.Linear(width // 2, 1) for _ in range(_GLIMPSE_COUNT))
        self.classify = nn.Sequential(nn.Dropout(0.5), nn.Linear(width, answer_count))

    def forward(self, regions: Tensor, lstm_states: Tensor, _: Tensor) -> tuple[Tensor, Tensor]:
        values = self.project(regions).tanh()
        query = lstm_states[:, -1]
        for region_projection, query_projection, score in zip(self.of_regions, self.of_query, self.score, strict=True):
            attention = score((region_projection(values) + query_projection(query)[:, None]).tanh()).softmax(dim=1)
            query = query + (attention * values).sum(dim=1)
        return self.classify(query), attention[..., 0]


class _Bilinear(nn.Module):
    """Factorised bilinear pooling of (batch, regions, channels) with a question, normalised over all regions."""

    def __init__(self, channels: int, question_features: int, out_features: int) -> None:
        super().__init__()
        self.of_image = nn.Linear(channels, _BILINEAR_RANK * out_features)
        self.of_question = nn.Linear(question_features, _BILINEAR_RANK * out_features)
        self.drop = nn.Dropout(0.1)

    def forward(self, regions: Tensor, question: Tensor) -> Tensor:
        pooled = (
            self.drop(self.of_image(regions) * self.of_question(question)[:, None])
            .unflatten(2, (-1, _BILINEAR_RANK))
            .sum(3)
        )
        signed_sqrt = pooled.sign() * (pooled.abs() + 1e-8).sqrt()
        return functional.normalize(signed_sqrt.flatten(1), dim=1).view_as(signed_sqrt)


class _CoAttention(nn.Module):
    """MFB (Yu et al., 2017): two attention glimpses over the words, then two over the regions."""

    def __init__(self, channels: int, width: int, answer_count: int) -> None:
        super().__init__()
        fused_width = 1000 * width // _PUBLISHED_WIDTH

        def create_attention(in_features: int) -> nn.Module:
            return nn.Sequential(nn.Linear(in_features, width // 2), nn.ReLU(), nn.Linear(width // 2, _GLIMPSE_COUNT))

        self.at_words = create_attention(width)
        self.at_regions = create_attention(fused_width)
        self.with_regions = _Bilinear(channels, _GLIMPSE_COUNT * width, fused_width)
        self.with_glimpses = _Bilinear(_GLIMPSE_COUNT * channels, _GLIMPSE_COUNT * width, fused_width)
        self.classify = nn.Linear(fused_width, answer_count)

    def forward(self, regions: Tensor, lstm_states: Tensor, word_mask: Tensor) -> tuple[Tensor, Tensor]:
        question = (
            self.at_words(lstm_states).masked_fill(~word_mask[..., None], -1e4).softmax(dim=1).mT @ lstm_states
        ).flatten(1)
        # A unit vector has very small entries. Rescaling it does not change what the layers can represent, and
        # saves thousands of training steps.
        local_features = self.with_regions(regions, question)
        attention = self.at_regions(local_features * local_features[0].numel() ** 0.5).softmax(dim=1)
        global_features = self.with_glimpses((attention.mT @ regions).flatten(1)[:, None], question)[:, 0]
        return self.classify(global_features * global_features.shape[1] ** 0.5), attention.mean(dim=2)

"""Fine-tuning that keeps what the new labels cannot teach (learning without forgetting: Li and Hoiem, 2016).

Labels of a dry town show no flood, so plain fine-tuning learns that nothing is ever flooded.
"""

import copy

import torch
from torch import Tensor, nn
from torch.nn import functional

from overflight.core.arrays import Array
from overflight.core.scheme import Scheme
from overflight.models.layers import NetworkOutput
from overflight.models.network import Network

_MIN_FLOOD_FRACTION = 0.001
"""Fewer flooded pixels than this are a model's false alarms in completed labels, and no example of a flood."""
_LOSS_WEIGHT = 1


def find_untaught_classes(scheme: Scheme, pixel_counts: Array) -> list[int]:
    """Return the indices of the classes for which `pixel_counts`, (classes,), has no examples."""
    flood_indices = scheme.flood_and_water_indices
    return [
        index
        for index, count in enumerate(pixel_counts)
        if count <= (_MIN_FLOOD_FRACTION * pixel_counts.sum() if index in flood_indices else 0)
    ]


class RetentionLoss:
    """Holds the odds of the untaught classes, and of flood water with them, at those of the starting network."""

    def __init__(self, network: Network, scheme: Scheme, untaught_indices: list[int]) -> None:
        self._reference = copy.deepcopy(network).eval().requires_grad_(False)
        taught_indices = [index for index in range(len(scheme.classes)) if index not in untaught_indices]
        self._rivals = {
            index: [rival for rival in taught_indices if scheme.classes[rival].kind == scheme.classes[index].kind]
            or taught_indices
            for index in untaught_indices
        }
        """The taught classes against which each untaught one keeps its odds: those of its kind, if there are any."""
        has_flood_examples = bool(set(scheme.flood_and_water_indices) & set(taught_indices))
        names = network.binary_output_names
        self.held_outputs = [names.index("flood_water")] if "flood_water" in names and not has_flood_examples else []
        """The indices of the binary outputs that the labels must not train."""

    def _compute_log_odds(self, outputs: NetworkOutput) -> Tensor:
        logits = outputs.logits[..., ::4, ::4].float()
        log_odds = [logits[:, index] - logits[:, rivals].logsumexp(dim=1) for index, rivals in self._rivals.items()]
        if outputs.binary is not None:
            log_odds += [outputs.binary[:, index, ::4, ::4].float() for index in self.held_outputs]
        return torch.stack(log_odds)

    def compute_loss(self, outputs: NetworkOutput, images: Tensor, *tokens: Tensor) -> Tensor:
        """Return the distance of `outputs` from the starting network's outputs for `images` and `tokens`."""
        expected = self._reference.to(images.device).compute_outputs(images, *tokens)
        return _LOSS_WEIGHT * functional.smooth_l1_loss(
            self._compute_log_odds(outputs), self._compute_log_odds(expected)
        )


def freeze_statistics(network: nn.Module) -> None:
    """Put the batch norm and dropout layers of `network` into evaluation mode, in which they match the start's."""
    for module in network.modules():
        if isinstance(module, nn.BatchNorm2d | nn.Dropout | nn.Dropout2d):
            module.eval()

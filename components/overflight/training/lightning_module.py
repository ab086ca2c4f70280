"""The Lightning module that trains one member, with its data loader and learning rate schedule."""

import math
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any, cast

import numpy as np
import torch
from lightning import LightningModule
from torch import Tensor
from torch.utils.data import DataLoader

from overflight.core.arrays import IGNORE
from overflight.core.cpu import get_cpu_count
from overflight.core.errors import InputError
from overflight.core.scheme import LINEAR_KINDS
from overflight.datasets.auxiliary import AuxiliaryDataset, compute_primary_fraction
from overflight.datasets.prepared import PreparedSplit
from overflight.inference.sliding_window import TileModel, predict_labels
from overflight.metrics.confusion import (
    compute_class_iou,
    compute_confusion,
    compute_miou,
    compute_partial_confusion,
    compute_partial_miou,
)
from overflight.models.network import Network
from overflight.ops.windows import split_by_count
from overflight.training.losses import MemberLoss, compute_class_weights
from overflight.training.mixture import MixedDataset
from overflight.training.retention import RetentionLoss, freeze_statistics
from overflight.training.settings import MemberSettings

_WARM_UP_FRACTION = 0.05
_POLY_POWER = 0.9


def compute_learning_rate_factor(member: MemberSettings, step: int) -> float:
    """Return the factor on `member.learning_rate` at `step`. Each curriculum stage has its own warm-up and decay."""
    stage_ends = member.compute_stage_ends()
    stage_index = bisect_right(stage_ends[:-1], step)
    stage_start = stage_ends[stage_index - 1] if stage_index else 0
    elapsed_steps = step - stage_start
    stage_length = stage_ends[stage_index] - stage_start
    if member.schedule == "cosine":
        decay = (1 + math.cos(math.pi * elapsed_steps / stage_length)) / 2
    else:
        decay = math.pow(1 - elapsed_steps / stage_length, _POLY_POWER)
    peak = member.tiles.stage_rate**stage_index if member.tiles else 1
    return peak * min(1, (elapsed_steps + 1) / (_WARM_UP_FRACTION * stage_length)) * decay


_MAX_VAL_PIXELS = 24_000_000
_LOSS_POINTS_PER_EPOCH = 10
_MAX_LOADER_WORKERS = 16


@dataclass(frozen=True)
class EpochMetrics:
    """The metrics of one training epoch."""

    step: int
    train_loss: float
    val_miou: float
    """Without TTA. With auxiliary datasets, the weighted mean. For a specialist, the IoU of its class."""
    losses: list[tuple[int, float]]
    """The last step and the mean loss of each of up to ten intervals of the epoch."""


EpochCallback = Callable[[list[EpochMetrics]], None]
"""Called after each epoch with the metrics of all completed epochs."""


def create_crop_loader(crops: MixedDataset, steps: range, worker_count: int, rank: int = 0) -> DataLoader[Any]:
    """Return a loader for the shard `rank` of the batches of `steps`. They do not depend on `worker_count`."""
    batch_size = crops.primary_dataset.member.batch
    device_count = crops.primary_dataset.member.devices
    indices = range(steps.start * batch_size + rank, steps.stop * batch_size, device_count)
    return DataLoader(
        cast(Any, crops),
        batch_size // device_count,
        sampler=indices,
        num_workers=worker_count,
        pin_memory=torch.cuda.is_available(),
    )


class MemberModule(LightningModule):
    """Trains `network` on `crops`, and keeps the weights of the best epoch on `val`, or the last if `keep_last`."""

    def __init__(
        self,
        network: Network,
        crops: MixedDataset,
        val: PreparedSplit,
        on_epoch: EpochCallback,
        keep_last: bool = False,
        retention: RetentionLoss | None = None,
    ) -> None:
        super().__init__()
        self.retention = retention
        self.network = network
        self.crops = crops
        self.val = val
        self.on_epoch = on_epoch
        self.keep_last = keep_last
        self.settings = crops.primary_dataset.member
        weights = compute_class_weights(self.settings, crops.primary_dataset.split, crops.primary_dataset.target_lookup)
        linear_codes = (
            [1]
            if self.settings.specialty
            else [class_index for kind in LINEAR_KINDS for class_index in val.scheme.get_kind_indices(kind)]
        )
        self.loss = MemberLoss(self.settings, weights, crops.label_sets, crops.building_codes, linear_codes)
        self.history: list[EpochMetrics] = []
        self.best_weights: dict[str, Tensor] = {}
        self.best_score = -1.0
        self._losses: list[Tensor] = []

    def update_best_weights(self) -> float:
        """Validate the current weights, keep them if they are the best so far, and return their score."""
        score = self._compute_validation_score()
        if score >= self.best_score or self.keep_last:
            self.best_weights = {name: value.cpu().clone() for name, value in self.network.state_dict().items()}
            self.best_score = score
        return score

    def train_dataloader(self) -> DataLoader[Any]:
        """Return the loader for the next epoch."""
        start = self.history[-1].step if self.history else 0
        steps = range(start, self.settings.compute_epoch_ends()[min(len(self.history), self.settings.epochs - 1)])
        # On a CPU, workers would only take cores from the network.
        worker_count = (
            min(_MAX_LOADER_WORKERS, get_cpu_count() // self.settings.devices - 1) if self.device.type == "cuda" else 0
        )
        return create_crop_loader(self.crops, steps, max(worker_count, 0), self.global_rank)

    def training_step(self, batch: list[Tensor]) -> Tensor:
        # Seed by step, so that dropout masks are the same in a resumed run as in an uninterrupted one.
        torch.manual_seed(self.crops.primary_dataset.seed + self.global_step * self.settings.devices + self.global_rank)
        images, masks, *tokens = batch
        binary_targets = tokens.pop() if self.settings.outputs else None
        if self.retention:
            freeze_statistics(self.network)
            if binary_targets is not None:
                binary_targets[..., self.retention.held_outputs] = IGNORE
        outputs = self.network.compute_outputs(images, *tokens)
        loss: Tensor = self.loss(outputs, masks, binary_targets)
        if self.retention:
            loss = loss + self.retention.compute_loss(outputs, images, *tokens)
        self._losses.append(loss.detach())
        return loss

    def on_train_epoch_end(self) -> None:
        losses = self.trainer.strategy.reduce(torch.stack(self._losses))
        loss = float(losses.mean())
        self._losses.clear()
        if not math.isfinite(loss):
            raise InputError(
                f"training diverged in epoch {len(self.history) + 1}: the mean loss is {loss} with "
                f"learning_rate={self.settings.learning_rate}. Reduce learning_rate."
            )
        # Only rank 0 validates. The other ranks record the epoch, and wait at the checkpoint barrier.
        score = self.update_best_weights() if self.global_rank == 0 else 0
        last_step = self.settings.compute_epoch_ends()[len(self.history)]
        spans = split_by_count(len(losses), min(len(losses), _LOSS_POINTS_PER_EPOCH))
        loss_points = [(last_step - len(losses) + span.stop, round(float(losses[span].mean()), 5)) for span in spans]
        self.history.append(EpochMetrics(last_step, loss, score, loss_points))
        if self.global_rank == 0:
            self.on_epoch(self.history)

    def _compute_validation_score(self) -> float:
        """Score evenly spaced validation images with the sliding-window inference that later stages use."""
        class_count = len(self.settings.get_class_names(self.val.scheme))
        confusion_matrix = np.zeros((class_count, class_count + 1), np.int64)
        model = self.network.eval().to_tile_model(self.val.tile)
        for index in self.val.select_by_pixel_budget(_MAX_VAL_PIXELS):
            truth = self.crops.primary_dataset.target_lookup[self.val.read_mask(index)]
            confusion_matrix += compute_confusion(
                predict_labels(model, self.val.read_pixels(index)), truth, class_count
            )
        if self.settings.specialty:
            score = np.nan_to_num(compute_class_iou(confusion_matrix)[1])
        else:
            score = compute_primary_fraction(self.crops.auxiliary_datasets) * np.nan_to_num(
                compute_miou(confusion_matrix, self.val.scheme)
            )
            score += sum(
                auxiliary_dataset.settings.share * _score_auxiliary_dataset(model, auxiliary_dataset)
                for auxiliary_dataset in self.crops.auxiliary_datasets
            )
        self.network.train()
        return float(score)

    def configure_optimizers(self) -> Any:
        member = self.settings
        create_optimiser = partial(torch.optim.SGD, momentum=0.9) if member.optimiser == "sgd" else torch.optim.AdamW
        rate_factors = {"encoder": member.encoder_rate, "transformer": member.tokens.rate if member.pretrained else 1}
        parameters_by_factor = defaultdict(list)
        for name, parameter in self.network.body.named_parameters():
            if parameter.requires_grad:
                parameters_by_factor[
                    next((rate_factors[part] for part in name.split(".") if part in rate_factors), 1)
                ].append(parameter)
        parameter_groups = [
            {"params": parameters, "lr": factor * member.learning_rate}
            for factor, parameters in parameters_by_factor.items()
        ]
        # Fused SGD keeps uninitialised momentum if its first step overflows in 16 bits.
        fused = member.optimiser != "sgd"
        optimiser = create_optimiser(
            parameter_groups, member.learning_rate, weight_decay=member.weight_decay, fused=fused
        )
        schedule = torch.optim.lr_scheduler.LambdaLR(optimiser, lambda step: compute_learning_rate_factor(member, step))
        return {"optimizer": optimiser, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["history"] = [asdict(epoch) for epoch in self.history]
        checkpoint["best"] = self.best_weights, self.best_score

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.history = [EpochMetrics(**epoch) for epoch in checkpoint["history"]]
        self.best_weights, self.best_score = checkpoint["best"]


def _score_auxiliary_dataset(model: TileModel, auxiliary_dataset: AuxiliaryDataset) -> float:
    val = auxiliary_dataset.val
    matrices = [
        compute_partial_confusion(
            predict_labels(model, val.read_pixels(index)), val.read_mask(index), auxiliary_dataset.class_map
        )
        for index in auxiliary_dataset.val_indices
    ]
    return float(np.nan_to_num(compute_partial_miou(np.sum(matrices, axis=0))))

"""Training one member with Lightning: device, precision, warm start, progress and checkpoints."""

import logging
import warnings
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning import LightningModule, Trainer
from lightning.pytorch.callbacks import Callback, Checkpoint
from lightning.pytorch.plugins.environments import LightningEnvironment  # type: ignore[attr-defined]

from overflight.core.arrays import Array
from overflight.core.errors import InputError
from overflight.core.files import write_file_atomically
from overflight.core.memory import disable_malloc_trim
from overflight.core.progress import create_progress_bar
from overflight.core.settings import format_inline_yaml
from overflight.datasets.auxiliary import AuxiliaryDataset
from overflight.datasets.prepared import PreparedSplit
from overflight.inference.member import WEIGHTS_FILENAME, read_member_record
from overflight.models.export import has_transformer, load_weights
from overflight.models.network import Network, build_network, select_device
from overflight.models.settings import NetworkSettings
from overflight.training.dataset import CropDataset
from overflight.training.feature_cache import CachedFeatureDataset, load_shared_backbone
from overflight.training.lightning_module import EpochCallback, EpochMetrics, MemberModule
from overflight.training.mixture import MixedDataset
from overflight.training.retention import RetentionLoss, find_untaught_classes
from overflight.training.settings import MemberSettings


def load_matching_weights(
    network: Network, wider_network: Network, class_names: list[str], member_directory: Path
) -> bool:
    """Copy a trained member's weights into `network`. Outputs are matched by class name, and new ones stay random.

    Args:
        network: Receives the weights.
        wider_network: The same architecture with one more output. Axes whose sizes differ are class axes.
        class_names: The name of each output of `network`.
        member_directory: The trained member.

    Returns:
        Whether every output was matched.
    """
    record = read_member_record(member_directory)
    source_weights = load_weights(member_directory / WEIGHTS_FILENAME)
    source_class_names = [record.specialty] if record.specialty else record.classes
    matched_names = [name for name in class_names if name in source_class_names]
    target_indices, source_indices = (
        torch.tensor([names.index(name) for name in matched_names], dtype=torch.long)
        for names in (class_names, source_class_names)
    )
    for (name, tensor), wider_tensor in zip(
        network.state_dict().items(), wider_network.state_dict().values(), strict=True
    ):
        if record.backbone and name not in source_weights and ".transformer." in name:
            continue  # The source uses the pretrained transformer, which the caller has loaded.
        class_axes = [axis for axis in range(tensor.ndim) if tensor.shape[axis] != wider_tensor.shape[axis]]
        expected_shape = tuple(
            len(source_class_names) if axis in class_axes else size for axis, size in enumerate(tensor.shape)
        )
        if name not in source_weights or source_weights[name].shape != expected_shape:
            architecture = format_inline_yaml(NetworkSettings.from_record(record.settings).architecture)
            raise InputError(
                f"the model to start from has another architecture. Use its {architecture}, and its bands."
            )
        if len(class_axes) == 1:
            tensor.index_copy_(
                class_axes[0],
                target_indices,
                source_weights[name].index_select(class_axes[0], source_indices).to(tensor.dtype),
            )
        elif not class_axes or class_names == source_class_names:
            tensor.copy_(source_weights[name])
    return matched_names == class_names


log = logging.getLogger(__name__)


def fit_member(
    crops: CropDataset,
    val: PreparedSplit,
    checkpoint_path: Path,
    class_vectors: Array | None = None,
    on_epoch: EpochCallback = lambda history: None,
    warm_start_directory: Path | None = None,
    auxiliary_datasets: Sequence[AuxiliaryDataset] = (),
    pseudo_label_directory: Path | None = None,
    token_cache_directory: Path | None = None,
    keep_last: bool = False,
) -> tuple[Network, list[EpochMetrics]]:
    """Train the member `crops.member`. With several devices, each process calls this, and rank 0 gets the result.

    Args:
        crops: The training crops of the primary dataset.
        val: The validation split.
        checkpoint_path: Training resumes from this file if it exists. The caller must derive its name from the
            settings, data and code, so that it never belongs to another run.
        class_vectors: As for `build_network`.
        on_epoch: Called with the history after each epoch.
        warm_start_directory: A trained member that supplies the initial weights.
        auxiliary_datasets: Additional datasets to train on.
        pseudo_label_directory: The pseudo-labels of a student.
        token_cache_directory: The cache for `tokens.stored`. By default, next to the checkpoint.
        keep_last: Return the last epoch instead of the best on `val`.

    Returns:
        The network, on the CPU in evaluation mode, and its history. A head on the pretrained transformer is returned
            without that transformer.
    """
    disable_malloc_trim()
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    is_resuming = checkpoint_path.exists()
    torch.manual_seed(crops.seed)
    settings = crops.member
    uses_cached_tokens = bool(settings.tokens.stored)
    output_count = settings.count_outputs(val.scheme)
    band_count = val.bands.count
    download_weights = (
        settings.family == "vit" and not has_transformer(warm_start_directory / WEIGHTS_FILENAME)
        if warm_start_directory
        else uses_cached_tokens or not is_resuming
    )
    network = build_network(settings, output_count, class_vectors, band_count, download_weights=download_weights)
    all_outputs_matched = False
    if warm_start_directory:
        extended_vectors = None if class_vectors is None else np.vstack([class_vectors, class_vectors[:1]])
        wider_network = build_network(settings, output_count + 1, extended_vectors, band_count, download_weights=False)
        class_names = [settings.specialty_name] if settings.specialty_name else val.scheme.names
        all_outputs_matched = load_matching_weights(network, wider_network, class_names, warm_start_directory)
    if uses_cached_tokens:  # Must follow the warm start, which may load a fine-tuned transformer.
        network.backbone = load_shared_backbone(
            network, val, token_cache_directory or checkpoint_path.with_suffix(".tokens")
        )
        crops = CachedFeatureDataset(crops, network.backbone)
        transformer = network.body.transformer
        del network.body.transformer
    if settings.devices == 1:  # Lightning would move it only after the initial validation.
        network.to(select_device())
    retention = None
    if warm_start_directory and not (settings.specialty or uses_cached_tokens or auxiliary_datasets):
        known_names = read_member_record(warm_start_directory).classes
        untaught_indices = find_untaught_classes(val.scheme, crops.split.read_class_counts().sum(axis=0))
        if untaught_indices := [index for index in untaught_indices if val.scheme.names[index] in known_names]:
            untaught_names = ", ".join(val.scheme.names[index] for index in untaught_indices)
            log.info("The labels show no %s, so those keep the starting model's predictions", untaught_names)
            retention = RetentionLoss(network, val.scheme, untaught_indices)
    mixed_crops = MixedDataset(crops, auxiliary_datasets, pseudo_label_directory)
    module = MemberModule(network.train(), mixed_crops, val, on_epoch, keep_last, retention)
    if all_outputs_matched and not is_resuming and not keep_last:
        log.info("The starting weights score %.1f on val", 100 * module.update_best_weights())
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="lightning")
        trainer = Trainer(
            accelerator=select_device().type,  # Not "auto", which selects Apple's MPS.
            devices=settings.devices,
            strategy="ddp_find_unused_parameters_true" if settings.devices > 1 else "auto",
            use_distributed_sampler=False,
            precision=_select_precision(settings),
            benchmark=True,
            max_epochs=len(settings.compute_epoch_ends()),
            reload_dataloaders_every_n_epochs=1,
            callbacks=[_ProgressCallback(settings.steps), _LastCheckpoint(checkpoint_path)],
            plugins=[LightningEnvironment()],  # Otherwise Lightning starts MPI, where installed, to look for a cluster.
            logger=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        log.info("Training on %s with precision %s", trainer.strategy.root_device, trainer.precision)
        try:
            trainer.fit(module, ckpt_path=checkpoint_path if is_resuming else None, weights_only=True)
        except torch.OutOfMemoryError as error:
            raise InputError(
                f"the GPU ran out of memory with batch={settings.batch} and crop={settings.crop}. Reduce either."
            ) from error
    if trainer.is_global_zero:
        network.cpu().load_state_dict(module.best_weights)
    if uses_cached_tokens and not (download_weights and settings.pretrained):
        network.body.transformer = transformer
    return network.eval(), module.history


def _select_precision(settings: MemberSettings) -> Any:
    if settings.precision != "auto":
        return settings.precision
    if not torch.cuda.is_available():
        # Where the CPU has bfloat16, a transformer's step takes less than half the time. MobileNetV3's takes longer.
        uses_transformer = settings.family == "vit" and not settings.tokens.stored
        return "bf16-mixed" if uses_transformer and torch.cpu._is_avx512_bf16_supported() else "32-true"
    return "bf16-mixed" if torch.cuda.is_bf16_supported(including_emulation=False) else "16-mixed"


class _LastCheckpoint(Checkpoint):
    """Overwrites `path` after each epoch. As a `Checkpoint` subclass, it runs after the module's validation."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Every rank must call `save_checkpoint`, but only rank 0 writes.
        with write_file_atomically(self.path) if trainer.is_global_zero else nullcontext(self.path) as temporary_path:
            trainer.save_checkpoint(temporary_path, weights_only=False)  # False includes the optimiser state.


class _ProgressCallback(Callback):
    """Shows one progress bar for all `step_count` steps."""

    def __init__(self, step_count: int) -> None:
        self.step_count = step_count

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.global_step:
            log.info("Resuming from the checkpoint at step %d", trainer.global_step)
        self.bar = create_progress_bar(
            "Training", self.step_count, initial=trainer.global_step, unit="step", disable=not trainer.is_global_zero
        )

    def on_train_batch_end(self, *args: Any, **kwargs: Any) -> None:
        self.bar.update()

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.bar.close()

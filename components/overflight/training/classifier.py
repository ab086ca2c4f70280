"""Training a flood classifier."""

import copy
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from torch.nn import functional

from overflight.core.arrays import Array
from overflight.core.errors import InputError
from overflight.core.files import hash_values
from overflight.core.progress import create_progress_bar
from overflight.datasets.full_split import FullSplit
from overflight.inference.auxiliary import resize_square
from overflight.metrics.classification import compute_balanced_loss
from overflight.models.image_encoder import FloodClassifierNetwork, ImageEncoder, export_auxiliary_model
from overflight.models.network import select_device
from overflight.models.settings import ClassifierSettings
from overflight.training.logistic import fit_logistic_regression

_ENCODING_BATCH_SIZE = 8
_VALIDATION_COUNT = 5


def train_classifier(
    train: FullSplit, val: FullSplit, settings: ClassifierSettings, seed: int, code_version: str, output_directory: Path
) -> None:
    """Train on `train`, and export the weights with the lowest balanced loss on `val` into `output_directory`."""
    if len(set(train.flooded.values())) < 2 or not val.flooded:
        raise InputError(
            "a classifier needs flooded and dry photos in the training set, and labels in the validation set. "
            "Add labels, or remove the classifier."
        )
    torch.manual_seed(seed)
    device = select_device()
    size_px = settings.side
    encoder = ImageEncoder(settings, train.labelled.bands.count).to(device).eval()

    @torch.no_grad()
    def compute_pooled_features(full_split: FullSplit) -> Array:
        indices = list(full_split.flooded)
        feature_batches = []
        with create_progress_bar("Encoding", len(indices)) as progress:
            for start in range(0, len(indices), _ENCODING_BATCH_SIZE):
                photos = np.array(
                    [
                        resize_square(full_split.read_pixels(index), size_px)
                        for index in indices[start : start + _ENCODING_BATCH_SIZE]
                    ]
                )
                feature_batches.append(
                    encoder.body(encoder.normalise_input(torch.tensor(photos, device=device))).cpu().numpy()
                )
                progress.update(len(photos))
        return np.concatenate(feature_batches)

    def compute_loss(full_split: FullSplit, features: Array) -> float:
        with torch.no_grad():
            probabilities = network.head(torch.tensor(features, device=device)).sigmoid().cpu().numpy()[:, 0]
        return compute_balanced_loss(probabilities, np.array(list(full_split.flooded.values())))

    features = compute_pooled_features(train)
    weights, bias = fit_logistic_regression(features, np.array(list(train.flooded.values())))
    network = FloodClassifierNetwork(encoder, len(weights)).to(device).eval()
    if settings.pretrained or not settings.steps:
        network.head.load_state_dict({"weight": torch.tensor(weights)[None], "bias": torch.tensor([bias])})
    history = [
        {
            "step": 0,
            "train_loss": compute_loss(train, features),
            "val_loss": compute_loss(val, compute_pooled_features(val)),
        }
    ]
    best_weights = copy.deepcopy(network.state_dict())
    for step, loss in _fine_tune_classifier(network, train, settings, seed):
        history.append({"step": step, "train_loss": loss, "val_loss": compute_loss(val, compute_pooled_features(val))})
        if history[-1]["val_loss"] <= min(entry["val_loss"] for entry in history):
            best_weights = copy.deepcopy(network.state_dict())
    network.load_state_dict(best_weights)
    provenance = {"settings": settings.model_dump(), "data": hash_values(train.hash, val.hash)}
    example = {"photos": resize_square(train.read_pixels(0), size_px)[None]}
    export_auxiliary_model(
        output_directory,
        network,
        example,
        ["logit"],
        **provenance,
        key=hash_values(provenance, seed, code_version),
        history=history,
    )


def _fine_tune_classifier(
    network: FloodClassifierNetwork, train: FullSplit, settings: ClassifierSettings, seed: int
) -> Iterator[tuple[int, float]]:
    """Fine-tune `network` on class-balanced batches of `train`.

    Yield the step and the mean loss `_VALIDATION_COUNT` times, with `network` in evaluation mode.
    """
    if not settings.steps:
        return
    rng = np.random.default_rng(seed)
    device = network.encoder.mean.device
    indices_by_label = [[index for index, label in train.flooded.items() if label == value] for value in (False, True)]
    optimiser = torch.optim.AdamW(network.parameters(), settings.learning_rate)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, settings.steps)
    validation_steps = {
        settings.steps * validation_index // _VALIDATION_COUNT for validation_index in range(1, _VALIDATION_COUNT + 1)
    }
    losses = []

    def load_augmented_photo(index: int) -> Array:
        photo: Array = np.rot90(resize_square(train.read_pixels(index), settings.side), int(rng.integers(4)))[
            :: rng.choice([1, -1])
        ]
        return np.asarray((photo * rng.uniform(0.8, 1.2)).clip(0, 255), np.uint8)

    with create_progress_bar("Training", settings.steps, unit="step") as progress:
        for step in range(1, settings.steps + 1):
            # Freeze pretrained batch norm statistics, since the last layer was fitted with them.
            network.train(not settings.pretrained)
            labels = np.arange(settings.batch) % 2
            photos = torch.tensor(
                np.array([load_augmented_photo(rng.choice(indices_by_label[label])) for label in labels]), device=device
            )
            targets = torch.tensor(labels, device=device).float()
            loss = functional.binary_cross_entropy_with_logits(network(photos)[:, 0], targets)
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            schedule.step()
            losses.append(loss.item())
            progress.update()
            if step in validation_steps:
                network.eval()
                yield step, float(np.mean(losses))
                losses.clear()

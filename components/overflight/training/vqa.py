"""Caching the image features of the photos that have questions, and training a VQA model on them."""

import copy
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from overflight.core.arrays import Array
from overflight.core.errors import InputError
from overflight.core.files import hash_values
from overflight.core.progress import create_progress_bar, map_with_progress
from overflight.data.image_decoding import write_image
from overflight.datasets.full_split import FullSplit
from overflight.inference.auxiliary import (
    ATTENTION,
    OnnxImageModel,
    OnnxVQAModel,
    encode_question,
    read_auxiliary_record,
    resize_square,
    tokenise_question,
)
from overflight.models.image_encoder import ImageEncoder, export_auxiliary_model
from overflight.models.network import select_device
from overflight.models.settings import EncoderSettings, VQASettings
from overflight.models.vqa import VQANetwork
from overflight.ops.draw import draw_attention

_ATTENTION_MAP_COUNT = 6


def write_features(
    full_splits: dict[str, FullSplit], settings: EncoderSettings, seed: int, output_directory: Path
) -> None:
    """Export the image encoder into `output_directory`, with the features of each photo that has questions."""
    if not all(full_split.questions for full_split in full_splits.values()):
        raise InputError(
            "the training and validation sets both need answered questions. Import some, or set 'answerers: {}'."
        )
    torch.manual_seed(seed)
    first_split = next(iter(full_splits.values()))
    provenance = {
        "settings": settings.model_dump(),
        "data": hash_values([full_split.hash for full_split in full_splits.values()]),
    }
    encoder = ImageEncoder(settings, first_split.labelled.bands.count)
    example = resize_square(first_split.read_pixels(0), settings.side)
    export_auxiliary_model(
        output_directory,
        encoder,
        {"photos": example[None]},
        ["regions"],
        **provenance,
        key=hash_values(provenance, seed),
    )
    model = OnnxImageModel(output_directory, threads=1)
    for split_name, full_split in full_splits.items():
        shape = (len(full_split.indices_with_questions), *model(example).shape)
        _encode_photos(
            model,
            full_split,
            np.lib.format.open_memmap(output_directory / f"{split_name}.npy", "w+", np.float16, shape),
        )


def _encode_photos(model: OnnxImageModel, full_split: FullSplit, output_array: Array) -> None:
    def encode_photo(row: int) -> None:
        output_array[row] = model(full_split.read_pixels(full_split.indices_with_questions[row])).clip(-6e4, 6e4)

    map_with_progress(encode_photo, range(len(output_array)), "Encoding")


class _EncodedQuestions:
    """The questions of a split as index arrays. An answer that is not in `answers` has the index -1."""

    def __init__(self, full_split: FullSplit, features_path: Path, vocabulary: list[str], answers: list[str]) -> None:
        row_by_photo = {photo_index: row for row, photo_index in enumerate(full_split.indices_with_questions)}
        self.regions = np.load(features_path, mmap_mode="r")
        self.feature_rows = np.array(
            [row_by_photo[full_split.index_by_id[question.sample]] for question in full_split.questions]
        )
        self.words = np.array([encode_question(question.text, vocabulary) for question in full_split.questions])
        self.answers = np.array(
            [answers.index(question.answer) if question.answer in answers else -1 for question in full_split.questions]
        )

    def load_batch(self, indices: Array, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
        regions, words, answers = (
            torch.tensor(array, device=device)
            for array in (self.regions[self.feature_rows[indices]], self.words[indices], self.answers[indices])
        )
        return regions.float(), words, answers


def train_vqa(
    train: FullSplit,
    val: FullSplit,
    features_directory: Path,
    settings: VQASettings,
    seed: int,
    code_version: str,
    output_directory: Path,
) -> None:
    """Train on `train`, and export the most accurate epoch on `val`, with attention maps, to `output_directory`."""
    torch.manual_seed(seed)
    vocabulary = sorted({word for question in train.questions for word in tokenise_question(question.text)})
    answers = sorted({str(question.answer) for question in train.questions})
    train_examples, val_examples = (
        _EncodedQuestions(full_split, features_directory / f"{name}.npy", vocabulary, answers)
        for name, full_split in (("train", train), ("val", val))
    )
    device = select_device()
    rng = np.random.default_rng(seed)
    network = VQANetwork(settings, len(vocabulary), train_examples.regions.shape[-1], len(answers)).to(device)
    batch_count = -(-len(train_examples.feature_rows) // settings.batch)
    optimiser = torch.optim.AdamW(network.parameters(), settings.learning_rate, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, settings.epochs * batch_count)
    history: list[dict[str, float]] = []
    with create_progress_bar("Training", settings.epochs, unit="epoch") as progress:
        for epoch in range(1, settings.epochs + 1):
            mean_loss = 0.0
            for indices in np.array_split(rng.permutation(len(train_examples.feature_rows)), batch_count):
                regions, word_indices, targets = train_examples.load_batch(indices, device)
                loss = functional.cross_entropy(network.train()(regions, word_indices)[0], targets)
                optimiser.zero_grad()
                loss.backward()
                optimiser.step()
                schedule.step()
                mean_loss += loss.item() / batch_count
            accuracy = _compute_accuracy(network.eval(), val_examples, settings.batch, device)
            if all(accuracy >= entry["val_accuracy"] for entry in history):
                best_weights = copy.deepcopy(network.state_dict())
            history.append({"step": epoch * batch_count, "train_loss": mean_loss, "val_accuracy": accuracy})
            progress.update()
    network.load_state_dict(best_weights)
    encoder_record = read_auxiliary_record(features_directory)
    provenance = {
        "settings": settings.model_dump() | {"features": encoder_record.settings},
        "data": encoder_record.data,
    }
    example = {"regions": val_examples.regions[:1].astype(np.float32), "words": val_examples.words[:1]}
    record_fields = {
        "key": hash_values(provenance, seed, code_version),
        "history": history,
        "words": vocabulary,
        "answers": answers,
    }
    export_auxiliary_model(output_directory, network, example, ["logits", "attention"], **provenance, **record_fields)
    if settings.family in ("san", "mfb"):
        _write_attention_maps(OnnxVQAModel(output_directory), val, val_examples, output_directory / ATTENTION)


@torch.no_grad()
def _compute_accuracy(network: VQANetwork, examples: _EncodedQuestions, batch_size: int, device: torch.device) -> float:
    correct_count = 0
    question_count = len(examples.feature_rows)
    for start in range(0, question_count, batch_size):
        regions, word_indices, targets = examples.load_batch(
            np.arange(start, min(start + batch_size, question_count)), device
        )
        correct_count += int((network(regions, word_indices)[0].argmax(dim=1) == targets).sum())
    return correct_count / question_count


def _write_attention_maps(
    vqa_model: OnnxVQAModel, val: FullSplit, examples: _EncodedQuestions, output_directory: Path
) -> None:
    output_directory.mkdir()
    for index in range(0, len(val.questions), -(-len(val.questions) // _ATTENTION_MAP_COUNT)):
        question = val.questions[index]
        attention = vqa_model(examples.regions[examples.feature_rows[index]], question.text)[1]
        name = "-".join(word for word in tokenise_question(question.text) if word.isascii())[:100]
        write_image(
            output_directory / f"val-{index}-{name}.jpg",
            draw_attention(val.read_pixels(val.index_by_id[question.sample]), attention),
        )

"""Inference with the auxiliary models, without PyTorch: flood classifiers, and VQA models with their image encoder."""

import re
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import BaseModel
from scipy.special import expit

from overflight.core.arrays import Array, ImageArray
from overflight.inference.member import ONNX_FILENAME
from overflight.inference.onnx_model import open_session
from overflight.ops.resize import resize_image

AUXILIARY_RECORD_FILENAME = "helper.json"
CLASSIFIERS, ANSWERERS, ENCODER = "classifiers", "answerers", "features"
ATTENTION = "attention"
MAX_WORDS = 14


class AuxiliaryRecord(BaseModel):
    """The training metadata and inference cost of an auxiliary model."""

    settings: dict[str, Any]
    data: str
    key: str
    """A hash of all inputs that determine the weights."""
    megabytes: float
    gflops: float
    """Per image or question."""
    history: list[dict[str, float]] = []
    words: list[str] = []
    """A VQA model's vocabulary."""
    answers: list[str] = []


def read_auxiliary_record(directory: Path) -> AuxiliaryRecord:
    """Read the record of the auxiliary model in `directory`."""
    return AuxiliaryRecord.model_validate_json((directory / AUXILIARY_RECORD_FILENAME).read_bytes())


def resize_square(image: ImageArray, size_px: int) -> ImageArray:
    """Resize `image` to `size_px` × `size_px`. This also hides the aspect ratio, which can identify the camera."""
    return np.array(resize_image(image, (size_px, size_px)))


class OnnxImageModel:
    """An exported flood classifier or image encoder."""

    def __init__(self, directory: Path, threads: int = 0) -> None:
        self._session = open_session(directory / ONNX_FILENAME, threads)

    def __call__(self, image: ImageArray) -> Array:
        size_px = self._session.get_inputs()[0].shape[1]
        return self._session.run(None, {"photos": resize_square(image, size_px)[None]})[0][0]  # type: ignore[no-any-return]

    def predict_flood_score(self, image: ImageArray) -> float:
        """Return a classifier's probability that `image` is flooded."""
        return float(expit(float(self(image)[0])))


def tokenise_question(question: str) -> list[str]:
    """Return the last `MAX_WORDS` case-folded words of `question`."""
    return re.findall(r"\w+", question.casefold())[-MAX_WORDS:]


def encode_question(question: str, vocabulary: list[str]) -> Array:
    """Return the 1-based `vocabulary` indices of `question`, (`MAX_WORDS`,) int64. 0 is left padding or unknown."""
    token_ids = [vocabulary.index(word) + 1 if word in vocabulary else 0 for word in tokenise_question(question)]
    return np.array([0] * (MAX_WORDS - len(token_ids)) + token_ids, np.int64)


class OnnxVQAModel:
    """An exported visual question answering model."""

    def __init__(self, directory: Path) -> None:
        self.record = read_auxiliary_record(directory)
        self._session = open_session(directory / ONNX_FILENAME)

    def __call__(self, regions: Array, question: str) -> tuple[str, Array]:
        """Return the answer to `question`, and the attention over the encoder's `regions`, (rows, columns)."""
        inputs = {
            "regions": regions[None].astype(np.float32),
            "words": encode_question(question, self.record.words)[None],
        }
        logits, attention = self._session.run(None, inputs)
        return self.record.answers[logits.argmax()], attention.reshape(regions.shape[:2])

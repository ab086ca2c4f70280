"""Embeddings of class names: the input of GINet's semantic graph."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from overflight.core.arrays import Array
from overflight.core.errors import InputError
from overflight.inference.onnx_model import open_session
from overflight.models.settings import GraphSettings

TEXT_ENCODER = "Xenova/all-MiniLM-L6-v2"
_RANDOM_DIMENSION = 300


def compute_class_embeddings(class_names: Sequence[str], settings: GraphSettings, seed: int) -> Array:
    """Return a unit vector for each of `class_names`, (classes, dimension) float32, from `settings.vectors`.

    `seed` applies only to random vectors.
    """
    texts = [name.replace("_", " ").lower() for name in class_names]
    if settings.glove_file:
        vectors = _embed_with_glove(texts, settings.glove_file)
    elif settings.vectors == "random":
        vectors = np.random.default_rng(seed).standard_normal((len(class_names), _RANDOM_DIMENSION))
    else:
        vectors = _embed_with_text_encoder(texts)
    return (vectors / np.linalg.norm(vectors, axis=1, keepdims=True)).astype(np.float32)  # type: ignore[no-any-return]


def _embed_with_glove(texts: list[str], path: Path) -> Array:
    """Average the GloVe vectors in `path` over the words of each of `texts`, splitting unknown hyphenated words."""
    tokens = [re.findall(r"[\w-]*\w", text) for text in texts]
    required_words = {word for text in tokens for token in text for word in (token, *token.split("-"))}
    word_vectors = _read_glove(path, required_words)
    vectors = []
    for text, text_tokens in zip(texts, tokens, strict=True):
        words = [word for token in text_tokens for word in ([token] if token in word_vectors else token.split("-"))]
        if missing_words := [word for word in words or [text] if word not in word_vectors]:
            raise InputError(
                f"{path} has no vector for '{missing_words[0]}', of the class '{text}'. "
                "Add one, rename the class, or set 'vectors: text-encoder'."
            )
        vectors.append(np.mean([word_vectors[word] for word in words], axis=0))
    return np.array(vectors)


def _read_glove(path: Path, required_words: set[str]) -> dict[str, Array]:
    """Read only the vectors of `required_words` from `path`, since the published files take gigabytes."""
    word_vectors: dict[str, Array] = {}
    remedy = "Use an uncompressed GloVe text file in UTF-8, with a word and its vector on each line."
    try:
        with path.open(encoding="utf-8-sig") as lines:
            for line in lines:
                word, *rest = line.split(maxsplit=1) or [""]
                if word in required_words and word not in word_vectors:
                    word_vectors[word] = np.array("".join(rest).split(), float)
    except (OSError, ValueError) as error:
        raise InputError(f"{path} is unreadable ({error}). {remedy}") from error
    dimensions = {len(vector) for vector in word_vectors.values()}
    if len(dimensions) > 1 or not all(np.isfinite(vector).all() and vector.any() for vector in word_vectors.values()):
        raise InputError(f"{path} has vectors that are zero, non-finite or of unequal dimensions. {remedy}")
    return word_vectors


def _embed_with_text_encoder(texts: list[str]) -> Array:
    try:
        tokenizer_path, model_path = (
            hf_hub_download(TEXT_ENCODER, name) for name in ("tokenizer.json", "onnx/model.onnx")
        )
    except Exception as error:  # The errors of huggingface_hub and its HTTP client share no base class.
        raise InputError(
            f"could not download the text encoder {TEXT_ENCODER} ({type(error).__name__}). "
            "Check the connection, or set graph.vectors to a GloVe text file."
        ) from error
    tokenizer_config = Tokenizer.from_file(tokenizer_path)
    tokenizer_config.padding = None
    tokenizer = tokenizer_config.compile()
    session = open_session(Path(model_path))
    vectors = []
    for text in texts:
        token_ids = np.array([tokenizer.encode(text).ids], np.int64)
        inputs = {
            "input_ids": token_ids,
            "attention_mask": np.ones_like(token_ids),
            "token_type_ids": np.zeros_like(token_ids),
        }
        vectors.append(session.run(None, inputs)[0][0].mean(axis=0))
    return np.array(vectors)

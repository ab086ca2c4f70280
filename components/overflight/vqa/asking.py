"""The entry point for questions. It imports only the code that the kind of input needs."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

from overflight.bundle.layout import DEFAULT_MODEL
from overflight.core.errors import InputError
from overflight.data.read_options import DEFAULT_READ_OPTIONS, ReadOptions
from overflight.vqa.query import Answer


def ask(
    image: str | Path,
    question: str,
    model: str | Path = DEFAULT_MODEL,
    *,
    ensemble: bool = False,
    evidence: str | Path | bool = False,
    bands: Sequence[int] | None = None,
    scale: tuple[float, float] | Literal["auto"] | None = None,
    resolution: float | Literal["native"] | None = None,
) -> Answer:
    """Answer one question about a photo or a surveyed area, or raise `InputError` with example questions.

    Args:
        image: A photo, a small mosaic, or an output directory of `map`. A directory takes none of the options.
        question: The question, in English.
        model: A bundle directory. By default the flood model in the package.
        ensemble: Use the full ensemble, and not the student.
        evidence: A PNG or JPEG file to draw the evidence into, or True for a new temporary one.
        bands: As for `map`.
        scale: As for `map`.
        resolution: As for `map`.
    """
    image = Path(image)
    options = ReadOptions(tuple(bands) if bands else None, scale, resolution)
    if image.is_dir():
        if model != DEFAULT_MODEL or ensemble or options != DEFAULT_READ_OPTIONS or not isinstance(evidence, bool):
            raise InputError(f"{image} is a result directory, for which --json is the only option. Omit the others.")
        from overflight.vqa.situation_answers import ask_situation

        return ask_situation(image, question)
    from overflight.vqa.image_answers import ask_image

    return ask_image(image, question, model, options, ensemble=ensemble, evidence=evidence)


def answer_question_file(
    questions_path: Path,
    image_directory: Path,
    model: str | Path = DEFAULT_MODEL,
    *,
    ensemble: bool = False,
    options: ReadOptions = DEFAULT_READ_OPTIONS,
) -> tuple[dict[str, Any], list[str]]:
    """Answer the FloodNet question file `questions_path` about the images in `image_directory`.

    The format cannot express uncertainty, so every answer is the best guess.

    Returns:
        The answers by record key, with None for each failure, and the error messages of the failures.
    """
    from overflight.vqa.image_answers import answer_question_records

    return answer_question_records(questions_path, image_directory, model, options, ensemble=ensemble)

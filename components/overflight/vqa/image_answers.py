"""Question answering on images with a bundle: one question, or a whole FloodNet question file."""

import tempfile
from collections import defaultdict
from functools import cached_property
from pathlib import Path
from typing import Any

from overflight.bundle.bundle import Bundle, ImagePrediction
from overflight.core.arrays import Array
from overflight.core.errors import InputError, prefix_input_errors
from overflight.core.output_manifest import write_with_checksum
from overflight.core.progress import map_with_progress
from overflight.data.image_decoding import encode_image
from overflight.data.images import LoadedImage, load_full_image
from overflight.data.paths import FilenameIndex, find_files
from overflight.data.read_options import ReadOptions
from overflight.datasets.question_files import read_question_file
from overflight.inference.auxiliary import ANSWERERS, ENCODER, OnnxImageModel, OnnxVQAModel
from overflight.inference.member import ONNX_FILENAME
from overflight.ops.draw import draw_attention, draw_instances
from overflight.vqa.grounded import GROUNDED, compute_checked_answer
from overflight.vqa.parsing import parse_question
from overflight.vqa.query import Answer, Query


class QuestionAnswerer:
    """A bundle with its learned VQA models."""

    def __init__(self, bundle: Bundle) -> None:
        self.bundle = bundle
        self.method_by_type = bundle.manifest.calibration.answerers
        model_directories = {
            name: bundle.get_listed_path(f"{ANSWERERS}/{name}/{ONNX_FILENAME}").parent
            for name in self.method_by_type.values()
        }
        self.vqa_models = {name: OnnxVQAModel(directory) for name, directory in model_directories.items()}
        self.encoder = (
            OnnxImageModel(bundle.get_listed_path(f"{ENCODER}/{ONNX_FILENAME}").parent) if model_directories else None
        )


class AnalysedImage:
    """One image, whose prediction is computed once and reused for every query."""

    def __init__(self, answerer: QuestionAnswerer, loaded_image: LoadedImage) -> None:
        self.answerer = answerer
        self.loaded_image = loaded_image
        self.result: ImagePrediction = answerer.bundle.analyse_image(loaded_image)

    @cached_property
    def _region_features(self) -> Array:
        assert self.answerer.encoder
        return self.answerer.encoder(self.loaded_image.pixels)

    def answer_query(self, query: Query, evidence_path: Path | None = None) -> Answer:
        """Answer `query` by the method that scored best on the validation set. Draw the evidence to `evidence_path`."""
        method = self.answerer.method_by_type.get(query.type or "", GROUNDED)
        image = self.loaded_image.pixels
        if query.type in self.answerer.method_by_type:
            guess, highlight = self.answerer.vqa_models[method](self._region_features, query.canonical_text)
            checked = compute_checked_answer(self.result.analysis, query, guess)
            draw_evidence = draw_attention
        else:
            checked = compute_checked_answer(self.result.analysis, query)
            highlight = checked.evidence_mask
            draw_evidence = draw_instances
        evidence = checked.evidence
        if evidence_path:
            write_with_checksum(evidence_path, encode_image(draw_evidence(image, highlight), evidence_path.suffix))
            evidence = evidence | {"picture": str(evidence_path)}
        return Answer(checked.answer, method, "unsure_reason" in evidence, evidence)


def ask_image(
    image: Path, question: str, model: str | Path, options: ReadOptions, *, ensemble: bool, evidence: str | Path | bool
) -> Answer:
    """Answer `question` about the file `image`, which is read with `options`. The rest is as for `ask`."""
    bundle = Bundle(model, ensemble=ensemble)
    options.check_compatibility(bundle.manifest.bands, bundle.manifest.ground_resolution)
    evidence_path = None if isinstance(evidence, bool) else Path(evidence)
    query = parse_question(question, bundle.scheme)
    if evidence_path and evidence_path.suffix.lower() not in (".png", ".jpg", ".jpeg"):
        raise InputError(f"--evidence {evidence_path}: give a name that ends in .png or .jpg.")
    if evidence_path and evidence_path.exists() and image.exists() and evidence_path.samefile(image):
        raise InputError(f"--evidence {evidence_path} would overwrite the photo. Give another name.")
    with prefix_input_errors(image):
        loaded_image = load_full_image(image, bundle.manifest.input_spec, options)
    if evidence is True:
        evidence_path = Path(tempfile.mkdtemp(prefix="overflight-"), "evidence.jpg")
    return AnalysedImage(QuestionAnswerer(bundle), loaded_image).answer_query(query, evidence_path)


def answer_question_records(
    questions_path: Path, image_directory: Path, model: str | Path, options: ReadOptions, *, ensemble: bool
) -> tuple[dict[str, Any], list[str]]:
    """Return the answers to the records in `questions_path`, and the errors, as `answer_question_file` describes."""
    with prefix_input_errors(questions_path):
        records = read_question_file(questions_path)
    if not image_directory.is_dir():
        raise InputError(f"--images {image_directory} is not a directory. Check the path.")
    answerer = QuestionAnswerer(Bundle(model, ensemble=ensemble, threads=1))
    options.check_compatibility(answerer.bundle.manifest.bands, answerer.bundle.manifest.ground_resolution)
    records_by_image = defaultdict(list)
    for record in records:
        records_by_image[record.image.casefold()].append(record)
    index = FilenameIndex(find_files(image_directory))
    answers: dict[str, Any] = dict.fromkeys(record.key for record in records)

    def answer_image(name: str) -> list[str]:
        errors = []
        try:
            with prefix_input_errors(
                records_by_image[name][0].image or f"record {records_by_image[name][0].key}, which has no Image_ID"
            ):
                path = _find_image(name, index, image_directory)
                analysed_image = AnalysedImage(
                    answerer, load_full_image(path, answerer.bundle.manifest.input_spec, options)
                )
        except InputError as error:
            return [str(error)]
        for record in records_by_image[name]:
            try:
                answer = analysed_image.answer_query(parse_question(record.text, answerer.bundle.scheme))
                answers[record.key] = answer.evidence.get("guess", answer.answer)
            except InputError as error:
                errors.append(f"record {record.key}: {str(error).partition(' Ask, for example')[0]}")
        return errors

    return answers, [
        message for errors in map_with_progress(answer_image, list(records_by_image), "Answering") for message in errors
    ]


def _find_image(name: str, index: FilenameIndex, image_directory: Path) -> Path:
    matches = index.resolve_name(name)
    if len(matches) > 1:
        raise InputError(f"the name matches both {min(matches)} and {max(matches)}. Give a directory with only one.")
    if not matches:
        raise InputError(f"there is no such image in {image_directory}. Add it.")
    return image_directory / matches[0]

"""The predictions of the student and the auxiliary models on the images of a split."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from overflight.analysis.flood import compute_class_fractions
from overflight.analysis.image_analysis import ImageAnalysis
from overflight.analysis.thresholds import Calibration
from overflight.core.arrays import Array, Mask
from overflight.core.progress import map_with_progress
from overflight.core.scheme import Scheme
from overflight.data.images import LoadedImage
from overflight.datasets.auxiliary import AuxiliaryDataset
from overflight.datasets.dataset import Question
from overflight.datasets.full_split import FullSplit
from overflight.inference.auxiliary import AuxiliaryRecord, OnnxImageModel, OnnxVQAModel, read_auxiliary_record
from overflight.inference.bands import DEFAULT_PIXEL_M, FLOOD_WATER, UNCERTAINTY, InMemoryPrediction, PredictionBands
from overflight.inference.segmenter import Segmentation, Segmenter
from overflight.metrics.confusion import compute_confusion, compute_error_rate, compute_partial_confusion
from overflight.vqa.query import Query
from overflight.vqa.scoring import try_parse_question

_MAX_PIXELS = 300_000_000
_MAX_PIXELS_WITHOUT_LABELS = 25_000_000
_MAX_IMAGES_WITHOUT_LABELS = 2000
_MIN_FLOODED_FRACTION = 0.01
"""An image of an auxiliary flood dataset is flooded if the wet fraction of its true mask exceeds this."""
_SCALE_FACTORS = 0.5, 2
_MAX_RESCALED_IMAGES = 6
"""For each flood label of a validation set, this many images are also predicted at each of `_SCALE_FACTORS`."""


@dataclass(frozen=True)
class QuestionPrediction:
    """A question of the dataset, with each VQA model's answer."""

    question: Question
    query: Query | None
    vqa_answers: dict[str, str]
    """The answer of each VQA model, by name."""


@dataclass(frozen=True)
class SamplePrediction:
    """The predictions for one image, with its ground truth."""

    mask: Mask
    embeddings: Array
    """The student's embeddings, (tiles, features)."""
    true_mask: Mask | None
    flooded: bool | None
    classifier_scores: dict[str, float]
    """The flood score of each classifier, by name."""
    questions: list[QuestionPrediction]
    confidence: float = 100
    """The mean confidence over the image, in percent."""
    error: float | None = None
    """The fraction of labelled pixels whose predicted class is incompatible with the label."""
    weight: float = 1
    """The sample's weight in validation scores. A dataset's weights sum to its `share` setting."""
    scores: dict[str, Array] = field(default_factory=dict)
    """The predicted score bands by name. If empty, they are derived from `mask`."""
    pixel_m: float = DEFAULT_PIXEL_M
    rescaled: tuple["SamplePrediction", ...] = ()
    """The predictions for the same image at `_SCALE_FACTORS`, for some validation images."""

    def get_bands(self, scheme: Scheme) -> PredictionBands:
        """Return the bands of the prediction, whose classes are those of `scheme`."""
        bands = PredictionBands.from_mask(self.mask, scheme)
        if self.scores:
            bands = PredictionBands.from_scores(self.mask, bands.confidence, bands.added_by_repair, self.scores)
        return bands._replace(confidence=np.broadcast_to(self.confidence, self.mask.shape))

    def create_analysis(self, scheme: Scheme, calibration: Calibration) -> ImageAnalysis:
        """Return the analysis that `map` would make of this photo with `calibration`."""
        return ImageAnalysis(
            InMemoryPrediction(self.get_bands(scheme), self.pixel_m),
            scheme,
            calibration,
            embeddings=self.embeddings,
            classifier_scores=self.classifier_scores,
        )


class AuxiliaryModels:
    """A dataset's trained flood classifiers and VQA models."""

    def __init__(
        self, classifier_directories: dict[str, Path], vqa_directories: dict[str, Path], encoder_directory: Path
    ) -> None:
        self.classifiers = {
            name: OnnxImageModel(directory, threads=1) for name, directory in classifier_directories.items()
        }
        self.vqa_models = {name: OnnxVQAModel(directory) for name, directory in vqa_directories.items()}
        self.encoder = OnnxImageModel(encoder_directory, threads=1) if vqa_directories else None
        self.classifier_costs = {
            name: _sum_costs(read_auxiliary_record(directory)) for name, directory in classifier_directories.items()
        }
        self.vqa_costs = {
            name: _sum_costs(model.record, read_auxiliary_record(encoder_directory))
            for name, model in self.vqa_models.items()
        }


def _sum_costs(*records: AuxiliaryRecord) -> dict[str, float]:
    return {unit: round(sum(getattr(record, unit) for record in records), 2) for unit in ("megabytes", "gflops")}


def _create_sample(segmentation: Segmentation, flooded: bool | None, pixel_m: float) -> SamplePrediction:
    """Return the sample of `segmentation`, with the true label `flooded` and no other ground truth."""
    scores = {name: band for name, band in segmentation.prediction.scores.items() if name != UNCERTAINTY}
    return SamplePrediction(
        segmentation.mask,
        segmentation.embeddings,
        None,
        flooded,
        {},
        [],
        segmentation.confidence,
        scores=scores,
        pixel_m=pixel_m,
    )


def _add_rescaled_predictions(
    samples: list[SamplePrediction], read_image: Callable[[int], LoadedImage], student: Segmenter
) -> list[SamplePrediction]:
    """Fill `rescaled` for evenly spaced `samples` of each label. `read_image` takes an index into `samples`."""
    if FLOOD_WATER not in student.student_network.binary_outputs:
        return samples
    indices = []
    for label in (True, False):
        labelled = [index for index, sample in enumerate(samples) if sample.flooded == label]
        indices += labelled[:: len(labelled) // (_MAX_RESCALED_IMAGES + 1) + 1]

    def predict_rescaled(index: int) -> SamplePrediction:
        sample, image = samples[index], read_image(index)
        height, width = sample.mask.shape
        segmentations = (
            student.segment_image(image.resize_pixels((round(factor * height), round(factor * width))))
            for factor in _SCALE_FACTORS
        )
        rescaled = (_create_sample(segmentation, sample.flooded, sample.pixel_m) for segmentation in segmentations)
        return replace(sample, rescaled=tuple(rescaled))

    updates = dict(zip(indices, map_with_progress(predict_rescaled, indices, "Predicting other scales"), strict=True))
    return [updates.get(index, sample) for index, sample in enumerate(samples)]


def predict_split(
    full_split: FullSplit,
    student: Segmenter,
    pixel_m: float,
    auxiliary_models: AuxiliaryModels | None = None,
    *,
    rescales: bool = False,
) -> list[SamplePrediction]:
    """Predict the images of `full_split` that have a flood label or a question, and a subset of the others.

    With `auxiliary_models` the result is used for scoring, so it includes every annotated image. Otherwise a large
    split is subsampled. `pixel_m` is the working resolution, and `rescales` fills `SamplePrediction.rescaled`.
    """
    split = full_split.labelled
    scheme = full_split.labelled.scheme
    annotated = sorted({*full_split.flooded, *full_split.indices_with_questions})
    if not auxiliary_models:
        annotated = annotated[:: int(len(annotated) * split.mean_pixel_count // _MAX_PIXELS) + 1]
    sampled_indices = split.select_by_pixel_budget(
        min(_MAX_PIXELS_WITHOUT_LABELS, _MAX_IMAGES_WITHOUT_LABELS * split.mean_pixel_count), min_count=2
    )
    questions = defaultdict(list)
    for question in full_split.questions:
        questions[full_split.index_by_id[question.sample]].append(question)

    def predict_sample(index: int) -> SamplePrediction:
        image = full_split.read_image(index)
        pixels = image.pixels
        flooded = full_split.flooded.get(index)
        segmentation = student.segment_image(image)
        classifiers = auxiliary_models.classifiers if auxiliary_models else {}
        vqa_models = auxiliary_models.vqa_models if auxiliary_models else {}
        regions = (
            auxiliary_models.encoder(pixels)
            if auxiliary_models and auxiliary_models.encoder and index in questions
            else np.zeros(0)
        )
        question_predictions = []
        for question in questions.get(index, ()):
            query = try_parse_question(question, scheme)
            text = query.canonical_text if query and query.type and query.intent != "count" else question.text
            question_predictions.append(
                QuestionPrediction(
                    question, query, {name: model(regions, text)[0] for name, model in vqa_models.items()}
                )
            )
        true_mask = np.array(split.read_mask(index)) if index < len(split) else None
        classifier_scores = {name: model.predict_flood_score(pixels) for name, model in classifiers.items()}
        error = (
            None
            if true_mask is None
            else compute_error_rate(compute_confusion(segmentation.bands.mask, true_mask, len(scheme.classes)))
        )
        return replace(
            _create_sample(segmentation, flooded, pixel_m),
            true_mask=true_mask,
            classifier_scores=classifier_scores,
            questions=question_predictions,
            error=error,
        )

    indices = sorted({*annotated, *sampled_indices})
    samples = map_with_progress(predict_sample, indices, f"Predicting {split.directory.name}")
    return (
        _add_rescaled_predictions(samples, lambda n: full_split.read_image(indices[n]), student)
        if rescales
        else samples
    )


def predict_auxiliary_split(
    dataset: AuxiliaryDataset,
    name: str,
    student: Segmenter,
    pixel_m: float,
    auxiliary_models: AuxiliaryModels | None = None,
    *,
    rescales: bool = False,
) -> list[SamplePrediction]:
    """Predict a subset of the split `name` of an auxiliary `dataset`.

    Flood labels are derived from the true masks and the dataset's `water` setting. The other arguments are as for
    `predict_split`.
    """
    split = dataset.load_split(name)
    indices = split.select_by_pixel_budget(_MAX_PIXELS_WITHOUT_LABELS, min_count=2)
    wet_classes = [*{*split.scheme.get_kind_indices("water"), *split.scheme.flooded_indices}]

    def predict_sample(index: int) -> SamplePrediction:
        image = split.read_image(index)
        true_mask = split.read_mask(index)
        segmentation = student.segment_image(image)
        is_wet = compute_class_fractions(true_mask, split.scheme)[wet_classes].sum() > _MIN_FLOODED_FRACTION
        classifiers = auxiliary_models.classifiers if auxiliary_models else {}
        flooded = (True if is_wet else None) if dataset.settings.water == "flood" else False
        return replace(
            _create_sample(segmentation, flooded, pixel_m),
            classifier_scores={name: model.predict_flood_score(image.pixels) for name, model in classifiers.items()},
            error=compute_error_rate(compute_partial_confusion(segmentation.mask, true_mask, dataset.class_map)),
            weight=dataset.settings.share / len(indices),
        )

    samples = map_with_progress(predict_sample, indices, f"Predicting {name} of {dataset.name}")
    return _add_rescaled_predictions(samples, lambda n: split.read_image(indices[n]), student) if rescales else samples

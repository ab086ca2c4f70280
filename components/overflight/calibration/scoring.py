"""Scoring every method of flood labelling and of question answering on one split."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from overflight.analysis.flood import FLOOD_SCORE_THRESHOLD, FloodRules
from overflight.analysis.image_analysis import ImageAnalysis
from overflight.analysis.thresholds import Calibration
from overflight.calibration.flood import compute_flood_scores, filter_flood_labelled
from overflight.calibration.samples import QuestionPrediction, SamplePrediction
from overflight.core.scheme import Scheme
from overflight.datasets.dataset import Question
from overflight.metrics.classification import score_labels
from overflight.vqa.grounded import GROUNDED, compute_grounded_answer
from overflight.vqa.scoring import fit_majority_baseline, score_answers

# These names contain a space, so they cannot collide with the name of a classifier or VQA model.
ALWAYS_DRY, MAJORITY_BASELINE, GROUNDED_ORACLE, ASK_COMMAND = (
    "always dry",
    "commonest answer",
    "grounded, on true masks",
    "overflight ask",
)

ScoreTable = dict[str, dict[str, Any]]


def score_flood_methods(
    predictions: Sequence[SamplePrediction], calibration: Calibration, scheme: Scheme
) -> ScoreTable:
    """Score each flood method on `predictions`. The table is empty if they have no flood labels."""
    rules = calibration.flood
    samples = filter_flood_labelled(predictions)
    if not rules or not samples:
        return {}
    scores = compute_flood_scores([*rules.builtin_methods, *samples[0].classifier_scores], samples, calibration, scheme)
    predicted_labels = {ALWAYS_DRY: [False] * len(samples)} | {
        key: (row >= FLOOD_SCORE_THRESHOLD).tolist() for key, row in scores.items()
    }
    return {
        method: score_labels([bool(sample.flooded) for sample in samples], labels)
        for method, labels in predicted_labels.items()
    }


def count_verdicts(predictions: Sequence[SamplePrediction], calibration: Calibration, scheme: Scheme) -> ScoreTable:
    """Count the sure and unsure verdicts on `predictions`, for the truly `flooded` and the truly `dry` images."""
    table: ScoreTable = {}
    for sample in filter_flood_labelled(predictions) if calibration.flood else ():
        verdict = sample.create_analysis(scheme, calibration).verdict
        row = table.setdefault("flooded" if sample.flooded else "dry", {"flooded": 0, "dry": 0, "unsure": 0})
        row["unsure" if verdict.uncertainty_reasons else "flooded" if verdict.flooded else "dry"] += 1
    return table


def score_answer_methods(
    predictions: Sequence[SamplePrediction],
    train_questions: Sequence[Question],
    calibration: Calibration,
    scheme: Scheme,
) -> ScoreTable:
    """Score each question answering method on `predictions`. `train_questions` give the majority baseline.

    The oracle covers only images with a true mask, and uses the mask threshold for flood labels.
    """
    true_calibration = calibration.model_copy(
        update={
            "flood": calibration.flood and FloodRules(mask=calibration.flood.mask),
            "states": calibration.states.model_copy(update={"flood_area": None}),
        }
    )
    get_majority_answer = fit_majority_baseline(train_questions)
    rows: dict[str, list[tuple[Question, object]]] = {}

    def answer_from_mask(analysis: ImageAnalysis, question_prediction: QuestionPrediction) -> object:
        return question_prediction.query and compute_grounded_answer(analysis, question_prediction.query).answer

    for sample in (sample for sample in predictions if sample.questions):
        predicted_analysis = sample.create_analysis(scheme, calibration)
        true_analysis = None
        if sample.true_mask is not None:
            true_analysis = replace(sample, mask=sample.true_mask, scores={}).create_analysis(scheme, true_calibration)
        for question_prediction in sample.questions:
            answers = {
                MAJORITY_BASELINE: get_majority_answer(question_prediction.question),
                **question_prediction.vqa_answers,
                GROUNDED: answer_from_mask(predicted_analysis, question_prediction),
            }
            answers |= {GROUNDED_ORACLE: answer_from_mask(true_analysis, question_prediction)} if true_analysis else {}
            answers[ASK_COMMAND] = answers[
                calibration.answerers.get(
                    (question_prediction.query and question_prediction.query.type) or "", GROUNDED
                )
            ]
            for method, answer in answers.items():
                rows.setdefault(method, []).append((question_prediction.question, answer))
    return {method: score_answers(pairs, scheme) for method, pairs in rows.items()}

"""The accuracy of answers, by type of question."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence

import numpy as np

from overflight.core.scheme import Scheme
from overflight.datasets.dataset import Question
from overflight.inference.auxiliary import tokenise_question
from overflight.vqa.parsing import UnsupportedQuestionError, parse_question
from overflight.vqa.query import COMPLEX_COUNTING, QUESTION_TYPES, SIMPLE_COUNTING, Query

ALL, COUNTING, COUNT_ERROR = "all", "counting", "count error"


def try_parse_question(question: Question, scheme: Scheme) -> Query | None:
    """Parse the dataset `question` for `scheme`, or return None if it is unsupported."""
    try:
        return parse_question(question.text, scheme)
    except UnsupportedQuestionError:
        return None


def normalise_answer(answer: object) -> str:
    """Return `answer` as text with letter case, punctuation and spacing normalised for comparison."""
    return ",".join(" ".join(tokenise_question(part)) for part in str(answer).split(","))


def score_answers(predictions: Sequence[tuple[Question, object]], scheme: Scheme) -> dict[str, float | None]:
    """Return the exact-match accuracy of `predictions`, overall and by type, and the mean absolute error of counts."""
    is_correct = defaultdict(list)
    count_errors = []
    for question, answer in predictions:
        question_type = query.type if (query := try_parse_question(question, scheme)) else None
        is_counting = question_type in (SIMPLE_COUNTING, COMPLEX_COUNTING)
        for column in (ALL, question_type, COUNTING if is_counting else None):
            is_correct[column].append(normalise_answer(answer) == normalise_answer(question.answer))
        if is_counting and str(question.answer).isdecimal():
            count_errors.append(abs(int(str(question.answer)) - (int(str(answer)) if str(answer).isdecimal() else 0)))
    scores = {
        column: float(np.mean(is_correct[column])) if is_correct[column] else None
        for column in (ALL, *QUESTION_TYPES, COUNTING)
    }
    return scores | {COUNT_ERROR: float(np.mean(count_errors)) if count_errors else None}


def fit_majority_baseline(train_questions: Sequence[Question]) -> Callable[[Question], str | None]:
    """Return a question-only baseline, which gives the most frequent answer to the same text in `train_questions`."""
    answer_counts: dict[str, Counter[str | None]] = defaultdict(Counter)
    for question in train_questions:
        answer_counts[normalise_answer(question.text)][question.answer] += 1
    return lambda question: next(
        (answer for answer, _ in answer_counts[normalise_answer(question.text)].most_common(1)), None
    )

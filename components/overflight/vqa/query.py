"""The types of VQA: `Query`, a parsed question, and `Answer`, the result of `ask`."""

from dataclasses import dataclass
from typing import Any, Literal

from overflight.core.categories import BUILDING
from overflight.core.scheme import Scheme
from overflight.vqa.vocabulary import KIND_WORDS

NONE_ANSWER = "None"


@dataclass(frozen=True)
class Answer:
    """An answer to one question."""

    answer: int | float | str
    """In FloodNet's spelling, or `unsure` instead of an uncertain "dry". `evidence` then has the key `guess`."""
    method: str
    """`grounded`, or the name of a learned model."""
    unsure: bool
    """If True, `evidence` has the key `unsure_reason`."""
    evidence: dict[str, Any]


Intent = Literal[
    "count",
    "share",
    "any",
    "all",
    "condition",
    "which",
    "passable",
    "length",
    "area",
    "when",
    "depth",
    "deepest",
    "summary",
]
Status = Literal["cut off", "open", "unsure", "not seen", "newly flooded", "dry again"]
SCENE, ROAD = "the photo", "road"
SIMPLE_COUNTING, COMPLEX_COUNTING, ROAD_CONDITION, IMAGE_CONDITION, YES_NO = QUESTION_TYPES = (
    "simple counting",
    "complex counting",
    "road condition",
    "image condition",
    "yes/no",
)


@dataclass(frozen=True)
class Query:
    """A parsed question, independent of its wording."""

    intent: Intent
    subject: str
    """A class name, a class kind, or `SCENE` for the whole image or surveyed area."""
    flooded: bool | None = None
    relative_to_subject: bool = False
    """For a fraction: the denominator is the subject's pixels, and not the whole image."""
    status: Status | None = None
    """The status that is queried instead of `flooded`. Only a situation has statuses."""
    people: bool = False
    """Whether the residents of the buildings are counted, and not the buildings."""

    @property
    def type(self) -> str | None:
        """The FloodNet question type, or None if FloodNet has no such question."""
        if self.status:
            return None
        if self.intent == "count" and self.subject == BUILDING:
            return SIMPLE_COUNTING if self.flooded is None else COMPLEX_COUNTING
        if self.intent == "condition":
            return ROAD_CONDITION if self.subject == ROAD else IMAGE_CONDITION
        return YES_NO if (self.intent, self.subject) == ("all", ROAD) else None

    @property
    def canonical_text(self) -> str:
        """FloodNet's wording of the question. It is not defined for counting questions."""
        if self.type == YES_NO:
            return f"Is the entire road {'flooded' if self.flooded else 'non flooded'}?"
        subject = "condition of road" if self.subject == ROAD else "overall condition of the given image"
        return f"What is the {subject}?"


def format_yes_no(value: bool) -> str:
    """Return "Yes" or "No" for `value`, in FloodNet's spelling."""
    return "Yes" if value else "No"


def get_subject_classes(subject: str, scheme: Scheme) -> list[int]:
    """Return the class indices of `subject` in `scheme`. A kind takes precedence over a class of the same name."""
    kind_indices = [
        index for index, class_spec in enumerate(scheme.classes) if class_spec.kind == subject and subject in KIND_WORDS
    ]
    return kind_indices or scheme.resolve_class_names(subject)

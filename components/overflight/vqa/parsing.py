"""Parsing of a question into a `Query`. Every word must be recognised, so that no question is partly parsed."""

import re
import unicodedata
from functools import lru_cache

from overflight.core.categories import BUILDING, get_countable_categories, pluralise_noun
from overflight.core.errors import InputError
from overflight.core.scheme import Scheme
from overflight.vqa.grammar import AmbiguousQuestionError, build_query
from overflight.vqa.query import ROAD, SCENE, Query
from overflight.vqa.vocabulary import KIND_WORDS, TOKEN_PATTERNS, VEHICLE_WORDS, Token

MAX_QUESTION_LENGTH = 300
_PHRASE_PATTERN = re.compile(
    "|".join(rf"(?P<_{index}>{pattern})(?:(?<= )|(?= |$))" for index, (_, pattern) in enumerate(TOKEN_PATTERNS))
)
_STATE_WORD_PATTERN = re.compile(r"\b(flooded|submerged|inundated|dry)\b")
_DEFINITE_ARTICLE_PATTERN = re.compile(r"\b(the|this|that|my|our) $")


class UnsupportedQuestionError(InputError):
    """The question cannot be parsed or answered. The message lists example questions."""

    def __init__(self, question: str, scheme: Scheme, reason: str, *, for_situation: bool) -> None:
        examples = [f"How many {pluralise_noun(category)} are there?" for category in get_countable_categories(scheme)][
            :2
        ]
        if not for_situation:
            examples += [f"What share of the image is {scheme.names[-1]}?", f"Is there any {scheme.names[-1]}?"]
        elif scheme.has_flooded_class(BUILDING) and scheme.has_flooded_class(ROAD):
            examples += ["How many homes are cut off?", "Which roads are cut?", "Give me a summary."]
        if scheme.flooded_indices:
            if scheme.has_flooded_class(BUILDING):
                examples += ["How many houses are flooded?"]
            examples += ["Is the area flooded?"]
            if scheme.has_flooded_class(ROAD):
                examples += ["What is the condition of the road?", "Is the road passable?"]
        example_lines = "".join(f"\n  {example}" for example in examples)
        super().__init__(
            f"cannot answer {question[:MAX_QUESTION_LENGTH]!r}: {reason}. Ask, for example:{example_lines}"
        )


def parse_question(question: str, scheme: Scheme, *, for_situation: bool = False, text: str | None = None) -> Query:
    """Parse `question` for a model with `scheme`, or raise `UnsupportedQuestionError` with examples.

    With `for_situation`, the question is about a whole situation, and not about one image. If `text` is given, it is
    parsed in place of `question`, which error messages quote.
    """
    try:
        text = normalise_text(text or question) if len(question) <= MAX_QUESTION_LENGTH else ""
        query = build_query(*_tokenise_question(text, scheme), scheme)
    except _UnknownWordError as error:
        reason = f"Overflight does not know the word '{error}', or cannot tell that from aerial imagery"
        if for_situation:
            reason += ". If it is part of a name or address, no feature of --buildings or --roads has that name"
    except AmbiguousQuestionError:
        reason = "Overflight cannot parse the question"
    else:
        if query.intent == "summary" and not for_situation:
            query = Query("condition", SCENE)
        if not (reason := _get_rejection_reason(query, scheme, for_situation=for_situation) or ""):
            return query
    raise UnsupportedQuestionError(question, scheme, reason, for_situation=for_situation)


def normalise_text(text: str) -> str:
    """Return `text` as lower-case words separated by single spaces, without punctuation and contractions."""
    text = unicodedata.normalize("NFKC", text).casefold().replace("\N{RIGHT SINGLE QUOTATION MARK}", "'")
    for pattern, replacement in (
        (r"\b(can'?t|cannot)\b", "can not"),
        (r"\b(is|are|was|were|do|does|did|has|have|could)n'?t\b", r"\1 not"),
        (r"\b(what|how|where|there)'?s\b", r"\1 is"),
        (r"'d\b", " would"),
        (r"'re\b", " are"),
        ("%", " percent "),
        ("#", " number "),
    ):
        text = re.sub(pattern, replacement, text)
    return " ".join(re.findall(r"[^\W_]+|[^\w\s?!.,:;()/'\"\-\N{EN DASH}\N{EM DASH}\N{HYPHEN}]", text))


def is_in_vocabulary(text: str, scheme: Scheme) -> bool:
    """Return True if every word of the normalised `text` has a meaning in a question on `scheme`."""
    try:
        _tokenise_question(text, scheme)
    except _UnknownWordError:
        return False
    return True


class _UnknownWordError(Exception):
    """A word is not in the vocabulary. The word is the exception's argument."""


def _tokenise_question(text: str, scheme: Scheme) -> tuple[list[Token], list[str]]:
    """Scan the normalised `text` from left to right. Return its tokens, and the subjects of `scheme` that it names."""
    subjects = _build_subject_lookup(scheme)
    name_pattern = re.compile(rf"(?:{'|'.join(map(re.escape, sorted(subjects, key=len, reverse=True)))})(?= |$)")
    tokens: list[Token] = []
    named_subjects = []
    offset = 0
    while offset < len(text):
        phrase_match, name_match = _PHRASE_PATTERN.match(text, offset), name_pattern.match(text, offset)
        if name_match and (not phrase_match or name_match.end() >= phrase_match.end()):
            named_subjects.append(subjects[name_match[0]])
            is_singular = named_subjects[-1] in get_countable_categories(scheme) and normalise_text(
                pluralise_noun(name_match[0])
            ) in subjects.keys() - {name_match[0]}
            tokens += [
                Token.SUBJECT,
                *[Token.SINGULAR] * bool(is_singular and _DEFINITE_ARTICLE_PATTERN.search(text[:offset])),
            ]
            offset = name_match.end()
        elif phrase_match:
            tokens.append(TOKEN_PATTERNS[int(str(phrase_match.lastgroup)[1:])][0])
            offset = phrase_match.end()
        else:
            raise _UnknownWordError(text[offset:].partition(" ")[0])
        offset += text[offset : offset + 1] == " "
    return [token for token in tokens if token != Token.FILLER], named_subjects


@lru_cache(maxsize=8)
def _build_subject_lookup(scheme: Scheme) -> dict[str, str]:
    """Map each noun that a question may use to a class or kind of `scheme`.

    Classes that name a state, such as `road flooded`, are looked up through their kind.
    """
    words_by_class = {
        class_spec.name: (class_spec.name, *class_spec.words, *(VEHICLE_WORDS if class_spec.name == "vehicle" else ()))
        for class_spec in scheme.classes
        if not (
            scheme.has_flooded_class(class_spec.kind) and _STATE_WORD_PATTERN.search(normalise_text(class_spec.name))
        )
    }
    words_by_kind = {
        kind: (kind, *words) for kind, words in KIND_WORDS.items() if any(c.kind == kind for c in scheme.classes)
    }
    # A kind with one class is that class, whatever the class is called.
    for kind in words_by_kind:
        if (
            len(class_names := [class_spec.name for class_spec in scheme.classes if class_spec.kind == kind]) == 1
            and class_names[0] != kind
        ):
            words_by_kind[kind] += words_by_class.pop(class_names[0], ())
    return {
        normalise_text(form): subject
        for subject, words in (*words_by_kind.items(), *words_by_class.items())
        for word in words
        for form in (pluralise_noun(word), word)
        if normalise_text(form)
    }


def _get_rejection_reason(query: Query, scheme: Scheme, *, for_situation: bool) -> str | None:
    """Return why `query` cannot be answered with `scheme`, or None if it can."""
    subject, intent = query.subject, query.intent
    has_states = scheme.flooded_indices if subject == SCENE else scheme.has_flooded_class(subject)
    if (query.flooded is not None or query.status or intent in ("condition", "passable")) and not has_states:
        return f"this model does not tell flooded from dry for {subject}"
    if not for_situation and (query.people or intent in ("depth", "deepest")):
        option = "--buildings and --people" if query.people else "--dem"
        return f"one photo does not show that. Run `overflight map` with {option}, and ask about its directory"
    if not for_situation and (query.status or intent in ("length", "area", "when")):
        return "one photo does not show that. Ask about a directory that `overflight map` wrote"
    countable_subjects = [*get_countable_categories(scheme), *([ROAD] if for_situation or intent == "which" else [])]
    if intent in ("count", "which") and subject not in countable_subjects:
        return f"this model measures {subject} as a fraction of the area, and does not count it"
    if intent == "condition" and subject not in (SCENE, ROAD, *[BUILDING] * for_situation):
        return "a condition is given for the road or the whole area"
    if (intent == "length" and subject != ROAD) or (intent == "area" and subject != SCENE):
        return "lengths are given for roads, and areas for the flood"
    if subject == SCENE and query.status:
        return f"only buildings and roads are {query.status}"
    if for_situation and (
        subject not in (SCENE, *countable_subjects)
        or (intent == "share" and query.flooded is None and not query.status)
    ):
        return "a result directory does not hold that measure. Ask about one photo"
    return None

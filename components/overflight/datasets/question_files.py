"""FloodNet's question files: a JSON object of records, each with Image_ID and Question."""

import json
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from overflight.core.errors import InputError
from overflight.core.settings import normalise_text

_FORMAT_HINT = "Expected a JSON object of records, each with Image_ID and Question."


@dataclass(frozen=True)
class QuestionRecord:
    """One question. Missing fields are empty, so that an incomplete record does not invalidate the file."""

    key: str
    image: str
    text: str
    type: str
    answer: str | None


def read_question_file(path: Path) -> list[QuestionRecord]:
    """Read the records in `path`. Records of a JSON array are keyed by their index.

    Error messages omit `path`, which the caller adds.
    """
    try:
        content = json.loads(path.read_bytes(), object_pairs_hook=_reject_duplicate_keys)
    except FileNotFoundError:
        raise InputError("the file does not exist. Check the path.") from None
    except InputError:
        raise
    except (RecursionError, ValueError) as error:
        raise InputError(f"the question file is unreadable ({error}). {_FORMAT_HINT}") from error
    if not isinstance(content, dict | list):
        raise InputError(f"the question file holds no records. {_FORMAT_HINT}")
    return [
        _parse_record(str(key), row)
        for key, row in (content.items() if isinstance(content, dict) else enumerate(content))
    ]


def _reject_duplicate_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(content := dict(pairs)) < len(pairs):
        key = Counter(key for key, _ in pairs).most_common(1)[0][0]
        raise InputError(f"the key '{key}' is given twice, so one question would be lost. Renumber the records.")
    return content


def _parse_record(key: str, row: Any) -> QuestionRecord:
    raw_fields = row.items() if isinstance(row, dict) else ()
    fields = {
        "".join(filter(str.isalnum, name.casefold())): _format_value(value)
        for name, value in raw_fields
        if value is not None
    }
    if not fields:
        raise InputError(f"the entry '{key}' of the question file is not a record. {_FORMAT_HINT}")
    # Normalise the answer, or a learned model would treat "Yes" and "yes." as two classes.
    answer = (
        normalise_text(fields.get("groundtruth", "")).casefold().removesuffix(".").replace("-", " ").replace(", ", ",")
    )
    answer = "" if answer == "nan" else answer.capitalize() if answer in ("yes", "no") else answer
    return QuestionRecord(
        key,
        fields.get("imageid", ""),
        normalise_text(fields.get("question", "")),
        fields.get("questiontype", ""),
        answer or None,
    )


def _format_value(value: Any) -> str:
    """Return `value` as a string. A count such as 3.0, from a round trip through a table, becomes "3"."""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value).strip()

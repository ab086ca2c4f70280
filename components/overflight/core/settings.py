"""Base classes of validated settings, and readers for YAML settings and stored JSON."""

import difflib
import unicodedata
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal, Self, TypeVar, get_origin

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator
from pydantic_core import ErrorDetails
from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError

from overflight.core.errors import InputError
from overflight.core.files import read_json

ModelT = TypeVar("ModelT", bound=BaseModel)


class Settings(BaseModel):
    """A frozen group of settings that rejects unknown keys."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, serialize_by_alias=True)

    @classmethod
    def get_keys(cls) -> list[str]:
        """Return the YAML key of each field: its alias, or else its name."""
        return [field.alias or name for name, field in cls.model_fields.items()]

    def reject_unused_settings(self, names: Iterable[str], reason: str) -> None:
        """Raise `ValueError` if a field in `names`, which has no effect for `reason`, differs from its default."""
        for name in names:
            if getattr(self, name) != type(self).model_fields[name].default:
                raise ValueError(f"'{name}' has no effect {reason}. Remove it")

    @model_validator(mode="before")
    @classmethod
    def _normalise_literal_values(cls, value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        literal_fields = {name for name, field in cls.model_fields.items() if get_origin(field.annotation) is Literal}
        return {
            key: normalise_text(entry).lower() if key in literal_fields and isinstance(entry, str) else entry
            for key, entry in value.items()
        }

    @model_validator(mode="wrap")
    @classmethod
    def _explain_unknown_keys(cls, value: Any, handler: Any) -> Self:
        try:
            return handler(value)  # type: ignore[no-any-return]
        except ValidationError as error:
            line_errors: list[Any] = [cls._add_allowed_keys(error_details) for error_details in error.errors()]
            raise ValidationError.from_exception_data(cls.__name__, line_errors) from None

    @classmethod
    def _add_allowed_keys(cls, error_details: ErrorDetails) -> Any:
        if error_details["type"] != "extra_forbidden":
            return error_details
        close_matches = difflib.get_close_matches(str(error_details["loc"][-1]), cls.get_keys(), n=1)
        hint = f" (did you mean '{close_matches[0]}'?)" if close_matches else ""
        message = f"unknown key{hint}; allowed: {', '.join(cls.get_keys())}"
        return {**error_details, "type": "value_error", "ctx": {"error": ValueError(message)}}


class TunableSettings(Settings):
    """Settings that are tuned on the validation set, unless the user sets a value other than `auto`."""

    @model_validator(mode="before")
    @classmethod
    def _drop_auto_values(cls, value: Any) -> Any:
        if not isinstance(value, dict):
            return {} if value == "auto" else value
        return {key: entry for key, entry in value.items() if entry != "auto" or key not in cls.model_fields}

    def is_auto(self, name: str) -> bool:
        """Return True if the field `name` is unset, and is therefore tuned."""
        return name not in self.model_fields_set


def normalise_text(text: str) -> str:
    """Return `text` in Unicode form NFKC, with each run of whitespace collapsed to one space."""
    return " ".join(unicodedata.normalize("NFKC", text).split())


def format_inline_yaml(mapping: dict[str, Any]) -> str:
    """Format `mapping` as a YAML flow mapping without the outer braces. Its values must need no quotes."""
    formatted_values = {
        key: f"{{{format_inline_yaml(value)}}}" if isinstance(value, dict) else value for key, value in mapping.items()
    }
    return ", ".join(f"{key}: {text}" for key, text in formatted_values.items())


def dump_settings(value: Any) -> Any:
    """Convert the settings `value` to plain data by YAML key, with all defaults, and `auto` for tuned fields."""
    if isinstance(value, Settings):
        is_auto = value.is_auto if isinstance(value, TunableSettings) else lambda name: False
        return {
            key: "auto"
            if is_auto(name) and not isinstance(getattr(value, name), Settings)
            else dump_settings(getattr(value, name))
            for key, name in zip(value.get_keys(), type(value).model_fields, strict=True)
        }
    if isinstance(value, dict):
        return {key: dump_settings(entry) for key, entry in value.items()}
    return [dump_settings(entry) for entry in value] if isinstance(value, list | tuple) else value


def ensure_list(value: Any) -> Any:
    """Wrap a scalar `value` in a list, so that a list setting also accepts a single value."""
    return [value] if isinstance(value, str | int | float) else value


def read_yaml(path: Path, loader: Literal["safe", "base"] = "safe") -> Any:
    """Parse the YAML 1.2 file at `path`. With `loader="base"`, every scalar remains a string."""
    try:
        return YAML(typ=loader, pure=True).load(path.read_bytes())
    except YAMLError as error:
        problem = " ".join(str(error).split()).replace('in "<byte string>", ', "at ")
        remedy = "Correct it, with plain spaces for tabs and no-break spaces, and save it as UTF-8."
        raise InputError(f"{path} is not valid YAML: {problem}. {remedy}") from error


def validate_model(model_class: type[ModelT], value: Any, source_path: Path) -> ModelT:
    """Build `model_class` from `value`, parsed from `source_path`, or raise one `InputError` with all errors."""
    try:
        return model_class.model_validate(value)
    except ValidationError as error:
        # A list with invalid elements also fails its minimum length. That error is redundant.
        parent_locations = {
            error_details["loc"][:end] for error_details in error.errors() for end in range(len(error_details["loc"]))
        }
        root_causes = [
            error_details
            for error_details in error.errors()
            if error_details["type"] != "too_short" or error_details["loc"] not in parent_locations
        ]
        error_lines = "".join(f"\n  {_format_validation_error(error_details)}" for error_details in root_causes)
        raise InputError(f"{source_path} needs correcting:{error_lines}") from error


def read_versioned_json(model_class: type[ModelT], path: Path, max_format: int, remedy: str) -> ModelT:
    """Read a JSON file that Overflight wrote at `path` into `model_class`.

    Raises:
        InputError: Its `format` exceeds `max_format`, or it is corrupt. In that case the message ends with `remedy`.
    """
    try:
        content = read_json(path)
        if content["format"] <= max_format:
            return model_class.model_validate(content)
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(f"{path} is damaged. {remedy}") from error
    raise InputError(f"{path} has format {content['format']}, newer than {max_format}. Upgrade Overflight.")


def _format_validation_error(error_details: ErrorDetails) -> str:
    location = ".".join(str(part) for part in error_details["loc"] if part != "[key]") or "top level"
    if error_details["type"] == "value_error":
        return f"{location}: {error_details['ctx']['error']}"
    if error_details["type"] == "missing":
        return f"{location}: this key is required"
    message = "Input should be a map of keys" if error_details["type"] == "model_type" else error_details["msg"]
    return f"{location}: {error_details['input']!r} is not allowed. {message}"

"""Write the pages of `docs/reference` that follow from the code: the commands, the settings and the Python API.

python scripts/write_reference.py
"""

import argparse
import ast
import inspect
import json
import re
from collections.abc import Iterator
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from pydantic.fields import FieldInfo

import overflight
from overflight.cli.main import build_parser
from overflight.core.settings import Settings, TunableSettings, dump_settings
from overflight_flows.params import Params

REFERENCE_DIRECTORY = Path(__file__).parents[1] / "docs" / "reference"
NOTICE = "<!-- scripts/write_reference.py writes this page from the code. -->"


def format_table(*rows: tuple[str, ...]) -> str:
    """Return a Markdown table whose first row is its heading."""
    lines = [f"| {' | '.join(cell.replace('|', '&#124;') for cell in row)} |" for row in rows]
    return "\n".join([lines[0], "|---" * len(rows[0]) + "|", *lines[1:]])


def format_sentence(text: str | None) -> str:
    """Return the help `text` capitalised and with a full stop. Missing help fails an assertion."""
    assert text, "an argument has no help"
    return f"{text[0].upper()}{text[1:]}."


def render_commands_page() -> Iterator[str]:
    """Yield the paragraphs on the command line."""
    yield "# Commands"
    yield "A command exits with 0 when it is done, with 1 for bad input, and with 2 for a wrong call."
    [commands] = (action for action in build_parser()._actions if isinstance(action, argparse._SubParsersAction))
    for name, parser in commands.choices.items():
        rows = []
        usage = []
        for action in parser._actions[1:]:
            value = "|".join(action.choices) if action.choices else str(action.metavar or action.dest.upper())
            words = " ".join([*action.option_strings, *([] if action.nargs == 0 else [value])])
            words += "..." if action.nargs in ("+", "*") else ""
            rows.append((", ".join(f"`{word}`" for word in words.split("|")), format_sentence(action.help)))
            if action.required or not action.option_strings:
                usage.append(f"[{words}]" if action.nargs in ("?", "*") else words)
        yield f"## {name}"
        yield f"{parser.description}\n\n```\n{' '.join(['overflight', name, *usage])}\n```"
        if rows:
            yield format_table(("Argument", "Meaning"), *rows)


@cache
def read_attribute_docstrings(owner: type) -> dict[str, str]:
    """Return the docstring under each attribute of a class, and of its base classes in this project."""
    docstrings = {}
    for base in reversed(owner.__mro__):
        if base.__module__.startswith("overflight"):
            for statement, following in pairwise(ast.parse(inspect.getsource(base)).body[0].body):  # type: ignore[attr-defined]
                if isinstance(statement, ast.AnnAssign) and isinstance(following, ast.Expr):
                    docstrings[ast.unparse(statement.target)] = " ".join(ast.literal_eval(following.value).split())
    return docstrings


def iter_nested_types(annotation: Any) -> Iterator[Any]:
    """Yield a type and every type within it."""
    yield annotation
    for argument in get_args(annotation):
        yield from iter_nested_types(argument)


def find_settings_class(field: FieldInfo) -> type[Settings] | None:
    """Return the `Settings` subclass in the type of `field`, directly or as the element of a list or mapping."""
    return next(
        (part for part in iter_nested_types(field.annotation) if inspect.isclass(part) and issubclass(part, Settings)),
        None,
    )


def describe_allowed_values(field: FieldInfo) -> str:
    """Describe a key's choices or its range."""
    words = [
        f"`{word}`"
        for part in iter_nested_types(field.annotation)
        if get_origin(part) is Literal
        for word in get_args(part)
    ]
    bounds = {"ge": "from", "gt": "above", "le": "up to", "lt": "below", "multiple_of": "a multiple of"}
    words += [
        f"{text} {getattr(constraint, key)}"
        for key, text in bounds.items()
        for constraint in field.metadata
        if hasattr(constraint, key)
    ]
    return ", ".join(words)


def describe_default(settings_class: type[Settings], field: FieldInfo) -> str:
    """Describe the default value of `field` in `settings_class`."""
    if field.is_required():
        return "required"
    if find_settings_class(field):
        return ""
    if issubclass(settings_class, TunableSettings):
        return "`auto`"
    return "`" + json.dumps(dump_settings(field.get_default(call_default_factory=True))).replace('"', "") + "`"


def render_settings_page() -> Iterator[str]:
    """Yield the paragraphs on `params.yaml`."""
    yield "# Settings in params.yaml"
    yield (
        "An unknown key, a bad value, or a key that would have no effect stops a run before any work. A section that "
        "is required may be `{}`. Wherever a key takes a class, it also takes a kind, such as `road`."
    )
    section_titles: dict[type[Settings], str] = {Params: "The top level"}

    def render_section(settings_class: type[Settings], prefix: str) -> Iterator[str]:
        parent = next((base for base in settings_class.__mro__[1:] if base in section_titles), None)
        field_names = [
            name for name in settings_class.model_fields if not parent or name in settings_class.__annotations__
        ]
        rows = []
        nested = []
        for name in field_names:
            field = settings_class.model_fields[name]
            key = field.alias or name
            description = read_attribute_docstrings(settings_class)[name]
            if nested_class := find_settings_class(field):
                if nested_class not in section_titles:
                    section_titles[nested_class] = (
                        prefix + key + (".NAME" if get_origin(field.annotation) is dict else "")
                    )
                    nested.append(nested_class)
                description += (
                    f" See [{section_titles[nested_class]}](#{section_titles[nested_class].replace('.', '').lower()})."
                )
            rows.append(
                (f"`{key}`", description, describe_allowed_values(field), describe_default(settings_class, field))
            )
        yield f"## {section_titles[settings_class]}"
        yield inspect.cleandoc(settings_class.__doc__ or "") + (
            f" It also takes the keys of `{section_titles[parent]}`." if parent else ""
        )
        yield format_table(("Key", "Meaning", "Allowed", "Default"), *rows)
        for nested_class in nested:
            yield from render_section(
                nested_class, "" if settings_class is Params else f"{section_titles[nested_class]}."
            )

    yield from render_section(Params, "")


def format_signature(name: str, function: Any) -> str:
    """Return a call with its defaults, and without its types."""
    parameters = [
        parameter.replace(annotation=parameter.empty) for parameter in inspect.signature(function).parameters.values()
    ]
    return f"{name}{inspect.Signature([parameter for parameter in parameters if parameter.name != 'self'])}"


def format_docstring(function: Any) -> str:
    """Return a docstring, with its sections as lists."""
    text = re.sub(r"\n {8,}", " ", inspect.getdoc(function) or "")
    return re.sub(r"(?m)^ {4}", "", re.sub(r"(?m)^ {4}(\w+):", r"- `\1`:", text))


def render_python_page() -> Iterator[str]:
    """Yield the paragraphs on the Python API."""
    yield "# Python API"
    yield "Every name below is imported from `overflight`, and has type annotations. The plots need Matplotlib."
    for name in sorted(overflight.__all__, key=str.lower):
        api_object = getattr(overflight, name)
        yield f"## {name}"
        if not inspect.isclass(api_object):
            yield f"`{format_signature(name, api_object)}`\n\n{format_docstring(api_object)}"
            continue
        yield format_docstring(api_object)
        for key, member in vars(api_object).items():
            if isinstance(member, property) and member.__doc__:
                yield f"`.{key}`: {format_docstring(member)}"
            elif key in ("predict", "predict_probabilities", "origin") or (key, name) == ("__init__", "Bundle"):
                signature = format_signature(name if key == "__init__" else f".{key}", member)
                yield f"`{signature}`\n\n{format_docstring(member)}"


def render_pages() -> dict[Path, str]:
    """Return the text of each page, by its file."""
    paragraphs_by_filename = {
        "commands.md": render_commands_page(),
        "settings.md": render_settings_page(),
        "python.md": render_python_page(),
    }
    return {
        REFERENCE_DIRECTORY / name: "\n\n".join([NOTICE, *paragraphs]) + "\n"
        for name, paragraphs in paragraphs_by_filename.items()
    }


if __name__ == "__main__":
    for file, text in render_pages().items():
        file.write_text(text, encoding="utf-8")

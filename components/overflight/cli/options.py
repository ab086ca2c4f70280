"""Options, argument parsers and error reporting that are common to several commands."""

from argparse import ArgumentParser, ArgumentTypeError, BooleanOptionalAction, Namespace
from collections.abc import Iterable
from functools import partial
from typing import Any

from overflight.core.errors import InputError, format_truncated_list
from overflight.data.map_options import MapOptions, get_flag, get_metavar, is_stored_option

_MAX_LISTED_ERRORS = 20
_READ_OPTION_NAMES = ("bands", "scale", "resolution")


def raise_input_errors(errors: list[str], description: str) -> None:
    """Raise one `InputError` that lists `errors` under their count and `description`, unless `errors` is empty."""
    if errors:
        raise InputError(
            f"{len(errors)} {description}:\n  " + format_truncated_list(errors, _MAX_LISTED_ERRORS, "\n  ")
        )


def _check_option_text(name: str, text: str) -> str:
    """Return `text` if it is a valid value of the option `name` of `MapOptions`. An invalid one is a usage error."""
    try:
        MapOptions.from_keywords(**{name: text})
    except InputError as error:
        raise ArgumentTypeError(str(error).removeprefix(f"{get_flag(name)} ")) from None
    return text


def add_map_options(parser: ArgumentParser, names: Iterable[str] = tuple(MapOptions.model_fields)) -> None:
    """Add the options `names` of `MapOptions` to `parser`. Their values are text, or None if they are not given."""
    for name in names:
        arguments: dict[str, Any] = {"action": BooleanOptionalAction if is_stored_option(name) else "store_true"}
        if metavar := get_metavar(name):
            arguments = {"type": partial(_check_option_text, name), "metavar": metavar}
        parser.add_argument(get_flag(name), default=None, help=MapOptions.model_fields[name].description, **arguments)


def add_read_options(parser: ArgumentParser) -> None:
    """Add the options of `ReadOptions` to `parser`."""
    add_map_options(parser, _READ_OPTION_NAMES)


def get_read_options(options: Namespace) -> dict[str, Any]:
    """Return the keyword arguments of `ReadOptions` from the parsed `options`."""
    values = MapOptions.from_keywords(**{name: getattr(options, name) for name in _READ_OPTION_NAMES})
    return {name: getattr(values, name) for name in _READ_OPTION_NAMES}


def parse_positive_int(text: str) -> int:
    """Parse `text` as an integer of at least 1, for argparse."""
    if not text.strip().isdecimal() or not int(text):
        raise ArgumentTypeError(f"expected an integer of at least 1, but got {text!r}")
    return int(text)

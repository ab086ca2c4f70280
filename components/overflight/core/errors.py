"""Exceptions that are reported to the user as messages, and helpers that format those messages."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

EXIT_TEMPFAIL = 75
"""The exit status of a stage that failed with a transient error (`EX_TEMPFAIL` of sysexits.h)."""


class InputError(ValueError):
    """An error that the user can correct. The message names the file, the problem and the remedy."""


class TransientError(Exception):
    """An error that a retry may resolve: an unreachable server, a killed process or a full disk."""


@contextmanager
def prefix_input_errors(prefix: object) -> Iterator[None]:
    """Prepend `prefix`, such as a path or a position in a file, to any `InputError` raised in the context."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{prefix}: {error}") from error


def format_truncated_list(values: Sequence[object], max_count: int, separator: str = ", ") -> str:
    """Join the first `max_count` of `values` with `separator`, followed by the count of those omitted."""
    suffix = [f"and {len(values) - max_count} more"] if len(values) > max_count else []
    return separator.join([*map(str, values[:max_count]), *suffix])

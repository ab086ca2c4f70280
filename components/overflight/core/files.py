"""Atomic file output, file locks and content hashes."""

import hashlib
import json
import secrets
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from filelock import FileLock, Timeout

from overflight.core.errors import InputError

if TYPE_CHECKING:
    from overflight.core.arrays import Array


@contextmanager
def write_file_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path to write, which replaces `path` only if the context exits without an exception."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".partial-{secrets.token_hex(6)}{path.suffix}")
    try:
        yield temporary_path
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


@contextmanager
def write_directory_atomically(path: Path) -> Iterator[Path]:
    """Yield an empty temporary directory, which replaces `path` only if the context exits without an exception."""
    temporary_path = path.with_name(f".partial-{path.name}")
    backup_path = path.with_name(f".partial-old.{path.name}")
    shutil.rmtree(temporary_path, ignore_errors=True)
    temporary_path.mkdir(parents=True)
    try:
        yield temporary_path
        # Two renames, so that a killed process never leaves a half-deleted directory at `path`.
        shutil.rmtree(backup_path, ignore_errors=True)
        if path.exists():
            path.rename(backup_path)
        temporary_path.rename(path)
        shutil.rmtree(backup_path, ignore_errors=True)
    finally:
        shutil.rmtree(temporary_path, ignore_errors=True)


def remove_temporary_paths(paths: Iterable[Path]) -> None:
    """Delete `paths`, the temporary files and directories of a killed process. Call with their parent locked."""
    for path in list(paths):
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path, ignore_errors=True)
        else:
            path.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    """Write `text` to `path` atomically, as UTF-8."""
    with write_file_atomically(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8")


def write_json(path: Path, value: Any) -> None:
    """Write `value` to `path` atomically, as indented JSON. NaN and infinity are rejected."""
    write_text(path, json.dumps(value, indent=1, allow_nan=False) + "\n")


def read_json(path: Path) -> Any:
    """Parse the JSON file at `path`."""
    return json.loads(path.read_bytes())


def hash_file(path: Path) -> str:
    """Return the SHA-256 hex digest of the file at `path`."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def get_file_signature(path: Path) -> tuple[int, int]:
    """Return the size in bytes and the modification time in nanoseconds of `path`."""
    stat = path.stat()
    return stat.st_size, stat.st_mtime_ns


def hash_array(array: "Array") -> str:
    """Return the SHA-256 hex digest of the shape and the values of `array`."""
    return hashlib.sha256(str(array.shape).encode() + array.tobytes()).hexdigest()


def hash_values(*values: Any) -> str:
    """Return the SHA-256 hex digest of the JSON-serialisable `values`, independent of key order."""
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()


@contextmanager
def acquire_lock(lock_path: Path, error_message: str) -> Iterator[None]:
    """Hold an exclusive lock on `lock_path`, or raise `InputError(error_message)` if another process holds it."""
    lock_path.parent.mkdir(parents=True, exist_ok=True)
    try:
        acquired_lock = FileLock(lock_path).acquire(timeout=0)
    except Timeout:
        raise InputError(error_message) from None
    with acquired_lock:
        yield

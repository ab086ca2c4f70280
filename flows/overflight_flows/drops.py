"""Directories that users copy into the inbox: when one is complete, and whether it has been processed."""

import os
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from overflight.core.files import hash_values, write_text
from overflight_flows.workspace import Workspace

FLIGHTS_DIRECTORY, LABELS_DIRECTORY = "flights", "labels"
DEFAULT_INBOX = "inbox"
DEFAULT_QUIET_SECONDS = 60.0
_INCOMPLETE_SUFFIXES = (".part", ".partial", ".filepart", ".crdownload")
"""The names under which browsers and transfer tools write a file until it is complete."""


@dataclass(frozen=True)
class Drop:
    """A file or directory in the inbox, as it was when it was listed."""

    path: Path
    signature: str
    """A hash of the names, sizes and modification times of its files."""
    state_path: Path
    """The file that holds the signature with which it was last processed."""

    def is_processed(self, settings: object = None) -> bool:
        """Return True if this content has succeeded, or has failed with the same `settings`."""
        return self.state_path.exists() and self.state_path.read_text() in (
            self.signature,
            hash_values(self.signature, settings),
        )

    def record_success(self) -> None:
        """Record that this content needs no further processing."""
        write_text(self.state_path, self.signature)

    def record_failure(self, settings: object = None) -> None:
        """Record that this content is invalid, so that it is retried only when it or `settings` has changed."""
        write_text(self.state_path, hash_values(self.signature, settings))


def list_entries(directory: Path) -> list[Path]:
    """Return the visible files and directories in `directory`, which need not exist, sorted by name."""
    return sorted(path for path in directory.glob("*") if not path.name.startswith("."))


def find_complete_drops(workspace: Workspace, directory: Path, quiet_seconds: float) -> Iterator[Drop]:
    """Yield each entry of `directory` that has files, and in which nothing has changed for `quiet_seconds`."""
    for path in list_entries(directory):
        with suppress(FileNotFoundError):  # A file was renamed while it was listed, so the copy is still running.
            files = [file for file in (path, *path.rglob("*")) if file.is_file()]
            statuses = {file.relative_to(directory): file.stat() for file in files}
            if not files or any(file.name.lower().endswith(_INCOMPLETE_SUFFIXES) for file in files):
                continue
            if time.time() - max(map(_get_change_time, statuses.values())) < quiet_seconds:
                continue
            # File managers write hidden files whenever a directory is viewed.
            signature = hash_values(
                sorted(
                    (os.fsencode(name).hex(), status.st_size, status.st_mtime_ns)
                    for name, status in statuses.items()
                    if not any(part.startswith(".") for part in name.parts)
                )
            )
            yield Drop(path, signature, workspace.state / "inbox" / hash_values(os.fsencode(path).hex()))


def _get_change_time(status: os.stat_result) -> float:
    """Return when the file last changed. A copy may keep the camera's modification time, which may be in the future."""
    return max(status.st_ctime, status.st_mtime if status.st_mtime <= time.time() else 0)


def find_new_labels(workspace: Workspace, inbox: Path, quiet_seconds: float) -> list[Drop]:
    """Return the complete and unprocessed batches at `inbox/labels/DATASET/BATCH`."""
    return [
        drop
        for dataset_directory in list_entries(inbox / LABELS_DIRECTORY)
        for drop in find_complete_drops(workspace, dataset_directory, quiet_seconds)
        if not drop.is_processed()
    ]


def create_untracked_directory(directory: Path) -> None:
    """Create `directory` if it is missing, with a file that makes git ignore it."""
    if not directory.exists():
        write_text(directory / ".gitignore", "*\n")

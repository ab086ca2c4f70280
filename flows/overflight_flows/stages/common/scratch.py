"""A dataset's scratch directory. Concurrent DVC experiments share it, and each locks its own checkpoints."""

import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import count
from pathlib import Path

from filelock import FileLock, Timeout

from overflight_flows.workspace import DatasetPaths


def _create_lock_directory(paths: DatasetPaths) -> Path:
    directory = paths.workspace.state / "scratch-locks" / paths.name
    directory.mkdir(parents=True, exist_ok=True)
    return directory


@contextmanager
def acquire_checkpoint_path(paths: DatasetPaths, name: str) -> Iterator[Path]:
    """Yield a path in `paths.scratch` that no other running process uses.

    The path is `name` if that is unlocked, so that a killed run resumes. Otherwise it has a numeric suffix.
    """
    for index in count():
        candidate_name = f"{name}-{index}" if index else name
        try:
            lock = FileLock(_create_lock_directory(paths) / candidate_name).acquire(timeout=0)
        except Timeout:
            continue
        with lock:
            yield paths.scratch / candidate_name
        return


def clear_scratch(paths: DatasetPaths, directory: Path) -> None:
    """Delete `directory`, which is `paths.scratch` or inside it, unless another run holds a checkpoint lock."""
    with suppress(Timeout), ExitStack() as stack:
        for lock in _create_lock_directory(paths).iterdir():
            stack.enter_context(FileLock(lock).acquire(timeout=0))
        shutil.rmtree(directory, ignore_errors=True)

"""A lock for one run per workspace. DVC allows concurrent runs, which overwrite each other's plan and lock file."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil
from filelock import FileLock

from overflight.core.errors import InputError
from overflight_flows.services.processes import find_owner_process, get_process_key, is_alive
from overflight_flows.workspace import STATE_DIRECTORY, Workspace

_RUN_VARIABLE = "OVERFLIGHT_RUN"
"""The environment variable that identifies the flow whose stages may run concurrently."""


def join_run(workspace: Workspace) -> Path:
    """Register this process in its run and return its marker file. A run ends with its last process.

    Raises:
        InputError: Another run is active in `workspace`.
    """
    directory = workspace.root / STATE_DIRECTORY / "running"
    run_key = os.environ.get(_RUN_VARIABLE) or get_process_key(find_owner_process())
    directory.mkdir(parents=True, exist_ok=True)
    with FileLock(directory.with_suffix(".lock")):
        for entry in directory.iterdir():
            live_keys = [name for name in entry.name.split("+") if is_alive(name)]
            if not live_keys:
                entry.unlink()
            elif not entry.name.startswith(f"{run_key}+"):
                raise InputError(
                    f"another run is using this workspace, as process {live_keys[0].partition('-')[0]}. "
                    "Wait for it to end, or stop it."
                )
        entry = directory / f"{run_key}+{get_process_key(psutil.Process())}"
        entry.touch()
    return entry


def is_run_active(workspace: Workspace) -> bool:
    """Return True if a run holds the lock of `workspace`."""
    entries = (workspace.root / STATE_DIRECTORY / "running").glob("*")
    return any(is_alive(process_key) for entry in entries for process_key in entry.name.split("+"))


@contextmanager
def acquire_run_lock(workspace: Workspace) -> Iterator[dict[str, str]]:
    """Lock `workspace` for the context, and yield the environment variables with which stages join the run."""
    run_key = join_run(workspace).name.partition("+")[0]
    try:
        yield {_RUN_VARIABLE: run_key}
    finally:
        for entry in (workspace.root / STATE_DIRECTORY / "running").glob(f"{run_key}+*"):
            entry.unlink(missing_ok=True)

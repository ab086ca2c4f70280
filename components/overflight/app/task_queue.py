"""The imagery, layers and options that an incident has yet to map. The queue is stored, so a killed app resumes it."""

import json
import secrets
import threading
from collections.abc import Callable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field

from overflight.app.local_files import APP_DIRECTORY
from overflight.app.worker import MapProcess, Progress
from overflight.core.errors import InputError, format_truncated_list
from overflight.core.files import write_text
from overflight.core.settings import read_versioned_json

FORMAT = 1
_MAX_REPORT_COUNT, _MAX_NAMED_INPUTS = 20, 3


class Task(BaseModel):
    """Inputs to map, or options to apply."""

    key: str = Field(default_factory=lambda: secrets.token_hex(8))
    label: str
    inputs: list[str] = []
    options: dict[str, str] = {}
    """Keywords of `map_imagery`, as text."""


class _QueueFile(BaseModel):
    format: int = FORMAT
    tasks: list[Task] = []
    reports: list[tuple[str, str]] = []
    """The label and the outcome of each finished task that had inputs or warnings, newest first."""


class TaskQueue:
    """Maps the tasks of the incident in `directory` with `model`, one run at a time, on a background thread.

    Tasks without inputs join the next run. They wait while `has_results` returns False and no task has inputs.
    """

    def __init__(self, directory: Path, model: str | None, has_results: Callable[[], bool]) -> None:
        self._directory, self._model, self._has_results = directory, model, has_results
        self._path = directory / APP_DIRECTORY / "queue.json"
        self._file = (
            read_versioned_json(_QueueFile, self._path, FORMAT, "Delete it.") if self._path.exists() else _QueueFile()
        )
        self._state_lock, self._run_lock = threading.RLock(), threading.Lock()
        self._process: MapProcess | None = None
        self._is_active = self._is_cancelled = False
        self._error = ""

    @property
    def is_active(self) -> bool:
        return self._is_active

    @property
    def pending_options(self) -> dict[str, str]:
        return {name: value for task in self._file.tasks if not task.inputs for name, value in task.options.items()}

    def get_status(self) -> dict[str, Any]:
        """Return the JSON status: `tasks`, `reports`, the last `error`, and `progress` while a run is active."""
        with self._state_lock:
            progress = self._process.progress if self._process else Progress()
            return self._file.model_dump(include={"tasks", "reports"}) | {
                "progress": asdict(progress) if self._is_active else None,
                "isPaused": not self._is_active and bool(self._select_batch()),
                "error": self._error,
            }

    def add_tasks(self, *tasks: Task) -> None:
        """Store `tasks` and start them. A task without inputs replaces a waiting one that sets the same options."""
        with self._state_lock:
            option_names = [task.options.keys() for task in tasks if not task.inputs]
            kept_tasks = [task for task in self._file.tasks if task.inputs or task.options.keys() not in option_names]
            self._save_tasks([*kept_tasks, *tasks])
            self.resume()

    def remove_task(self, key: str) -> None:
        """Delete the waiting task `key`."""
        with self._state_lock:
            self._save_tasks([task for task in self._file.tasks if task.key != key])
            self._error = ""

    def resume(self) -> None:
        """Start the stored tasks, unless they are running."""
        with self._state_lock:
            self._is_cancelled, self._error = False, ""
            if not self._is_active and self._select_batch():
                self._is_active = True
                threading.Thread(target=self._run_tasks, daemon=True).start()

    def cancel(self) -> None:
        """Stop the current run, and keep its tasks for `resume`."""
        with self._state_lock:
            self._is_cancelled = True
            if self._process:
                self._process.cancel()

    def update_files(self) -> None:
        """Run `map` without inputs and wait for it, so that the output files include the stored reviews."""
        if self._is_active:
            raise InputError("mapping is in progress. Wait for it or cancel it, and try again.")
        with self._run_lock:
            MapProcess([], self._directory, None, {}).wait_for_rows()

    def _save_tasks(self, tasks: list[Task], new_reports: Sequence[tuple[str, str]] = ()) -> None:
        file = _QueueFile(tasks=tasks, reports=[*new_reports, *self._file.reports][:_MAX_REPORT_COUNT])
        write_text(self._path, json.dumps(file.model_dump()))
        self._file = file

    def _select_batch(self) -> list[Task]:
        """Return the tasks of the next run: those without inputs, followed by the first one with inputs."""
        imagery_tasks = [task for task in self._file.tasks if task.inputs][:1]
        option_tasks = [task for task in self._file.tasks if not task.inputs]
        return option_tasks + imagery_tasks if imagery_tasks or self._has_results() else []

    def _run_tasks(self) -> None:
        with self._run_lock:
            try:
                while started := self._start_batch():
                    batch, process = started
                    outcome = " ".join(filter(None, [_summarise_rows(process.wait_for_rows()), *process.warnings]))
                    with self._state_lock:
                        remaining_tasks = [task for task in self._file.tasks if task not in batch]
                        self._save_tasks(remaining_tasks, [(batch[-1].label, outcome)] if outcome else [])
            except (InputError, OSError) as error:
                with self._state_lock:
                    self._error = "" if self._is_cancelled else str(error)
                    self._process, self._is_active = None, False

    def _start_batch(self) -> tuple[list[Task], MapProcess] | None:
        """Start the next run, or mark the queue as inactive and return None if there is none."""
        with self._state_lock:
            batch = [] if self._is_cancelled else self._select_batch()
            if not batch:
                self._process, self._is_active = None, False
                return None
            options = {name: value for task in batch for name, value in task.options.items()}
            self._process = MapProcess(
                batch[-1].inputs, self._directory, self._model if batch[-1].inputs else None, options
            )
            return batch, self._process


def _summarise_rows(rows: Sequence[dict[str, Any]]) -> str:
    """Return the number of mapped `rows`, and the reason for the first few others."""
    problems = [f"{row['image']}: {row['reason']}" for row in rows if row["status"] != "ok"]
    summary = (
        f"Mapped {len(rows) - len(problems)} of {len(rows)}. {format_truncated_list(problems, _MAX_NAMED_INPUTS, ' ')}"
    )
    return summary.strip() if rows else ""

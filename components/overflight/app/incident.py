"""An incident, which is a result directory of `map`, and the actions of the app on it."""

import shutil
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from overflight.app.local_files import APP_DIRECTORY, UploadStore
from overflight.app.task_queue import Task, TaskQueue
from overflight.app.view import Snapshot, SnapshotCache
from overflight.core.errors import InputError
from overflight.core.files import hash_values, write_json
from overflight.data.map_options import UNSET, MapOptions, is_stored_option
from overflight.data.situation_files import SITUATION_FILES, SITUATION_JSON
from overflight.mapping.inputs import PREVIEWS
from overflight.mapping.output import ResultStore
from overflight.mapping.records import REPORT
from overflight.mapping.report import find_photo_path
from overflight.mapping.settings import read_settings
from overflight.situation.labels import read_situation_scheme, write_labels
from overflight.situation.review_store import ReviewStore
from overflight.situation.writers.files import write_layers_and_totals
from overflight.vqa.situation_answers import ask_situation

_LABELS_FILENAME = "labels.zip"
_FILE_UPDATE_DELAY_S = 20
"""The pause in editing after which the output files are rewritten."""


class Incident:
    """The open incident in `directory`. `model` maps new imagery; None selects the model that `directory` stores."""

    def __init__(self, directory: Path, model: str | None) -> None:
        self.directory = directory
        self.key = hash_values(str(directory))[:12]
        self._store, self._reviews = ResultStore(directory), ReviewStore(directory)
        (directory / APP_DIRECTORY).mkdir(parents=True, exist_ok=True)
        self.uploads = UploadStore(directory)
        self.queue = TaskQueue(directory, model, has_results=(directory / REPORT).exists)
        self._snapshots = SnapshotCache(directory)
        self._file_lock = threading.Lock()
        self._written_review_keys: list[str] | None = None
        self._update_timer: threading.Timer | None = None
        if (directory / SITUATION_JSON).exists() and not read_settings(self._store):
            self.queue.add_tasks(Task(label="Results of an earlier version"))

    @property
    def name(self) -> str:
        return self._format_options().get("incident") or self.directory.name

    def _format_options(self) -> dict[str, str]:
        """Return the stored and the queued options as text. Of a path, only the filename is kept."""
        settings = read_settings(self._store)
        stored_options = settings.options if settings else MapOptions()
        options = stored_options.merge_options(MapOptions.from_keywords(**self.queue.pending_options))
        return {name: _format_option(value) for name, value in options if value is not None}

    def _get_revision(self) -> str:
        """Return a key that changes with the reviews and with each run, including those of other processes."""
        review_keys = [decision.key for decision in self._reviews.read().decisions]
        return hash_values(self._store.read_situation_manifest().key, review_keys)[:16]

    def get_status(self) -> dict[str, Any]:
        """Return what the page polls: the status of the queue, the options, and the `revision` of the situation."""
        status = self.queue.get_status()
        is_running = status["progress"] is not None
        has_situation = (self.directory / SITUATION_JSON).exists() and read_settings(self._store) is not None
        return status | {
            "name": self.name,
            "options": self._format_options(),
            "revision": "running" if is_running else self._get_revision(),
            "hasSituation": self._snapshots.has_snapshot() if is_running else has_situation,
            "hasGallery": (self.directory / REPORT).exists(),
        }

    def get_snapshot(self, flight_index: int | None) -> Snapshot:
        """Return the situation up to `flight_index`, or of all flights for None. During a run it is not updated."""
        return self._snapshots.get_snapshot(flight_index, None if self.queue.is_active else self._get_revision())

    def add_imagery(self, path: Path, flown_at: str) -> None:
        """Queue the file or directory `path`. `flown_at` is its capture time, or "" to use its tags."""
        if not path.exists():
            raise InputError(f"{path} does not exist. Check the path.")
        options = {"flown_at": flown_at} if flown_at else {}
        MapOptions.from_keywords(**options)
        self.queue.add_tasks(Task(label=path.name, inputs=[str(path)], options=options))

    def set_options(self, options: Mapping[str, str]) -> None:
        """Validate and queue the stored `options` of `map`, as text. The value `UNSET` deletes an option."""
        parsed_options = MapOptions.from_keywords(**options)
        if names := [name for name in options if name not in MapOptions.model_fields or not is_stored_option(name)]:
            raise InputError(f"the app cannot set the option {names[0]}. Use `overflight map`.")
        tasks = []
        for name, text in options.items():
            label = f"{name.replace('_', ' ').capitalize()}: {_format_option(getattr(parsed_options, name) or UNSET)}"
            tasks.append(Task(label=label, options={name: text}))
        self.queue.add_tasks(*tasks)

    def add_reviews(self, features: Sequence[Mapping[str, Any]]) -> list[str]:
        """Store the GeoJSON `features` of a review file, and return the key of each decision."""
        decisions = self._reviews.add_features(features)
        self._schedule_file_update()
        return [decision.key for decision in decisions]

    def remove_review(self, key: str) -> None:
        """Delete the decision `key`."""
        self._reviews.remove(key)
        self._schedule_file_update()

    def _schedule_file_update(self) -> None:
        def update_files() -> None:
            with suppress(InputError):  # An export repeats the update, and reports the error.
                self._update_files()

        if self._update_timer:
            self._update_timer.cancel()
        self._update_timer = timer = threading.Timer(_FILE_UPDATE_DELAY_S, update_files)
        timer.daemon = True
        timer.start()

    def _update_files(self) -> None:
        """Rewrite the output files, unless they include all stored reviews."""
        with self._file_lock:
            review_keys = [decision.key for decision in self._reviews.read().decisions]
            if review_keys != self._written_review_keys or self.queue.is_active:
                self.queue.update_files()
                self._written_review_keys = review_keys

    def answer_question(self, question: str, flight_index: int | None) -> dict[str, str]:
        """Return the `answer` to `question` at `flight_index` with its unit, and a `note` with details and doubts."""
        situation = self.get_snapshot(flight_index).situation
        with TemporaryDirectory(dir=self.directory / APP_DIRECTORY) as directory_name:
            directory = Path(directory_name)
            write_layers_and_totals(directory, situation, read_situation_scheme(self.directory))
            situation.route_graph.save_file(directory)
            try:
                answer = ask_situation(directory, question)
            except InputError as error:
                raise InputError(str(error).replace(directory_name, self.name)) from error
        unit = answer.evidence.get("unit", "")
        notes = (
            answer.evidence.get("note"),
            answer.unsure and f"Unsure: {answer.evidence['unsure_reason']}.",
            self.queue.is_active and "This omits the imagery that is being mapped, and the edits since it started.",
        )
        return {
            "answer": f"{answer.answer}{'%' if unit == 'percent' else f' {unit}'}".strip(),
            "note": " ".join(note for note in notes if note),
        }

    def get_export_path(self, name: str) -> Path:
        """Return the path of the export `name`, which is one of `SITUATION_FILES` or `labels.zip`."""
        if name not in (*SITUATION_FILES, _LABELS_FILENAME):
            raise InputError(
                f"there is no export '{name}'. Use one of: {', '.join(SITUATION_FILES)}, {_LABELS_FILENAME}."
            )
        return self.directory / APP_DIRECTORY / name if name == _LABELS_FILENAME else self.directory / name

    def prepare_export(self, name: str) -> None:
        """Bring the file at `get_export_path(name)` up to date."""
        path = self.get_export_path(name)
        self._update_files()
        if name == _LABELS_FILENAME:
            with TemporaryDirectory(dir=path.parent) as temporary_directory:
                dataset_directory = Path(temporary_directory, "labels")
                write_labels(self.directory, dataset_directory, min_tile_count=1)
                write_json(
                    dataset_directory / "classes.yaml", read_situation_scheme(self.directory).model_dump(mode="json")
                )
                Path(shutil.make_archive(str(dataset_directory), "zip", dataset_directory)).replace(path)

    def find_photo(self, image: str) -> Path:
        """Return the original photo of the input named `image` in the summary, or else its preview."""
        for record in self._store.read_records():
            if record.result.image == image:
                return find_photo_path(record) or self.directory / PREVIEWS / f"{record.name}.jpg"
        raise InputError(f"the incident has no input '{image}'. Reload the page.")


def _format_option(value: object) -> str:
    if isinstance(value, tuple):
        return ",".join(map(str, value))
    return value.name if isinstance(value, Path) else str(value)

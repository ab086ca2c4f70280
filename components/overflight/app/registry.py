"""The incidents that the app has open, and the list of those that it can reopen."""

import re
import threading
from contextlib import suppress
from datetime import datetime
from pathlib import Path

from overflight.app.incident import Incident
from overflight.app.local_files import is_incident_directory
from overflight.core.errors import InputError
from overflight.core.files import read_json, write_json
from overflight.data.situation_files import SITUATION_JSON
from overflight.mapping.output import ResultStore
from overflight.mapping.settings import read_settings

_MAX_RECENT_COUNT, _MAX_DIRECTORY_NAME_LENGTH = 30, 60


class IncidentRegistry:
    """Opens each incident once, so that all tabs share its queue. `model` is passed to `Incident`."""

    def __init__(self, model: str | None) -> None:
        self.incidents: dict[str, Incident] = {}
        self.parent_directory = Path.home() / "Overflight"
        """The directory in which the start page offers to create incidents."""
        self._model = model
        self._recent_path = Path.home() / ".overflight-incidents.json"
        self._lock = threading.Lock()

    def open_incident(self, directory: Path, *, create: bool = True) -> Incident:
        """Return the incident in `directory`. Without `create`, a directory that is not an incident is refused."""
        directory = directory.resolve()
        if not create and not is_incident_directory(directory):
            raise InputError(f"{directory} is not an incident. Choose one that the app or `overflight map` wrote.")
        with self._lock:
            incident = next((incident for incident in self.incidents.values() if incident.directory == directory), None)
            incident = incident or Incident(directory, self._model)
            self.incidents[incident.key] = incident
            with suppress(OSError):  # The home directory may be read-only.
                recent_paths = dict.fromkeys([str(directory), *self._read_recent_paths()])
                write_json(self._recent_path, list(recent_paths)[:_MAX_RECENT_COUNT])
        return incident

    def create_incident(self, parent_directory: Path, name: str, author: str) -> Incident:
        """Create the incident `name`, signed by `author`, in a new subdirectory of `parent_directory`."""
        directory_name = re.sub(r"[\W_]+", "-", name)[:_MAX_DIRECTORY_NAME_LENGTH].strip("-") or "incident"
        if (directory := parent_directory / directory_name).exists():
            raise InputError(f"{directory} exists already. Reopen it, or choose another name.")
        incident = self.open_incident(directory)
        incident.set_options({"incident": name} | ({"author": author} if author else {}))
        return incident

    def list_incidents(self) -> list[dict[str, str]]:
        """Return the `name`, `directory` and `summary` of each recently opened incident that exists, newest first."""
        return [
            _describe_incident(Path(path)) for path in self._read_recent_paths() if is_incident_directory(Path(path))
        ]

    def _read_recent_paths(self) -> list[str]:
        with suppress(OSError, ValueError):
            return list(read_json(self._recent_path))
        return []


def _describe_incident(directory: Path) -> dict[str, str]:
    name, summary = directory.name, "No map yet"
    with suppress(OSError, ValueError, KeyError):
        if settings := read_settings(ResultStore(directory)):
            name = settings.options.incident or name
        summary = f"Updated {datetime.fromtimestamp((directory / SITUATION_JSON).stat().st_mtime):%d %b %Y, %H:%M}"
        counts = read_json(directory / SITUATION_JSON)["buildings"]
        summary += f" · homes: {counts['flooded']} flooded, {counts['cut_off']} cut off, {counts['unsure']} unsure"
    return {"name": name, "directory": str(directory), "summary": summary}

"""One call of `map` in a child process, so that the app can cancel it at any point and stays responsive."""

import json
import logging
import os
import subprocess
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from overflight.core.errors import InputError, TransientError

_MIN_ESTIMATE_SECONDS = 2


@dataclass(frozen=True)
class Progress:
    """The state of the current step of a run."""

    label: str = "Starting"
    done: float = 0
    total: float = 0
    seconds_left: float | None = None
    """The estimate for this step, or None until it has run long enough."""


class MapProcess:
    """A running call of `map_imagery`. The child exits when its standard input closes, as when the app is killed."""

    def __init__(self, inputs: Sequence[str], directory: Path, model: str | None, options: Mapping[str, str]) -> None:
        self.progress = Progress()
        self.warnings: list[str] = []
        arguments = {"inputs": list(inputs), "out": str(directory), "model": model, **options}
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )
        print(json.dumps(arguments), file=self._process.stdin, flush=True)

    def cancel(self) -> None:
        """Kill the process. Each result that it has completed is kept, as for any killed run."""
        self._process.kill()

    def wait_for_rows(self) -> list[dict[str, Any]]:
        """Update `progress` and `warnings` until the process ends. Return each input's image, status and reason.

        Raises:
            InputError: The run failed, or was killed.
        """
        assert self._process.stdout
        result: dict[str, Any] = {}
        start_time, start_count = 0.0, 0.0
        with self._process:
            for event in (json.loads(line) for line in self._process.stdout if line.endswith("\n")):
                if "warning" in event:
                    self.warnings.append(event["warning"])
                elif "progress" in event:
                    label, done, total = event["progress"]
                    if label != self.progress.label or done < self.progress.done:
                        start_time, start_count = time.monotonic(), done
                    elapsed_seconds = time.monotonic() - start_time
                    has_rate = done > start_count and elapsed_seconds >= _MIN_ESTIMATE_SECONDS
                    seconds_left = (total - done) * elapsed_seconds / (done - start_count) if has_rate else None
                    self.progress = Progress(label, done, total, seconds_left)
                else:
                    result = event
        if "rows" not in result:
            raise InputError(
                result.get("error")
                or f"mapping ended with the exit status {self._process.returncode}. Check the free memory, and go on."
            )
        return list(result["rows"])


def _run_child() -> None:
    """Read the keywords of `map_imagery` from standard input, and write its events to standard output as JSON lines."""
    from overflight.core.progress import report_progress
    from overflight.mapping.run import map_imagery

    keywords = json.loads(sys.stdin.readline())
    # Libraries may print, so the events get their own descriptor.
    event_file = os.fdopen(os.dup(sys.stdout.fileno()), "w", buffering=1)
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())

    def send_event(**event: Any) -> None:
        event_file.write(json.dumps(event) + "\n")

    class WarningHandler(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            send_event(warning=record.getMessage())

    def exit_with_parent() -> None:
        os.read(sys.stdin.fileno(), 1)
        os._exit(1)

    threading.Thread(target=exit_with_parent, daemon=True).start()
    logging.getLogger("overflight").addHandler(WarningHandler(logging.WARNING))
    try:
        with report_progress(lambda *progress: send_event(progress=progress)):
            rows = map_imagery(**keywords)
        send_event(rows=[{name: row.get(name) for name in ("image", "status", "reason")} for row in rows])
    except (InputError, TransientError) as error:
        send_event(error=str(error))
    except OSError as error:
        send_event(error=f"{error}. Check the path, its permissions and the free disk space.")
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    _run_child()

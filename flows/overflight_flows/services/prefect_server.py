"""One Prefect server for a whole pipeline run.

DVC has no hook around a run, so the first stage starts a supervisor process that outlives it. Each client of the server
creates a lease file that identifies its `dvc` process, and the supervisor stops the server when none of those processes
is alive.
"""

import logging
import os
import subprocess
import sys
import time
from pathlib import Path

import httpx
import psutil
from filelock import FileLock

from overflight.core.errors import TransientError
from overflight.core.files import read_json, write_json
from overflight_flows.services.processes import (
    HOST,
    find_free_port,
    find_owner_process,
    get_process_key,
    is_alive,
    terminate_process_tree,
    wait_for_server,
)

log = logging.getLogger(__name__)

_LOCK_FILE, _LEASES_DIRECTORY, _RECORD_FILE, _LOG_FILE = "server.lock", "leases", "server.json", "server.log"
_LINGER_SECONDS = 3
"""Time for the server to record the last task's events."""
_PREFECT_LAUNCH_SCRIPT = (
    "import overflight.core.memory as m, runpy; m.raise_gc_threshold(); runpy.run_module('prefect', None, '__main__')"
)
_POLLING_SERVICES = (
    "CANCELLATION_CLEANUP",
    "FOREMAN",
    "LATE_RUNS",
    "PAUSE_EXPIRATIONS",
    "REPOSSESSOR",
    "CLEANUP_RECONCILER",
)
_POLL_SECONDS = "120"
"""The interval of the services that clean up lost workers and late runs. The default of a few seconds keeps an idle
server busy.
"""


def connect_prefect(state_directory: Path, port: int = 0) -> str:
    """Return the API URL of the user's server, or start the workspace's. Call this before importing Prefect.

    Args:
        state_directory: The workspace's directory for databases.
        port: The port for a newly started server. 0 selects any free port.
    """
    # Stages print their own errors, with no traceback. The full record is in the Prefect UI.
    os.environ.setdefault("PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL", "CRITICAL")
    os.environ.setdefault("PREFECT_LOGGING_EXTRA_LOGGERS", "overflight,overflight_flows")
    if url := os.environ.get("PREFECT_API_URL"):
        try:
            httpx.get(f"{url.rstrip('/')}/health", timeout=10)
        except (httpx.ConnectError, httpx.TimeoutException, httpx.InvalidURL, httpx.UnsupportedProtocol) as error:
            if "SSL" not in str(error):  # Prefect has its own settings for certificates.
                raise TransientError(
                    "cannot connect to a Prefect server at PREFECT_API_URL. Start it, or unset the variable."
                ) from error
        return url
    home = state_directory / "prefect"
    url = _lease_server(home, port)
    os.environ.update(PREFECT_API_URL=url, PREFECT_HOME=str(home))
    for name in ("no_proxy", "NO_PROXY"):
        os.environ[name] = ",".join(filter(None, (os.environ.get(name), HOST)))
    return url


def _lease_server(home: Path, port: int) -> str:
    (home / _LEASES_DIRECTORY).mkdir(parents=True, exist_ok=True)
    with FileLock(home / _LOCK_FILE):
        (home / _LEASES_DIRECTORY / get_process_key(find_owner_process())).touch()
        record = read_json(home / _RECORD_FILE) if (home / _RECORD_FILE).exists() else None
        if not record or not is_alive(record["keeper"]):
            log.info("Starting Prefect's server")
            port = find_free_port(port)
            with (home / _LOG_FILE).open("w") as output:
                command = [sys.executable, "-m", __name__, str(home), str(port)]
                supervisor = subprocess.Popen(
                    command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, cwd=home, start_new_session=True
                )
            record = {"keeper": get_process_key(psutil.Process(supervisor.pid)), "url": f"http://{HOST}:{port}/api"}
            write_json(home / _RECORD_FILE, record)
    wait_for_server(f"{record['url']}/health", lambda: is_alive(record["keeper"]), home / _LOG_FILE)
    return str(record["url"])


def _supervise_server(home: Path, port: str) -> None:
    settings = {
        "PREFECT_HOME": str(home),
        "PREFECT_API_URL": f"http://{HOST}:{port}/api",
        "PREFECT_SERVER_UI_STATIC_DIRECTORY": str(home / "ui"),
        "PREFECT_SERVER_UI_API_URL": "/api",
        "PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT": "false",
        # By default any web page could call the server, and through a worker run commands.
        "PREFECT_SERVER_API_CORS_ALLOWED_ORIGINS": f"http://{HOST}:{port}",
        "PREFECT_SERVER_API_CSRF_PROTECTION_ENABLED": "true",
        "PREFECT_SERVER_EVENTS_PROACTIVE_GRANULARITY": f"PT{_POLL_SECONDS}S",
        **{f"PREFECT_SERVER_SERVICES_{service}_LOOP_SECONDS": _POLL_SECONDS for service in _POLLING_SERVICES},
    }
    command = [sys.executable, "-c", _PREFECT_LAUNCH_SCRIPT, "server", "start", "--host", HOST, "--port", port]
    server = subprocess.Popen(command, env=os.environ | settings)
    try:
        idle_seconds = 0
        while server.poll() is None and home.exists():
            time.sleep(1)
            with FileLock(home / _LOCK_FILE):
                for lease in (home / _LEASES_DIRECTORY).iterdir():
                    if not is_alive(lease.name):
                        lease.unlink()
                idle_seconds = 0 if any((home / _LEASES_DIRECTORY).iterdir()) else idle_seconds + 1
                if idle_seconds >= _LINGER_SECONDS:
                    (home / _RECORD_FILE).unlink()
                    terminate_process_tree(server)
                    return
    finally:
        terminate_process_tree(server)


if __name__ == "__main__":
    _supervise_server(Path(sys.argv[1]), sys.argv[2])

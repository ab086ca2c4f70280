"""Subprocess management: loopback ports, process identifiers, termination and the exit status of DVC commands."""

import contextlib
import os
import shlex
import socket
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import httpx
import psutil

from overflight.core.errors import InputError

_SIGKILL_STATUS = 137
"""The exit status that a shell reports for SIGKILL. Every status above 128 denotes a signal."""
_SHELL_WRAPPER_SCRIPT = """\
#!/bin/sh
echo {killed} > {record}
SHELL={shell} {shell} "$@"
status=$?
echo $status > {record}
exit $status
"""


@dataclass(frozen=True)
class ShellWrapper:
    """A wrapper script for the user's shell, which writes the exit status of each command to `status_path`.

    DVC exits with the same status for every failure, but runs each command through the program in `SHELL`.
    """

    executable: Path
    status_path: Path

    @property
    def last_status(self) -> int:
        """The status of the last command, or 0 if none has run."""
        return int(self.status_path.read_text() or _SIGKILL_STATUS) if self.status_path.exists() else 0

    @property
    def was_killed(self) -> bool:
        return self.last_status > 128


@contextmanager
def create_shell_wrapper(parent_directory: Path) -> Iterator[ShellWrapper]:
    """Yield a wrapper in a temporary directory under `parent_directory`, which must allow execution."""
    user_shell = os.environ.get("SHELL") or "/bin/sh"
    with TemporaryDirectory(prefix=".partial-", dir=parent_directory) as directory:
        # DVC chooses the options that skip a shell's start-up files by the shell's name.
        shell = ShellWrapper(Path(directory, Path(user_shell).name), Path(directory, "status.txt"))
        shell.executable.write_text(
            _SHELL_WRAPPER_SCRIPT.format(
                killed=_SIGKILL_STATUS, record=shlex.quote(str(shell.status_path)), shell=shlex.quote(user_shell)
            )
        )
        shell.executable.chmod(0o700)
        yield shell


HOST = "127.0.0.1"
_STARTUP_TIMEOUT_SECONDS = 180


def find_free_port(requested_port: int = 0) -> int:
    """Return `requested_port`, or any free port if it is 0. Raise `InputError` if it is in use."""
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind((HOST, requested_port))
        except OSError as error:
            raise InputError(
                f"port {requested_port} is in use. Stop the process that uses it, or pass another port."
            ) from error
        return int(probe.getsockname()[1])


def wait_for_server(url: str, is_running: Callable[[], bool], log_file: object) -> None:
    """Poll `url` until it responds. Raise `InputError` on timeout, or once `is_running` returns False."""
    deadline = time.monotonic() + _STARTUP_TIMEOUT_SECONDS
    with httpx.Client(trust_env=False) as client:
        while is_running() and time.monotonic() < deadline:
            with contextlib.suppress(httpx.TransportError):
                if client.get(url).is_success:
                    return
            time.sleep(0.2)
    raise InputError(f"the server for {url} did not start. See {log_file}.")


def find_owner_process() -> psutil.Process:
    """Return the `dvc` process that runs this stage, or else this process."""
    current_process = psutil.Process()
    for parent in current_process.parents()[:3] if "DVC_STAGE" in os.environ else []:
        if "dvc" in [Path(part).name for part in parent.cmdline()[:3]]:
            return parent
    return current_process


def get_process_key(process: psutil.Process) -> str:
    """Return `PID-STARTTIME` for `process`, which stays unique when the PID is reused."""
    return f"{process.pid}-{int(process.create_time() - psutil.boot_time())}"


def is_alive(process_key: str) -> bool:
    """Return True if the process with `process_key`, from `get_process_key`, is running."""
    try:
        process = psutil.Process(int(process_key.partition("-")[0]))
        return get_process_key(process) == process_key and process.status() != psutil.STATUS_ZOMBIE
    except (psutil.Error, ValueError):
        return False


def terminate_process_tree(root_process: subprocess.Popen[bytes]) -> None:
    """Send SIGTERM to `root_process` and its descendants, and SIGKILL after ten seconds."""
    if root_process.poll() is not None:
        return
    with contextlib.suppress(psutil.NoSuchProcess):
        parent = psutil.Process(root_process.pid)
        processes = [parent, *parent.children(recursive=True)]
        for send_signal in (psutil.Process.terminate, psutil.Process.kill):
            for process in processes:
                with contextlib.suppress(psutil.NoSuchProcess):
                    send_signal(process)
            processes = psutil.wait_procs(processes, timeout=10)[1]

"""Running a command with an empty home directory and only loopback networking, and tracing its connections."""

import re
import shutil
import subprocess
from functools import cache

_TELEMETRY_VARIABLES = (
    "DO_NOT_TRACK",
    "DVC_NO_ANALYTICS",
    "MLFLOW_DISABLE_TELEMETRY",
    "ORT_DISABLE_TELEMETRY",
    "PYTEST_CURRENT_TEST",
)
"""These would disable telemetry regardless of what Overflight does, so they are unset."""
_UNSHARE_COMMAND = ["unshare", "--net", "--map-root-user", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]


@cache
def can_isolate_network():
    has_tools = all(map(shutil.which, ("unshare", "ip", "strace")))
    return has_tools and subprocess.run([*_UNSHARE_COMMAND, "true"], capture_output=True).returncode == 0


def build_isolated_command(command, directory):
    """Wrap `command` in a loopback-only network namespace, with its trace and home directory in `directory`."""
    (directory / "home").mkdir(parents=True)
    trace = ["strace", "-f", "--seccomp-bpf", "-qq", "-e", "trace=connect,sendmmsg", "-o", str(directory / "trace")]
    unset = [
        argument
        for name in ("XDG_CACHE_HOME", "XDG_CONFIG_HOME", "CI", *_TELEMETRY_VARIABLES)
        for argument in ("-u", name)
    ]
    return [*_UNSHARE_COMMAND, *trace, "env", *unset, f"HOME={directory / 'home'}", *map(str, command)]


def find_external_connections(directory):
    """Return the system calls traced in `directory` that resolve a host name or use a non-loopback address."""
    calls = [line for line in (directory / "trace").read_text().splitlines() if "AF_INET" in line]
    return [call for call in calls if "htons(53)" in call or not re.search(r'"(127\.\d+\.\d+\.\d+|::1)"', call)]


def list_home_files(directory):
    """Return the files in `directory / "home"`, except Matplotlib's font cache."""
    return [path for path in (directory / "home").rglob("*") if path.is_file() and path.parent.name != "matplotlib"]

"""Running one of Overflight's commands, with its processor time and peak memory."""

import subprocess
import sys
from pathlib import Path

_LAUNCHER_SCRIPT = """
import os, subprocess, sys
_, status, usage = os.wait4(subprocess.Popen(sys.argv[1:], stdout=subprocess.DEVNULL).pid, 0)
print(status, usage.ru_utime + usage.ru_stime, usage.ru_maxrss)
"""
"""A child's peak memory starts at its parent's, so the command is launched from a small intermediate process."""


def measure_command(*arguments: str | Path, working_directory: Path | None = None) -> tuple[float, float]:
    """Run `overflight` with `arguments`. Return the total CPU seconds, and the largest process's peak RSS in GB."""
    command = [sys.executable, "-m", "overflight", *map(str, arguments)]
    status, seconds, peak = map(
        float,
        subprocess.check_output([sys.executable, "-c", _LAUNCHER_SCRIPT, *command], cwd=working_directory).split(),
    )
    if status:
        sys.exit(f"failed: {command}")
    return seconds, peak / (1e9 if sys.platform == "darwin" else 1e9 / 1024)

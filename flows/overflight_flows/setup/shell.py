"""Subprocess calls of git and DVC."""

import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

from overflight.core.errors import InputError


def _run_command(directory: Path, name: str, program: list[str], arguments: tuple[str, ...]) -> str:
    result = subprocess.run([*program, *arguments], cwd=directory, stdout=subprocess.PIPE, text=True, check=False)
    if result.returncode:
        raise InputError(f"`{name} {' '.join(arguments)}` failed in {directory}. Fix the error above, and run again.")
    return result.stdout.strip()


def run_git(directory: Path, *arguments: str) -> str:
    """Run git with `arguments` in `directory`, and return its standard output."""
    return _run_command(directory, "git", ["git"], arguments)


def run_dvc(directory: Path, *arguments: str) -> str:
    """Run this interpreter's DVC with `arguments` in `directory`, and return its standard output."""
    if not find_spec("dvc"):
        raise ModuleNotFoundError(name="dvc")
    return _run_command(directory, "dvc", [sys.executable, "-m", "dvc"], arguments)

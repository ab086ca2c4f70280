"""Custom networks and losses, which `params.yaml` names by import path. Only training imports them."""

import ast
import difflib
import pkgutil
import re
import sys
import traceback
from collections.abc import Iterator, Sequence
from importlib.util import resolve_name
from pathlib import Path
from typing import Any

from overflight.core.errors import InputError
from overflight.core.settings import normalise_text

_IMPORT_PATH_PATTERN = re.compile(r"[^\W\d]\w*(\.[^\W\d]\w*)*[.:][^\W\d]\w*")


def is_import_path(name: str) -> bool:
    """Return True if `name` is an import path, such as `my_nets.TinyNet` or `my_nets:TinyNet`."""
    return bool(_IMPORT_PATH_PATTERN.fullmatch(name)) and not name.endswith(".py")


def validate_name_or_import_path(name: str, built_in_names: Sequence[str]) -> str:
    """Return the normalised `name` if it is an import path or, case-insensitively, one of `built_in_names`."""
    name = normalise_text(name)
    if is_import_path(name):
        return name
    if name.lower() not in built_in_names:
        close_matches = difflib.get_close_matches(name.lower(), built_in_names, n=1)
        hint = f" (did you mean '{close_matches[0]}'?)" if close_matches else ""
        raise ValueError(
            f"'{name}' is not allowed{hint}. Give one of {', '.join(built_in_names)}, "
            "or an import path such as my_file.MyName"
        )
    return name.lower()


def _get_module_name(import_path: str) -> str:
    return import_path.replace(":", ".").rpartition(".")[0]


def find_source_files(import_path: str, root: Path) -> list[Path]:
    """Return the source file of `import_path`, and the files below `root` that it imports, without running any.

    The module is searched in the directory `root`, and then in the installed packages.
    """
    module = _get_module_name(import_path)
    if not _find_module_file(module, root):
        installed_path = next(
            filter(None, (_find_module_file(module, Path(directory)) for directory in sys.path if directory)), None
        )
        if not installed_path:
            raise InputError(f"there is no module '{module}'. Put {module.replace('.', '/')}.py into the workspace.")
        return [installed_path]
    source_paths = set()
    pending_modules = [module]
    while pending_modules:
        module = pending_modules.pop()
        pending_modules += filter(None, [module.rpartition(".")[0]])
        if (module_path := _find_module_file(module, root)) and module_path not in source_paths:
            source_paths.add(module_path)
            pending_modules += _iter_imported_names(module_path, ".".join(module_path.relative_to(root).parent.parts))
    return sorted(source_paths)


def _find_module_file(module: str, directory: Path) -> Path | None:
    base_path = directory.joinpath(*module.split("."))
    return next((path for path in (base_path / "__init__.py", base_path.with_suffix(".py")) if path.is_file()), None)


def _iter_imported_names(path: Path, package: str) -> Iterator[str]:
    """Yield each name that the file `path` in `package` imports. Any of them may be a module."""
    try:
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                parent = resolve_name("." * node.level + (node.module or ""), package)
                yield from (f"{parent}.{alias.name}" for alias in node.names)
    except (SyntaxError, ImportError) as error:
        raise InputError(f"{path} is not valid Python: {error}. Correct it.") from error


def import_object(import_path: str) -> Any:
    """Import and return the class or function at `import_path`."""
    try:
        return pkgutil.resolve_name(
            f"{_get_module_name(import_path)}:{import_path.replace(':', '.').rpartition('.')[2]}"
        )
    except Exception as error:  # The user's module may raise anything.
        raise create_user_code_error(import_path, "could not be imported", error) from error


def create_user_code_error(import_path: str, problem: str, error: Exception) -> InputError:
    """Wrap `error` from `import_path` in an `InputError` that states `problem` and the module's last frame."""
    location = ""
    for frame, line in traceback.walk_tb(error.__traceback__):
        if frame.f_globals.get("__name__") == _get_module_name(import_path):
            location = f" in {frame.f_code.co_filename}, line {line}"
    return InputError(
        f"{import_path} {problem}{location} ({type(error).__name__}: {error}). Correct it, and run again."
    )

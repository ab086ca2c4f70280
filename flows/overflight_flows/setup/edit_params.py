"""Edits of `params.yaml` that preserve the user's comments and formatting."""

import io
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from itertools import compress
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError

from overflight.core.class_map import ClassMap
from overflight.core.errors import InputError
from overflight.core.files import write_file_atomically, write_text
from overflight_flows.dvc_yaml import sync_dvc_yaml
from overflight_flows.params import validate_params
from overflight_flows.workspace import Workspace


@contextmanager
def _edit_params(workspace: Workspace) -> Iterator[Any]:
    """Yield the parsed `params.yaml` of `workspace`, and write it back only if the result is valid."""
    yaml = YAML()
    buffer = io.StringIO()
    yaml.width = 200
    yaml.preserve_quotes = True
    yaml.representer.add_representer(
        type(None), lambda writer, _: writer.represent_scalar("tag:yaml.org,2002:null", "null")
    )
    content = yaml.load(workspace.params_file.read_bytes())
    yield content
    yaml.dump(content, buffer)
    validate_params(YAML(typ="safe", pure=True).load(buffer.getvalue()), workspace)
    write_text(workspace.params_file, buffer.getvalue())


def add_section(workspace: Workspace, name: str, section: str) -> None:
    """Add the YAML text `section` as the settings of dataset `name`."""
    with _edit_params(workspace) as content:
        content["datasets"].fa.set_block_style()
        content["datasets"][name] = YAML().load(section)


def add_auxiliary_section(
    workspace: Workspace, primary_name: str, name: str, section: str, entry: dict[str, Any]
) -> None:
    """Add `section` for dataset `name`, and `entry` to the `extra` of `primary_name`, unless they exist."""
    with _edit_params(workspace) as content:
        content["datasets"].setdefault(name, YAML().load(section))
        settings = content["datasets"][primary_name]
        if "extra" not in settings:
            settings.insert(1, "extra", {})
        settings["extra"].setdefault(name, entry)


def add_label_groups(workspace: Workspace, name: str, class_map: ClassMap) -> None:
    """Set `promote.labels` of dataset `name` to the model's classes that each label of `class_map` allows."""
    with _edit_params(workspace) as content:
        content["datasets"][name]["promote"]["labels"] = {
            label: list(compress(class_map.target.names, allowed))
            for label, allowed in zip(class_map.source.names, class_map.allowed, strict=True)
        }


def override_params(workspace: Workspace, overrides: Mapping[str, Any]) -> None:
    """Write `overrides`, whose keys are dotted key paths, to `params.yaml` of `workspace`."""
    with _edit_params(workspace) as content:
        for key, value in overrides.items():
            *key_path, last_key = key.split(".")
            section = content
            for part in key_path:
                if not isinstance(section.get(part, {}), dict):
                    section[part] = {}
                section = section.setdefault(part, {})
            if key_path[:1] == ["datasets"] and key_path[1:] and key_path[1] not in workspace.params["datasets"]:
                raise InputError(f"the override {key} names no dataset of {workspace.params_file}. Check its spelling.")
            section[last_key] = value


@contextmanager
def apply_overrides(workspace: Workspace, overrides: Mapping[str, Any] | Sequence[str]) -> Iterator[None]:
    """Write `overrides` (a mapping, or `KEY=VALUE` items) to `params.yaml`, and undo that if the context raises."""
    values = overrides if isinstance(overrides, Mapping) else dict(map(_parse_override, overrides))
    with restore_settings_on_error(workspace) as mark_edited:
        override_params(workspace, values)
        sync_dvc_yaml(workspace)
        mark_edited()
        yield


def _parse_override(text: str) -> tuple[str, Any]:
    key, separator, value = text.partition("=")
    with suppress(YAMLError):
        if separator:
            return key.strip(), YAML(typ="safe", pure=True).load(value)
    raise InputError(f"the override '{text}' is not KEY=VALUE with a YAML value, such as seed=1.")


@contextmanager
def restore_settings_on_error(workspace: Workspace) -> Iterator[Callable[[], None]]:
    """Restore `params.yaml` and `dvc.yaml` of `workspace` if the context raises.

    Yields:
        A function to call after the caller's own edits. If the user changes either file later, neither is restored.
    """
    paths = (workspace.params_file, workspace.root / "dvc.yaml")

    def read_files() -> list[bytes]:
        return [path.read_bytes() for path in paths]

    original_contents = read_files()
    edited_contents: list[bytes] = []
    try:
        yield lambda: edited_contents.extend(read_files())
    except BaseException:
        if edited_contents in ([], read_files()):
            for path, content in zip(paths, original_contents, strict=True):
                with write_file_atomically(path) as temporary_path:
                    temporary_path.write_bytes(content)
        raise

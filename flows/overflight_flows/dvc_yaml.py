"""Generation of `dvc.yaml` from `params.yaml`.

Members are a `foreach` over `params.yaml`, so adding or deleting one needs no new `dvc.yaml`. Adding a dataset, a base,
cross-validation, or a file that a member reads does, and the stage `plan` then raises an error.
"""

import io
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.comments import CommentedMap

from overflight.bundle.layout import DEFAULT_MODEL, MANIFEST_FILENAME, ORIGIN_SUFFIX, STUDENT
from overflight.core.errors import InputError
from overflight.core.files import write_text
from overflight.core.settings import read_yaml
from overflight.core.user_code import find_source_files
from overflight.datasets.dataset import HEADER_FILENAME
from overflight.datasets.prepared import UNLABELLED_DIRECTORY
from overflight.evaluation.report_files import (
    CACHED_NAMES,
    REPORT_FILENAME,
    SCORES_FILENAME,
    UNREGISTERED_REPORT_FILENAME,
)
from overflight_flows.params import Params, load_params
from overflight_flows.stage_versions import write_stage_versions
from overflight_flows.workspace import DatasetPaths, Workspace

Stages = dict[str, dict[str, Any]]

_COMMAND = "overflight stage"
_AUXILIARY_SPLITS = {
    **dict.fromkeys(("train", "fold", "distil", "calibrate", "predict", "fuse", "repair", "tune"), ("train", "val")),
    **dict.fromkeys(("resample", "evaluate"), ("train", "val", "test")),
    "register": ("train", "val"),
}
"""The splits of the auxiliary datasets (key `extra`) that each stage reads."""
_GENERATED_KEYS = ("cmd", "deps", "params", "outs")
_KEY, _ITEM = "${key}", "${item}"
_HEADER_COMMENT = (
    "# `overflight sync` writes the stages that run `overflight stage`, and their plots. It keeps any others.\n"
)
_RELATIVE_WORKSPACE = Workspace(Path())


def sync_dvc_yaml(workspace: Workspace) -> None:
    """Validate `params.yaml`, then rewrite the generated entries of `dvc.yaml` and the stage versions."""
    params = load_params(workspace)
    path = workspace.root / "dvc.yaml"
    _read_dvc_yaml(workspace)  # Raises InputError if the YAML is malformed.
    yaml = YAML()
    yaml.width = 200
    yaml.preserve_quotes = True
    graph = (path.exists() and yaml.load(path.read_bytes())) or yaml.load(f"{_HEADER_COMMENT}stages: {{}}")
    _update_stages(graph.setdefault("stages", {}), _build_stages(params, workspace.root))
    trained_datasets = [
        _RELATIVE_WORKSPACE.get_dataset_paths(name) for name in params.datasets if params.get_ensemble_members(name)
    ]
    metrics = [
        file for paths in trained_datasets for file in (f"{paths.reports}/headline.json", str(paths.val_metrics))
    ]
    metrics += [
        f"{paths.fold_reports}/headline.json"
        for paths in trained_datasets
        if params.datasets[paths.name].cross_validation
    ]
    for section, generated_entries in (("metrics", metrics), ("plots", _build_plots(trained_datasets))):
        entries = generated_entries + [entry for entry in graph.get(section, []) if not _is_generated_report(entry)]
        if not entries:
            graph.pop(section, None)
        elif entries != graph.get(section):
            graph[section] = entries
    buffer = io.StringIO()
    yaml.dump(graph, buffer)
    write_text(path, buffer.getvalue())
    if workspace.plan.exists():
        write_stage_versions(workspace)


def _update_stages(existing_stages: Any, expected_stages: Stages) -> None:
    """Update `existing_stages` in place to match `expected_stages`, preserving user stages, comments and keys."""
    if isinstance(existing_stages, CommentedMap):
        existing_stages.fa.set_block_style()
    for name in [
        name for name, stage in existing_stages.items() if _is_generated_stage(stage) and name not in expected_stages
    ]:
        del existing_stages[name]
    for name, stage in expected_stages.items():
        if not _is_generated_stage(existing_stage := existing_stages.setdefault(name, stage)):
            raise InputError(f"dvc.yaml has a user-defined stage with the reserved name '{name}'. Rename it.")
        if "foreach" in stage:
            existing_stage["foreach"] = stage["foreach"]
        body, expected_body = existing_stage.get("do", existing_stage), stage.get("do", stage)
        for key in _GENERATED_KEYS:
            if key not in expected_body:
                body.pop(key, None)
            elif body.get(key) != expected_body[key]:
                body[key] = expected_body[key]


def is_dvc_yaml_current(workspace: Workspace, params: Params) -> bool:
    """Return True if `dvc.yaml` has the stages that `params` requires, ignoring keys that the user added."""

    def normalise_stage(stage: dict[str, Any]) -> Any:
        return stage.get("foreach"), [stage.get("do", stage).get(key) for key in _GENERATED_KEYS]

    existing_stages = {
        name: normalise_stage(stage)
        for name, stage in _read_dvc_yaml(workspace).get("stages", {}).items()
        if _is_generated_stage(stage)
    }
    return existing_stages == {
        name: normalise_stage(stage) for name, stage in _build_stages(params, workspace.root).items()
    }


def _read_dvc_yaml(workspace: Workspace) -> dict[str, Any]:
    path = workspace.root / "dvc.yaml"
    return (path.exists() and read_yaml(path)) or {}


def _is_generated_stage(stage: dict[str, Any]) -> bool:
    return str(stage.get("do", stage).get("cmd")).startswith(_COMMAND)


def _is_generated_report(entry: Any) -> bool:
    path = Path(entry if isinstance(entry, str) else next(iter(entry)))
    return path.parts[0] == "reports" and (
        path.name in ("headline.json", "metrics.json", "iou.json", "curves.json") or path.name.endswith(".val.json")
    )


def _build_plots(datasets: list[DatasetPaths]) -> list[Any]:
    plots: list[Any] = []
    for paths in datasets:
        bars = {"template": "bar_horizontal", "x": "iou", "y": "class", "title": f"{paths.name}: test IoU"}
        curves = {
            "template": ".dvc/curves.json",
            "x": "step",
            "y": "val_miou",
            "title": f"{paths.name}: members on val",
        }
        plots += [{f"{paths.reports}/iou.json": bars}, {f"{paths.reports}/curves.json": curves}]
    return plots


def _declare_uncached_output(path: Path) -> dict[str, Any]:
    """Declare `path` as an output that only its stage can create. `persist` excludes it from DVC's run cache."""
    options = CommentedMap(cache=False, persist=True)
    options.fa.set_flow_style()
    return {str(path): options}


def _build_stages(params: Params, root: Path) -> Stages:
    names = [name for name in params.datasets if params.has_stages(name)]
    members = [member for dataset in params.datasets.values() for member in dataset.members.values()]
    glove_files = sorted({str(file) for member in members if (file := member.graph.glove_file)})
    start_manifests = sorted(
        {f"{member.start}/{MANIFEST_FILENAME}" for member in members if member.start not in (None, DEFAULT_MODEL)}
    )
    networks = [network for dataset in params.datasets.values() for network in dataset.networks.values()]
    source_paths = {
        file for network in networks for path in network.import_paths for file in find_source_files(path, root)
    }
    user_code = sorted(file.relative_to(root).as_posix() for file in source_paths if _is_workspace_file(file, root))
    headers = [str(_RELATIVE_WORKSPACE.get_dataset_paths(name).data / HEADER_FILENAME) for name in names]
    stages: Stages = {
        "plan": {
            "cmd": f"{_COMMAND} plan",
            "deps": ["params.yaml", *headers, *glove_files, *start_manifests, *user_code],
            "outs": [_declare_uncached_output(_RELATIVE_WORKSPACE.plan)],
        },
    }
    for name in names:
        stages |= _build_dataset_stages(_RELATIVE_WORKSPACE.get_dataset_paths(name), params)
    return stages


def _is_workspace_file(file: Path, root: Path) -> bool:
    """Return True if `file` is under `root` and not installed in a virtual environment there."""
    return file.is_relative_to(root) and "site-packages" not in file.parts


def _build_dataset_stages(paths: DatasetPaths, params: Params) -> Stages:
    name = paths.name
    settings = params.datasets[paths.name]
    base = _RELATIVE_WORKSPACE.get_dataset_paths(settings.base) if settings.base else None
    member_sources = [
        member_source
        for member_source in (base, paths)
        if member_source and params.datasets[member_source.name].members
    ]
    train, val, test = (paths.prepared / split for split in ("train", "val", "test"))
    plan = _RELATIVE_WORKSPACE.plan / name

    def build_stage(kind: str, deps: list[Path], keys: str, outs: list[Any], member: str = "") -> dict[str, Any]:
        if settings.extra and kind in _AUXILIARY_SPLITS:
            deps = deps + [
                _RELATIVE_WORKSPACE.get_dataset_paths(auxiliary_name).prepared / split
                for auxiliary_name in settings.extra
                for split in _AUXILIARY_SPLITS[kind]
            ]
            deps += [
                _RELATIVE_WORKSPACE.get_dataset_paths(auxiliary_name).data
                for auxiliary_name in settings.extra
                if kind == "evaluate"
            ]
            keys += " extra"
        tracked_params = [key if key == "seed" else f"datasets.{name}.{key}" for key in keys.split()]
        tracked_params += [
            f"datasets.{auxiliary_name}.about" for auxiliary_name in settings.extra if kind == "evaluate"
        ]
        entries = {
            "cmd": f"{_COMMAND} {kind} {name} {member}".strip(),
            "deps": [str(path) for path in (*deps, _RELATIVE_WORKSPACE.get_fingerprint_path(kind))],
            "params": tracked_params,
            "outs": [out if isinstance(out, dict) else str(out) for out in outs],
        }
        return {key: value for key, value in entries.items() if value}

    def build_foreach_stage(
        member_source: DatasetPaths, kind: str, deps: list[Path], keys: str, out: Path, section: str = "members"
    ) -> Any:
        return {
            "foreach": f"${{datasets.{member_source.name}.{section}}}",
            "do": build_stage(kind, deps, keys, [out / _KEY], _KEY),
        }

    stages = {"prepare": build_stage("prepare", [plan / "ready", paths.data], "prepare", [paths.prepared])}
    if not params.get_ensemble_members(name):
        return {f"prepare-{name}": stages["prepare"]}
    if settings.members:
        stages["resample"] = build_stage(
            "resample", [train], "seed resample", [paths.class_locations, paths.crop_preview]
        )
        inputs = [train, val, paths.class_locations, plan / "inputs" / _KEY]
        stages["train"] = build_foreach_stage(paths, "train", inputs, f"seed resample members.{_KEY}", paths.members)
        stages["predict"] = build_foreach_stage(
            paths, "predict", [val, paths.members / _KEY], "predict", paths.val_predictions
        )
    if base:
        inputs = [val, test, base.prepared / "train", base.members / _KEY]
        stages["reuse"] = build_foreach_stage(base, "predict", inputs, "predict", paths.val_predictions)
    selection_deps = [val, paths.val_predictions, paths.fusion_settings]
    stages["fuse"] = build_stage(
        "fuse", selection_deps[:2], "seed predict select fuse", [paths.fusion, paths.fusion_settings]
    )
    stages["repair"] = build_stage("repair", selection_deps, "seed select repair", [paths.repair])
    full_splits = [train, val, *(paths.prepared / UNLABELLED_DIRECTORY / split for split in ("train", "val"))]
    members = [member_source.members for member_source in member_sources]
    inputs = [*full_splits[:3], *selection_deps[1:], *members, plan / "inputs" / STUDENT]
    stages["distil"] = build_stage("distil", inputs, "seed resample predict student", [paths.student])
    stages["tune"] = build_stage(
        "tune", [val, paths.student], "seed select repair", [paths.student_spec, paths.val_metrics]
    )
    auxiliary = []
    if settings.classifiers:
        stages["classify"] = build_foreach_stage(
            paths, "classify", full_splits, f"seed classifiers.{_KEY}", paths.classifiers, "classifiers"
        )
        auxiliary += [paths.classifiers]
    if settings.answerers:
        stages["features"] = build_stage("features", full_splits, "seed features", [paths.features])
        inputs = [*full_splits, paths.features]
        stages["questions"] = build_foreach_stage(
            paths, "questions", inputs, f"seed answerers.{_KEY}", paths.answerers, "answerers"
        )
        auxiliary += [paths.features, paths.answerers]
    model_deps = [paths.student, paths.student_spec, *auxiliary]
    stages["calibrate"] = build_stage("calibrate", [*full_splits, *model_deps], "limits", [paths.calibration])
    inputs = [
        paths.data,
        paths.prepared,
        paths.val_predictions,
        paths.fusion,
        paths.repair,
        *members,
        *model_deps,
        paths.calibration,
    ]
    report_files = [paths.reports / filename for filename in CACHED_NAMES]
    stages["evaluate"] = build_stage("evaluate", inputs, "predict about", [paths.bundle, *report_files])
    # It runs wherever the registry may be empty: in a clone, or after `dvc pull`.
    inputs = [paths.bundle, paths.val_predictions, paths.student, *auxiliary]
    inputs += [paths.reports / SCORES_FILENAME, paths.reports / UNREGISTERED_REPORT_FILENAME]
    inputs += [paths.resolved_settings, paths.registration_marker]
    outputs = [paths.bundle.with_name(f"{name}{ORIGIN_SUFFIX}"), paths.reports / REPORT_FILENAME]
    stages["register"] = build_stage("register", inputs, "", list(map(_declare_uncached_output, outputs)))
    if folds := settings.cross_validation:
        inputs = [train, val, plan / "inputs" / folds.member]
        keys = f"seed resample cross_validation members.{folds.member}"
        fold_stage = build_stage("fold", inputs, keys, [paths.folds / _ITEM], _ITEM)
        stages["fold"] = {"foreach": list(range(folds.folds)), "do": fold_stage}
        inputs = [paths.data, train, val, *(paths.folds / str(index) for index in range(folds.folds))]
        stages["audit"] = build_stage("audit", inputs, "seed cross_validation", [paths.fold_reports])
    return {f"{kind}-{name}": definition for kind, definition in stages.items()}

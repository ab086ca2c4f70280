"""The commands that create or need a workspace."""

from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable
from pathlib import Path

from overflight.cli import importing
from overflight.cli.options import parse_positive_int


def add_commands(add_parser: Callable[..., ArgumentParser]) -> None:
    """Register the workspace commands through `add_parser`."""
    init_parser = add_parser("init", help="create a workspace, which is a git and DVC repository for training")
    init_parser.add_argument("folder", type=Path, metavar="DIR", help="a new or empty directory")
    init_parser.add_argument(
        "--profile",
        choices=("demo", "cpu", "gpu"),
        default="demo",
        help="the settings that imported datasets start with; demo, the default, also generates two small datasets",
    )
    init_parser.set_defaults(run=_run_init)

    importing.add_command(add_parser)

    check_parser = add_parser("check", help="show a dataset's class statistics and every error")
    check_parser.add_argument("name", metavar="NAME", help="an imported dataset")
    check_parser.set_defaults(run=_run_check)

    audit_parser = add_parser(
        "audit", help="cross-validate a dataset, and rank the images whose labels are likely wrong"
    )
    audit_parser.add_argument("name", metavar="NAME", help="an imported dataset")
    audit_parser.add_argument("--member", help="the member to train for each fold; by default the first")
    audit_parser.add_argument("--folds", type=parse_positive_int, metavar="N", help="the number of folds; by default 3")
    audit_parser.set_defaults(run=_run_audit)

    add_parser("sync", help="check params.yaml, and update dvc.yaml to agree with it").set_defaults(run=_run_sync)
    add_parser("demo", help="generate and import the two demo datasets, if they are missing").set_defaults(
        run=_run_demo
    )

    ui_parser = add_parser(
        "ui", help="serve MLflow and Prefect on this machine only, with the pipeline as a deployment"
    )
    ui_parser.add_argument(
        "--prefect-port", type=_parse_port, default=4200, metavar="PORT", help="Prefect's port; by default 4200"
    )
    ui_parser.add_argument(
        "--mlflow-port", type=_parse_port, default=5000, metavar="PORT", help="MLflow's port; by default 5000"
    )
    ui_parser.set_defaults(run=_run_ui)

    stage_parser = add_parser("stage", help="run one stage of the pipeline; DVC calls this for you")
    stage_parser.add_argument("stage", metavar="STAGE", help="the kind of stage, such as train")
    stage_parser.add_argument(
        "names", nargs="*", metavar="NAME", help="the dataset, and then the member if the stage has one"
    )
    stage_parser.set_defaults(run=_run_stage)


def _parse_port(text: str) -> int:
    if not text.isdecimal() or not 0 < int(text) < 2**16:
        raise ArgumentTypeError(f"expected a port from 1 to 65535, but got {text!r}")
    return int(text)


def _run_init(options: Namespace) -> None:
    from overflight_flows.setup.init import create_workspace

    create_workspace(options.folder, options.profile)
    next_command = "dvc repro" if options.profile == "demo" else "overflight import --help"
    print(f"Made a workspace in {options.folder}. Go there and run: {next_command}")


def _run_check(options: Namespace) -> int:
    from overflight.datasets.check import check_dataset
    from overflight.datasets.dataset import load_dataset
    from overflight_flows.params import load_params
    from overflight_flows.workspace import Workspace

    workspace = Workspace.find()
    paths = workspace.get_dataset_paths(options.name)
    dataset_params = load_params(workspace).datasets.get(options.name)
    report = check_dataset(
        load_dataset(paths.data),
        all_classes=not dataset_params or dataset_params.prepare.all_classes,
        allow_overlap=bool(dataset_params and dataset_params.prepare.allow_overlap),
    )
    print(report.format_text())
    return int(bool(report.errors) or report.has_leakage)


def _run_audit(options: Namespace) -> int:
    from overflight_flows.setup.audit import run_audit
    from overflight_flows.workspace import Workspace

    return run_audit(Workspace.find(), options.name, options.member, options.folds)


def _run_sync(options: Namespace) -> None:
    from overflight_flows.setup.upgrade import sync_workspace
    from overflight_flows.workspace import Workspace

    sync_workspace(Workspace.find())
    print("params.yaml is valid, and dvc.yaml agrees with it.")


def _run_demo(options: Namespace) -> None:
    from overflight_flows.setup.add_dataset import add_demo_datasets
    from overflight_flows.workspace import Workspace

    add_demo_datasets(Workspace.find())


def _run_ui(options: Namespace) -> None:
    from overflight_flows.services.ui import serve_ui
    from overflight_flows.workspace import Workspace

    serve_ui(Workspace.find(), options.prefect_port, options.mlflow_port)


def _run_stage(options: Namespace) -> None:
    from overflight_flows.stages.runner import run_stage

    run_stage(options.stage, options.names)

"""`overflight audit`: configuration and execution of a dataset's cross-validation."""

import subprocess
import sys

from overflight.core.errors import InputError
from overflight.datasets.folds import CrossValidationSettings
from overflight_flows.dvc_yaml import sync_dvc_yaml
from overflight_flows.params import load_params
from overflight_flows.setup.edit_params import override_params
from overflight_flows.workspace import Workspace


def run_audit(workspace: Workspace, name: str, member: str | None, fold_count: int | None) -> int:
    """Write the cross-validation settings of dataset `name` to `params.yaml`, and run its stages.

    `member` and `fold_count` override the existing settings. The default is the first multi-class member.

    Returns:
        0 if DVC succeeds, otherwise 1.
    """
    datasets = {key: dataset for key, dataset in load_params(workspace).datasets.items() if dataset.members}
    if name not in datasets:
        raise InputError(
            f"{workspace.params_file} has no dataset '{name}' with members. Give one of: {', '.join(datasets)}"
        )
    existing_settings = datasets[name].cross_validation
    default_member = next((key for key, settings in datasets[name].members.items() if not settings.specialty), "")
    overrides = {key: value for key, value in {"member": member, "folds": fold_count}.items() if value is not None}
    if not existing_settings or overrides:
        settings = (existing_settings or CrossValidationSettings(member=default_member)).model_dump() | overrides
        override_params(workspace, {f"datasets.{name}.cross_validation": settings})
    sync_dvc_yaml(workspace)
    return min(abs(subprocess.call([sys.executable, "-m", "dvc", "repro", f"audit-{name}"], cwd=workspace.root)), 1)

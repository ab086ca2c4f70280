"""The entry point of `overflight stage`, which DVC calls."""

import importlib
import os

from overflight.core.cpu import get_thread_environment
from overflight.core.errors import InputError
from overflight.core.memory import disable_malloc_trim, raise_gc_threshold
from overflight_flows.services.prefect_server import connect_prefect
from overflight_flows.services.run_lock import join_run
from overflight_flows.stage_versions import STAGE_VERSIONS
from overflight_flows.workspace import Workspace

_PLAN_STAGE = "plan"
"""This stage needs no Prefect server, so that an error in the settings is reported immediately."""
_IN_PROCESS_TRAINING_STAGES = ("classify", "features", "questions")


def run_stage(stage: str, arguments: list[str]) -> None:
    """Call the `run` function of `stage` with `arguments`, on the shared Prefect server if it is a flow."""
    os.chdir(Workspace.find().root)
    expected_count = (
        0 if stage == _PLAN_STAGE else 2 if stage in ("train", "predict", "fold", "classify", "questions") else 1
    )
    if stage not in (_PLAN_STAGE, *STAGE_VERSIONS) or len(arguments) != expected_count:
        raise InputError(
            f"there is no stage '{' '.join([stage, *arguments])}'. Run `overflight sync`, then `dvc repro`."
        )
    if stage in _IN_PROCESS_TRAINING_STAGES:
        os.environ.update(get_thread_environment() | dict(os.environ))
    disable_malloc_trim()
    raise_gc_threshold()
    join_run(Workspace.find())
    if stage != _PLAN_STAGE:
        # Prefect reads its settings when it is imported, so the stage's module is imported after this.
        connect_prefect(Workspace.find().state)
    importlib.import_module(f"overflight_flows.stages.{stage}").run(*arguments)

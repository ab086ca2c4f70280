"""The whole pipeline as one Prefect flow, which `prefect.yaml` deploys."""

import os
import subprocess
import sys
import threading
from contextlib import ExitStack
from typing import Any

from dvc.repo import Repo
from networkx import descendants, topological_sort
from prefect import flow, get_run_logger, task
from prefect.artifacts import create_table_artifact
from prefect.cache_policies import NO_CACHE

from overflight.core.errors import EXIT_TEMPFAIL, InputError, TransientError
from overflight.core.files import read_json
from overflight.evaluation.report_files import REPORT_FILENAME, SCORES_FILENAME
from overflight_flows.services.cluster import SCHEDULER_VARIABLE, count_slots, get_scheduler_address
from overflight_flows.services.processes import create_shell_wrapper
from overflight_flows.services.run_lock import acquire_run_lock
from overflight_flows.stage_versions import write_stage_versions
from overflight_flows.workspace import Workspace

_PLAN_STAGE = "plan"
_RETRY_DELAYS_SECONDS = [5.0, 30.0, 120.0]


@flow(name="pipeline")
def pipeline(
    dataset: str | None = None, overrides: list[str] | dict[str, Any] | None = None, scheduler: str | None = None
) -> None:
    """Run each stale stage of `dvc.yaml` as a task. DVC alone decides whether a stage is stale.

    Args:
        dataset: Run only this dataset's stages. By default, those of all.
        overrides: Values to write into `params.yaml`, as items like `datasets.land.members.unet.steps=300`, or as an
            object in the JSON tab. They stay only if the run succeeds.
        scheduler: The address of a Dask scheduler, whose workers then train members in parallel.
    """
    workspace = Workspace.find()
    with acquire_run_lock(workspace) as environment, ExitStack() as stack:
        if overrides:
            # Validating settings imports most of the library, which a run with nothing to do never needs.
            from overflight_flows.setup.edit_params import apply_overrides

            stack.enter_context(apply_overrides(workspace, overrides))
        stages = run_stages(workspace, dataset and f"register-{dataset}", environment, scheduler)
    for name in (stage.removeprefix("register-") for stage in stages if stage.startswith("register-")):
        publish_scores(workspace, name)


def run_stages(
    workspace: Workspace, target: str | None, environment: dict[str, str], scheduler: str | None = None
) -> list[str]:
    """Run the stale stages that `target` needs (None: all stale stages) as tasks of the current flow.

    Args:
        workspace: The workspace, whose run lock the caller holds.
        target: The name of the last stage.
        environment: The variables that `acquire_run_lock` yielded.
        scheduler: The address of a Dask scheduler. By default OVERFLIGHT_DASK_SCHEDULER.

    Returns:
        The names of all stages that `target` needs, stale or not.
    """
    if workspace.plan.exists():
        write_stage_versions(workspace)
    dependencies = _read_stage_dependencies(workspace, target)
    stale_stages = _find_stale_stages(workspace, dependencies)
    if _PLAN_STAGE in stale_stages:
        # Every stage follows `plan`, but most changes to the settings leave most of its files as they were.
        _create_stage_task(_PLAN_STAGE)(_PLAN_STAGE, environment)
        stale_stages = _find_stale_stages(workspace, dependencies)
    if not stale_stages:
        get_run_logger().info("Every stage is up to date.")
    elif address := scheduler or get_scheduler_address():
        _run_stages_concurrently(stale_stages, environment | {SCHEDULER_VARIABLE: address}, count_slots(address))
    else:
        for name in stale_stages:
            _create_stage_task(name)(name, environment)
    return list(dependencies)


def _read_stage_dependencies(workspace: Workspace, target: str | None) -> dict[str, list[str]]:
    """Return the dependencies of each stage that `target` needs (None: of all stages), in topological order."""
    with Repo(str(workspace.root)) as repo:
        graph = repo.index.graph
        stages = [stage for stage in reversed(list(topological_sort(graph))) if stage.cmd]
        if target:
            final_stage = next((stage for stage in stages if stage.addressing == target), None)
            if final_stage is None:
                raise InputError(f"dvc.yaml has no stage '{target}'. Check the name of the dataset.")
            # In DVC's graph, an edge leads from a stage to what it depends on.
            stages = [stage for stage in stages if stage is final_stage or stage in descendants(graph, final_stage)]
        return {
            stage.addressing: [dependency.addressing for dependency in graph[stage] if dependency.cmd]
            for stage in stages
        }


def _find_stale_stages(workspace: Workspace, dependencies: dict[str, list[str]]) -> dict[str, list[str]]:
    """Reduce `dependencies` to the stages that `dvc status` lists, and those that follow them."""
    with Repo(str(workspace.root)) as repo:
        changed_stages = repo.status(list(dependencies)) if dependencies else {}
    stale_stages: dict[str, list[str]] = {}
    for name, upstream_stages in dependencies.items():
        stale_upstream = [upstream for upstream in upstream_stages if upstream in stale_stages]
        if name in changed_stages or stale_upstream:
            stale_stages[name] = stale_upstream
    return stale_stages


def _run_stages_concurrently(dependencies: dict[str, list[str]], environment: dict[str, str], slot_count: int) -> None:
    """Run up to `slot_count` training stages on the cluster and one other stage locally. DVC always runs locally."""
    remote_semaphore = threading.Semaphore(slot_count)
    local_semaphore = threading.Semaphore(1)

    def run_with_semaphore(name: str, environment: dict[str, str]) -> None:
        with remote_semaphore if name.startswith("train-") else local_semaphore:
            _reproduce_stage(name, environment)

    futures: dict[str, Any] = {}
    for name, upstream_stages in dependencies.items():
        futures[name] = _create_stage_task(name, run_with_semaphore).submit(
            name, environment, wait_for=[futures[dependency] for dependency in upstream_stages]
        )
    for future in futures.values():
        future.wait()
    for future in futures.values():
        future.result()


def _reproduce_stage(stage: str, environment: dict[str, str]) -> None:
    command = [sys.executable, "-m", "dvc", "--wait-for-lock", "repro", "--single-item", "--", stage]
    with create_shell_wrapper(Workspace.find().state) as shell:
        with subprocess.Popen(
            command,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            env=os.environ | environment | {"SHELL": str(shell.executable)},
        ) as process:
            for line in filter(None, map(str.rstrip, process.stdout or ())):
                get_run_logger().info(line)
        if process.returncode:
            is_transient = process.returncode < 0 or shell.was_killed or shell.last_status == EXIT_TEMPFAIL
            raise (TransientError if is_transient else InputError)(
                f"the stage {stage} failed. See the log of its task."
            )


def _is_transient(_: Any, __: Any, state: Any) -> bool:
    return isinstance(state.data, TransientError)


def _create_stage_task(name: str, function: Any = _reproduce_stage) -> Any:
    return task(
        function,
        name=name,
        task_run_name=name,
        cache_policy=NO_CACHE,
        retries=len(_RETRY_DELAYS_SECONDS),
        retry_delay_seconds=_RETRY_DELAYS_SECONDS,
        retry_condition_fn=_is_transient,
    )


def publish_scores(workspace: Workspace, dataset: str) -> None:
    """Publish the scores of `dataset` and the path of its report as an artifact of the current flow run."""
    reports = workspace.get_dataset_paths(dataset).reports.resolve()
    scores = read_json(reports / SCORES_FILENAME)

    def to_percent(value: float | None) -> float | None:
        return value and round(100 * value, 1)

    table = [
        {
            "model": name,
            "val mIoU": to_percent(scores["val"][name]["miou"]),
            "test mIoU": to_percent(row["miou"]),
            "test road clDice": to_percent(row["connectivity"].get("road", {}).get("cldice")),
        }
        for name, row in scores["test"].items()
    ]
    description = f"Scores of {dataset}. The report is `{reports / REPORT_FILENAME}`."
    create_table_artifact(table, f"scores-{dataset}".lower().replace("_", "-"), description)

"""Task submission to a Dask scheduler, whose workers share the workspace's file system."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

from overflight.core.errors import InputError, TransientError

SCHEDULER_VARIABLE = "OVERFLIGHT_DASK_SCHEDULER"
_GPU_RESOURCE = "GPU"
_CONNECT_TIMEOUT_SECONDS = 15

Item = TypeVar("Item")
Result = TypeVar("Result")


def get_scheduler_address() -> str | None:
    """Return the value of OVERFLIGHT_DASK_SCHEDULER, or None if it is unset or empty."""
    return os.environ.get(SCHEDULER_VARIABLE) or None


@contextmanager
def _connect_client(address: str) -> Iterator[Any]:
    from distributed import Client

    try:
        client = Client(address, timeout=_CONNECT_TIMEOUT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise TransientError(
            f"cannot connect to a Dask scheduler at {address}. Start it, or omit the address."
        ) from error
    with client:
        yield client


def count_slots(address: str) -> int:
    """Return the total thread count of the workers of the scheduler at `address`, at least 1."""
    with _connect_client(address) as client:
        return max(sum(client.nthreads().values()), 1)


def map_on_cluster(
    address: str, name: str, function: Callable[[Item], Result], items: Sequence[Item], gpu_count: int = 0
) -> list[Result]:
    """Run `function` on each of `items` as a Prefect task. Dask reschedules the task of a lost worker.

    Args:
        address: The scheduler's address.
        name: The task name in Prefect's UI.
        function: A function that the workers can import.
        items: The argument of each call.
        gpu_count: The amount of the resource `GPU` that each task reserves, if any worker declares it.
    """
    from dask.base import annotate
    from distributed import KilledWorker
    from prefect import flow, task
    from prefect.cache_policies import NO_CACHE
    from prefect_dask.task_runners import DaskTaskRunner

    with _connect_client(address) as client:
        workers = client.scheduler_info(n_workers=-1)["workers"].values()
    max_worker_gpus = max((worker["resources"].get(_GPU_RESOURCE, 0) for worker in workers), default=0)
    if 0 < max_worker_gpus < gpu_count:
        raise InputError(
            f"the task '{name}' needs {gpu_count} GPUs, but no Dask worker has more than {max_worker_gpus:g}. "
            f"Lower 'devices', or start a worker with --resources GPU={gpu_count}."
        )
    resources = {_GPU_RESOURCE: gpu_count} if gpu_count and max_worker_gpus else {}
    remote_task = task(name=name, cache_policy=NO_CACHE, persist_result=False)(function)
    results: list[Result] = []

    @flow(name="cluster", flow_run_name=name, task_runner=DaskTaskRunner(address=address))
    def submit_tasks() -> None:
        with annotate(resources=resources):
            futures = [remote_task.submit(item) for item in items]
        results.extend(future.result() for future in futures)

    try:
        submit_tasks()
    except KilledWorker as error:
        raise TransientError(
            f"several Dask workers died while running '{name}'. They may have run out of memory."
        ) from error
    return results

"""Running library functions as Prefect tasks."""

from collections.abc import Callable
from typing import ParamSpec, TypeVar

from prefect import task
from prefect.cache_policies import NO_CACHE

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def wrap_as_task(name: str, function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Wrap `function` as the task `name`. Prefect never hashes or stores arguments or results: only DVC caches."""

    def call_task(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        results: list[Result] = []

        @task(name=name, task_run_name=name, cache_policy=NO_CACHE, persist_result=False)
        def run_function() -> None:
            results.append(function(*args, **kwargs))

        run_function()
        return results[0]

    return call_task

"""Progress bars on standard error, for a terminal or a log file."""

import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, TypeVar

from tqdm import tqdm

from overflight.core.cpu import get_cpu_count

InputT = TypeVar("InputT")
ResultT = TypeVar("ResultT")

_CHUNK_SIZE = 256
_MAX_THREADS = 8

ProgressCallback = Callable[[str, int, int], None]
"""Takes the label of a step, its completed units and its total units."""
_callbacks: list[ProgressCallback] = []


@contextmanager
def report_progress(callback: ProgressCallback) -> Iterator[None]:
    """Call `callback` whenever a progress bar of this process starts or advances. An exception in it ends the work."""
    _callbacks.append(callback)
    try:
        yield
    finally:
        _callbacks.remove(callback)


class _ProgressBar(tqdm):  # type: ignore[type-arg]
    def update(self, n: float | None = 1) -> bool | None:
        was_displayed = super().update(n or 0)
        for callback in _callbacks:
            callback(self.desc, int(self.n), int(self.total or 0))
        return was_displayed


def create_progress_bar(label: str, total: int, **options: Any) -> "tqdm[Any]":
    """Return a tqdm bar named `label` for `total` steps. It appears after 2 s, and updates a log every 20 s."""
    for callback in _callbacks:
        callback(label, 0, total)
    return _ProgressBar(desc=label, total=total, delay=2, mininterval=0.2 if sys.stderr.isatty() else 20, **options)


def map_with_progress(
    function: Callable[[InputT], ResultT], inputs: Sequence[InputT], label: str, *, use_threads: bool = True
) -> list[ResultT]:
    """Apply `function` to each of `inputs` under a progress bar named `label`, and return the results in order.

    Set `use_threads` to False if `function` already uses every core, or is not thread-safe.
    """
    results: list[ResultT] = []
    worker_count = min(get_cpu_count(), _MAX_THREADS)
    with create_progress_bar(label, len(inputs)) as bar, ThreadPoolExecutor(worker_count) as pool:
        for start in range(0, len(inputs), _CHUNK_SIZE):
            chunk = inputs[start : start + _CHUNK_SIZE]
            for result in pool.map(function, chunk) if use_threads else map(function, chunk):
                results.append(result)
                bar.update()
    return results

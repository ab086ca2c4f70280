"""The CPU cores that are available to this process, and thread settings for them."""

from functools import cache

from joblib import cpu_count


@cache
def get_cpu_count() -> int:
    """Return the number of CPU cores, limited by the process's affinity and its container's quota."""
    return int(cpu_count())


def get_thread_environment(process_count: int = 1) -> dict[str, str]:
    """Return the OpenMP environment variables that divide the cores among `process_count` PyTorch processes.

    By default an idle OpenMP thread busy-waits for a long time, which starves the other threads on a loaded machine.
    """
    thread_count = max(1, get_cpu_count() // process_count)
    return {"OMP_NUM_THREADS": str(thread_count), "OMP_WAIT_POLICY": "PASSIVE", "GOMP_SPINCOUNT": "10000"}

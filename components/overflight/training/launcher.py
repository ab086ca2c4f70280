"""Launching one member's training: a JSON job specification, and the subprocesses that execute it.

Training never runs in the caller's process. A Dask worker may not fork, and DDP needs one process per device.
"""

import os
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

from pydantic import BaseModel

from overflight.core.cpu import get_thread_environment
from overflight.core.errors import InputError, TransientError
from overflight.core.files import write_text
from overflight.datasets.auxiliary import AuxiliaryDataset
from overflight.datasets.folds import Fold
from overflight.inference.member import MemberRecord

EXIT_INPUT_ERROR = 65
"""The exit status of a worker that has written an `InputError` message to `Job.error_path`."""


class Job(BaseModel):
    """The inputs of a training worker. Paths are absolute."""

    record: MemberRecord
    train: Path
    val: Path
    pseudo_labels: Path | None = None
    """For a student: the directory of its teacher's pseudo-labels."""
    int8: bool = False
    """For a student: store its transformer in 8 bits."""
    anchors: Path
    extra: list[AuxiliaryDataset] = []
    vectors: list[list[float]] | None = None
    start: Path | None = None
    """The directory of the member that supplies the initial weights."""
    keep_last: bool = False
    """Keep the last epoch, and not the best on `val`."""
    fold: Fold | None = None
    """In cross-validation, it replaces `train`, `val` and `anchors`."""
    user_code: Path | None = None
    """The directory from which user-defined networks and losses are imported."""
    token_cache: Path | None = None
    checkpoint: Path
    """Named after the settings, data and code, so that it never belongs to another run."""
    out: Path

    @property
    def curves_path(self) -> Path:
        """The JSON file with the metrics of the completed epochs."""
        return self.checkpoint.with_suffix(".curves.json")

    @property
    def error_path(self) -> Path:
        return self.checkpoint.with_suffix(".fault.txt")


def launch_job(job: Job) -> None:
    """Run `job` in one subprocess per device, and wait. The subprocesses exit if this process ends for any reason."""
    device_count = job.record.settings["devices"]
    job.error_path.unlink(missing_ok=True)
    with TemporaryDirectory(prefix="overflight-") as temporary_directory, ExitStack() as stack:
        job_path = Path(temporary_directory, "job.json")
        write_text(job_path, job.model_dump_json())
        environment = get_thread_environment(device_count) | dict(os.environ)
        if device_count > 1:
            loopback_interface = "lo0" if sys.platform == "darwin" else "lo"
            environment = {
                "GLOO_SOCKET_IFNAME": loopback_interface,
                "NCCL_SOCKET_IFNAME": loopback_interface,
            } | environment
        command = [sys.executable, "-P", "-m", "overflight.training.worker", str(job_path)]
        processes = [
            stack.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, env=environment | rank_environment))
            for rank_environment in (
                [{"LOCAL_RANK": str(rank)} for rank in range(device_count)] if device_count > 1 else [{}]
            )
        ]
        while None in (exit_codes := [process.poll() for process in processes]) and not any(exit_codes):
            time.sleep(0.1)
    if job.error_path.exists():
        message = job.error_path.read_text(encoding="utf-8")
        job.error_path.unlink()
        raise InputError(message) if EXIT_INPUT_ERROR in exit_codes else TransientError(message)
    if any(exit_codes):
        raise TransientError(
            f"training exited with status {next(filter(None, exit_codes))}. "
            "If the process was killed, it may have run out of memory. Run again to resume from the last checkpoint."
        )

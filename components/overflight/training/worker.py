"""The entry point of a training subprocess: `python -m overflight.training.worker JOB.json`."""

import logging
import os
import signal
import sys
import threading
from contextlib import suppress
from pathlib import Path

from overflight.core.errors import InputError
from overflight.core.files import write_text
from overflight.core.memory import raise_gc_threshold
from overflight.training.launcher import EXIT_INPUT_ERROR, Job

log = logging.getLogger("overflight")


def _exit_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)  # The parent holds this pipe open and never writes.
    os._exit(1)


def main(job_path: Path) -> int:
    """Run the `Job` in `job_path`, and return the exit status. Expected errors are written to `Job.error_path`."""
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    log.addHandler(logging.StreamHandler())
    log.setLevel(logging.INFO if os.environ.get("LOCAL_RANK", "0") == "0" else logging.ERROR)
    log.propagate = False
    raise_gc_threshold()
    from overflight.training.job import (  # PyTorch loads faster after the GC change.
        init_process_group,
        run_training_job,
    )

    job = Job.model_validate_json(job_path.read_bytes())
    try:
        if (device_count := job.record.settings["devices"]) > 1:
            init_process_group(job_path, device_count)
        run_training_job(job)
    except InputError as error:
        write_text(job.error_path, str(error))
        return EXIT_INPUT_ERROR
    except OSError as error:
        message = f"{error}. Check the free disk space. The next run resumes from the last checkpoint."
        with suppress(OSError):
            write_text(job.error_path, message)
            return 1
        log.error(message)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))

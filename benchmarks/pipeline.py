"""Measure a whole `dvc repro` of the `cpu` profile on a labelled folder: processor time, sizes and scores. Linux only.

    python benchmarks/pipeline.py SOURCE --classes SCHEME --splits CSV --out DIR 24dbc5d:5 :1.5 :5

Each run is COMMIT:MINUTES or COMMIT:MINUTES:SEED, where an empty commit means this checkout. Times are also given as a
ratio to the first run's. They include Prefect's server. Put `taskset -c 0` before the command to use one core. A run
that DIR already holds is only printed.
"""

import argparse
import ctypes
import os
import resource
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from overflight.core.files import read_json, write_json

CHECKOUT = Path(__file__).parents[1]
DATASET_NAME = "set"
_SET_CHILD_SUBREAPER = 36


def measure_cpu_seconds(command: list[Any], directory: Path, environment: dict[str, str]) -> float:
    """Run a command, and return the processor time of all that it starts, also of servers that outlive it."""
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    start = time.perf_counter()
    with subprocess.Popen(command, cwd=directory, env=environment, stdout=subprocess.PIPE, text=True) as process:
        for line in process.stdout or ():
            if line.startswith("Running stage"):
                print(f"{time.perf_counter() - start:6.0f} s  {line}", end="", file=sys.stderr, flush=True)
    if process.returncode:
        sys.exit(f"failed: {command}")
    with suppress(ChildProcessError):
        while True:
            os.wait()
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before


def measure_size_mb(*paths: Path) -> float:
    """Return the total size of `paths` in MB, without following symbolic links."""
    files = [file for path in paths for file in (path, *path.rglob("*")) if file.is_file() and not file.is_symlink()]
    return sum(file.stat().st_size for file in files) / 1e6


def measure_run(options: argparse.Namespace, run: str, directory: Path) -> dict[str, float]:
    """Make a workspace, import the set and run the pipeline."""
    commit, minutes, *seed = run.split(":")
    code = directory / "code"
    code.mkdir(parents=True)
    files = ["git", "archive", commit] if commit else ["tar", "c", "components", "flows"]
    subprocess.run(["tar", "x", "-C", code], input=subprocess.check_output(files, cwd=CHECKOUT), check=True)
    environment = os.environ | {"PYTHONPATH": f"{code / 'components'}{os.pathsep}{code / 'flows'}"}
    root = directory / "workspace"
    measure_cpu_seconds(["overflight", "init", root, "--profile", "cpu"], directory, environment)
    params = root / "params.yaml"
    params.write_text(params.read_text().replace("seed: 0", f"seed: {seed[0] if seed else 0}"))
    classes = Path(options.classes).resolve() if Path(options.classes).exists() else options.classes
    import_arguments = [
        "--name",
        DATASET_NAME,
        "--classes",
        classes,
        "--splits",
        options.splits.resolve(),
        "--minutes",
        minutes,
    ]
    import_seconds = measure_cpu_seconds(
        ["overflight", "import", "folders", options.source.resolve(), *import_arguments], root, environment
    )
    seconds = measure_cpu_seconds(["dvc", "repro"], root, environment)
    bundle = root / "models" / DATASET_NAME
    test = read_json(root / "reports" / DATASET_NAME / "metrics.json")["test"]
    return {
        "import, core-seconds": import_seconds,
        "repro, core-seconds": seconds,
        **{key: 100 * test[key] for key in ("miou", "ensemble_miou", "fusion_miou", "best_member_miou")},
        **{f"road {key}": 100 * (test["connectivity"]["road"][key] or 0) for key in ("cldice", "path")},
        "workspace, MB": measure_size_mb(root),
        "bundle, MB": measure_size_mb(bundle),
        "student, MB": measure_size_mb(bundle / "student", *bundle.glob("backbones")),
    }


def main() -> None:
    """Print a line for each run."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("source", type=Path)
    parser.add_argument("runs", nargs="+", metavar="COMMIT:MINUTES[:SEED]")
    parser.add_argument("--classes", required=True)
    parser.add_argument("--splits", type=Path, required=True)
    parser.add_argument("--out", type=Path, required=True)
    options = parser.parse_intermixed_args()
    ctypes.CDLL(None).prctl(_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    baseline_seconds = None
    for run in options.runs:
        directory = options.out.resolve() / f"run{run.replace(':', '_')}"
        if not (file := directory / "figures.json").exists():
            write_json(file, measure_run(options, run, directory))
        measurements = read_json(file)
        baseline_seconds = baseline_seconds or measurements["repro, core-seconds"]
        text = "; ".join(f"{name} {value:.1f}" for name, value in measurements.items())
        print(f"{run}: {baseline_seconds / measurements['repro, core-seconds']:.2f} times as fast; {text}", flush=True)


if __name__ == "__main__":
    main()

"""The version of each stage, which is the stage's only dependency on Overflight's code.

`plan` and `overflight sync` write each version to a file on which the stage depends, so DVC reruns a stage after an
upgrade only if its version has changed.
"""

from importlib.metadata import version

from overflight.core.files import hash_values, write_text
from overflight_flows.workspace import Workspace

STAGE_VERSIONS = {
    "prepare": 1,
    "resample": 1,
    "train": 1,
    "predict": 1,
    "fuse": 1,
    "repair": 1,
    "distil": 1,
    "tune": 1,
    "classify": 1,
    "features": 1,
    "questions": 1,
    "calibrate": 1,
    "evaluate": 1,
    "register": 1,
    "fold": 1,
    "audit": 1,
}
"""Increment a version when the stage writes different outputs for the same inputs, then run `make record-stages`."""
_TRAINING_STAGES = ("train", "fold", "distil", "classify", "features", "questions")
_TRAINING_LIBRARIES = ("torch", "timm", "segmentation_models_pytorch")


def _describe_stage_version(stage: str) -> str:
    """Return the version of `stage` and, if it trains, the releases of the training libraries, one per line."""
    libraries = _TRAINING_LIBRARIES if stage in _TRAINING_STAGES else ()
    # A local version such as "+cpu" names a build, and teammates may have different builds of one release.
    lines = [f"{stage} {STAGE_VERSIONS[stage]}", *(f"{name} {version(name).partition('+')[0]}" for name in libraries)]
    return "\n".join(lines) + "\n"


def hash_stage_version(stage: str) -> str:
    """Return a hash of the version of `stage`, for the keys of checkpoints and caches."""
    return hash_values(_describe_stage_version(stage))


def write_stage_versions(workspace: Workspace) -> None:
    """Write the version file of every stage in `workspace`."""
    for stage in STAGE_VERSIONS:
        write_text(workspace.get_fingerprint_path(stage), _describe_stage_version(stage))

"""The manifest of a bundle, `bundle.json`."""

from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, Field

from overflight import __version__
from overflight.analysis.thresholds import Calibration
from overflight.bundle.layout import (
    BACKBONES,
    MANIFEST_FILENAME,
    MEMBERS,
    STUDENT,
    get_backbone_relative_path,
    resolve_bundle_directory,
)
from overflight.core.scheme import Scheme
from overflight.core.settings import read_versioned_json
from overflight.data.bands import Bands
from overflight.data.read_options import InputSpec
from overflight.inference.ensemble import EnsembleSpec

FORMAT_VERSION = 4
"""Older formats only lack keys that have defaults, so they need no migration."""
RESTORE_ADVICE = "Copy the bundle again, or restore it with `dvc checkout`."


class BundleManifest(BaseModel):
    """The contents of `bundle.json`."""

    format: int = FORMAT_VERSION
    code_version: str = __version__
    name: str
    data_hash: str
    scheme: Scheme
    bands: Bands
    max_side: int | None
    ground_resolution: float | None
    """Metres per pixel at the working resolution."""
    student: EnsembleSpec
    ensemble: EnsembleSpec | None
    calibration: Calibration
    scores: dict[str, Any]
    files: dict[Annotated[str, Field(pattern=r"^([\w-]+/)*[\w-]+\.\w+$")], str] = {}
    """The SHA-256 of each file."""

    @property
    def student_files(self) -> list[str]:
        """The files that are needed without the ensemble."""
        student_backbone = get_backbone_relative_path(self.student.members[STUDENT].record)
        return [name for name in self.files if name == student_backbone or not name.startswith((MEMBERS, BACKBONES))]

    @property
    def input_spec(self) -> InputSpec:
        return InputSpec(
            self.bands, self.max_side, self.ground_resolution, detects_floods=bool(self.scheme.flooded_indices)
        )


def read_manifest(directory: Path) -> BundleManifest:
    """Read `bundle.json` in `directory`. Raise `InputError` if it is corrupt or has a newer format."""
    return read_versioned_json(
        BundleManifest, resolve_bundle_directory(directory) / MANIFEST_FILENAME, FORMAT_VERSION, RESTORE_ADVICE
    )

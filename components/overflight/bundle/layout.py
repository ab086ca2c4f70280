"""The file layout of a bundle, and the location of the packaged bundle."""

from pathlib import Path

from overflight.core.errors import InputError
from overflight.inference.member import WEIGHTS_FILENAME, MemberRecord

MANIFEST_FILENAME = "bundle.json"
CARD_FILENAME = "README.md"
STUDENT, MEMBERS, BACKBONES = "student", "members", "backbones"
ORIGIN_SUFFIX = ".origin.json"
DEFAULT_MODEL = "default"
PACKAGED_BUNDLE_DIRECTORY = Path(__file__).parents[1] / "flood_model"


def resolve_bundle_directory(name: str | Path) -> Path:
    """Return the bundle directory for `name`: a directory, its manifest, or `default` for the packaged model."""
    directory = PACKAGED_BUNDLE_DIRECTORY if name == DEFAULT_MODEL else Path(name)
    directory = directory.parent if directory.name == MANIFEST_FILENAME else directory
    if not (directory / MANIFEST_FILENAME).is_file():
        raise InputError(
            f"{directory} is not a model bundle: it has no {MANIFEST_FILENAME}. Specify a directory like models/NAME."
        )
    return directory


def resolve_student_directory(name: str | Path) -> Path:
    """Return the student's directory in the bundle `name`, after checking that it has weights for fine-tuning."""
    directory = resolve_bundle_directory(name) / STUDENT
    if not (directory / WEIGHTS_FILENAME).is_file():
        raise InputError(f"{directory / WEIGHTS_FILENAME} is missing. Copy the bundle again.")
    return directory


def get_backbone_relative_path(record: MemberRecord) -> str:
    """Return the path, relative to the bundle, of the backbone that `record` refers to."""
    return f"{BACKBONES}/{str(record.backbone)[:16]}.onnx"


def get_origin_path(directory: Path) -> Path:
    """Return the sidecar file with the registered version of the bundle in `directory`.

    It is outside `directory`, so that it does not change the bundle's hash.
    """
    return directory.resolve().with_name(directory.resolve().name + ORIGIN_SUFFIX)


def is_mlflow_uri(model: str) -> bool:
    """Return True if `model` is an MLflow URI instead of a directory."""
    return model.startswith(("models:/", "runs:/"))

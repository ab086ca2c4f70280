"""The files of a trained member: its weights, and the record of its classes and training run."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import BaseModel

RECORD_FILENAME = "member.json"
ONNX_FILENAME = "model.onnx"
WEIGHTS_FILENAME = "weights.safetensors"
BACKBONE_FILENAME = "backbone.onnx"


class MemberRecord(BaseModel):
    """The metadata of a trained member. Classes are stored by name, so it works with any scheme that has them."""

    classes: list[str]
    """The class of each output, or a specialist's union of classes."""
    specialty: str | None
    tile: tuple[int, int]
    settings: dict[str, Any]
    seed: int
    history: list[dict[str, Any]]
    """The fields of `training.module.Epoch`, for each epoch."""
    data: str
    """A hash of the prepared train and val splits."""
    code: str
    """A hash of the code that trained it."""
    key: str
    """A hash of all inputs that determine the weights."""
    backbone: str | None = None
    """For a head on a frozen backbone, the hash of the backbone's file. Heads with the same hash share it."""


def read_member_record(directory: Path) -> MemberRecord:
    """Read the record of the trained member in `directory`."""
    return MemberRecord.model_validate_json((directory / RECORD_FILENAME).read_bytes())


def extract_loss_curve(history: Sequence[Mapping[str, Any]]) -> list[tuple[int, float]]:
    """Return the (step, training loss) pairs of `history`. Older records have only one point per epoch."""
    return [
        (int(step), loss)
        for epoch in history
        for step, loss in epoch.get("losses", [(epoch["step"], epoch["train_loss"])])
    ]

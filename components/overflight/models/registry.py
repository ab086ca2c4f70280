"""The registry of model families. Each module of the package `families` adds its own.

A module defines `FAMILIES`, a literal dict from each name to the fields of `Family`, and the function
`build_body(settings, band_count, output_count, class_vectors, *, download_weights)`. An optional `FAMILY_DEFAULTS` has
the fields that its families share. Both dicts are read without importing the module, because validating settings must
not take the seconds that importing PyTorch does.
"""

import ast
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Family:
    """What the validation of settings knows about a model family."""

    module: str
    keys: list[str]
    """The family-specific settings that take effect. The others are refused."""
    defaults: dict[str, Any] = field(default_factory=dict)
    encoder_prefix: str = ""
    """The name of the encoder must contain it."""
    can_be_student: bool = False
    """A student needs a convolutional submodule `encoder`, whose features are its embedding."""
    min_size_px: int = 64
    """Smaller inputs are padded to this size."""


@cache
def load_families() -> dict[str, Family]:
    """Return every built-in family by name."""
    families = {}
    for path in sorted(Path(__file__).with_name("families").glob("[!_]*.py")):
        constants = {
            ast.unparse(node.targets[0] if isinstance(node, ast.Assign) else node.target): node.value
            for node in ast.parse(path.read_bytes()).body
            if isinstance(node, ast.Assign | ast.AnnAssign) and node.value
        }
        shared_fields = ast.literal_eval(constants.get("FAMILY_DEFAULTS", "{}"))
        for name, fields in ast.literal_eval(constants["FAMILIES"]).items():
            families[name] = Family(f"overflight.models.families.{path.stem}", **shared_fields | fields)
    return families

"""Overflight: segmentation ensembles for aerial flood and land-cover imagery."""

import importlib
import os
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from overflight.bundle.bundle import Bundle
    from overflight.core.errors import InputError
    from overflight.data.images import read_photo
    from overflight.evaluation.comparison import Comparison
    from overflight.evaluation.evaluate import evaluate
    from overflight.evaluation.plots import plot_confusion, plot_curves, plot_iou, plot_prediction
    from overflight.mapping.run import map_imagery
    from overflight.situation.routes import find_route
    from overflight.vqa.asking import ask

__all__ = [
    "Bundle",
    "Comparison",
    "InputError",
    "ask",
    "evaluate",
    "find_route",
    "map_imagery",
    "plot_confusion",
    "plot_curves",
    "plot_iou",
    "plot_prediction",
    "read_photo",
]

__version__ = "0.3.0"

# These libraries read their telemetry variables at import time, so the variables are set before any other import.
for _name, _value in {
    "DO_NOT_TRACK": "1",
    "DVC_NO_ANALYTICS": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "NO_ALBUMENTATIONS_UPDATE": "1",
    "ORT_DISABLE_TELEMETRY": "1",
    "PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY": "false",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
}.items():
    os.environ.setdefault(_name, _value)

_ENTRY_POINTS = {
    "Bundle": "overflight.bundle.bundle",
    "InputError": "overflight.core.errors",
    "ask": "overflight.vqa.asking",
    "Comparison": "overflight.evaluation.comparison",
    "evaluate": "overflight.evaluation.evaluate",
    **dict.fromkeys(("plot_confusion", "plot_curves", "plot_iou", "plot_prediction"), "overflight.evaluation.plots"),
    "find_route": "overflight.situation.routes",
    "map_imagery": "overflight.mapping.run",
    "read_photo": "overflight.data.images",
}


def __getattr__(name: str) -> Any:
    """Import the public attribute `name` on first use, so that `import overflight` stays fast."""
    if name not in _ENTRY_POINTS:
        raise AttributeError(f"module 'overflight' has no attribute '{name}'")
    return getattr(importlib.import_module(_ENTRY_POINTS[name]), name)

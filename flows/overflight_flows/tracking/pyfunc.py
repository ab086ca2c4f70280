"""The script that MLflow stores as the model, and runs to load it."""

import base64
import json
from typing import Any

import pandas as pd
from mlflow import MlflowException
from mlflow.models import set_model
from mlflow.pyfunc.model import PythonModel, PythonModelContext

from overflight import InputError
from overflight.mapping.serving import map_files


class BundleModel(PythonModel):
    """Maps the files in the column `image` to `mask`, a file in base64, and `summary`, a row of `map` as JSON."""

    _skip_type_hint_validation = True

    def load_context(self, context: PythonModelContext) -> None:
        map_files([], context.artifacts["bundle"], ensemble=False)  # Verifies the bundle, and opens its network.

    def predict(self, context: PythonModelContext, model_input: pd.DataFrame, params: Any = None) -> pd.DataFrame:
        keywords = dict(params or {})
        # A parameter has one type in MLflow, so `resolution` is a number, with 0 for its default.
        keywords["resolution"] = "native" if keywords.pop("native", False) else keywords.get("resolution") or None
        try:
            results = map_files(list(map(bytes, model_input["image"])), context.artifacts["bundle"], **keywords)
        except InputError as error:
            raise MlflowException.invalid_parameter_value(str(error)) from None
        if results and not any(mask for mask, _ in results):
            raise MlflowException.invalid_parameter_value(f"image 0: {results[0][1]['reason']}")
        rows = [(base64.b64encode(mask).decode(), json.dumps(summary)) for mask, summary in results]
        return pd.DataFrame(rows, columns=["mask", "summary"])


set_model(BundleModel())

"""Bundles as MLflow models from code, never pickled: registration, migration and download."""

import re
import shutil
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib.metadata import requires
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import mlflow
import pandas
from mlflow import MlflowClient, MlflowException
from mlflow.models import Model, ModelSignature
from mlflow.types import ColSpec, ParamSchema, ParamSpec, Schema
from mlflow.utils.mlflow_tags import MLFLOW_GIT_COMMIT

import overflight
from overflight.bundle.layout import MANIFEST_FILENAME, ORIGIN_SUFFIX, PACKAGED_BUNDLE_DIRECTORY, get_origin_path
from overflight.core.errors import InputError
from overflight.core.files import write_json
from overflight.data.map_options import MapOptions
from overflight_flows.tracking.runs import UNCOMMITTED_TAG, Run, read_git_tags
from overflight_flows.tracking.store import connect_mlflow

_LOADER_SCRIPT = Path(__file__).with_name("pyfunc.py")
_FORMAT_TAG = "format"
_FORMAT_VERSION = "3"
"""A version without the tag has format 1."""
_TYPED_PARAMETERS = {"ensemble": ("boolean", False), "resolution": ("double", 0.0), "native": ("boolean", False)}
# MLflow drops an undeclared parameter in silence, so even the options that the model refuses are declared.
_PARAMETERS = dict.fromkeys(MapOptions.model_fields, ("string", "")) | _TYPED_PARAMETERS
_SIGNATURE = ModelSignature(
    Schema([ColSpec("binary", "image")]),
    Schema([ColSpec("string", "mask"), ColSpec("string", "summary")]),
    ParamSchema([ParamSpec(name, *type_and_default) for name, type_and_default in _PARAMETERS.items()]),
)


def register_bundle(run: Run, name: str, bundle_directory: Path, bundle_hash: str, example: bytes) -> str:
    """Return the version of model `name` with `bundle_hash`, creating it if needed. `example` is an encoded image."""
    client = run.experiment.client
    if matching_versions := client.search_model_versions(f"name = '{name}' and tags.bundle = '{bundle_hash}'"):
        return str(matching_versions[0].version)
    with mlflow.start_run(run.id), warnings.catch_warnings(record=True), TemporaryDirectory() as scratch:
        library_directory = _copy_library(Path(scratch))
        model = mlflow.pyfunc.log_model(
            name=name,
            python_model=str(_LOADER_SCRIPT),
            artifacts={"bundle": str(bundle_directory)},
            # The library is stored with the model, since no package index has it.
            code_paths=[str(library_directory)],
            pip_requirements=_list_requirements(),
            signature=_SIGNATURE,
            input_example=pandas.DataFrame({"image": [example]}),
        )
    # The run may be older than the commit that holds its settings.
    git_tags = read_git_tags()
    tags = {
        "bundle": bundle_hash,
        "data_hash": client.get_run(run.id).data.tags["data_hash"],
        "commit": git_tags[MLFLOW_GIT_COMMIT],
        UNCOMMITTED_TAG: git_tags[UNCOMMITTED_TAG],
    }
    return str(mlflow.register_model(model.model_uri, name, tags=tags | {_FORMAT_TAG: _FORMAT_VERSION}).version)


def _copy_library(parent_directory: Path) -> Path:
    ignore_patterns = shutil.ignore_patterns("__pycache__", PACKAGED_BUNDLE_DIRECTORY.name, f"*{ORIGIN_SUFFIX}")
    return Path(
        shutil.copytree(Path(overflight.__file__).parent, parent_directory / "overflight", ignore=ignore_patterns)
    )


def _list_requirements() -> list[str]:
    return [line for line in requires("overflight") or [] if "extra ==" not in line]


def migrate_versions(client: MlflowClient, name: str) -> list[str]:
    """Replace the script, library and signature of the older versions of model `name`, and return those versions.

    Format 1 imports modules that have moved, and format 2 does not map as `overflight map` does. Their bundles,
    numbers, tags and aliases are unchanged.
    """
    outdated_versions = [
        version
        for version in client.search_model_versions(f"name = '{name}'")
        if "bundle" in version.tags and int(version.tags.get(_FORMAT_TAG, 1)) < int(_FORMAT_VERSION)
    ]
    for version in outdated_versions:
        model = Model.load(version.source)
        model.signature = _SIGNATURE
        # A new directory, since stored artifacts cannot be deleted and old packages would shadow new modules.
        flavor = model.flavors[mlflow.pyfunc.FLAVOR_NAME]
        flavor["code"] = f"code-{_FORMAT_VERSION}"
        with TemporaryDirectory() as scratch:
            _copy_library(Path(scratch, flavor["code"]))
            shutil.copyfile(_LOADER_SCRIPT, Path(scratch, Path(flavor["model_code_path"]).name))
            Path(scratch, "requirements.txt").write_text("\n".join(["mlflow", *_list_requirements()]))
            model.save(str(Path(scratch, "MLmodel")))
            client.log_model_artifacts(str(version.source).removeprefix("models:/"), scratch)
        client.set_model_version_tag(name, version.version, _FORMAT_TAG, _FORMAT_VERSION)
    return [str(version.version) for version in outdated_versions]


def get_version_origin(version: Any) -> dict[str, Any]:
    """Return the bundle hash, commit, URI and run ID of the registered `version`."""
    origin = {name: version.tags.get(name) for name in ("bundle", "commit")}
    if UNCOMMITTED_TAG in version.tags:
        origin[UNCOMMITTED_TAG] = version.tags[UNCOMMITTED_TAG] == "true"
    return origin | {"model": f"models:/{version.name}/{version.version}", "run": version.run_id}


@contextmanager
def _download_artifacts(uri: str, parent_directory: Path | None) -> Iterator[Path]:
    with TemporaryDirectory(prefix=".partial-", dir=parent_directory) as directory:
        manifest_path = next(
            Path(mlflow.artifacts.download_artifacts(uri, dst_path=directory)).rglob(MANIFEST_FILENAME), None
        )
        if not manifest_path:
            raise InputError(f"{uri} is not an Overflight model. Pass one that the stage register created.")
        yield manifest_path.parent


@contextmanager
def download_bundle(version: Any, parent_directory: Path | None = None) -> Iterator[Path]:
    """Yield the bundle of `version` in a temporary directory under `parent_directory`, without running its code."""
    with _download_artifacts(f"models:/{version.name}/{version.version}", parent_directory) as directory:
        write_json(get_origin_path(directory), get_version_origin(version))
        yield directory


@contextmanager
def fetch_bundle(uri: str, parent_directory: Path | None = None) -> Iterator[Path]:
    """Yield the bundle at `uri`, such as `models:/NAME@champion`, from MLFLOW_TRACKING_URI or the workspace."""
    with ExitStack() as stack:
        try:
            client = connect_mlflow(None)
            uri_match = re.fullmatch(r"models:/([^/@]+)([/@])([^/@]+)/?", uri)
            if not uri_match:
                directory = stack.enter_context(_download_artifacts(uri, parent_directory))
            else:
                name, separator, version_or_alias = uri_match.groups()
                if separator == "/" and version_or_alias == "latest":
                    version_or_alias = str(
                        max(int(version.version) for version in client.get_registered_model(name).latest_versions)
                    )
                get_version = client.get_model_version_by_alias if separator == "@" else client.get_model_version
                directory = stack.enter_context(download_bundle(get_version(name, version_or_alias), parent_directory))
        except MlflowException as error:
            raise InputError(
                f"MLflow cannot fetch {uri} ({error.message[:200]}). Check the name, and run in its workspace or set "
                "MLFLOW_TRACKING_URI."
            ) from error
        yield directory

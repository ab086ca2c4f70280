"""Train one flood classifier."""

from prefect import flow

from overflight.core.errors import prefix_input_errors
from overflight.core.files import write_directory_atomically
from overflight.datasets.full_split import FullSplit
from overflight.models.settings import ClassifierSettings
from overflight.training.classifier import train_classifier
from overflight_flows.stage_versions import hash_stage_version
from overflight_flows.stages.common.tasks import wrap_as_task
from overflight_flows.workspace import Workspace


@flow(name="classify", flow_run_name="classify {dataset} {name}")
def run(dataset: str, name: str) -> None:
    """Train classifier `name` on every training photo of `dataset` that has a flood label, with or without a mask."""
    paths = Workspace.find().get_dataset_paths(dataset)
    settings = paths.load_section(ClassifierSettings, "classifiers", name)
    train, val = (FullSplit(paths.prepared, split) for split in ("train", "val"))
    with (
        prefix_input_errors(f"{paths.workspace.params_file}, datasets.{dataset}.classifiers.{name}"),
        write_directory_atomically(paths.classifiers / name) as temporary_directory,
    ):
        wrap_as_task("fit", train_classifier)(
            train, val, settings, paths.derive_seed(name), hash_stage_version("classify"), temporary_directory
        )

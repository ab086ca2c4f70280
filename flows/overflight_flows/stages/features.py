"""Cache the image features that the VQA models share."""

from prefect import flow

from overflight.core.errors import prefix_input_errors
from overflight.core.files import write_directory_atomically
from overflight.datasets.full_split import FullSplit
from overflight.models.settings import EncoderSettings
from overflight.training.vqa import write_features
from overflight_flows.stages.common.tasks import wrap_as_task
from overflight_flows.workspace import Workspace


@flow(name="features", flow_run_name="features {dataset}")
def run(dataset: str) -> None:
    """Encode the training and validation photos of `dataset` that have questions."""
    paths = Workspace.find().get_dataset_paths(dataset)
    full_splits = {split: FullSplit(paths.prepared, split) for split in ("train", "val")}
    settings = paths.load_section(EncoderSettings, "features")
    with (
        prefix_input_errors(f"{paths.workspace.params_file}, datasets.{dataset}.features"),
        write_directory_atomically(paths.features) as temporary_directory,
    ):
        wrap_as_task("encode", write_features)(full_splits, settings, paths.seed, temporary_directory)

"""Train one VQA model."""

from prefect import flow

from overflight.core.files import write_directory_atomically
from overflight.datasets.full_split import FullSplit
from overflight.models.settings import VQASettings
from overflight.training.vqa import train_vqa
from overflight_flows.stage_versions import hash_stage_version
from overflight_flows.stages.common.tasks import wrap_as_task
from overflight_flows.workspace import Workspace


@flow(name="questions", flow_run_name="questions {dataset} {name}")
def run(dataset: str, name: str) -> None:
    """Train VQA model `name` on the cached features of `dataset`. Photos are read only for the attention plots."""
    paths = Workspace.find().get_dataset_paths(dataset)
    settings = paths.load_section(VQASettings, "answerers", name)
    train, val = (FullSplit(paths.prepared, split) for split in ("train", "val"))
    with write_directory_atomically(paths.answerers / name) as temporary_directory:
        seed = paths.derive_seed(name)
        code_hash = hash_stage_version("questions")
        wrap_as_task("fit", train_vqa)(train, val, paths.features, settings, seed, code_hash, temporary_directory)

"""Validate a dataset and downscale it to the working resolution."""

import logging

from prefect import flow

from overflight.datasets.dataset import load_dataset
from overflight.datasets.prepare import PrepareSettings, prepare_dataset
from overflight_flows.stages.common.tasks import wrap_as_task
from overflight_flows.workspace import Workspace

log = logging.getLogger(__name__)


@flow(name="prepare", flow_run_name="prepare {dataset}")
def run(dataset: str) -> None:
    """Prepare `dataset`, or fail with a list of all its errors before any training."""
    paths = Workspace.find().get_dataset_paths(dataset)
    source = wrap_as_task("read the manifest", load_dataset)(paths.data)
    settings = paths.load_section(PrepareSettings, "prepare")
    log.info(wrap_as_task("check and reduce", prepare_dataset)(source, settings, paths.prepared).format_text())

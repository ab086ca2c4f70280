"""Train one member."""

from prefect import flow

from overflight_flows.stage_versions import hash_stage_version
from overflight_flows.stages.common.training import train_member
from overflight_flows.workspace import Workspace


@flow(name="train", flow_run_name="train {dataset} {member}")
def run(dataset: str, member: str) -> None:
    """Train `member` of `dataset` locally, or on a Dask worker if a scheduler address is set."""
    paths = Workspace.find().get_dataset_paths(dataset)
    train_member(paths, member, paths.members / member, hash_stage_version("train"))

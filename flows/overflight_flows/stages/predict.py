"""Predict val with one member under TTA, and cache the result."""

import shutil

from prefect import flow

from overflight.calibration.prediction_cache import SelectionImages
from overflight.core.errors import InputError
from overflight.core.files import write_directory_atomically
from overflight.datasets.prepared import PreparedSplit
from overflight.inference.member import RECORD_FILENAME
from overflight.inference.settings import PredictSettings
from overflight_flows.stages.common.auxiliary_datasets import load_auxiliary_datasets
from overflight_flows.stages.common.members import MemberLoader
from overflight_flows.stages.common.tasks import wrap_as_task
from overflight_flows.workspace import DatasetPaths, Workspace


@flow(name="predict", flow_run_name="predict {dataset} {member}")
def run(dataset: str, member: str) -> None:
    """Cache the predictions of `member` on the validation set of `dataset`, with the member's record."""
    paths = Workspace.find().get_dataset_paths(dataset)
    tta_settings = paths.load_section(PredictSettings, "predict").get_member_settings(member)
    if paths.base:
        _check_data_leakage(paths, paths.base)
    member_directory = paths.member_directories[member]
    with write_directory_atomically(paths.val_predictions / member) as temporary_directory:
        shutil.copyfile(member_directory / RECORD_FILENAME, temporary_directory / RECORD_FILENAME)
        images = SelectionImages(PreparedSplit(paths.prepared / "val"), load_auxiliary_datasets(paths))
        model = MemberLoader(paths.token_cache, write_cache=True).load_member(member_directory)
        wrap_as_task("predict val", images.cache_predictions)(model, tta_settings, temporary_directory)


def _check_data_leakage(paths: DatasetPaths, base: DatasetPaths) -> None:
    train_fingerprints = {sample["fingerprint"] for sample in PreparedSplit(base.prepared / "train").samples} - {None}
    for split in ("val", "test"):
        if leaked_ids := [
            entry["id"]
            for entry in PreparedSplit(paths.prepared / split).samples
            if entry["fingerprint"] in train_fingerprints
        ]:
            raise InputError(
                f"{paths.data}: the members of {base.name} were trained "
                f"on {len(leaked_ids)} images of its {split}, such "
                f"as {leaked_ids[0]}. Import it again with --replace, and --splits that puts them into train."
            )

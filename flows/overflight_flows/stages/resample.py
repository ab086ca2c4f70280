"""Sample the pixel locations of each class at which training crops are positioned."""

from pathlib import Path

import numpy as np
from prefect import flow

from overflight.core.files import write_file_atomically
from overflight.data.image_decoding import write_image
from overflight.datasets.auxiliary import check_compatibility
from overflight.datasets.prepared import PreparedSplit
from overflight.ops.draw import create_image_grid, create_preview, draw_overlay
from overflight.training.dataset import CropDataset
from overflight.training.samplers import sample_class_locations
from overflight.training.settings import MemberSettings, ResampleSettings
from overflight_flows.stages.common.auxiliary_datasets import load_auxiliary_datasets
from overflight_flows.stages.common.tasks import wrap_as_task
from overflight_flows.workspace import Workspace


@flow(name="resample", flow_run_name="resample {dataset}")
def run(dataset: str) -> None:
    """Write the class locations of `dataset` and a preview of crops. Training samples its crops at load time."""
    paths = Workspace.find().get_dataset_paths(dataset)
    train = PreparedSplit(paths.prepared / "train")
    if auxiliary_datasets := load_auxiliary_datasets(paths):
        check_compatibility(paths.prepared, auxiliary_datasets)
    class_locations = wrap_as_task("place crops on rare classes", sample_class_locations)(train, paths.seed)
    with write_file_atomically(paths.class_locations) as temporary_path:
        np.save(temporary_path, class_locations)
    crop_size = int(np.clip(min(train.tile), 64, 256))
    member = MemberSettings(family="fpn", crop=crop_size, resample=paths.load_section(ResampleSettings, "resample"))
    wrap_as_task("draw sample crops", _write_crop_preview)(
        CropDataset(train, class_locations, member, paths.seed), paths.crop_preview
    )


def _write_crop_preview(crops: CropDataset, path: Path) -> None:
    rows = []
    for start in range(0, 24, 8):
        samples = [crops[index] for index in range(start, start + 8)]
        rows.append([create_preview(image) for image, _ in samples])
        rows.append([draw_overlay(image, mask, crops.split.scheme.palette) for image, mask in samples])
    write_image(path, create_image_grid(rows))

"""Execution of a `Job` in a worker process: training and exporting one network."""

import logging
import os
import shutil
import sys
from dataclasses import asdict
from pathlib import Path

import numpy as np
import torch

from overflight.core.errors import InputError
from overflight.core.files import write_directory_atomically, write_json
from overflight.datasets.prepared import PreparedSplit
from overflight.inference.member import BACKBONE_FILENAME, ONNX_FILENAME, RECORD_FILENAME, WEIGHTS_FILENAME
from overflight.models.export import export_onnx, save_weights
from overflight.training.dataset import CropDataset
from overflight.training.fit import fit_member
from overflight.training.launcher import Job
from overflight.training.lightning_module import EpochMetrics
from overflight.training.pseudo_labels import PseudoLabelledSplit
from overflight.training.samplers import load_class_locations, sample_class_locations
from overflight.training.settings import MemberSettings

log = logging.getLogger(__name__)
_VERIFICATION_TILE_COUNT = 4


def run_training_job(job: Job) -> None:
    """Train the network of `job`, and on rank 0 export it into `job.out`."""
    record = job.record
    settings = MemberSettings(**job.record.settings)
    train = PseudoLabelledSplit(job.train, job.pseudo_labels) if job.pseudo_labels else PreparedSplit(job.train)
    val = PreparedSplit(job.val)
    if job.fold:
        train, val = job.fold.load_splits()
    if job.user_code:
        sys.dont_write_bytecode = True
        sys.path.insert(0, str(job.user_code))

    def on_epoch(history: list[EpochMetrics]) -> None:
        last_epoch = history[-1]
        log.info(
            "%s, step %d: loss %.3f, val %.1f",
            job.out.name,
            last_epoch.step,
            last_epoch.train_loss,
            100 * last_epoch.val_miou,
        )
        write_json(job.curves_path, [asdict(epoch) for epoch in history])

    class_locations = sample_class_locations(train, record.seed) if job.fold else load_class_locations(job.anchors)
    crops = CropDataset(train, class_locations, settings, record.seed)
    class_vectors = None if job.vectors is None else np.array(job.vectors)
    network, history = fit_member(
        crops,
        val,
        job.checkpoint,
        class_vectors,
        on_epoch,
        job.start,
        job.extra,
        job.pseudo_labels,
        job.token_cache,
        keep_last=job.keep_last or bool(job.fold),
    )
    if os.environ.get("LOCAL_RANK", "0") == "0":
        record.history = [asdict(epoch) for epoch in history]
        with write_directory_atomically(job.out) as temporary_directory:
            save_weights(network, temporary_directory / WEIGHTS_FILENAME, fp16=bool(job.pseudo_labels), int8=job.int8)
            export_onnx(
                network,
                val.sample_tiles(_VERIFICATION_TILE_COUNT),
                temporary_directory / ONNX_FILENAME,
                with_embedding=bool(job.pseudo_labels),
                int8=job.int8,
            )
            if network.backbone:
                record.backbone = network.backbone.hash
                shutil.copyfile(network.backbone.path, temporary_directory / BACKBONE_FILENAME)
            write_json(temporary_directory / RECORD_FILENAME, record.model_dump())


def init_process_group(job_path: Path, world_size: int) -> None:
    """Initialise the DDP process group of `world_size` ranks with a file store next to `job_path`.

    The default TCP store listens on all interfaces.
    """
    if 0 < torch.cuda.device_count() < world_size:
        raise InputError(
            f"devices={world_size} exceeds the {torch.cuda.device_count()} available GPUs. Reduce 'devices'."
        )
    backend = "nccl" if torch.cuda.is_available() else "gloo"
    store_uri = job_path.with_name("meeting").as_uri()
    torch.distributed.init_process_group(backend, store_uri, rank=int(os.environ["LOCAL_RANK"]), world_size=world_size)

"""Score the out-of-fold predictions, and rank the images whose labels are likely wrong."""

import logging

from prefect import flow

from overflight.core.files import write_directory_atomically
from overflight.datasets.dataset import load_dataset
from overflight.datasets.folds import CrossValidationSettings, Fold
from overflight.evaluation.cross_validation import AUDIT_PAGE, read_fold, write_audit_report
from overflight_flows.stages.common.scratch import clear_scratch
from overflight_flows.stages.common.tasks import wrap_as_task
from overflight_flows.workspace import Workspace

log = logging.getLogger(__name__)


@flow(name="audit", flow_run_name="audit {dataset}")
def run(dataset: str) -> None:
    """Write the cross-validation scores, the ranking and the HTML report of `dataset`."""
    paths = Workspace.find().get_dataset_paths(dataset)
    fold_count = paths.load_section(CrossValidationSettings, "cross_validation").folds
    images = []
    for fold_index in range(fold_count):
        _, held_out = Fold(prepared=paths.prepared, number=fold_index, count=fold_count, seed=paths.seed).load_splits()
        images += read_fold(fold_index, held_out, paths.folds / str(fold_index))
    with write_directory_atomically(paths.fold_reports) as temporary_directory:
        summary = wrap_as_task("write the audit", write_audit_report)(
            temporary_directory, load_dataset(paths.data), images
        )
    clear_scratch(paths, paths.token_cache)
    log.info(
        "%s: cross-validated mIoU %.1f. %d of %d labels are likely wrong. See %s",
        *(dataset, 100 * (summary["miou"] or 0), summary["suspects"], len(images), paths.fold_reports / AUDIT_PAGE),
    )

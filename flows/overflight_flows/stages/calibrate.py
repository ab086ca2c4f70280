"""Fit the thresholds of the mask analysis, and select the flood classification and VQA methods."""

import logging

from prefect import flow

from overflight.analysis.thresholds import CALIBRATION_FILENAME, OOD_DETECTOR_FILENAME, Calibration
from overflight.bundle.layout import resolve_bundle_directory
from overflight.bundle.manifest import read_manifest
from overflight.calibration.fit import DatasetPredictions, fit_calibration
from overflight.calibration.scoring import count_verdicts, score_answer_methods, score_flood_methods
from overflight.core.files import write_directory_atomically, write_json
from overflight.core.scheme import Scheme
from overflight.datasets.dataset import SPLITS
from overflight.datasets.full_split import FullSplit
from overflight.models.settings import CostLimits
from overflight.vqa.scoring import ALL
from overflight_flows.stages.common.auxiliary_datasets import load_auxiliary_datasets
from overflight_flows.stages.common.student import StudentRunner
from overflight_flows.stages.common.tasks import wrap_as_task
from overflight_flows.workspace import DatasetPaths, Workspace

log = logging.getLogger(__name__)


@flow(name="calibrate", flow_run_name="calibrate {dataset}")
def run(dataset: str) -> None:
    """Fit the thresholds of `dataset` on train and val, and select the methods on val."""
    paths = Workspace.find().get_dataset_paths(dataset)
    runner = StudentRunner(paths)
    train = FullSplit(paths.prepared, "train")
    train_predictions = wrap_as_task("read train", runner.predict_split)(train, scored=False)
    val_predictions = wrap_as_task("read val", runner.predict_split)(
        FullSplit(paths.prepared, "val"), scored=True, rescales=True
    )
    scheme = train.labelled.scheme
    limits = paths.load_section(CostLimits, "limits")
    auxiliary_datasets = load_auxiliary_datasets(paths)
    auxiliary_predictions = [
        DatasetPredictions(
            *(
                wrap_as_task(f"read {split} of {auxiliary_dataset.name}", runner.predict_auxiliary_split)(
                    auxiliary_dataset, split, rescales=True
                )
                for split in SPLITS[:2]
            )
        )
        for auxiliary_dataset in auxiliary_datasets
    ]
    primary_predictions = DatasetPredictions(train_predictions, val_predictions)
    calibration, ood_detector = wrap_as_task("fit", fit_calibration)(
        primary_predictions,
        auxiliary_predictions,
        runner.auxiliary_models,
        limits,
        scheme,
        _find_start_calibration(paths, scheme),
    )
    with write_directory_atomically(paths.calibration) as temporary_directory:
        write_json(temporary_directory / CALIBRATION_FILENAME, calibration.model_dump())
        ood_detector.save_npz(temporary_directory / OOD_DETECTOR_FILENAME)
    for method, row in score_flood_methods(val_predictions, calibration, scheme).items():
        selection_suffix = ", selected" if calibration.flood and calibration.flood.method == method else ""
        log.info(
            "Flooded photos on val: %(found)d of %(flooded)d, %(false_alarms)d false alarms, by %(by)s",
            row | {"by": method + selection_suffix},
        )
    names = [dataset, *(auxiliary_dataset.name for auxiliary_dataset in auxiliary_datasets)]
    for name, predictions in zip(names, (primary_predictions, *auxiliary_predictions), strict=True):
        for truth, counts in count_verdicts(predictions.val, calibration, scheme).items():
            log.info(
                "%(name)s, %(truth)s val: %(flooded)d surely flooded, %(dry)d surely dry, %(unsure)d unsure",
                counts | {"truth": truth, "name": name},
            )
    for method, row in score_answer_methods(val_predictions, train.questions, calibration, scheme).items():
        log.info("Answer accuracy on val: %.1f%%, by %s", 100 * row[ALL], method)


def _find_start_calibration(paths: DatasetPaths, scheme: Scheme) -> Calibration | None:
    """Return the calibration of the first `start` model of a member that has the classes of `scheme`, or None."""
    for member in (paths.get_raw_value().get("members") or {}).values():
        if (start := member.get("start")) and (
            manifest := read_manifest(resolve_bundle_directory(start))
        ).scheme.names == scheme.names:
            return manifest.calibration
    return None

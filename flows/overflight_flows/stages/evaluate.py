"""Score val and test, then write the bundle and the report. No other stage scores test."""

import logging
from functools import partial

from prefect import flow

from overflight.analysis.thresholds import read_calibration
from overflight.bundle.build import TrainedModels, build_bundle
from overflight.bundle.layout import STUDENT
from overflight.calibration.fusion_search import build_contest_fusion
from overflight.calibration.scoring import score_answer_methods, score_flood_methods
from overflight.core.files import write_directory_atomically
from overflight.datasets.auxiliary import AuxiliaryDataset
from overflight.datasets.dataset import SPLITS
from overflight.datasets.full_split import FullSplit
from overflight.evaluation.auxiliary_scores import AuxiliaryResults, score_auxiliary_split
from overflight.evaluation.report import TrainingResults, write_report
from overflight.evaluation.report_files import REPORT_FILENAME
from overflight.evaluation.segmentation import ComparedModels, create_member_predictor, evaluate_split
from overflight.inference.ensemble import EnsembleSpec, MemberSpec
from overflight.inference.tta import MemberFunction, predict_tta
from overflight_flows.stages.common.auxiliary_datasets import load_auxiliary_datasets
from overflight_flows.stages.common.members import MemberLoader
from overflight_flows.stages.common.student import StudentRunner
from overflight_flows.stages.common.tasks import wrap_as_task
from overflight_flows.stages.common.val_predictions import RepairFile, ValPredictions
from overflight_flows.workspace import Workspace

log = logging.getLogger(__name__)


@flow(name="evaluate", flow_run_name="evaluate {dataset}")
def run(dataset: str) -> None:
    """Score the members, fusion, repair, contest baseline, student, flood labels and answers of `dataset`."""
    paths = Workspace.find().get_dataset_paths(dataset)
    val = ValPredictions(paths)
    loader = MemberLoader(paths.token_cache)
    runner = StudentRunner(paths, loader.onnx_loader)
    full_splits = {split: FullSplit(paths.prepared, split) for split in SPLITS}
    train = full_splits["train"].labelled
    test = full_splits["test"].labelled
    scheme = test.scheme
    fusion = val.read_fusion_result()
    repair = RepairFile.model_validate_json(paths.repair.read_bytes())
    contest_baseline = build_contest_fusion(val.members, val.records, scheme, train.read_class_counts().sum(axis=0))
    members = {
        name: MemberSpec(record=record, views=val.predict_settings.get_member_settings(name))
        for name, record in val.records.items()
    }
    ensemble = EnsembleSpec(members=members, fuse=fusion.settings, repair=repair.settings)
    compared = ComparedModels(scheme, ensemble, contest_baseline, runner.student)
    models: dict[str, MemberFunction] = {
        name: partial(predict_tta, loader.load_member(directory), settings=members[name].views)
        for name, directory in paths.member_directories.items()
    }
    models[STUDENT] = lambda image: runner.segmenter.predict_student(image)[0]
    predict_val = create_member_predictor(val.split, models, val.find_cached_prediction)
    calibration = read_calibration(paths.calibration)
    predictions = {
        split: wrap_as_task(f"read {split}", runner.predict_split)(full_split, scored=True)
        if full_split.flooded or full_split.questions
        else []
        for split, full_split in full_splits.items()
        if split != "train"
    }

    def score_auxiliary_dataset(auxiliary: AuxiliaryDataset) -> AuxiliaryResults:
        auxiliary_paths = paths.workspace.get_dataset_paths(auxiliary.name)
        specialists = {member.name for member in compared.members if member.specialty}
        scores, labels = {}, {}
        for split in ("val", "test"):
            predict = create_member_predictor(auxiliary.load_split(split), models)
            rows = score_auxiliary_split(
                auxiliary, split, auxiliary_paths.data, partial(compared.predict_masks, predict)
            )
            scores[split] = {row: values for row, values in rows.items() if row not in specialists}
            flood = calibration.flood
            table = score_flood_methods(runner.predict_auxiliary_split(auxiliary, split), calibration, scheme)
            labels[split] = table.get(flood.method) if flood else None
        split_sizes: dict[str, int] = {split: len(auxiliary.load_split(split)) for split in SPLITS}
        return AuxiliaryResults(
            auxiliary_paths.get_raw_value("about"), auxiliary.settings.share, split_sizes, scores, labels
        )

    results = TrainingResults(
        name=dataset,
        compared_models=compared,
        records=val.records | {STUDENT: runner.student.members[STUDENT].record},
        best_member=fusion.best_member,
        steps=fusion.steps + repair.steps,
        val=wrap_as_task("score val", evaluate_split)(compared, val.split, paths.data, predict_val),
        test=wrap_as_task("score test", evaluate_split)(
            compared, test, paths.data, create_member_predictor(test, models)
        ),
        calibration=calibration,
        labels={
            split: score_flood_methods(split_predictions, calibration, scheme)
            for split, split_predictions in predictions.items()
        },
        answers={
            split: score_answer_methods(split_predictions, full_splits["train"].questions, calibration, scheme)
            for split, split_predictions in predictions.items()
        },
        auxiliary_results={
            auxiliary.name: wrap_as_task(f"score {auxiliary.name}", score_auxiliary_dataset)(auxiliary)
            for auxiliary in load_auxiliary_datasets(paths)
        },
    )
    trained = TrainedModels(
        paths.student,
        paths.member_directories,
        paths.get_model_directories("classifiers"),
        paths.get_model_directories("answerers"),
        paths.features,
        paths.calibration,
    )
    wrap_as_task("write the bundle", build_bundle)(
        paths.bundle,
        paths.prepared,
        trained,
        runner.student,
        ensemble,
        results.metrics,
        paths.get_raw_value("about"),
        {name: auxiliary.description for name, auxiliary in results.auxiliary_results.items()},
        [auxiliary.load_split("train") for auxiliary in load_auxiliary_datasets(paths)],
    )
    with write_directory_atomically(paths.reports) as directory:
        wrap_as_task("write the report", write_report)(directory, results, val.split, predict_val)
    scores = [100 * (results.metrics["test"][key] or 0) for key in ("miou", "ensemble_miou")]
    log.info(
        "%s: test mIoU %.1f for the served student, and %.1f for the ensemble. See %s",
        dataset,
        *scores,
        paths.reports / REPORT_FILENAME,
    )

"""Select members, weights and thresholds on the validation set."""

from prefect import flow

from overflight.calibration.fusion_search import search_fusion_settings
from overflight.core.files import write_json
from overflight.inference.settings import FuseSettings
from overflight_flows.stages.common.tasks import wrap_as_task
from overflight_flows.stages.common.val_predictions import ValPredictions, create_val_scorer, log_search_steps
from overflight_flows.workspace import Workspace


@flow(name="fuse", flow_run_name="fuse {dataset}")
def run(dataset: str) -> None:
    """Write the selected fusion settings of `dataset` and every step of the search."""
    paths = Workspace.find().get_dataset_paths(dataset)
    val = ValPredictions(paths)
    scorer = wrap_as_task("read val", create_val_scorer)(paths, val.images)
    result = wrap_as_task("choose the vote", search_fusion_settings)(
        val.members, val.load_prediction, paths.load_section(FuseSettings, "fuse"), scorer
    )
    log_search_steps(result.steps)
    write_json(paths.fusion, result.model_dump())
    write_json(paths.fusion_settings, result.settings.model_dump())

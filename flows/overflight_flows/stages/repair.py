"""Select the post-processing steps on the validation set."""

from prefect import flow

from overflight.calibration.fusion_search import fuse_validation_set
from overflight.calibration.repair_search import search_repair_settings
from overflight.core.files import write_json
from overflight.inference.fusion import select_active_members
from overflight.postprocessing.settings import RepairSettings
from overflight_flows.stages.common.tasks import wrap_as_task
from overflight_flows.stages.common.val_predictions import (
    RepairFile,
    ValPredictions,
    create_val_scorer,
    log_search_steps,
)
from overflight_flows.workspace import Workspace


@flow(name="repair", flow_run_name="repair {dataset}")
def run(dataset: str) -> None:
    """Write the selected repair settings of `dataset` and every step of the search."""
    paths = Workspace.find().get_dataset_paths(dataset)
    val = ValPredictions(paths)
    scorer = create_val_scorer(paths, val.images)
    fusion = val.read_fusion_settings()
    fused = wrap_as_task("fuse val", fuse_validation_set)(val.members, val.load_prediction, fusion, scorer)
    pass_count = sum(member.passes for member in select_active_members(val.members, scorer.scheme, fusion))
    configured_settings = paths.load_section(RepairSettings, "repair")
    settings, steps = wrap_as_task("choose the repair", search_repair_settings)(
        fused, configured_settings, scorer, pass_count
    )
    log_search_steps(steps)
    write_json(paths.repair, RepairFile(settings=settings, steps=steps).model_dump())

"""Select the student's class weights and repair settings on the validation set."""

from prefect import flow

from overflight.bundle.layout import STUDENT
from overflight.calibration.fusion_search import fuse_validation_set, search_fusion_settings
from overflight.calibration.prediction_cache import SelectionImages
from overflight.calibration.repair_search import search_repair_settings
from overflight.core.files import write_json
from overflight.datasets.prepared import PreparedSplit
from overflight.inference.ensemble import EnsembleSpec, MemberSpec
from overflight.inference.fusion import EnsembleMember
from overflight.inference.member import read_member_record
from overflight.inference.settings import FuseSettings, TTASettings
from overflight.inference.tta import MemberPrediction
from overflight.postprocessing.settings import RepairSettings
from overflight_flows.stages.common.auxiliary_datasets import load_auxiliary_datasets
from overflight_flows.stages.common.student import CachingSegmenter
from overflight_flows.stages.common.tasks import wrap_as_task
from overflight_flows.stages.common.val_predictions import create_val_scorer, log_search_steps
from overflight_flows.workspace import Workspace


@flow(name="tune", flow_run_name="tune {dataset}")
def run(dataset: str) -> None:
    """Run the searches of `fuse` and `repair` on the student of `dataset`, without TTA."""
    paths = Workspace.find().get_dataset_paths(dataset)
    val = PreparedSplit(paths.prepared / "val")
    student = MemberSpec(record=read_member_record(paths.student), views=TTASettings(views=("identity",)))
    untuned = EnsembleSpec(members={STUDENT: student}, fuse=FuseSettings())
    images = SelectionImages(val, load_auxiliary_datasets(paths))
    scorer = create_val_scorer(paths, images)
    members = untuned.describe_members(val.scheme)
    segmenter = CachingSegmenter.from_paths(paths, untuned)

    def predict_image(member: EnsembleMember, index: int) -> MemberPrediction:
        return segmenter.predict_student(images.get_image(index))[0]

    fusion = wrap_as_task("choose the weights", search_fusion_settings)(members, predict_image, untuned.fuse, scorer)
    fused = fuse_validation_set(members, predict_image, fusion.settings, scorer)
    repair, steps = wrap_as_task("choose the repair", search_repair_settings)(
        fused, paths.load_section(RepairSettings, "repair"), scorer, 1
    )
    log_search_steps(fusion.steps + steps)
    write_json(
        paths.student_spec, EnsembleSpec(members=untuned.members, fuse=fusion.settings, repair=repair).model_dump()
    )

    final_step = [step for step in steps if step.kept][-1]
    write_json(paths.val_metrics, {"tuned": {"miou": final_step.miou}})

"""Train one fold of cross-validation, and predict the images that it held out."""

import shutil
from functools import partial

from prefect import flow

from overflight.core.errors import prefix_input_errors
from overflight.core.files import write_directory_atomically
from overflight.datasets.folds import CrossValidationSettings, Fold
from overflight.evaluation.cross_validation import predict_fold
from overflight.inference.settings import TTASettings
from overflight.inference.tta import predict_tta
from overflight_flows.stage_versions import hash_stage_version
from overflight_flows.stages.common.members import MemberLoader
from overflight_flows.stages.common.scratch import acquire_checkpoint_path
from overflight_flows.stages.common.tasks import wrap_as_task
from overflight_flows.stages.common.training import train_member
from overflight_flows.workspace import Workspace


@flow(name="fold", flow_run_name="fold {dataset} {fold_index}")
def run(dataset: str, fold_index: str) -> None:
    """Train fold `fold_index` of `dataset`, predict its held-out images, and delete the network.

    The last epoch's weights are used, so that nothing is selected on the held-out images.
    """
    paths = Workspace.find().get_dataset_paths(dataset)
    settings = paths.load_section(CrossValidationSettings, "cross_validation")
    fold = Fold(prepared=paths.prepared.resolve(), number=int(fold_index), count=settings.folds, seed=paths.seed)
    with prefix_input_errors(f"{paths.workspace.params_file}, datasets.{dataset}.cross_validation"):
        _, held_out = fold.load_splits()
    with acquire_checkpoint_path(paths, f"fold-{fold_index}") as network_directory:
        train_member(paths, settings.member, network_directory, hash_stage_version("fold"), fold)
        model = MemberLoader(paths.token_cache).load_member(network_directory)
        with write_directory_atomically(paths.folds / fold_index) as temporary_directory:
            predict = partial(predict_tta, model, settings=TTASettings(views=("identity",)))
            wrap_as_task("predict the fold", predict_fold)(held_out, predict, temporary_directory)
        shutil.rmtree(network_directory)

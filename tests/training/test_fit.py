import pytest
import torch

from overflight.training.dataset import CropDataset
from overflight.training.fit import fit_member
from overflight.training.samplers import sample_class_locations
from overflight.training.settings import MemberSettings
from support.samples import TINY_NETWORK

CURRICULUM = {"classes": "road", "curriculum": [{"negatives": 0.5}, {"negatives": 2}]}


class SimulatedCrashError(Exception):
    pass


def fit_tiny_member(land, checkpoint_path, seed=0, on_epoch=lambda history: None, **settings):
    member = MemberSettings(
        **{"family": "fpn", "crop": 64, "batch": 2, "steps": 9, "epochs": 3} | TINY_NETWORK | settings
    )
    crops = CropDataset(land["train"], sample_class_locations(land["train"], 0), member, seed)
    network, history = fit_member(crops, land["val"], checkpoint_path, on_epoch=on_epoch)
    return torch.cat([value.flatten().float() for value in network.state_dict().values()]), history


@pytest.mark.skipif(torch.cuda.is_available(), reason="training is deterministic only on a CPU")
def test_fit_member_resumed_run_matches_uninterrupted_run(land_splits, tmp_path):
    def raise_at_last_step(history):
        if history[-1].step == 9:
            raise SimulatedCrashError

    with pytest.raises(SimulatedCrashError):
        fit_tiny_member(land_splits, tmp_path / "broken", on_epoch=raise_at_last_step, tiles=CURRICULUM)
    epochs = []
    weights, history = fit_tiny_member(
        land_splits, tmp_path / "broken", on_epoch=lambda history: epochs.append(history[-1]), tiles=CURRICULUM
    )
    uninterrupted = fit_tiny_member(land_splits, tmp_path / "whole", tiles=CURRICULUM)
    assert [epoch.step for epoch in epochs] == [9]
    assert torch.equal(weights, uninterrupted[0]) and history == uninterrupted[1]


def test_fit_member_seed_optimiser_and_precision_change_loss(land_splits, tmp_path):
    variants = [
        {},
        {"seed": 1},
        {"optimiser": "sgd"},
        {"encoder_rate": 0.1},
        {"precision": "32-true" if torch.cuda.is_available() else "bf16-mixed"},
    ]
    losses = {
        fit_tiny_member(land_splits, tmp_path / str(index), epochs=1, steps=3, **overrides)[1][0].train_loss
        for index, overrides in enumerate(variants)
    }
    assert len(losses) == len(variants)

"""Training errors that occur only on other hardware, reproduced on a CPU."""

import torch
from lightning.pytorch.accelerators import MPSAccelerator

from overflight.models.network import build_network
from overflight.training.dataset import CropDataset
from overflight.training.fit import fit_member
from overflight.training.lightning_module import MemberModule
from overflight.training.mixture import MixedDataset
from overflight.training.samplers import sample_class_locations
from overflight.training.settings import MemberSettings
from support.samples import LAND_SCHEME, TINY_NETWORK

SHORT_RUN_SETTINGS = TINY_NETWORK | {"family": "fpn", "crop": 64, "batch": 2, "steps": 2, "epochs": 1}


def create_crops(land, **settings):
    return CropDataset(
        land["train"], sample_class_locations(land["train"], 0), MemberSettings(**SHORT_RUN_SETTINGS | settings), 0
    )


def test_configure_optimizers_sgd_first_step_overflow_preserves_weights(land_splits):
    crops = create_crops(land_splits, optimiser="sgd", weight_decay=0)
    network = build_network(crops.member, len(LAND_SCHEME.classes))
    optimiser = MemberModule(network, MixedDataset(crops), land_splits["val"], print).configure_optimizers()[
        "optimizer"
    ]
    weights = [weight for group in optimiser.param_groups for weight in group["params"]]
    initial_weights = [weight.detach().clone() for weight in weights]
    scaler = torch.amp.GradScaler("cpu")
    # Deterministic mode fills uninitialised memory with NaN.
    torch.use_deterministic_algorithms(True)
    try:
        for factor in (float("inf"), 0):
            optimiser.zero_grad()
            scaler.scale(sum(weight.sum() for weight in weights) * factor).backward()
            scaler.step(optimiser)
            scaler.update()
    finally:
        torch.use_deterministic_algorithms(False)
    assert all(map(torch.equal, initial_weights, weights))


def test_fit_member_mps_available_is_not_used(land_splits, tmp_path, monkeypatch):
    monkeypatch.setattr(MPSAccelerator, "is_available", staticmethod(lambda: True))
    history = fit_member(create_crops(land_splits), land_splits["val"], tmp_path / "a.ckpt")[1]
    assert [epoch.step for epoch in history] == [2]

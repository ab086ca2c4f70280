"""User-defined networks and losses. `test_pipeline.py` tests one from `dvc repro` to `map`."""

import sys

import numpy as np
import pytest
import torch

from overflight.core.arrays import IGNORE
from overflight.core.errors import InputError
from overflight.core.user_code import find_source_files
from overflight.models.network import build_network
from overflight.training.losses import MemberLoss, compute_skeleton_recall_loss
from overflight.training.settings import MemberSettings

INVALID_MODULE_SOURCE = """
from torch import nn

def three_outputs(bands, classes):
    return nn.Conv2d(bands, 3, 1)

def broken(bands, classes):
    return nn.Conv2d(bands, undefined, 1)

def each_pixel(logits, masks):
    return logits
"""


def run_forward_pass(**settings):
    member = MemberSettings(**{"family": "support.own_code.TinyNet"} | settings)
    outputs = build_network(member, 5).compute_outputs(torch.zeros(2, 70, 50, 3, dtype=torch.uint8))
    masks = torch.full((2, 70, 50), IGNORE, dtype=torch.uint8)
    masks[:, 20:25] = 1
    return outputs.logits, MemberLoss(member, np.ones(5))(outputs, masks)


def test_custom_network_and_loss_accept_dot_and_colon_import_paths():
    logits, loss = run_forward_pass(options={"width": 4}, loss={"support.own_code:smoothed": 2})
    assert logits.shape == (2, 5, 70, 50) and loss.requires_grad and 2 < loss.item() < 5


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"family": "faulty.three_outputs"}, r"returns the shape .* Return logits, \(batch, 5,"),
        ({"family": "faulty.broken"}, r"in .*faulty.py, line 8 \(NameError"),
        ({"family": "faulty.missing"}, "could not be imported"),
        ({"options": {"depth": 3}}, "unexpected keyword argument 'depth'"),
        ({"loss": "faulty.each_pixel"}, "must return a scalar tensor"),
    ],
)
def test_custom_network_and_loss_invalid_code_raises(tmp_path, monkeypatch, settings, message):
    (tmp_path / "faulty.py").write_text(INVALID_MODULE_SOURCE)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "faulty", raising=False)
    with pytest.raises(InputError, match=message):
        run_forward_pass(**settings)


def test_source_files_follows_imports_without_executing(tmp_path):
    (tmp_path / "nets").mkdir()
    sources = {"nets/mine.py": "import torch, tools\nfrom . import blocks", "nets/blocks.py": "from .mine import Net"}
    for name, source in (sources | {"tools.py": "raise SystemExit", "unused.py": ""}).items():
        (tmp_path / name).write_text(source)
    assert {file.name for file in find_source_files("nets.mine.Net", tmp_path)} == {"mine.py", "blocks.py", "tools.py"}


def test_compute_skeleton_recall_loss_penalises_gap_more_than_edge():
    masks = torch.zeros(1, 40, 40, dtype=torch.uint8)
    masks[:, 15:22] = 1
    gap_logits, edge_logits = (20 * masks[:, None].float() - 10 for _ in range(2))
    gap_logits[..., 18:23] = edge_logits[:, :, 15] = -10
    assert (
        compute_skeleton_recall_loss(gap_logits, masks, [1])
        > 0.1
        > 0.02
        > compute_skeleton_recall_loss(edge_logits, masks, [1])
    )
    assert compute_skeleton_recall_loss(gap_logits, 0 * masks, [1]) == 0

"""Calibration of a model that has the outputs for flood water and building borders."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from overflight.analysis.flood import FLOOD_OUTPUT
from overflight.analysis.states import State
from overflight.calibration.fit import DatasetPredictions, fit_calibration
from overflight.calibration.samples import AuxiliaryModels, SamplePrediction
from overflight.calibration.scoring import count_verdicts, score_flood_methods
from overflight.calibration.states import compute_state_cost
from overflight.models.settings import CostLimits
from overflight.ops.masks import create_class_mask
from support.samples import FLOOD_SCHEME
from support.stub_bundle import create_street_mask


def create_sample(*, flooded, false_flood_rows=0, embedding_offset=0, seed=0):
    """Return a street whose first two houses are predicted as touching, with a border between them."""
    true_mask = create_street_mask(flooded=flooded)
    mask, border = true_mask.copy(), np.zeros_like(true_mask)
    mask[10:30, 30:40], border[10:30, 33:37] = mask[10, 10], 100
    water, flood = (
        create_class_mask(mask, indices) * np.uint8(100)
        for indices in (FLOOD_SCHEME.flood_and_water_indices, FLOOD_SCHEME.surface_water_indices)
    )
    flood[120 - false_flood_rows :] = 100
    embeddings = np.random.default_rng(seed).normal(embedding_offset, 1, (1, 4))
    scores = {"water_probability": water, "flood_water": flood, "building_border": border}
    return SamplePrediction(mask, embeddings, true_mask, flooded, {}, [], weight=0.01, scores=scores, pixel_m=0.5)


def fit_samples(val, held_out=()):
    primary = DatasetPredictions([create_sample(flooded=n % 4 == 0, seed=n) for n in range(8)], val)
    auxiliary = [DatasetPredictions([], held_out)] if held_out else []
    return fit_calibration(primary, auxiliary, AuxiliaryModels({}, {}, Path()), CostLimits(), FLOOD_SCHEME)[0]


@pytest.fixture(scope="module")
def val():
    return [create_sample(flooded=flooded) for flooded in (True, False)]


@pytest.fixture(scope="module")
def calibration(val):
    return fit_samples(val)


def test_fit_calibration_uses_both_outputs_with_one_certainty(val, calibration):
    assert list(score_flood_methods(val, calibration, FLOOD_SCHEME))[1:] == [FLOOD_OUTPUT]
    assert calibration.states.min_flooded_probability + calibration.states.max_dry_probability == 1
    assert val[1].create_analysis(FLOOD_SCHEME, calibration).get_instances("building").count == 3
    assert count_verdicts(val, calibration, FLOOD_SCHEME) == {
        "flooded": {"flooded": 1, "dry": 0, "unsure": 0},
        "dry": {"flooded": 0, "dry": 1, "unsure": 0},
    }


def test_fit_calibration_held_out_region_moves_flood_and_ood_limits(val, calibration):
    held_out = [replace(create_sample(flooded=False, false_flood_rows=7, embedding_offset=9), true_mask=None)]
    fitted = fit_samples(val, held_out)
    assert calibration.states.flood_area.min_sure_fraction < 7 / 120 < fitted.states.flood_area.min_sure_fraction
    assert fitted.max_distance > 2 * calibration.max_distance


def test_fit_calibration_is_scale_robust_only_with_rescaled_images(val, calibration):
    assert not calibration.states.is_scale_robust
    assert fit_samples([replace(sample, rescaled=(sample,)) for sample in val] * 5).states.is_scale_robust


def test_compute_state_cost_treats_both_errors_alike():
    truth = np.array([True, False, False])
    false_dry, false_flood, unsure = (
        compute_state_cost(np.full(3, state), truth) for state in (State.DRY, State.FLOODED, State.UNSURE)
    )
    assert false_dry == false_flood > unsure

"""Fitting the uncertainty thresholds, and reusing the calibration of a fine-tuned model."""

from pathlib import Path

import numpy as np
import pytest

from overflight.analysis.flood import CONTENTS, PROBE, LinearProbe
from overflight.calibration.fit import DatasetPredictions, fit_calibration
from overflight.calibration.samples import AuxiliaryModels, SamplePrediction
from overflight.calibration.verdicts import fit_uncertainty_thresholds
from overflight.models.settings import CostLimits
from support.samples import FLOOD_SCHEME
from support.stub_bundle import create_calibration, create_street_mask


def create_sample(mask, *, flooded=False, **fields):
    return SamplePrediction(mask, np.random.default_rng(0).normal(size=(2, 4)), mask, flooded, {}, [], **fields)


def test_fit_uncertainty_thresholds_flags_low_confidence_only_if_it_predicts_error():
    def fit_thresholds(compute_error):
        val = [
            create_sample(create_street_mask(flooded=False), confidence=n, error=compute_error(n))
            for n in range(60, 100)
        ]
        return fit_uncertainty_thresholds(val, create_calibration(FLOOD_SCHEME), FLOOD_SCHEME)

    thresholds = fit_thresholds(lambda confidence: 1 - confidence / 100)
    assert thresholds.min_confidence_waterless < 62 < thresholds.min_confidence < 75
    assert fit_thresholds(lambda confidence: 0.1).min_confidence == 0


def test_fit_uncertainty_thresholds_missed_flood_lowers_max_water():
    mask_with_water = create_street_mask(flooded=False)
    mask_with_water[100:, :30] = FLOOD_SCHEME.names.index("water")
    val = [create_sample(create_street_mask(), flooded=True), create_sample(create_street_mask(flooded=False))]
    assert fit_uncertainty_thresholds(val, create_calibration(FLOOD_SCHEME), FLOOD_SCHEME).max_water == 0.1
    assert (
        fit_uncertainty_thresholds(
            [*val, create_sample(mask_with_water, flooded=True)], create_calibration(FLOOD_SCHEME), FLOOD_SCHEME
        ).max_water
        == 0.02
    )


def test_fit_calibration_small_dataset_keeps_initial_thresholds():
    primary = DatasetPredictions(
        *[[create_sample(create_street_mask(flooded=wet), flooded=wet) for wet in (True, False)]] * 2
    )
    initial_calibration = create_calibration(FLOOD_SCHEME, neck=7)

    def fit_neck(image_count):
        calibration = initial_calibration.model_copy(update={"images": image_count})
        fitted, _ = fit_calibration(
            primary, [], AuxiliaryModels({}, {}, Path()), CostLimits(), FLOOD_SCHEME, calibration
        )
        assert fitted.max_distance != initial_calibration.max_distance
        return fitted.things["building"].neck

    assert fit_neck(400) == 7 != fit_neck(3)


@pytest.mark.parametrize(("features", "method"), [(4, PROBE), (9, CONTENTS)])
def test_fit_calibration_keeps_probe_only_if_embedding_size_matches(features, method):
    primary = DatasetPredictions(
        *[[create_sample(create_street_mask(flooded=wet), flooded=wet) for wet in (True, False)]] * 2
    )
    initial_calibration = create_calibration(FLOOD_SCHEME).model_copy(update={"images": 400})
    initial_calibration.flood.method, initial_calibration.flood.probe = (
        PROBE,
        LinearProbe(weights=[0.1] * (features + len(FLOOD_SCHEME.names)), bias=0),
    )
    assert (
        fit_calibration(primary, [], AuxiliaryModels({}, {}, Path()), CostLimits(), FLOOD_SCHEME, initial_calibration)[
            0
        ].flood.method
        == method
    )

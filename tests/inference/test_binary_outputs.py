from typing import get_args

import numpy as np
import pytest

from overflight.bundle.bundle import Bundle
from overflight.data.images import LoadedImage
from overflight.inference import blocks
from overflight.inference.bands import PredictionBands
from overflight.inference.settings import TTASettings, View
from overflight.inference.tta import predict_tta
from support.samples import FLOOD_SCHEME
from support.stub_bundle import (
    ALL_OUTPUTS,
    BORDER_COLOUR,
    LAKE_COLOUR,
    create_street_mask,
    create_stub_bundle,
    render_mask,
)


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    return Bundle(create_stub_bundle(tmp_path_factory.mktemp("stub") / "model", outputs=ALL_OUTPUTS))


def create_scene():
    """Return a flooded street with a lake and a border, and the expected flood and border masks."""
    mask = create_street_mask()
    image, border = render_mask(mask), np.zeros(mask.shape, bool)
    border[10:30, 129:131] = True
    image[80:100, 100:150], image[border] = LAKE_COLOUR, BORDER_COLOUR
    return image, np.isin(mask, FLOOD_SCHEME.surface_water_indices), border


def test_predict_tta_inverts_every_view_of_binary_outputs(bundle):
    image, flood, border = create_scene()
    model = bundle.segmenter.student_network.create_tile_model()
    prediction = predict_tta(model, image, TTASettings(views=get_args(View)))
    assert len(prediction.probabilities) == len(FLOOD_SCHEME.classes)
    np.testing.assert_array_equal(prediction.binary_outputs["flood_water"], 100 * flood)
    np.testing.assert_array_equal(prediction.binary_outputs["building_border"], 100 * border)


def test_segment_image_stitches_binary_outputs_across_blocks(bundle, monkeypatch):
    monkeypatch.setattr(blocks, "_MAX_BLOCK_ELEMENTS", 100_000)
    image, flood = (np.concatenate([array] * 8, axis=1) for array in create_scene()[:2])
    segmentation = bundle.segmenter.segment_image(LoadedImage(image, image.shape[:2]))
    assert segmentation.prediction.probabilities is None
    np.testing.assert_array_equal(segmentation.bands.flood_water, 100 * flood)
    assert (segmentation.bands.water_probability[80:100, 100:150] == 100).all()


def test_from_array_substitutes_water_for_flood_in_a_five_band_raster():
    bands = PredictionBands.from_array(np.uint8([[5], [90], [0], [80], [1]]))
    assert (bands.flood_water, bands.building_border, bands.uncertainty) == (80, 0, 0)
    assert PredictionBands.from_array(bands.to_array(np.ones(1, bool))) == bands

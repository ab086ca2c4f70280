from typing import get_args

import numpy as np
from hypothesis import given, strategies

from overflight.inference.settings import PredictSettings, TTASettings, View
from overflight.inference.sliding_window import TileModel, predict_logits
from overflight.inference.tta import predict_tta
from support.samples import SEEDS, create_noise_image

SIZES_PX = strategies.integers(1, 150)


def create_identity_model(tile_shape):
    def score_tiles(tiles):
        assert tiles.shape[1:3] == tile_shape
        return tiles.transpose(0, 3, 1, 2).astype(np.float32)

    return TileModel(score_tiles, tile_shape)


@given(SEEDS, SIZES_PX, SIZES_PX, strategies.sampled_from([(32, 32), (32, 64), (96, 64)]))
def test_predict_logits_reassembles_any_image_size(seed, height, width, tile_shape):
    image = create_noise_image(seed, (height, width))
    np.testing.assert_allclose(
        predict_logits(create_identity_model(tile_shape), image), image.transpose(2, 0, 1), atol=1e-3
    )


@given(SEEDS, SIZES_PX, SIZES_PX)
def test_predict_tta_inverts_every_view(seed, height, width):
    labels = np.random.default_rng(seed).integers(0, 3, (height, width))
    image = 200 * np.eye(3, dtype=np.uint8)[labels]
    prediction = predict_tta(create_identity_model((32, 64)), image, TTASettings(views=get_args(View)))
    assert prediction.labels.shape == (6, height, width) and (prediction.labels == labels).all()
    assert np.array_equal(prediction.probabilities.transpose(1, 2, 0), image // 200 * 255)


def test_predict_tta_applies_views_and_scales():
    def score_top_left_corner(tiles):
        logits = np.full((len(tiles), 1, 64, 64), -9, np.float32)
        logits[..., :16, :32] = 9
        return logits

    model, image = TileModel(score_top_left_corner, (64, 64)), create_noise_image(0, (32, 32))
    assert predict_tta(model, image, TTASettings(views="identity", scales=[1, 2])).labels.sum((1, 2)).tolist() == [
        512,
        128,
    ]
    assert (
        len({view.tobytes() for view in predict_tta(model, image, TTASettings(views=get_args(View), scales=2)).labels})
        == 6
    )


def test_get_member_settings_overrides_scales():
    settings = PredictSettings(views=["identity", "hflip"], members={"road": {"scales": [1, 1.5, 2]}})
    assert (settings.get_member_settings("road").passes, settings.get_member_settings("other").passes) == (6, 2)

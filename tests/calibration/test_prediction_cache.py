import numpy as np

from overflight.calibration.prediction_cache import SelectionImages
from overflight.inference.settings import TTASettings
from overflight.inference.sliding_window import TileModel
from overflight.inference.tta import predict_tta


def test_cache_predictions_round_trip_is_exact(land_splits, tmp_path):
    model = TileModel(lambda tiles: tiles.transpose(0, 3, 1, 2).astype(np.float32) / 4, land_splits["val"].tile)
    images = SelectionImages(land_splits["val"])
    images.cache_predictions(model, TTASettings(), tmp_path)
    for index in range(len(land_splits["val"])):
        expected, actual = (
            predict_tta(model, images.get_image(index), TTASettings()),
            images.load_prediction(tmp_path, index),
        )
        assert np.ptp(expected.probabilities) > 200
        np.testing.assert_array_equal(actual.probabilities, expected.probabilities, strict=True)
        np.testing.assert_array_equal(actual.labels, expected.labels, strict=True)

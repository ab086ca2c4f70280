"""Training, `evaluate` and `map` read the same pixels, and predict them by the same path."""

import numpy as np
import pytest
import rasterio

import overflight
from overflight.bundle.bundle import Bundle
from overflight.bundle.layout import STUDENT
from overflight.calibration.samples import predict_split
from overflight.core.arrays import IGNORE
from overflight.data.images import load_full_image
from overflight.data.read_options import InputSpec
from overflight.datasets.full_split import FullSplit
from overflight.datasets.prepare import PrepareSettings, prepare_dataset
from overflight.datasets.prepared import PreparedSplit
from overflight.evaluation.segmentation import ENSEMBLE_ROW, ComparedModels, create_member_predictor, evaluate_split
from overflight.importers.formats.mask_directories import read_mask_directories
from overflight.importers.importer import ImportOptions, import_dataset
from overflight.inference.blocks import split_into_blocks
from overflight.metrics.mask_scoring import score_directories
from overflight.postprocessing.settings import CONSERVATIVE_REPAIR
from support.samples import FLOOD_SCHEME, create_noise_image, create_random_mask, save_image
from support.stub_bundle import UTM_GEOREFERENCE, create_street_mask, create_stub_bundle, render_mask, write_raster


def prepare_test_dataset(tmp_path, write_test_image, truth, *, bands=3):
    """Import and prepare a dataset whose test split is the image from `write_test_image`, with the mask `truth`."""
    for index, split in enumerate(("train", "val"), 1):
        pixels = np.dstack(
            [render_mask(create_street_mask()), create_noise_image(index, (120, 160))[..., : bands - 3] // 2]
        )
        pixels[0, 0, 0] = index
        shifted_transform = UTM_GEOREFERENCE["transform"] @ rasterio.Affine.translation(-1000 * index, 0)
        write_raster(tmp_path / f"source/{split}/images/a.tif", pixels, transform=shifted_transform)
        save_image(tmp_path / f"source/{split}/masks/a.png", create_street_mask())
    image = write_test_image(tmp_path / "source/test/images")
    save_image(tmp_path / "source/test/masks/a.png", truth)
    dataset = import_dataset(
        read_mask_directories, tmp_path / "source", tmp_path / "data", FLOOD_SCHEME, ImportOptions()
    ).dataset
    prepare_dataset(dataset, PrepareSettings(all_classes=False, allow_overlap=True), tmp_path / "prepared")
    return image, dataset, PreparedSplit(tmp_path / "prepared/test")


def assert_evaluate_matches_map(tmp_path, image, dataset, test_split):
    model = create_stub_bundle(tmp_path / "model", blur=5, repair=CONSERVATIVE_REPAIR, max_side=None)
    segmenter = Bundle(model).segmenter
    student = segmenter.student
    ensemble = student.model_copy(update={"members": {"one": student.members[STUDENT]}})
    models = dict.fromkeys(("one", STUDENT), lambda photo: segmenter.predict_student(photo)[0])
    compared = ComparedModels(FLOOD_SCHEME, ensemble, ensemble.fuse, student)
    rows = evaluate_split(compared, test_split, dataset.directory, create_member_predictor(test_split, models)).rows

    [row] = overflight.map_imagery(image, tmp_path / "out", model)
    scores = score_directories(
        tmp_path / "out" / row["mask"], dataset.directory / test_split.samples[0]["mask"], FLOOD_SCHEME
    )
    assert 0.3 < scores["miou"] < 1
    assert rows[STUDENT] == rows[ENSEMBLE_ROW] == {key: scores[key] for key in ("miou", "iou", "connectivity")}
    return segmenter, row


@pytest.mark.parametrize("nodata_kind", ["nodata", "collar", "transparent"])
def test_evaluate_split_matches_map_with_nodata(tmp_path, nodata_kind):
    truth = np.block(
        [[create_random_mask(2 * row + column, FLOOD_SCHEME, ignore=False) for column in range(2)] for row in range(2)]
    )
    nodata_mask = np.zeros(truth.shape, bool)
    nodata_mask[:100, 60:66] = nodata_mask[30:34] = True
    pixels = render_mask(truth) * ~nodata_mask[..., None]

    def write_image(directory):
        if nodata_kind == "transparent":
            return save_image(directory / "a.png", np.dstack([pixels, np.uint8(255) * ~nodata_mask]))
        return write_raster(directory / "a.tif", pixels, nodata=0 if nodata_kind == "nodata" else None)

    image, dataset, test_split = prepare_test_dataset(tmp_path, write_image, truth)
    assert np.array_equal(test_split.read_mask(0) == IGNORE, nodata_mask)
    segmenter, row = assert_evaluate_matches_map(tmp_path, image, dataset, test_split)
    [calibrated] = predict_split(FullSplit(tmp_path / "prepared", "test"), segmenter, 0.5)
    assert np.array_equal(calibrated.mask == IGNORE, nodata_mask)
    assert np.mean(calibrated.mask[~nodata_mask] == FLOOD_SCHEME.names.index("water")) == pytest.approx(
        row["share_water"], abs=1e-5
    )


@pytest.mark.slow
def test_evaluate_split_matches_map_on_12_megapixels(tmp_path):
    truth = np.block(
        [
            [create_random_mask(8 * row + column, FLOOD_SCHEME, (500, 500), ignore=False) for column in range(8)]
            for row in range(6)
        ]
    )
    truth[
        np.isin(truth, FLOOD_SCHEME.resolve_class_names("road", "water")) & (np.indices(truth.shape)[0] % 250 > 30)
    ] = 9
    assert truth.size == 12_000_000 and len(split_into_blocks(truth.shape, (64, 96), len(FLOOD_SCHEME.classes))) > 1
    assert_evaluate_matches_map(
        tmp_path,
        *prepare_test_dataset(tmp_path, lambda directory: save_image(directory / "a.png", render_mask(truth)), truth),
    )


@pytest.mark.parametrize("infrared", [0, 255])
@pytest.mark.parametrize("georeference", [UTM_GEOREFERENCE, {"crs": None, "transform": None}], ids=["mosaic", "photo"])
def test_load_whole_matches_prepared_split_with_saturated_infrared(tmp_path, infrared, georeference):
    pixels = np.dstack([render_mask(create_street_mask(flooded=False)), np.full((120, 160), infrared, np.uint8)])
    pixels[70:90, :, 3] = 0

    def write_image(directory):
        return write_raster(directory / "a.tif", pixels, photometric="rgb", alpha="yes", **georeference)

    image, dataset, test_split = prepare_test_dataset(tmp_path, write_image, create_street_mask(), bands=4)
    mapped = load_full_image(image, InputSpec(dataset.bands, None, None, detects_floods=True))
    assert np.array_equal(test_split.read_pixels(0), pixels) and np.array_equal(mapped.pixels, pixels)
    assert mapped.valid is None and IGNORE not in test_split.read_mask(0)

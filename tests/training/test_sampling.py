"""The distribution of the crops that the data loaders return."""

import numpy as np
import pytest
import torch

from overflight.core.arrays import IGNORE
from overflight.core.errors import InputError
from overflight.datasets.prepare import PrepareSettings, prepare_dataset
from overflight.datasets.prepared import PreparedSplit
from overflight.importers.formats.mask_directories import read_mask_directories
from overflight.importers.importer import ImportOptions, import_dataset
from overflight.training.dataset import CropDataset
from overflight.training.lightning_module import compute_learning_rate_factor, create_crop_loader
from overflight.training.mixture import MixedDataset
from overflight.training.samplers import sample_class_locations
from overflight.training.settings import MemberSettings, ResampleSettings
from support.samples import LAND_SCHEME, create_noise_image, get_class_index, save_image

ROAD, WATER, GROUND = (get_class_index(LAND_SCHEME, name) for name in ("road", "water", "farmland"))
NO_AUGMENTATION = {"scales": 1, "flips": False, "quarter_turns": False, "colour_jitter": 0}
pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


@pytest.fixture(scope="module")
def split(tmp_path_factory):
    """100 tiles of 64 pixels, two per image: 10 with a 32×16 road, 5 with a 6×4 road, and 5 with water."""
    directory = tmp_path_factory.mktemp("tiles")
    for image_index, split_name in enumerate(["train"] * 50 + ["val", "test"]):
        mask = np.full((64, 128), GROUND, np.uint8)
        mask[0, :4] = mask[0, 64:68] = 0, 2, 5, 6
        image = create_noise_image(image_index, mask.shape) // 4
        if image_index < 10:
            mask[24:40, 16:48], image[24:40, 16:48] = ROAD, 255
        elif image_index < 15:
            mask[30:34, 30:36] = ROAD
        elif image_index < 20:
            mask[20:40, 20:40] = WATER
        save_image(directory / "source" / split_name / "images" / f"{image_index}.png", image)
        save_image(directory / "source" / split_name / "masks" / f"{image_index}.png", mask)
    dataset = import_dataset(
        read_mask_directories, directory / "source", directory / "data", LAND_SCHEME, ImportOptions()
    ).dataset
    prepare_dataset(dataset, PrepareSettings(), directory / "prepared")
    return PreparedSplit(directory / "prepared" / "train")


def sample_crops(split, steps, worker_count=0, **settings):
    member = MemberSettings(**{"family": "fpn", "crop": 64, "batch": 20, "steps": 120} | settings)
    batches = list(
        create_crop_loader(
            MixedDataset(CropDataset(split, sample_class_locations(split, 0), member, 0)), steps, worker_count
        )
    )
    return [torch.cat(layer).numpy() for layer in zip(*batches, strict=True)]


def count_pixels(masks, value=ROAD):
    return (masks == value).sum(axis=(1, 2))


@pytest.mark.parametrize(
    ("steps", "expected_fraction"), [(range(60), 2 / 3), (range(60, 90), 1 / 4), (range(90, 120), 1 / 10)]
)
def test_tile_sampler_curriculum_stage_sets_positive_fraction(split, steps, expected_fraction):
    # The last stage requests more negatives than the 90 available.
    stages = [{"negatives": 0.5, "length": 2}, {"negatives": 3}, {"negatives": 50}]
    masks = sample_crops(split, steps, 2, tiles={"classes": "road", "curriculum": stages})[1]
    assert np.mean(count_pixels(masks) > 100) == pytest.approx(expected_fraction, abs=0.04)


def test_create_crop_loader_varies_by_epoch_not_worker_count(split):
    first, second = (sample_crops(split, steps, 2)[0] for steps in (range(4), range(4, 8)))
    assert len({image.tobytes() for image in (*first, *second)}) == 160
    assert np.array_equal(first, sample_crops(split, range(4), 0)[0])


def test_tile_sampler_oversamples_and_augments_only_positives(split):
    images, masks = sample_crops(split, range(50), tiles={"classes": "road"})
    is_positive = count_pixels(masks) > 100
    assert is_positive.mean() == pytest.approx(80 / 170, abs=0.04)
    scales = np.sqrt(count_pixels(masks[is_positive]) / (32 * 16))
    scale_errors = np.abs(scales[:, None] - [0.75, 0.875, 1, 1.125, 1.25])
    assert scale_errors.min(axis=1).max() < 0.05 and len(set(scale_errors.argmin(axis=1))) == 5
    is_vertical = (masks[is_positive] == ROAD).any(axis=2).sum(axis=1) > (masks[is_positive] == ROAD).any(axis=1).sum(
        axis=1
    )
    assert is_vertical.mean() == pytest.approx(0.5, abs=0.1)
    assert set(count_pixels(masks[~is_positive])) == {0, 24}
    assert np.mean(images[is_positive][masks[is_positive] == ROAD] > 120) > 0.95, "the image is aligned with its mask"
    assert (count_pixels(masks[is_positive], IGNORE) > 0).any() and count_pixels(masks, 0).max() < 9, (
        "padding is ignored, not class 0"
    )


def test_tile_sampler_min_share_defines_positives(split):
    positives_only = [{"negatives": 0}]
    low_threshold_crops = sample_crops(
        split,
        range(20),
        resample=NO_AUGMENTATION,
        tiles={"classes": "road", "min_share": 0.001, "curriculum": positives_only},
    )
    assert np.mean(count_pixels(low_threshold_crops[1]) == 24) == pytest.approx(1 / 3, abs=0.07)
    with pytest.raises(InputError, match=r"Lower tiles\.min_share"):
        sample_crops(split, range(1), tiles={"classes": "road", "min_share": 0.5})


def test_crop_dataset_multi_class_specialist_has_binary_targets(split):
    settings = {"class": ["road", "water"], "resample": NO_AUGMENTATION, "tiles": {"curriculum": [{"negatives": 0}]}}
    masks = sample_crops(split, range(10), **settings)[1]
    assert set(np.unique(masks)) == {0, 1} and set(count_pixels(masks, 1)) == {32 * 16, 20 * 20}


def test_class_balanced_sampler_oversamples_rare_class(split):
    def measure_water_frequency(rare_fraction):
        return np.mean(
            count_pixels(
                sample_crops(split, range(20), resample={"rare_share": rare_fraction, "classes": "water"})[1], WATER
            )
            > 0
        )

    assert (
        measure_water_frequency(0) < 0.15
        and measure_water_frequency(1) == 1
        and measure_water_frequency(0.5) == pytest.approx(0.54, abs=0.07)
    )


def test_crop_dataset_each_augmentation_can_be_toggled(split):
    def count_unique_crops(**overrides):
        tiles = {"classes": "road", "curriculum": [{"negatives": 0}]}
        return len(
            {
                image.tobytes()
                for image in sample_crops(split, range(6), tiles=tiles, resample=NO_AUGMENTATION | overrides)[0]
            }
        )

    assert count_unique_crops() == 10
    for override in ({"flips": True}, {"quarter_turns": True}, {"colour_jitter": 0.2}, {"distortion": 0.5}):
        assert count_unique_crops(**override) > 30


def test_apply_resample_defaults_keeps_explicit_keys():
    member = MemberSettings(family="fpn", resample={"colour_jitter": 0.2})
    merged = member.apply_resample_defaults(ResampleSettings(colour_jitter=0.5, flips=False)).resample
    assert (merged.colour_jitter, merged.flips) == (0.2, False)


@pytest.mark.parametrize(("schedule", "midpoint_factor"), [("cosine", 0.5), ("poly", 0.5**0.9)])
def test_compute_learning_rate_factor_restarts_each_stage_at_one_tenth(schedule, midpoint_factor):
    tiles = {"classes": "road", "curriculum": [{"negatives": 1, "length": 2}, {"negatives": 3}]}
    member = MemberSettings(family="fpn", steps=300, schedule=schedule, tiles=tiles)
    assert [compute_learning_rate_factor(member, step) for step in (100, 250, 300)] == pytest.approx(
        [midpoint_factor, midpoint_factor / 10, 0]
    )

import numpy as np
import pytest
from hypothesis import given, strategies
from scipy.ndimage import binary_dilation

from overflight.core.arrays import IGNORE
from overflight.postprocessing.mask import repair_mask
from overflight.postprocessing.settings import CONSERVATIVE_REPAIR, CONTEST_REPAIR, KindRepair, RepairSettings
from support.samples import FLOOD_SCHEME, LAND_SCHEME, SEEDS, create_random_mask, get_class_index, permute_scheme

KERNEL_SIZES = strategies.sampled_from([0, 3, 7])
STEPS = strategies.builds(
    KindRepair,
    closing=KERNEL_SIZES,
    median=KERNEL_SIZES,
    skeleton=KERNEL_SIZES,
    bridge=strategies.sampled_from([0, 2.5, 8]),
    min_area=strategies.sampled_from([0, 30, 300]),
)
SETTINGS = strategies.builds(
    RepairSettings,
    road=STEPS,
    water=STEPS,
    refill=strategies.sampled_from(["majority", "left"]),
    dynamic_priority=strategies.booleans(),
)


def create_probabilities(seed):
    """Return random probabilities for an odd `seed`, and otherwise None, as in `overflight repair`."""
    rng = np.random.default_rng(seed)
    return {kind: rng.integers(0, 128, (64, 80), np.uint8) for kind in ("road", "water")} if seed % 2 else None


@given(SEEDS, SETTINGS)
def test_repair_mask_equivariant_to_class_permutation(seed, settings):
    mask, (scheme, table) = create_random_mask(seed, FLOOD_SCHEME), permute_scheme(FLOOD_SCHEME, seed)
    expected = table[repair_mask(mask, FLOOD_SCHEME, settings, create_probabilities(seed)).mask]
    assert np.array_equal(repair_mask(table[mask], scheme, settings, create_probabilities(seed)).mask, expected)


@given(SEEDS, SETTINGS)
def test_repair_mask_preserves_ignored_pixels_and_records_additions(seed, settings):
    mask = create_random_mask(seed, LAND_SCHEME)
    repaired = repair_mask(mask, LAND_SCHEME, settings, create_probabilities(seed))
    assert np.array_equal(mask, create_random_mask(seed, LAND_SCHEME)), "the input is untouched"
    assert np.array_equal(repaired.mask == IGNORE, mask == IGNORE)
    assert np.array_equal(
        repaired.added,
        (repaired.mask != mask) & np.isin(repaired.mask, LAND_SCHEME.resolve_class_names("road", "water")),
    )


@given(SEEDS, SETTINGS)
def test_repair_mask_never_adds_dry_road_near_wet_pixels(seed, settings):
    mask = create_random_mask(seed, FLOOD_SCHEME)
    result = repair_mask(mask, FLOOD_SCHEME, settings, create_probabilities(seed)).mask
    flooded, dry = get_class_index(FLOOD_SCHEME, "road flooded"), get_class_index(FLOOD_SCHEME, "road non-flooded")
    assert (result[mask == flooded] == flooded).all()
    near_wet = binary_dilation(np.isin(mask, FLOOD_SCHEME.flood_and_water_indices), np.ones((3, 3)))
    assert not (near_wet & (result == dry) & (mask != dry)).any()


@pytest.mark.parametrize("settings", [CONSERVATIVE_REPAIR, CONTEST_REPAIR])
@pytest.mark.parametrize("shape", [(1, 1), (3, 2), (1, 40), (40, 40)])
@pytest.mark.parametrize("value", [IGNORE, *FLOOD_SCHEME.resolve_class_names("grass", "road", "water")])
def test_repair_mask_uniform_mask_unchanged(settings, shape, value):
    repaired = repair_mask(np.full(shape, value, np.uint8), FLOOD_SCHEME, settings)
    assert (repaired.mask == value).all() and not repaired.added.any()

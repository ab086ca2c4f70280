import numpy as np
import pytest
from hypothesis import given
from PIL import Image

from overflight.core.arrays import IGNORE
from overflight.core.errors import InputError
from overflight.core.scheme import load_scheme
from overflight.data.masks import read_mask, write_mask
from overflight.ops.resize import upsample_mask
from support.samples import FLOOD_SCHEME, LAND_SCHEME, SEEDS, create_random_mask, permute_scheme, save_image

MASK = create_random_mask(0, FLOOD_SCHEME, ignore=False)


def create_palette_image(pixels, palette):
    image = Image.fromarray(pixels)
    image.putpalette(np.asarray(palette, np.uint8).tobytes())
    return image


@pytest.mark.parametrize(
    "image",
    [
        MASK,
        MASK.astype(np.uint16),
        np.dstack([MASK] * 3),
        FLOOD_SCHEME.palette[MASK],
        Image.fromarray(FLOOD_SCHEME.palette[MASK]).convert("RGBA"),
        create_palette_image(9 - MASK, FLOOD_SCHEME.palette[9::-1]),
        create_palette_image(MASK, np.arange(30) + 1),
    ],
    ids=["index", "16-bit", "grey RGB", "colour", "RGBA", "palette in another order", "decorative palette"],
)
def test_read_mask_each_format_returns_same_indices(tmp_path, image):
    assert np.array_equal(read_mask(save_image(tmp_path / "маска.png", image), FLOOD_SCHEME), MASK)


def test_read_mask_unknown_values_raises(tmp_path):
    with pytest.raises(InputError, match=r"unknown mask values.*: 7, 8, 9\."):
        read_mask(save_image(tmp_path / "a.png", np.arange(10, dtype=np.uint8)[None]), LAND_SCHEME)


def test_read_mask_source_values_round_trip_as_indices(tmp_path):
    (tmp_path / "s.yaml").write_text(
        "ignore: 0\nclasses:\n- {name: a, colour: 001122, values: 1}\n- {name: b, colour: '#FF0000', values: [2, 7]}"
    )
    scheme = load_scheme(str(tmp_path / "s.yaml"))
    mask = read_mask(save_image(tmp_path / "a.png", np.array([[0, 1, 2, 7]], np.uint8)), scheme)
    assert mask.tolist() == [[IGNORE, 0, 1, 1]]
    write_mask(tmp_path / "b.png", mask, scheme)
    assert np.array_equal(read_mask(tmp_path / "b.png", scheme), mask)


def test_load_scheme_duplicate_colour_raises(tmp_path):
    (tmp_path / "s.yaml").write_text("classes: [{name: a, colour: '#112233'}, {name: b, colour: '#112233'}]")
    with pytest.raises(InputError, match="'#112233' is given twice"):
        load_scheme(str(tmp_path / "s.yaml"))


@given(SEEDS)
def test_upsample_mask_invariant_to_class_order(seed):
    mask, lookup_table = create_random_mask(seed, FLOOD_SCHEME), permute_scheme(FLOOD_SCHEME, seed)[1]
    assert np.array_equal(upsample_mask(lookup_table[mask], (125, 157)), lookup_table[upsample_mask(mask, (125, 157))])

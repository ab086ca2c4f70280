"""Small labelled directories that share no image with `write_bdci`'s datasets."""

from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from PIL import Image

from overflight.data.images import read_photo
from overflight.demo.scenes import write_bdci
from support.samples import LAND_SCHEME, save_image


def write_land_batch(directory, convert_pixels=lambda pixels: pixels[..., ::-1], convert_mask=lambda mask: mask):
    """Write 16 land-cover images and masks to `directory`, changed by `convert_pixels` and `convert_mask`."""
    with TemporaryDirectory() as source:
        write_bdci(Path(source), 16)
        for path in sorted(Path(source).rglob("*.png")):
            pixels = read_photo(next(Path(source).rglob(f"{path.stem}.jpg")))
            save_image(directory / "images" / path.name, np.ascontiguousarray(convert_pixels(np.rot90(pixels))))
            save_image(directory / "masks" / path.name, convert_mask(np.rot90(np.asarray(Image.open(path))).copy()))


def write_water_batch(directory):
    """Write 16 inverted images to `directory`, with binary masks of their water."""
    water_index = LAND_SCHEME.get_kind_indices("water")[0]
    write_land_batch(directory, lambda pixels: 255 - pixels, lambda mask: (mask == water_index) * np.uint8(255))

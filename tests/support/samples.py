import cv2
import numpy as np
from hypothesis import strategies
from PIL import Image

from overflight.core.arrays import IGNORE
from overflight.core.scheme import Scheme, load_scheme
from overflight.inference.tta import MemberPrediction

FLOOD_SCHEME, LAND_SCHEME = load_scheme("floodnet"), load_scheme("bdci")
SEEDS = strategies.integers(0, 2**31)
TINY_NETWORK = {"encoder": "test_resnet", "pretrained": False, "width": 32}
EXIF_STORAGE_TRANSFORMS = {
    1: lambda a: a,
    2: np.fliplr,
    3: lambda a: np.rot90(a, 2),
    4: np.flipud,
    5: lambda a: a.swapaxes(0, 1),
    6: np.rot90,
    7: lambda a: np.rot90(a, 2).swapaxes(0, 1),
    8: lambda a: np.rot90(a, -1),
}
"""By EXIF orientation, the transform from the displayed image to the stored pixels."""


def get_class_index(scheme, name):
    return scheme.names.index(name)


def save_image(path, pixels, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    (pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)).save(path, **options)
    return path


def create_noise_image(seed, shape=(40, 48)):
    return np.random.default_rng(seed).integers(0, 256, (*shape, 3), np.uint8)


def create_random_mask(seed, scheme, shape=(64, 80), ignore=True):
    """Return a random mask in `scheme` of blocks, broken lines of road and water, and specks."""
    rng = np.random.default_rng(seed)
    values = [*range(len(scheme.classes)), *([IGNORE] if ignore else [])]
    mask = cv2.resize(rng.choice(values, (3, 4)).astype(np.uint8), shape[::-1], interpolation=cv2.INTER_NEAREST)
    for value in rng.choice(scheme.get_kind_indices("road") + scheme.get_kind_indices("water"), 4).tolist():
        cv2.line(mask, *rng.integers(0, shape[::-1], (2, 2)).tolist(), value, int(rng.integers(1, 6)))
    for value in rng.choice(values, 25).tolist():
        cv2.circle(mask, rng.integers(0, shape[::-1]).tolist(), int(rng.integers(0, 5)), value, -1)
    return mask


def permute_scheme(scheme, seed):
    """Return `scheme` with its classes shuffled by `seed`, and the lookup table from old indices to new."""
    order = np.random.default_rng(seed).permutation(len(scheme.classes))
    lookup_table = np.arange(256, dtype=np.uint8)
    lookup_table[order] = np.arange(len(order))
    return Scheme(classes=tuple(scheme.classes[old_index] for old_index in order)), lookup_table


def create_member_prediction(*views, outputs):
    """Return a prediction with full confidence in each mask of `views`. `outputs=1` makes it a specialist's."""
    labels = np.array(views, np.uint8)
    output_labels = [1] if outputs == 1 else range(outputs)
    return MemberPrediction(
        labels, np.array([255 * (labels == label).mean(axis=0) for label in output_labels]).round().astype(np.uint8)
    )

"""Cut the roads of true masks, and count how many cuts `overflight repair` rejoins.

    python benchmarks/cut_roads.py DATASET [--split val]

DATASET is an imported set, such as data/dubai in a workspace.
"""

import argparse
from functools import partial
from pathlib import Path

import numpy as np
from numpy.random import Generator
from scipy.ndimage import distance_transform_edt

from overflight.core.arrays import IGNORE, Array, Mask
from overflight.core.progress import map_with_progress
from overflight.core.scheme import Scheme
from overflight.data.masks import read_mask
from overflight.datasets.dataset import SPLITS, load_dataset
from overflight.metrics.confusion import compute_confusion, compute_miou
from overflight.ops.components import dilate_region, label_components_with_stats
from overflight.ops.masks import create_class_mask
from overflight.ops.skeleton import Skeleton
from overflight.postprocessing.mask import repair_mask
from overflight.postprocessing.settings import CONSERVATIVE_REPAIR, CONTEST_REPAIR, RepairSettings

MAX_CUTS_PER_IMAGE = 12
Cut = tuple[tuple[slice, slice], Array, list[Array]]
"""A window round a cut, the removed pixels in it, and the two parts of road that they leave."""


def cut_roads(mask: Mask, scheme: Scheme, rng: Generator) -> tuple[Mask, list[Cut]]:
    """Remove bands across the road, each half to twice as long as the road is wide there."""
    road = create_class_mask(mask, scheme.get_kind_indices("road"))
    skeleton = Skeleton(road)
    removed = np.zeros_like(road)
    occupied = np.zeros_like(road)
    cuts: list[Cut] = []
    for pixel in rng.permutation(len(skeleton.points))[: 10 * MAX_CUTS_PER_IMAGE]:
        centre = skeleton.points[pixel]
        width = 2 * float(skeleton.half_widths[pixel])
        length = rng.uniform(0.5, 2) * width
        top, left = np.maximum(centre - int(2.5 * width) - 4, 0)
        window = np.s_[top : centre[0] + int(2.5 * width) + 5, left : centre[1] + int(2.5 * width) + 5]
        neighbours = skeleton.points[np.linalg.norm(skeleton.points - centre, axis=1) <= max(width, 4)] - centre
        direction = np.linalg.eigh(neighbours.T @ neighbours)[1][:, 1]
        offsets = np.moveaxis(np.indices(road[window].shape), 0, -1) + np.array([top, left]) - centre
        along = offsets @ direction
        across = offsets @ (direction[::-1] * (1, -1))
        bands = label_components_with_stats(road[window] & (np.abs(along) <= length / 2) & (np.abs(across) <= width))[0]
        band = bands == bands[centre[0] - top, centre[1] - left]
        parts = label_components_with_stats(road[window] & ~band)[0]
        sides = [parts == part for part in np.unique(parts[dilate_region(band, 3)]) if part]
        # A cut counts where it parts the road in two, each of which goes on for at least a width.
        is_disconnected = len(sides) == 2 and all(np.abs(along[side]).max() >= length / 2 + width for side in sides)
        if is_disconnected and len(cuts) < MAX_CUTS_PER_IMAGE and not occupied[window][dilate_region(band, 3)].any():
            removed[window] |= band
            occupied[window] = True
            cuts.append((window, band, sides))
    rows, columns = distance_transform_edt(road | (mask == IGNORE), return_distances=False, return_indices=True)
    return np.where(removed, mask[rows, columns], mask), cuts


def is_rejoined(road: Array, cut: Cut) -> bool:
    """Tell whether the two parts meet again inside the window."""
    window, _, sides = cut
    components = label_components_with_stats(np.ascontiguousarray(road[window]))[0]
    return bool(set(components[sides[0]].tolist()) & set(components[sides[1]].tolist()) - {0})


def measure_repair(
    indexed_path: tuple[int, Path], scheme: Scheme, settings: RepairSettings
) -> tuple[list[bool], Array]:
    """Return the outcome of each cut of one mask, and the confusion matrix of its uncut repair."""
    mask = read_mask(indexed_path[1], scheme)
    cut_mask, cuts = cut_roads(mask, scheme, np.random.default_rng(indexed_path[0]))
    road = create_class_mask(repair_mask(cut_mask, scheme, settings).mask, scheme.get_kind_indices("road"))
    uncut = compute_confusion(repair_mask(mask, scheme, settings).mask, mask, len(scheme.classes))
    return [is_rejoined(road, cut) for cut in cuts], uncut


def main() -> None:
    """Print one row for the default settings and one for the contest's."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("dataset", type=Path)
    parser.add_argument("--split", choices=SPLITS, default="val")
    options = parser.parse_args()
    dataset = load_dataset(options.dataset)
    scheme = dataset.scheme
    paths = [
        dataset.directory / sample.mask for sample in dataset.samples if sample.split == options.split and sample.mask
    ]

    print("| Settings | Cuts | Rejoined | mIoU lost on uncut masks |\n|---|---|---|---|")
    for name, settings in (("default", CONSERVATIVE_REPAIR), ("contest", CONTEST_REPAIR)):
        measure_mask = partial(measure_repair, scheme=scheme, settings=settings)
        rejoined, matrices = zip(*map_with_progress(measure_mask, list(enumerate(paths)), name), strict=True)
        outcomes = np.concatenate(rejoined)
        miou_loss = 1 - compute_miou(np.sum(matrices, axis=0), scheme)
        print(f"| {name} | {len(outcomes)} | {outcomes.mean():.1%} | {100 * miou_loss:.2f} |", flush=True)


if __name__ == "__main__":
    main()

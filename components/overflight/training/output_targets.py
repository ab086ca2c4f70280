"""Training targets of the binary outputs, derived from the masks of any dataset."""

from collections.abc import Sequence

import cv2
import numpy as np

from overflight.core.arrays import IGNORE, Array, Mask
from overflight.core.class_map import WaterType
from overflight.core.scheme import Scheme
from overflight.datasets.full_split import is_flooded
from overflight.datasets.prepared import PreparedSplit

_BORDER_KERNEL = np.ones((5, 5), np.uint8)


class OutputTargets:
    """Derives 1, 0 or `IGNORE` for each pixel and binary output, from crops of one dataset.

    `flood_water` is 1 on flooded roads and on the water of a flooded image, and unknown on flooded roofs. It is 0
    elsewhere, lakes included. `building_border` is 1 within two pixels of a building's outline.
    """

    def __init__(
        self, split: PreparedSplit, scheme: Scheme, label_sets: Sequence[Array], water: WaterType = "flood"
    ) -> None:
        """`label_sets` has the classes of the model's `scheme` that each mask value allows."""
        self._labels_buildings = bool(split.scheme.get_kind_indices("building"))
        self._building_lookup = _build_lookup(label_sets, scheme.get_kind_indices("building"))
        self._can_flood = water == "flood"
        flooded_roads = set(scheme.flooded_indices) & set(scheme.get_kind_indices("road"))
        water_indices = scheme.get_kind_indices("water")
        is_flooded_roof = _build_lookup(label_sets, sorted(set(scheme.flooded_indices) - flooded_roads)) == 1
        in_flood = _build_lookup(label_sets, [*flooded_roads, *water_indices])
        without_flood = _build_lookup(label_sets, sorted(flooded_roads))
        in_flood[is_flooded_roof] = without_flood[is_flooded_roof] = IGNORE
        unknown = np.where(in_flood == without_flood, in_flood, np.uint8(IGNORE))
        self._flood_lookups = {True: in_flood, False: without_flood, None: unknown}
        self._flood_labels = _read_flood_labels(split)

    def compute_target(self, output_name: str, mask: Mask, image_index: int) -> Mask:
        """Return the target of `output_name` for `mask`, a crop of the image at `image_index`."""
        if output_name == "flood_water":
            if not self._can_flood:
                return np.zeros_like(mask)
            return self._flood_lookups[self._flood_labels.get(image_index)][mask]
        # Only true labels count, because a teacher's buildings merge with their neighbours.
        if not self._labels_buildings or image_index not in self._flood_labels:
            return np.full_like(mask, IGNORE)
        buildings = self._building_lookup[mask]
        border = cv2.morphologyEx((buildings == 1).view(np.uint8), cv2.MORPH_GRADIENT, _BORDER_KERNEL)
        return np.where(cv2.dilate(buildings, _BORDER_KERNEL) == IGNORE, np.uint8(IGNORE), border)


def _build_lookup(label_sets: Sequence[Array], class_indices: Sequence[int]) -> Array:
    """Return (256,) uint8: 1 where a label allows only `class_indices`, 0 where it allows none, else `IGNORE`."""
    lookup = np.full(256, IGNORE, np.uint8)
    for code, allowed in enumerate(label_sets):
        matches = np.isin(np.flatnonzero(allowed), class_indices)
        lookup[code] = 1 if matches.all() else IGNORE if matches.any() else 0
    return lookup


def _read_flood_labels(split: PreparedSplit) -> dict[int, bool | None]:
    """Return whether the water of each image of `split` is a flood, or None where its labels do not say."""
    if not split.scheme.flooded_indices:  # A water mask of a flood.
        return dict.fromkeys(range(len(split)), True)
    has_flooded_class = split.read_class_counts()[:, split.scheme.flooded_indices].sum(axis=1) > 0
    return {
        index: True if has_flooded_class[index] else is_flooded(sample["label"])
        for index, sample in enumerate(split.samples)
    }

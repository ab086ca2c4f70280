"""Label disambiguation: resolving a partial label to the most probable class that it allows.

A network trained for long on partial labels alone drifts to the most frequent allowed class, and so predicts grass for
the buildings in a water mask's `ground`. One trained briefly on frozen features still separates them.
"""

import numpy as np

from overflight.core.arrays import IGNORE, Array, Mask
from overflight.core.class_map import FLOOD_KERNEL_SIZE_PX, ClassMap
from overflight.inference.sliding_window import convert_logits_to_labels
from overflight.ops.components import dilate_region
from overflight.ops.masks import create_class_mask
from overflight.ops.resize import resize_nearest, upsample_mask


def disambiguate_labels(probabilities: Array, mask: Mask, class_map: ClassMap, min_confidence: float = 0) -> Mask:
    """Convert `mask` from source class indices to target class indices.

    Args:
        probabilities: A model's output, (target classes, height, width) float32, no larger than `mask`.
        mask: The partial labels.
        class_map: The target classes that each label allows.
        min_confidence: The minimum fraction of the allowed probability for the top class. Pixels below it become
            `IGNORE`.
    """
    scheme = class_map.target
    probabilities = probabilities + np.float32(1e-12)
    if class_map.flood_class_indices:
        water_mask = create_class_mask(resize_nearest(mask, probabilities.shape[1:]), class_map.flood_class_indices)
        near_water = dilate_region(water_mask, FLOOD_KERNEL_SIZE_PX)
        dry_index, *_, flooded_index = sorted(
            scheme.get_kind_indices("building"), key=scheme.flooded_indices.__contains__
        )
        probabilities[flooded_index, near_water] += probabilities[dry_index, near_water]
        probabilities[dry_index, near_water] = 0
    result = np.full(mask.shape, IGNORE, np.uint8)
    for label, allowed in enumerate(class_map.allowed):
        allowed_probabilities = probabilities * allowed[:, None, None]
        is_confident = resize_nearest(
            (allowed_probabilities.max(axis=0) >= min_confidence * allowed_probabilities.sum(axis=0)).view(np.uint8),
            mask.shape,
        )
        update_mask = (mask == label) & is_confident.view(bool)
        result[update_mask] = upsample_mask(convert_logits_to_labels(allowed_probabilities), mask.shape)[update_mask]
    return result

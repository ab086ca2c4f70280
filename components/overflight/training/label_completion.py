"""Completion of partial labels, such as a water mask, with a model's prediction.

A model that is fine-tuned on the result learns the labelled classes without forgetting the others.
"""

from dataclasses import dataclass

from scipy.special import softmax

from overflight.bundle.bundle import Bundle
from overflight.core.arrays import ImageArray, Mask
from overflight.core.class_map import ClassMap
from overflight.core.scheme import Scheme
from overflight.inference.sliding_window import predict_logits
from overflight.ops.resize import downscale_image, resize_image
from overflight.training.disambiguation import disambiguate_labels


def is_partial_scheme(scheme: Scheme, model_scheme: Scheme) -> bool:
    """Return True if `scheme` has only a background and some kinds of the flood model's `model_scheme`.

    Footprints, roads and water masks are such labels. A model trained on them alone would lose its flood classes.
    """
    kinds = [scheme_class.kind for scheme_class in scheme.classes]
    has_known_kinds = all(model_scheme.get_kind_indices(kind) for kind in kinds)
    return bool(model_scheme.flooded_indices) and has_known_kinds and kinds.count("other") == 1


@dataclass(frozen=True)
class LabelCompletion:
    """Assigns each pixel the most probable class of `bundle` among those that `class_map` allows for its label."""

    bundle: Bundle
    class_map: ClassMap

    def __call__(self, photo: ImageArray, mask: Mask, resolution_m: float | None) -> Mask:
        """Convert `mask` from source to model class indices. `resolution_m` is the metres per pixel of `photo`."""
        manifest = self.bundle.manifest
        if resolution_m and manifest.ground_resolution:
            height, width = (
                max(1, round(size_px * resolution_m / manifest.ground_resolution)) for size_px in mask.shape
            )
            photo = resize_image(photo, (height, width))
        else:
            photo = downscale_image(photo, manifest.max_side)
        logits = predict_logits(self.bundle.segmenter.student_network.create_tile_model(), photo)
        return disambiguate_labels(softmax(logits, axis=0), mask, self.class_map)

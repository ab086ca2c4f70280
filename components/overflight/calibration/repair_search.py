"""Search for the repair steps and their sizes."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from overflight.calibration.search import GreedySearch, SearchStep, ValidationScorer
from overflight.core.arrays import Mask
from overflight.core.scheme import LINEAR_KINDS, Kind
from overflight.inference.fusion import FusedPrediction
from overflight.postprocessing.mask import repair_mask
from overflight.postprocessing.settings import KindRepair, RepairSettings

_MAX_WIDTH_PX = 32


def search_repair_settings(
    fused: Sequence[FusedPrediction], user_settings: RepairSettings, scorer: ValidationScorer, tta_pass_count: int
) -> tuple[RepairSettings, list[SearchStep]]:
    """Search greedily from `user_settings`, and accept each repair step with a significant gain on `fused`.

    `tta_pass_count` is only recorded in the returned steps.
    """

    def create_mask_function(image_index: int) -> Callable[[RepairSettings], Mask]:
        return lambda settings: (
            repair_mask(fused[image_index].mask, scorer.scheme, settings, fused[image_index].probabilities).mask
        )

    search = GreedySearch(scorer, create_mask_function, lambda settings: tta_pass_count)
    search.set_baseline("fusion", RepairSettings())
    if user_settings != search.current:
        search.set_baseline("as set in params.yaml", user_settings)

    def try_step(kind: Kind, variants: list[dict[str, Any]]) -> None:
        candidates = {}
        for variant in variants:
            # The first key enables the step, and the others are its parameters. User-set keys are not overridden.
            tunable_values = {
                key: value for key, value in variant.items() if user_settings.get_steps(kind).is_auto(key)
            }
            name = ", ".join(f"{key} {value}" for key, value in tunable_values.items())
            if tunable_values and (
                next(iter(variant)) in tunable_values or getattr(user_settings.get_steps(kind), next(iter(variant)))
            ):
                steps = search.current.get_steps(kind).model_copy(update=tunable_values)
                candidates[f"{kind}: {name}"] = search.current.model_copy(update={kind: steps})
        search.try_step(candidates)

    for kind_index, kind in enumerate(LINEAR_KINDS):
        half_widths = np.concatenate([truth.references[kind_index].half_widths for truth in scorer.ground_truths])
        if len(half_widths):
            for variants in _build_step_variants(min(2 * float(np.median(half_widths)), _MAX_WIDTH_PX)):
                try_step(kind, variants)
    if search.current.road != KindRepair() and user_settings.is_auto("dynamic_priority"):
        search.try_step({"dynamic priority": search.current.model_copy(update={"dynamic_priority": True})})
    if (search.current.road.min_area or search.current.water.min_area) and user_settings.is_auto("refill"):
        search.try_step({"refill from the left": search.current.model_copy(update={"refill": "left"})})
    return search.current, search.steps


def _build_step_variants(width_px: float) -> list[list[dict[str, Any]]]:
    """Return the candidate sizes of each step, scaled by `width_px`, the median true width of road or water."""

    def compute_kernel_sizes(*factors: float) -> list[int]:
        return sorted({max(3, round(factor * width_px) | 1) for factor in factors})

    return [
        [{"bridge": 3, "min_chance": 0.1}, {"bridge": 8, "min_chance": 0.1}, {"bridge": 8, "min_chance": 0.02}],
        [{"closing": size_px} for size_px in compute_kernel_sizes(0.4, 1)],
        [{"skeleton": size_px} for size_px in compute_kernel_sizes(0.5, 1)],
        [
            {"min_area": round(factor * width_px**2), "keep_length": round(4 * factor**0.5 * width_px)}
            for factor in (0.5, 2)
        ],
        [{"median": size_px} for size_px in compute_kernel_sizes(0.4)],
    ]

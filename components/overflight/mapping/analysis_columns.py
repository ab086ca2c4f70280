"""The columns of `summary.csv` that come from the analysis of one photo or mosaic."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from overflight.analysis.states import State
from overflight.analysis.verdict import ImageVerdict
from overflight.core.categories import BUILDING, get_countable_categories, pluralise_noun
from overflight.core.scheme import Scheme


def get_count_column_names(scheme: Scheme, *categories: str) -> list[str]:
    """Return the names of the count columns of `categories`, by default of every countable category of `scheme`."""
    return [
        pluralise_noun(category) + suffix
        for category in categories or get_countable_categories(scheme)
        for suffix in (("_flooded", "_dry", "_unsure") if _has_states(category, scheme) else ("",))
    ]


def _has_states(category: str, scheme: Scheme) -> bool:
    return category == BUILDING and scheme.has_flooded_class(BUILDING)


def get_analysis_column_names(scheme: Scheme) -> list[str]:
    """Return the columns of `build_analysis_columns` for `scheme` in order, except the two on uncertainty."""
    return [
        *(("flooded", "flood_score") if scheme.flooded_indices else ()),
        *get_count_column_names(scheme),
        "counts_approximate",
        *(("road_condition",) if scheme.has_flooded_class("road") else ()),
        "confidence",
        "distance",
        *(f"share_{name}" for name in scheme.names),
    ]


def build_analysis_columns(
    verdict: ImageVerdict, instance_counts: Mapping[str, int], ood_ratio: float
) -> dict[str, Any]:
    """Return the columns for `verdict`, `instance_counts` by countable category, and the median `ood_ratio`."""
    scheme, pixels = verdict.classifier.scheme, verdict.pixels
    row: dict[str, Any] = {
        "unsure": bool(verdict.uncertainty_reasons),
        "unsure_reason": "; ".join(verdict.uncertainty_reasons),
    }
    if verdict.flood_score is not None:
        row |= {"flooded": verdict.flooded, "flood_score": int(1e4 * verdict.flood_score) / 1e4}
    for category, count in instance_counts.items():
        counts = [count]
        if _has_states(category, scheme):
            counts = [int(np.count_nonzero(verdict.building_states == state)) for state in (State.FLOODED, State.DRY)]
            counts.append(count - sum(counts))
        row |= dict(zip(get_count_column_names(scheme, category), counts, strict=True))
    row["counts_approximate"] = not verdict.classifier.has_known_scale
    if scheme.has_flooded_class("road"):
        row["road_condition"] = verdict.road_condition
    row |= {"confidence": round(pixels.confidence / 100, 3), "distance": round(ood_ratio, 3)}
    fractions = (pixels.class_counts / pixels.valid_count).round(5).tolist()
    return row | {f"share_{name}": fraction for name, fraction in zip(scheme.names, fractions, strict=True)}
